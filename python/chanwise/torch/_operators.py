"""What it takes to define a PyTorch operator, so that tracers and fake tensors see it, and to call one.

Saved programs name the operators. So a schema and its meaning must not change: add a new one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._call import is_channels_last
from chanwise._libraries import PYTORCH

_Key: Any = torch._C.DispatchKey
AUTOCAST = torch._C.DispatchKeySet(_Key.AutocastCPU).add(_Key.AutocastCUDA)

library: Any = torch.library.Library("chanwise", "DEF")

# A second pool would ignore torch.set_num_threads, and its idle threads would spin against PyTorch's.
_core.use_torch_threads()

if torch.version.hip is not None:  # its "cuda" devices are AMD cards
    _core.use_hip()


def check_tensors(required: dict[str, Any], **optional: Any) -> None:
    for name, tensor in (required | optional).items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in required):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")


def has_kernels(tensor: Tensor) -> bool:
    """Whether chanwise runs on its device, and can read its memory."""
    return (tensor.is_cpu or tensor.is_cuda) and tensor.layout == torch.strided


def define(schema: str, fake: Callable[..., Any]) -> Any:
    """`fake` gives the results' shapes and layouts, for meta tensors too."""

    def checked(*arguments: Any) -> Any:
        # One meta tensor among real ones leads here, and the result would be memory that nothing has written.
        devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on different devices: {' and '.join(sorted(devices))}")
        return fake(*arguments)

    name = library.define(schema)
    torch.library.register_fake(f"chanwise::{name}", checked, lib=library)
    return getattr(torch.ops.chanwise, name).default


def dispatch(operator: Any, *arguments: Any) -> Any:
    """Calls one of our operators. What its kernel refuses is a ValueError, which newer releases of PyTorch forget."""
    try:
        return operator(*arguments)
    except RuntimeError as error:
        if str(error) == _core.last_torch_refusal():
            raise ValueError(str(error)) from None
        raise


def autocast(*tensors: Any) -> Sequence[Any]:
    """The tensors, of which all but the first may be None, as autocast would hand them to a convolution."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or tensors[0].is_meta:
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image
