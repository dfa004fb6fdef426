"""Causal convolution in PyTorch.

They write into tensors that the caller made. `_causal_conv` and `_causal_conv_grad` wrap them as pure operators, which
have derivatives. In those, a result that was not asked for is empty.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import ACTIVATIONS
from chanwise._options.choices import check_choice
from chanwise._options.problem_line import roles_of
from chanwise.torch._ops.activations import CURVES, times
from chanwise.torch._ops.jit_trace import is_tracing, shape_of
from chanwise.torch._ops.operators import check_tensors, define, dispatch, library
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, is_transformed, register

INDEX_DTYPES = (torch.int32, torch.int64)


def _translate(recipe: Recipe, *arguments: Any) -> list[Buffer]:
    """The tensors of both passes come in the order of their slots."""
    *tensors, activation = arguments
    recipe.run({"": "causal", "activation": activation}, **dict(zip(roles_of("causal"), tensors, strict=False)))
    return []


def _define_writer(schema: str) -> Any:
    operator = define(schema, lambda *_: None, _translate)
    library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    return operator


def _define_pure(schema: str, kernel: Callable[..., Any]) -> Any:
    operator = define(schema, kernel)
    library.impl(operator, kernel, "CPU")
    library.impl(operator, kernel, "CUDA")
    return operator


_forward = _define_writer(
    "_causal_conv_into(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, "
    "Tensor(b!)? final_states, Tensor? seq_idx, Tensor? cu_seqlens, str activation) -> ()",
)
_backward = _define_writer(
    "_causal_conv_grad_into(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, "
    "Tensor? dfinal_states, Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, Tensor(c!)? dbias, "
    "Tensor(d!)? dinitial_states, str activation) -> ()",
)


def sizes_of(tensor: Tensor) -> tuple[int, ...]:
    """Plain numbers under torch.jit.trace, so that a check leaves nothing in the trace."""
    return tuple(map(int, shape_of(tensor)) if is_tracing() else tensor.shape)


def _empty_states(x: Tensor, w: Tensor, cu_seqlens: Tensor | None, like: Tensor | None) -> Tensor:
    """With channels last, and the dtype of other states if there are any."""
    if x.ndim != 3 or w.ndim != 2 or w.shape[1] < 1:
        raise ValueError(
            f"x {tuple(x.shape)} must be (batch, channels, steps), and w {tuple(w.shape)} (channels, taps)"
        )
    sequences = x.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    return x.new_empty((sequences, w.shape[1] - 1, x.shape[1]), dtype=(x if like is None else like).dtype).mT


def store_states(states: Tensor, out: Tensor) -> Tensor:
    """A copy after the convolution, so that `out` may be the very tensor that held the initial states."""
    if (sizes_of(out), out.device) != (sizes_of(states), states.device) or not out.is_floating_point():
        raise ValueError(f"final_states_out must be {tuple(states.shape)}, of a floating type and on {states.device}")
    return out.copy_(states)


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    with_final_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output and the final states, unknown to autograd."""
    y = torch.empty_like(x)
    final_states = _empty_states(x, w, cu_seqlens, initial_states) if with_final_states else None
    dispatch(_forward, x, w, y, bias, initial_states, final_states, seq_idx, cu_seqlens, activation)
    return y, final_states


