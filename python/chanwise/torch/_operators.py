"""The three passes as PyTorch operators, so that tracers and fake tensors see them.

Each takes its tensors, the window and the form. The third tensor of a gradient is the one whose gradient it computes;
only its shape and layout are read. The kernels are in python/bindings/torch/depthwise.cpp.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._call import is_channels_last
from chanwise._libraries import PYTORCH

# Per spatial axis: the stride, the dilation, the padding before, the padding after and the output padding.
Window = list[int]

# The form is the name of a padding mode or this, which goes only with zero padding.
TRANSPOSED = "transposed"

library: Any = torch.library.Library("chanwise", "DEF")  # type: ignore[no-untyped-call]

# A second pool would ignore torch.set_num_threads, and its idle threads would spin against PyTorch's.
_core.use_torch_threads()


def check_tensors(required: dict[str, Any], **optional: Any) -> None:
    for name, tensor in (required | optional).items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in required):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")


def _empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image


def _fake_forward(
    x: Tensor, w: Tensor, bias: Tensor | None, z: Tensor | None, window: Window, form: str, *_: Any
) -> Tensor:
    """Works out the shape in Python, because sizes may be symbols."""
    shape = [x.shape[0], w.shape[0]]
    for axis in range(2, x.ndim):
        stride, dilation, before, after, extra = window[5 * (axis - 2) :][:5]
        shrinkage = dilation * (w.shape[axis] - 1) - before - after
        if form == TRANSPOSED:
            shape.append((x.shape[axis] - 1) * stride + shrinkage + extra + 1)
        else:
            shape.append((x.shape[axis] - 1 - shrinkage) // stride + 1)
    return _empty_in_layout_of(x, shape)


def _fake_grad_input(dy: Tensor, w: Tensor, x: Tensor, window: Window, form: str) -> Tensor:
    return _empty_in_layout_of(x, x.shape)


def _fake_grad_weight(
    x: Tensor, dy: Tensor, w: Tensor, window: Window, form: str, with_bias: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)


def _define(schema: str, fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    torch.library.register_fake(f"chanwise::{name}", fake, lib=library)
    return getattr(torch.ops.chanwise, name).default


forward = _define(
    "_depthwise_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, SymInt[] window, str form, "
    "str activation, float alpha, float beta, float gamma, bool derivative) -> Tensor",
    _fake_forward,
)
grad_input = _define(
    "_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, SymInt[] window, str form) -> Tensor",
    _fake_grad_input,
)
grad_weight = _define(
    "_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, SymInt[] window, str form, bool with_bias) "
    "-> (Tensor, Tensor)",
    _fake_grad_weight,
)
_core.install_torch_depthwise_kernels()
