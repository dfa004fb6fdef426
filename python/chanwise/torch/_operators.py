"""The three passes as PyTorch operators, so that tracers and fake tensors see them.

Each takes three tensors and the window. The third tensor of a gradient is the one whose gradient it computes; only
its shape and layout are read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._call import is_channels_last, run
from chanwise._depthwise import problem_of
from chanwise._libraries import PYTORCH

# Per spatial axis: the stride, the dilation, the padding before and the padding after.
Window = list[int]

library: Any = torch.library.Library("chanwise", "DEF")  # type: ignore[no-untyped-call]


def _empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image


def _core_window(window: Window) -> _core.Window:
    return _core.Window(window[0::4], window[1::4], window[2::4], window[3::4])


def _run(which: _core.Pass, x: Tensor, w: Tensor, y: Tensor, bias: Tensor | None, window: _core.Window) -> None:
    for name, tensor in (("weight", w), ("output", y), ("bias", bias)):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {x.device}")
    borrow = PYTORCH.borrow_plain
    operands = (
        borrow("input", x),
        borrow("weight", w),
        borrow("output", y),
        None if bias is None else borrow("bias", bias),
    )
    run(PYTORCH, problem_of(which, *operands, window, _core.Mode.correlation), operands, operands[0].gpu, "")


def _forward(x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    core_window = _core_window(window)
    y = _empty_in_layout_of(x, _core.depthwise_output_shape(x.shape, w.shape, core_window))
    _run(_core.Pass.forward, x, w, y, bias, core_window)
    return y


def _fake_forward(x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    """Works out the shape in Python, because sizes may be symbols."""
    shape = [x.shape[0], w.shape[0]]
    for axis in range(2, x.ndim):
        stride, dilation, before, after = window[4 * (axis - 2) :][:4]
        shape.append((x.shape[axis] + before + after - dilation * (w.shape[axis] - 1) - 1) // stride + 1)
    return _empty_in_layout_of(x, shape)


def _grad_input(dy: Tensor, w: Tensor, x: Tensor, window: Window) -> Tensor:
    dx = _fake_grad_input(dy, w, x, window)
    _run(_core.Pass.grad_input, dx, w, dy, None, _core_window(window))
    return dx


def _fake_grad_input(dy: Tensor, w: Tensor, x: Tensor, window: Window) -> Tensor:
    return _empty_in_layout_of(x, x.shape)


def _grad_weight(x: Tensor, dy: Tensor, w: Tensor, window: Window, with_bias: bool) -> tuple[Tensor, Tensor]:
    dw, dbias = _fake_grad_weight(x, dy, w, window, with_bias)
    _run(_core.Pass.grad_weight, x, dw, dy, dbias if with_bias else None, _core_window(window))
    return dw, dbias


def _fake_grad_weight(x: Tensor, dy: Tensor, w: Tensor, window: Window, with_bias: bool) -> tuple[Tensor, Tensor]:
    return torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    torch.library.register_fake(f"chanwise::{name}", fake, lib=library)
    return getattr(torch.ops.chanwise, name).default


forward = _define(
    "_depthwise_conv(Tensor x, Tensor w, Tensor? bias, SymInt[] window) -> Tensor", _forward, _fake_forward
)
grad_input = _define(
    "_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, SymInt[] window) -> Tensor",
    _grad_input,
    _fake_grad_input,
)
grad_weight = _define(
    "_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, SymInt[] window, bool with_bias) -> (Tensor, Tensor)",
    _grad_weight,
    _fake_grad_weight,
)