def backward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    activation: str,
    dy: Tensor,
    dfinal_states: Tensor | None,
    with_dinitial_states: bool,
    dx: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, w, the bias and the initial states, unknown to autograd."""
    states = dfinal_states if initial_states is None else initial_states
    dinitial_states = _empty_states(x, w, cu_seqlens, states) if with_dinitial_states else None
    if dy.ndim == 3 and dy.shape == x.shape and not any(dy.stride(axis) == x.stride(axis) == 1 for axis in (1, 2)):
        dy = torch.empty_like(x, dtype=dy.dtype).copy_(dy)  # far cheaper than reading two layouts at once
    dx = torch.empty_like(x) if dx is None else dx
    dw, dbias = torch.empty_like(w), None if bias is None else torch.empty_like(bias)
    gradients = dx, dw, dbias, dinitial_states
    dispatch(_backward, x, w, dy, bias, initial_states, dfinal_states, seq_idx, cu_seqlens, *gradients, activation)
    return gradients


def _pure_forward(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    y, final_states = forward(x, *others)
    return y, x.new_empty(0) if final_states is None else final_states


def _pure_backward(*arguments: Any) -> tuple[Tensor, ...]:
    x, w, bias, states, seq_idx, cu_seqlens, dy, dfinal_states, activation = arguments
    gradients = backward(x, w, bias, states, seq_idx, cu_seqlens, activation, dy, dfinal_states, states is not None)
    return tuple(x.new_empty(0) if gradient is None else gradient for gradient in gradients)


_OPERANDS = "Tensor x, Tensor w, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens"


class _Convolution(Rules):
    operator = _define_pure(
        f"_causal_conv({_OPERANDS}, str activation, bool with_final_states) -> (Tensor, Tensor)", _pure_forward
    )
    input_axes, output_axes = (1, 0, 0, 1, None, None), (1, 1)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (activation, with_final_states), (dy, dfinal_states) = ctx.options, gradients
        if activation != "identity" and (
            torch.is_grad_enabled() or is_transformed()
        ):  # the fused pass has no derivative
            dy, activation = _times_slope(dy, kept, activation), "identity"
        return _where_given(_gradients(*kept, dy, dfinal_states if with_final_states else None, activation), kept)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        activation, with_final_states = ctx.options
        y, final_states = _linear_change(kept, tangents, with_final_states)
        return y if activation == "identity" else _times_slope(y, kept, activation), final_states


class _Gradients(Rules):
    """With no activation, the gradients are linear in (dy, dfinal_states) and, but for the bias's, the operands."""

    operator = _define_pure(
        f"_causal_conv_grad({_OPERANDS}, Tensor dy, Tensor? dfinal_states, str activation) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        _pure_backward,
    )
    input_axes, output_axes = (*_Convolution.input_axes, 1, 1), (1, 0, 0, 1)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        _refuse_activation(*ctx.options)
        changes, with_final_states = _where_given(gradients, kept), kept[7] is not None
        dx, dw, _, dstates = _where_given(_gradients(*changes, *kept[4:7], None, "identity"), kept)
        return (
            dx,
            dw,
            None,
            dstates,
            None,
            None,
            *_where_given(_linear_change(kept, changes, with_final_states), kept[6:]),
        )

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        _refuse_activation(*ctx.options)
        dx, dw, dbias, dstates = _gradients(*kept[:6], *tangents[6:8], "identity")
        more = _gradients(*tangents[:4], *kept[4:7], None, "identity")
        return dx + more[0], dw + more[1], dbias, dstates + more[3]


_convolve = register(_Convolution)
_gradients = register(_Gradients)


def _where_given(results: Sequence[Tensor], operands: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if operand is None else result for result, operand in zip(results, operands, strict=False)]


def _linear_change(kept: Sequence[Any], changes: Sequence[Any], with_final_states: bool) -> tuple[Tensor, Tensor]:
    """How the output before its activation and the final states follow changes of x, w, the bias and the states."""
    (x, w, _, states, *indices), (dx, dw, dbias, dstates) = kept[:6], changes[:4]
    y, final_states = _convolve(dx, w, dbias, dstates, *indices, "identity", with_final_states)
    return y + _convolve(x, dw, None, states, *indices, "identity", False)[0], final_states


def _times_slope(change: Tensor, kept: Sequence[Any], activation: str) -> Any:
    return times(change, CURVES[activation].slope, _convolve(*kept, "identity", False)[0])


def _refuse_activation(activation: str) -> None:
    if activation != "identity":
        raise NotImplementedError("this backward pass of causal_conv was recorded without create_graph=True")


def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "identity",
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Filters each channel along its steps, so that the filter's last tap meets the current step.

    Args:
        x: (batch, channels, steps) or, with `cu_seqlens`, (channels, steps).
        w: (channels, taps). It and the bias may have another dtype than `x`.
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        initial_states: (sequences, channels, taps - 1), the steps before each sequence, oldest first. None means zeros.
            They may have another dtype than `x`, which the final states then have too.
        return_final_states: Whether to return the last taps - 1 steps of each sequence too.
        seq_idx: (batch, steps), integers. A tap counts only where the id is the output's. A negative id gives zero.
            The initial states have the first step's id.
        cu_seqlens: (sequences + 1,), integers: where each packed sequence starts, then where the last ends.

    Returns:
        The output, shaped as `x`; with `return_final_states`, a pair of it and the final states.
    """
    check_choice("activation", activation, ACTIVATIONS)
    check_tensors({"x": x, "w": w}, bias=bias, initial_states=initial_states, seq_idx=seq_idx, cu_seqlens=cu_seqlens)
    packed = cu_seqlens is not None and x.ndim == 2
    options = (seq_idx, cu_seqlens, activation, bool(return_final_states))
    y, final_states = _convolve(x[None] if packed else x, w, bias, initial_states, *options)
    y = y.squeeze(0) if packed else y
    return (y, final_states) if return_final_states else y
