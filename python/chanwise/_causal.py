"""Causal convolution, its gradients and its decoding step, on the arrays of any library."""

import math
from collections.abc import Sequence
from typing import Any

from chanwise import _core
from chanwise._activations import ACTIVATIONS, Activation
from chanwise._call import Array, Call, Result
from chanwise._choices import check_choice


def causal_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    initial_states: Array | None = None,
    return_final_states: bool = False,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    out: Any = None,
    algorithm: str | None = None,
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
        out: What to write the result to: an array or, with `return_final_states`, a pair. It must share no memory
            with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        The output, shaped and laid out as `x`; with `return_final_states`, a pair of it and the final states.
    """
    call = Call("x", x)
    inputs = _Inputs(call, w, bias, initial_states, seq_idx, cu_seqlens, activation)
    layouts = [inputs.like_x, *([inputs.like_states] if return_final_states else [])]
    (y, *final), (output, *final_states) = call.results(out, layouts)
    inputs.run(output, final_states[0] if final else None, None, algorithm)
    return (y, *final) if final else y


def causal_conv_grad(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    initial_states: Array | None = None,
    dfinal_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradients of `causal_conv`, given those of its output, `dy`, and of its final states, if any.

    Returns:
        The gradients of `x`, `w`, `bias` and `initial_states`, with None for an absent one. So has `out`.
    """
    call = Call("x", x)
    inputs = _Inputs(call, w, bias, initial_states, seq_idx, cu_seqlens, activation)
    output, final_states = call.read("dy", dy), call.read_optional("dfinal_states", dfinal_states)
    if output.view.shape != call.first.view.shape:
        raise ValueError(f"dy must have the shape of x, {call.first.view.shape}, but has {output.view.shape}")
    layouts = [
        inputs.like_x,
        Result(inputs.weight.view.shape, dtype_of=w),
        None if bias is None else Result(inputs.weight.view.shape[:1], dtype_of=w),
        None if initial_states is None else inputs.like_states,
    ]
    (dx, dw, dbias, dinitial_states), gradients = call.results(out, layouts)
    inputs.run(output, final_states, gradients, algorithm)
    return dx, dw, dbias, dinitial_states


def causal_conv_update(
    x: Array,
    state: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    cache_seqlens: Array | None = None,
    state_indices: Array | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Decoding: filters new steps whose history is in `state`, and records them there.

    Args:
        x: (batch, channels), or (batch, channels, steps). The result has its shape.
        state: (batch, channels, slots) with at least taps - 1 slots, oldest first. It is changed in place, and may have
            another dtype than `x`.
        w: (channels, taps).
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        cache_seqlens: (batch,), integers. Makes the state a ring, whose next slot is this value modulo its length.
        state_indices: (batch,), distinct integers. Each row's place in a larger state. One outside it gives zero.
        out: An array to write the result to.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.
    """
    call = Call("x", x)
    weight, offset = call.read("w", w), call.read_optional("bias", bias)
    indices = call.read_optional("cache_seqlens", cache_seqlens), call.read_optional("state_indices", state_indices)
    (y,), (output,) = call.results(out, [Result(call.first.view.shape, image=True)])
    operands = call.first, weight, output, offset, call.write("state", state), *indices
    views = _views(operands, 2 if len(call.first.view.shape) == 2 else None, (0, 2))
    problem = _core.CausalUpdate(*views, _core.Activation[check_choice("activation", activation, ACTIVATIONS)])
    call.run(problem, operands, algorithm)
    return y  # type: ignore[no-any-return]


class _Inputs:
    """What the forward and the backward pass both read."""

    def __init__(
        self, call: Call, w: Any, bias: Any, initial_states: Any, seq_idx: Any, cu_seqlens: Any, activation: str
    ) -> None:
        self._call = call
        self.weight = call.read("w", w)
        self._before = call.read_optional("bias", bias), call.read_optional("initial_states", initial_states)
        self._indices = call.read_optional("seq_idx", seq_idx), call.read_optional("cu_seqlens", cu_seqlens)
        self._activation = _core.Activation[check_choice("activation", activation, ACTIVATIONS)]

        shape, filters, bounds = call.first.view.shape, self.weight.view.shape, self._indices[1]
        self._batch_axis = 0 if bounds is not None and len(shape) == 2 else None
        if (len(shape) != 3 and self._batch_axis is None) or len(filters) != 2 or filters[1] < 1:
            raise ValueError(f"x {shape} must be (batch, channels, steps), and w {filters} (channels, taps)")
        sequences = shape[0] if bounds is None else max(math.prod(bounds.view.shape) - 1, 0)
        packed = self._batch_axis is not None
        self.like_x = Result(shape, image=True, packed=packed)
        self.like_states = Result(
            (sequences, shape[-2], filters[1] - 1), image=True, dtype_of=initial_states, packed=packed
        )

    def run(
        self,
        output: _core.Array,
        final_states: _core.Array | None,
        gradients: Sequence[_core.Array | None] | None,
        algorithm: str | None,
    ) -> None:
        operands = self._call.first, self.weight, output, *self._before, final_states, *self._indices
        written = None if gradients is None else _core.CausalGradients(*_views(gradients, self._batch_axis, (0,)))
        problem = _core.Causal(*_views(operands, self._batch_axis, (0, 2)), written, self._activation)
        self._call.run(problem, (*operands, *(gradients or ())), algorithm)


def _views(arrays: Sequence[_core.Array | None], missing_axis: int | None, signals: Sequence[int]) -> list[Any]:
    """The arrays at the positions `signals` get the axis that the caller has left out."""
    views: list[Any] = [None if array is None else array.view for array in arrays]
    for position in signals if missing_axis is not None else ():
        views[position] = views[position].with_axis(missing_axis)
    return views
