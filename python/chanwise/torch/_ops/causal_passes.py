"""The two passes of causal convolution as PyTorch operators, and their derivatives.

The passes write into tensors that the caller made. `_causal_conv1d` and `_causal_conv1d_grad` wrap them as pure
operators, in which a result that was not asked for is empty. With `joined`, x is (batch, channels, 3, steps) and holds
the input's gate, the output's gate and the input, so that their gradients are one tensor too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chanwise._options.problem_line import roles_of
from chanwise.torch._ops.activations import CURVES, times
from chanwise.torch._ops.aot_inductor import replace_in_packages
from chanwise.torch._ops.operators import define, dispatch, library
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, is_transformed, register


class Operands(NamedTuple):
    """What both passes read."""

    x: Tensor
    w: Tensor
    bias: Any
    initial_states: Any
    seq_idx: Any
    cu_seqlens: Any
    input_gate: Any = None
    output_gate: Any = None


def _define_writer(schema: str, names: Sequence[str]) -> Any:
    def translate(recipe: Recipe, *arguments: Any) -> list[Buffer]:
        *tensors, activation, dilation, adds_input = arguments
        fields = {"": "causal", "activation": activation, "dilation": dilation, "adds_input": adds_input}
        recipe.run(fields, **dict(zip(names, tensors, strict=True)))
        return []

    operator = define(f"{schema}, str activation, int dilation, bool adds_input) -> ()", lambda *_: None, translate)
    library.impl(operator, torch.library.fallthrough_kernel, "Autograd")
    return operator


def _define_pure(schema: str, kernel: Callable[..., Any]) -> Any:
    operator = define(schema, kernel)
    library.impl(operator, kernel, "CPU")
    library.impl(operator, kernel, "CUDA")
    replace_in_packages(operator, kernel)
    return operator


_GATES = "Tensor? input_gate, Tensor? output_gate"
_OPERANDS = f"Tensor x, Tensor w, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens, {_GATES}"

write_output = _define_writer(
    "_causal_conv1d_into(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, "
    f"Tensor(b!)? final_states, Tensor? seq_idx, Tensor? cu_seqlens, {_GATES}, Tensor? residual",
    [name for name in roles_of("causal") if not name.startswith("grad_")],
)
write_gradients = _define_writer(
    "_causal_conv1d_grad_into(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, "
    "Tensor? dfinal_states, Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, Tensor(c!)? dbias, "
    f"Tensor(d!)? dinitial_states, {_GATES}, Tensor(e!)? dinput_gate, Tensor(f!)? doutput_gate",
    [name for name in roles_of("causal") if name != "residual"],
)


def _empty_states(operands: Operands, dilation: int, like: Tensor | None) -> Tensor:
    """With channels last, and the dtype of other states if there are any."""
    x, w, cu_seqlens = operands.x, operands.w, operands.cu_seqlens
    if x.ndim != 3 or w.ndim != 2 or w.shape[1] < 1:
        raise ValueError(
            f"x {tuple(x.shape)} must be (batch, channels, steps), and w {tuple(w.shape)} (channels, taps)"
        )
    sequences = x.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    channels, history = x.shape[1], (w.shape[1] - 1) * dilation
    # No view, since autograd would not let a decoding step overwrite that.
    strides, dtype = (channels * history, 1, channels), (x if like is None else like).dtype
    return x.new_empty_strided((sequences, channels, history), strides, dtype=dtype)


def _laid_out_like(x: Tensor, other: Tensor | None) -> Tensor | None:
    """A copy is far cheaper than reading two layouts at once."""
    if other is None or other.ndim != 3 or other.shape != x.shape:
        return other
    if any(other.stride(axis) == x.stride(axis) == 1 for axis in (1, 2)):
        return other
    return torch.empty_like(x, dtype=other.dtype).copy_(other)


def forward(
    operands: Operands,
    activation: str,
    with_final_states: bool,
    dilation: int = 1,
    adds_input: bool = False,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output and the final states, unknown to autograd."""
    x, w, bias, states, seq_idx, cu_seqlens, *gates = operands
    y = torch.empty_like(x)
    final_states = _empty_states(operands, dilation, states) if with_final_states else None
    signals = [_laid_out_like(x, signal) for signal in (*gates, residual)]
    options = activation, dilation, adds_input
    dispatch(write_output, x, w, y, bias, states, final_states, seq_idx, cu_seqlens, *signals, *options)
    return y, final_states


