"""The three passes as PyTorch operators, so that tracers and fake tensors see them.

Each takes its tensors, the window and the form. The third tensor of a gradient is the one whose gradient it computes;
only its shape and layout are read.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._call import is_channels_last, run
from chanwise._form import Form, choice_of
from chanwise._libraries import PYTORCH

# Per spatial axis: the stride, the dilation, the padding before, the padding after and the output padding.
Window = list[int]

# The form is the name of a padding mode or this, which goes only with zero padding.
TRANSPOSED = "transposed"

library: Any = torch.library.Library("chanwise", "DEF")  # type: ignore[no-untyped-call]

# A second pool would ignore torch.set_num_threads, and its idle threads would spin against PyTorch's.
_core.use_torch_threads()


def _empty_in_layout_of(x: Tensor, shape: Any) -> Tensor:
    image: Tensor = PYTORCH.empty(x, shape, is_channels_last(x.shape, x.stride()))
    return image


def _form_of(window: Window, form: str) -> Form:
    core_window = _core.Window(window[0::5], window[1::5], window[2::5], window[3::5])
    if form == TRANSPOSED:
        return Form(core_window, _core.Mode.correlation, _core.PaddingMode.zeros, window[4::5])
    return Form(core_window, _core.Mode.correlation, _core.PaddingMode[form], None)


def _run(which: _core.Pass, tensors: tuple[Any, ...], form: Form, epilogue: _core.Epilogue | None = None) -> None:
    device = tensors[0].device
    operands: list[Any] = []
    for name, tensor in zip(("input", "weight", "output", "bias", "residual"), tensors, strict=True):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but input is on {device}")
        operands.append(None if tensor is None else PYTORCH.borrow_plain(name, tensor))
    run(PYTORCH, form.problem(which, operands, epilogue), operands, operands[0].gpu, "")


def _forward(
    x: Tensor, w: Tensor, bias: Tensor | None, z: Tensor | None, window: Window, form: str, activation: str, *rest: Any
) -> Tensor:
    core_form = _form_of(window, form)
    epilogue = _core.Epilogue(choice_of("activation", _core.Activation, activation), *rest)
    y = _empty_in_layout_of(x, core_form.output_shape(x.shape, w.shape))
    _run(_core.Pass.forward, (x, w, y, bias, z), core_form, epilogue)
    return y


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


def _grad_input(dy: Tensor, w: Tensor, x: Tensor, window: Window, form: str) -> Tensor:
    dx = _fake_grad_input(dy, w, x, window, form)
    _run(_core.Pass.grad_input, (dx, w, dy, None, None), _form_of(window, form))
    return dx


def _fake_grad_input(dy: Tensor, w: Tensor, x: Tensor, window: Window, form: str) -> Tensor:
    return _empty_in_layout_of(x, x.shape)


def _grad_weight(x: Tensor, dy: Tensor, w: Tensor, window: Window, form: str, with_bias: bool) -> tuple[Tensor, Tensor]:
    dw, dbias = _fake_grad_weight(x, dy, w, window, form, with_bias)
    _run(_core.Pass.grad_weight, (x, dw, dy, dbias if with_bias else None, None), _form_of(window, form))
    return dw, dbias


def _fake_grad_weight(
    x: Tensor, dy: Tensor, w: Tensor, window: Window, form: str, with_bias: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    for key in ("CPU", "CUDA"):
        library.impl(name, kernel, key)
    torch.library.register_fake(f"chanwise::{name}", fake, lib=library)
    return getattr(torch.ops.chanwise, name).default


forward = _define(
    "_depthwise_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, SymInt[] window, str form, "
    "str activation, float alpha, float beta, float gamma, bool derivative) -> Tensor",
    _forward,
    _fake_forward,
)
grad_input = _define(
    "_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, SymInt[] window, str form) -> Tensor",
    _grad_input,
    _fake_grad_input,
)
grad_weight = _define(
    "_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, SymInt[] window, str form, bool with_bias) "
    "-> (Tensor, Tensor)",
    _grad_weight,
    _fake_grad_weight,
)
