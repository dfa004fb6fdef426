"""Causal convolution, its gradients and its decoding step, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any

from chanwise._arrays.call import Array, Call, Groups, Regrouped, Result
from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.causal import check_dilation
from chanwise._options.choices import check_choice
from chanwise._options.problem_line import Fields


def causal_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    dilation: int = 1,
    input_gate: Array | None = None,
    output_gate: Array | None = None,
    residual: Array | None = None,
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
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter. States hold that product. It has the shape and dtype of `x`, and
            so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last. If it is `x` itself, that is read only once.
        initial_states: (sequences, channels, history), the steps before each sequence, oldest first. None means zeros.
            They may have another dtype than `x`, which the final states then have too.
        return_final_states: Whether to return the history that follows each sequence too.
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
    fields, operands, groups = _convolution(call, w, bias, initial_states, seq_idx, cu_seqlens, activation, dilation)
    fields["adds_input"] = residual is x
    added = None if residual is x else residual
    operands |= _signals(call, groups, operands, input_gate=input_gate, output_gate=output_gate, residual=added)
    results = [Result("output", call.channels_last, groups=groups)]
    if return_final_states:
        fields["final_states"] = True
        results.append(Result("final_states", call.channels_last))
    y, *final = call.run(fields, operands, results, out, algorithm)
    return (y, *final) if final else y


def causal_conv_grad(
    dy: Array,
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    dilation: int = 1,
    input_gate: Array | None = None,
    output_gate: Array | None = None,
    residual: Array | None = None,
    initial_states: Array | None = None,
    dfinal_states: Array | None = None,
    seq_idx: Array | None = None,
    cu_seqlens: Array | None = None,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Any, ...]:
    """The gradients of `causal_conv`, given those of its output, `dy`, and of its final states, if any.

    Returns:
        The gradients of `x`, `w`, `bias` and `initial_states`, with None for an absent one. If there is a gate, those
        of `input_gate` and `output_gate` follow. So has `out`. The gradient of `residual` is `dy`, and is part of that
        of `x` if `residual` is `x` itself.
    """
    call = Call("x", x)
    fields, operands, groups = _convolution(call, w, bias, initial_states, seq_idx, cu_seqlens, activation, dilation)
    gates = {"input_gate": input_gate, "output_gate": output_gate}
    operands["output"] = _signal(call, groups, operands, "dy", dy)
    operands |= _signals(call, groups, operands, **gates)
    operands["final_states"] = call.read_optional("dfinal_states", dfinal_states)
    fields |= {"pass": "backward", "grad_initial_states": initial_states is not None, "adds_input": residual is x}
    results = [
        Result("grad_input", call.channels_last, groups=groups),
        Result("grad_weight"),
        None if bias is None else Result("grad_bias"),
        None if initial_states is None else Result("grad_initial_states", call.channels_last),
    ]
    if input_gate is not None or output_gate is not None:
        results += [
            None if gate is None else Result(f"grad_{name}", call.channels_last, groups=groups)
            for name, gate in gates.items()
        ]
    return tuple(call.run(fields, operands, results, out, algorithm))


def causal_conv_update(
    x: Array,
    state: Array,
    w: Array,
    bias: Array | None = None,
    *,
    activation: Activation = "identity",
    dilation: int = 1,
    input_gate: Array | None = None,
    output_gate: Array | None = None,
    residual: Array | None = None,
    cache_seqlens: Array | None = None,
    state_indices: Array | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Decoding: filters new steps whose history is in `state`, and records them there.

    Args:
        x: (batch, channels), or (batch, channels, steps). The result has its shape.
        state: (batch, channels, slots) with at least the filter's history, oldest first. It is changed in place, and
            may have another dtype than `x`.
        w: (channels, taps).
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter, and the state records that product. It has the shape and dtype of
            `x`, and so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last.
        cache_seqlens: (batch,), integers. Makes the state a ring, whose next slot is this value modulo its length.
        state_indices: (batch,), distinct integers. Each row's place in a larger state. One outside it gives zero.
        out: An array to write the result to.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.
    """
    call = Call("x", x)
    groups = ((0,), (1,)) if len(call.first.view.shape) == 2 else None  # a single step
    operands: dict[str, Any] = {
        "input": Regrouped.of(call.first, groups, (*call.first.view.shape, 1)),
        "weight": call.read("w", w),
        "bias": call.read_optional("bias", bias),
        "cache_seqlens": call.read_optional("cache_seqlens", cache_seqlens),
        "state_indices": call.read_optional("state_indices", state_indices),
        "state": call.write("state", state),
    }
    operands |= _signals(call, groups, operands, input_gate=input_gate, output_gate=output_gate, residual=residual)
    fields = _fields("causal_update", activation, dilation)
    (y,) = call.run(fields, operands, [Result("output", call.channels_last, groups=groups)], out, algorithm)
    return y  # type: ignore[no-any-return]


def _convolution(
    call: Call, w: Any, bias: Any, initial_states: Any, seq_idx: Any, cu_seqlens: Any, activation: str, dilation: int
) -> tuple[Fields, dict[str, Any], Groups | None]:
    """What both passes read, and the axes of the signals: packed sequences may come without a batch axis."""
    groups = ((1,), (2,)) if cu_seqlens is not None and len(call.first.view.shape) == 2 else None
    input = Regrouped.of(call.first, groups, (1, *call.first.view.shape))
    call.channels_last = input.view.has_channels_last
    optional = {"bias": bias, "initial_states": initial_states, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
    operands = {"input": input, "weight": call.read("w", w)} | {
        name: call.read_optional(name, array) for name, array in optional.items()
    }
    return _fields("causal", activation, dilation), operands, groups


def _fields(operator: str, activation: str, dilation: int) -> Fields:
    return {
        "": operator,
        "activation": check_choice("activation", activation, ACTIVATIONS),
        "dilation": check_dilation(dilation),
    }


def _signal(call: Call, groups: Groups | None, operands: dict[str, Any], name: str, array: Any) -> Regrouped:
    """An array that has the shape of x."""
    signal = call.read(name, array)
    if signal.view.shape != call.first.view.shape:
        raise ValueError(f"{name} must have the shape of x, {call.first.view.shape}, but has {signal.view.shape}")
    return Regrouped.of(signal, groups, operands["input"].view.shape)


def _signals(call: Call, groups: Groups | None, operands: dict[str, Any], **arrays: Any) -> dict[str, Regrouped]:
    return {name: _signal(call, groups, operands, name, array) for name, array in arrays.items() if array is not None}