def backward(
    operands: Operands,
    dy: Tensor,
    dfinal_states: Tensor | None,
    activation: str,
    with_dinitial_states: bool,
    dilation: int = 1,
    adds_input: bool = False,
    out: Sequence[Tensor | None] = (None, None, None),
) -> tuple[Any, ...]:
    """The gradients of x, w, the bias, the initial states and the gates, unknown to autograd.

    Those of the gates and x go into `out`, where that has tensors.
    """
    x, w, bias, states, seq_idx, cu_seqlens, *gates = operands
    like = dfinal_states if states is None else states
    dstates = _empty_states(operands, dilation, like) if with_dinitial_states else None
    *dgates, dx = [
        torch.empty_like(x) if given is None and signal is not None else given
        for signal, given in zip((*gates, x), out, strict=True)
    ]
    gradients = dx, torch.empty_like(w), None if bias is None else torch.empty_like(bias), dstates
    change, *signals = [_laid_out_like(x, signal) for signal in (dy, *gates)]
    read = x, w, change, bias, states, dfinal_states, seq_idx, cu_seqlens
    dispatch(write_gradients, *read, *gradients, *signals, *dgates, activation, dilation, adds_input)
    return *gradients, *dgates


def operands_of(tensors: Sequence[Any], joined: bool) -> Operands:
    if not joined:
        return Operands(*tensors[:8])
    input_gate, output_gate, x = tensors[0].unbind(2)
    return Operands._make((x, *tensors[1:6], input_gate, output_gate))


def _pure_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    residual, activation, with_final_states, dilation, adds_input, joined = arguments[8:]
    operands = operands_of(arguments, joined)
    y, final_states = forward(operands, activation, with_final_states, dilation, adds_input, residual)
    return y, y.new_empty(0) if final_states is None else final_states


def _pure_backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, dfinal_states, activation, dilation, adds_input, joined = arguments[8:]
    operands, whole = operands_of(arguments, joined), torch.empty_like(arguments[0])
    out = whole.unbind(2) if joined else (None, None, whole)
    wanted = operands.initial_states is not None
    _, *others = backward(operands, dy, dfinal_states, activation, wanted, dilation, adds_input, out)
    others = [*others[:3], None, None] if joined else others
    return whole, *[whole.new_empty(0) if gradient is None else gradient for gradient in others]


class _Convolution(Rules):
    operator = _define_pure(
        f"_causal_conv1d({_OPERANDS}, Tensor? residual, str activation, bool with_final_states, int dilation, "
        "bool adds_input, bool joined) -> (Tensor, Tensor)",
        _pure_forward,
    )
    input_axes, output_axes = (1, 0, 0, 1, None, None, 1, 1, 1), (1, 1)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        ctx.has_residual, ctx.options = arguments[8] is not None, arguments[9:]
        return arguments[:8]

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        activation, with_final_states, *others = ctx.options
        dy, dfinal_states = gradients[0], gradients[1] if with_final_states else None
        # The fused pass has derivatives only where it is linear.
        of = _gradients_in_steps if torch.is_grad_enabled() or is_transformed() else differentiate
        dx, dw, dbias, dstates, *dgates = of(*kept, dy, dfinal_states, activation, *others)
        return *_where_given((dx, dw, dbias, dstates, None, None, *dgates), kept), dy if ctx.has_residual else None

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        activation, with_final_states, dilation, adds_input, joined = ctx.options
        operands, changes = operands_of(kept, joined), operands_of(tangents, joined)
        inner, signal = _inside_gates(operands), _times(changes.x, operands.input_gate)
        if operands.input_gate is not None:
            signal = signal + operands.x * changes.input_gate
        y, final_states = _linear_change(inner, (signal, *changes[1:]), with_final_states, dilation)
        y = _times(_times_slope(y, inner, activation, dilation), operands.output_gate)
        if operands.output_gate is not None:
            y = y + _filter(inner, dilation, activation)[0] * changes.output_gate
        y = y + tangents[8] if ctx.has_residual else y
        return y + changes.x if adds_input else y, final_states


