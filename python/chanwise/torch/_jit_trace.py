"""What torch.jit.trace needs."""

from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._libraries import PYTORCH

_C: Any = torch._C


def is_tracing() -> bool:
    return not torch.compiler.is_compiling() and _C._get_tracing_state() is not None


def is_exporting() -> bool:
    return torch.compiler._is_exporting_flag  # Dynamo takes the public function to be true under torch.compile too


def shape_of(tensor: Tensor) -> torch.Size:
    """Numbers, where the tracer would give tensors and warn of any branch on them."""
    if not is_tracing():
        return tensor.shape
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        return tensor.shape
    finally:
        _C._set_tracing_state(state)


def trace_convolution(stock_kernel: Any, keys: Any, x: Tensor, *others: Any) -> Any:
    """The tracer's kernel for aten::convolution.

    PyTorch's records nothing, and counts on the call reaching aten::_convolution, which one that we take does not.
    """
    if not _core.has_torch_override():
        return stock_kernel.call_boxed(keys, x, *others)
    cudnn = torch.backends.cudnn
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    y = torch.ops.aten._convolution(x, *others, cudnn.benchmark, deterministic, cudnn.enabled, PYTORCH.allows_split())
    if others[-1] == shape_of(x)[1]:
        # Replayed, that operator would bypass the override. A new node takes over its inputs, and the tracer drops the
        # old one as unused.
        inputs = list(_C._get_value_trace(y).node().inputs())[: 1 + len(others)]
        value = _C._get_tracing_state().graph().insert("aten::convolution", inputs)
        value.inferTypeFrom(y)
        _C._set_value_trace(y, value)
    return y