class _Gradients(Rules):
    """With only a filter, the gradients are linear in (dy, dfinal_states) and, but for the bias's, the operands."""

    operator = _define_pure(
        f"_causal_conv1d_grad({_OPERANDS}, Tensor dy, Tensor? dfinal_states, str activation, int dilation, "
        "bool adds_input, bool joined) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
        _pure_backward,
    )
    input_axes, output_axes = (*_Convolution.input_axes, 1), (1, 0, 0, 1, 1, 1)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        dilation, (dy, dfinal_states) = _dilation_if_linear(ctx, kept), kept[8:]
        changes = _where_given(gradients[:4], kept)
        dx, dw, _, dstates = _where_given(_filter_gradients((*changes, *kept[4:6]), dy, None, dilation), kept)
        of_results = _linear_change(kept, changes, dfinal_states is not None, dilation)
        return dx, dw, None, dstates, None, None, None, None, *_where_given(of_results, kept[8:])

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        dilation = _dilation_if_linear(ctx, kept)
        dx, dw, dbias, dstates = _filter_gradients(kept, tangents[8], tangents[9], dilation)
        more = _filter_gradients((*tangents[:4], *kept[4:6]), kept[8], None, dilation)
        return dx + more[0], dw + more[1], dbias, dstates + more[3], dx.new_empty(0), dx.new_empty(0)


convolve = register(_Convolution)
differentiate = register(_Gradients)


def _filter(operands: Sequence[Any], dilation: int, activation: str = "identity", final_states: bool = False) -> Any:
    return convolve(*operands[:6], None, None, None, activation, final_states, dilation, False, False)


def _filter_gradients(operands: Sequence[Any], dy: Tensor, dfinal_states: Tensor | None, dilation: int) -> Any:
    return differentiate(*operands[:6], None, None, dy, dfinal_states, "identity", dilation, False, False)[:4]


def _gradients_in_steps(*arguments: Any) -> tuple[Any, ...]:
    """What `differentiate` gives, from operations that all have derivatives."""
    dy, dfinal_states, activation, dilation, adds_input, joined = arguments[8:]
    operands = operands_of(arguments, joined)
    inner = _inside_gates(operands)
    change = _times_slope(_times(dy, operands.output_gate), inner, activation, dilation)
    dsignal, *others = _filter_gradients(inner, change, dfinal_states, dilation)
    dx = _times(dsignal, operands.input_gate)
    dx = dx + dy if adds_input else dx
    dinput_gate = None if operands.input_gate is None else dsignal * operands.x
    doutput_gate = None if operands.output_gate is None else dy * _filter(inner, dilation, activation)[0]
    dgates: Any = dinput_gate, doutput_gate
    return (torch.stack([*dgates, dx], 2), *others, None, None) if joined else (dx, *others, *dgates)


def _inside_gates(operands: Operands) -> tuple[Any, ...]:
    return _times(operands.x, operands.input_gate), *operands[1:6]


def _times(signal: Tensor, gate: Tensor | None) -> Tensor:
    return signal if gate is None else signal * gate


def _where_given(results: Sequence[Tensor | None], operands: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if operand is None else result for result, operand in zip(results, operands, strict=False)]


def _linear_change(kept: Sequence[Any], changes: Sequence[Any], with_final_states: bool, dilation: int) -> Any:
    """How the output before its activation and the final states follow changes of x, w, the bias and the states."""
    (x, w, _, states, *indices), (dx, dw, dbias, dstates) = kept[:6], changes[:4]
    y, final_states = _filter((dx, w, dbias, dstates, *indices), dilation, final_states=with_final_states)
    return y + _filter((x, dw, None, states, *indices), dilation)[0], final_states


def _times_slope(change: Tensor, kept: Sequence[Any], activation: str, dilation: int) -> Any:
    return change if activation == "identity" else times(change, CURVES[activation].slope, _filter(kept, dilation)[0])


def _dilation_if_linear(ctx: Any, kept: Sequence[Any]) -> int:
    activation, dilation, adds_input, joined = ctx.options
    if activation != "identity" or adds_input or joined or kept[6] is not None or kept[7] is not None:
        raise NotImplementedError("this backward pass of causal_conv was recorded without create_graph=True")
    return int(dilation)
