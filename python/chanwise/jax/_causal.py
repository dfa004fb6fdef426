"""Causal convolution. Kernels compute the result and its gradient. Other derivatives come from the formula, in XLA."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.causal import check_dilation
from chanwise._options.choices import check_choice
from chanwise.jax._activations import activate
from chanwise.jax._arguments import floating, optional
from chanwise.jax._operation import Arrays, Operation, Types
from chanwise.jax._primitive import apply

_RESULTS = ("output", "final_states")


@overload
def causal_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: Activation = ...,
    dilation: int = ...,
    input_gate: ArrayLike | None = ...,
    output_gate: ArrayLike | None = ...,
    residual: ArrayLike | None = ...,
    initial_states: ArrayLike | None = ...,
    return_final_states: Literal[False] = ...,
    seq_idx: ArrayLike | None = ...,
) -> jax.Array: ...


@overload
def causal_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: Activation = ...,
    dilation: int = ...,
    input_gate: ArrayLike | None = ...,
    output_gate: ArrayLike | None = ...,
    residual: ArrayLike | None = ...,
    initial_states: ArrayLike | None = ...,
    return_final_states: Literal[True],
    seq_idx: None = ...,
) -> tuple[jax.Array, jax.Array]: ...


def causal_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = "identity",
    dilation: int = 1,
    input_gate: ArrayLike | None = None,
    output_gate: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    initial_states: ArrayLike | None = None,
    return_final_states: bool = False,
    seq_idx: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Filters each channel along its steps, so that the filter's last tap meets the current step.

    Args:
        x: (batch, steps, channels).
        w: (taps, channels). It and the bias may have another dtype than `x`.
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter. States hold that product. It has the shape and dtype of `x`, and
            so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last. If it is `x` itself, that is read only once.
        initial_states: (batch, history, channels), the steps before `x`, oldest first. None means zeros.
            They may have another dtype than `x`, which the final states then have too.
        return_final_states: Whether to return the history that follows `x` too.
        seq_idx: (batch, steps), integers. A tap counts only where the id is the output's. A negative id gives zero.
            The initial states have the first step's id.

    Returns:
        The output, shaped as `x`; with `return_final_states`, a pair of it and the final states.
    """
    if seq_idx is not None and return_final_states:
        raise ValueError("seq_idx does not go with return_final_states")
    adds_input, dilation = residual is x, check_dilation(dilation)
    operands = _filtering(x, w, activation) | optional(bias=bias, initial_states=initial_states, seq_idx=seq_idx)
    operands |= optional(input_gate=input_gate, output_gate=output_gate, residual=None if adds_input else residual)
    x, history = operands["input"], (len(operands["weight"]) - 1) * dilation
    states = jax.ShapeDtypeStruct((x.shape[0], history, x.shape[2]), operands.get("initial_states", x).dtype)
    types = {"output": x, "final_states": states} if return_final_states else {"output": x}
    fields = ("", "causal"), ("activation", activation), ("dilation", dilation), ("adds_input", adds_input)
    results = apply(_Forward(fields), operands, types)
    return (results["output"], results["final_states"]) if return_final_states else results["output"]


def causal_conv_update(
    x: ArrayLike,
    state: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = "identity",
    dilation: int = 1,
    input_gate: ArrayLike | None = None,
    output_gate: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    cache_seqlens: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Decoding: filters new steps, whose history is in `state`, and records them. It has no gradient.

    Args:
        x: (batch, channels), or (batch, steps, channels).
        state: (batch, slots, channels), with at least the filter's history: the last steps, oldest first. It may
            have another dtype than `x`.
        w: (taps, channels).
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter, and the state records that product. It has the shape and dtype of
            `x`, and so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last.
        cache_seqlens: (batch,), integers. Makes the state a ring, with step t in slot (cache_seqlens + t) mod slots.
        state_indices: (batch,), distinct integers: the rows to use of a larger state. One outside it gives zero.

    Returns:
        The output, shaped as `x`, and the new state. That takes the memory of the old one if nothing else needs it.
    """
    x, state = floating("x", x), floating("state", state)
    operands = _filtering(x[:, None] if x.ndim == 2 else x, w, activation)
    operands |= optional(bias=bias, state=state, cache_seqlens=cache_seqlens, state_indices=state_indices)
    for name, signal in optional(input_gate=input_gate, output_gate=output_gate, residual=residual).items():
        operands[name] = signal[:, None] if x.ndim == signal.ndim == 2 else signal
    fields = ("", "causal_update"), ("activation", activation), ("dilation", check_dilation(dilation))
    operation = _Update(fields, state_indices is not None)
    results = apply(operation, operands, {"output": operands["input"], "state": state})
    return results["output"].reshape(x.shape), results["state"]


def _filtering(x: Any, w: Any, activation: str) -> Arrays:
    """Checks what the two functions share."""
    check_choice("activation", activation, ACTIVATIONS)
    x, w = floating("x", x), floating("w", w)
    if x.ndim != 3:
        raise ValueError(f"x must be (batch, steps, channels), but has shape {x.shape}")
    if w.ndim != 2 or w.shape[0] < 1 or w.shape[1] != x.shape[2]:
        raise ValueError(f"w must be (at least 1 tap, {x.shape[2]} channels), but has shape {w.shape}")
    return {"input": x, "weight": w}


def _formula(options: dict[str, Any], operands: Arrays) -> Arrays:
    x, w, dilation = operands["input"], operands["weight"], options["dilation"]
    steps, history = x.shape[1], (len(w) - 1) * dilation
    states = operands.get("initial_states", jnp.zeros((len(x), history, x.shape[2]), x.dtype))
    wide = jnp.promote_types(x.dtype, jnp.float32)
    signal = jnp.concatenate([states.astype(wide), x.astype(wide) * operands.get("input_gate", 1)], axis=1)
    starts = range(0, history + 1, dilation)
    windows = [signal[:, start : start + steps] for start in starts]
    if (ids := operands.get("seq_idx")) is not None:
        earlier = jnp.concatenate([ids[:, :1]] * history + [ids], axis=1)
        counts = [(earlier[:, start : start + steps] == ids)[..., None] for start in starts]
        windows = [jnp.where(mask, window, 0) for mask, window in zip(counts, windows, strict=True)]
    v = functools.reduce(jnp.add, [window * w[tap, None, None].astype(wide) for tap, window in enumerate(windows)])
    if "bias" in operands:
        v += operands["bias"][None, None].astype(wide)
    y = activate(options["activation"], v)
    if ids is not None:
        y = jnp.where(ids[..., None] < 0, 0, y)
    y = y * operands.get("output_gate", 1) + operands.get("residual", 0) + (x if options["adds_input"] else 0)
    return {"output": y.astype(x.dtype), "final_states": signal[:, steps:].astype(states.dtype)}


def _jvp_of(function: Any, operands: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of a function from arrays to arrays, when only some operands change."""
    moving = {name: operands[name] for name in tangents}
    changes: Arrays = jax.jvp(lambda values: function(operands | values), (moving,), (tangents,))[1]
    return changes


class _Filtering(Operation):
    def order(self, name: str, rank: int) -> Sequence[int]:
        return (1, 0) if name.endswith("weight") else super().order(name, rank)


class _Forward(_Filtering):
    def operand(self, name: str) -> str:
        return name.removeprefix("tangent_")

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        named = {f"tangent_{name}": tangent for name, tangent in tangents.items()}
        return apply(_Tangent(self.fields), operands | named, results)


class _Tangent(_Forward):
    """The tangents of the results, as one operation, so that its transpose is one backward pass."""

    def run(self, operands: Arrays, results: Types) -> Arrays:
        return self._formula(operands)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return _jvp_of(self._formula, operands, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        primals = {name: array for name, array in known.items() if name == self.operand(name) and name != "residual"}
        types = {f"grad_{name}": array for name, array in primals.items() if name != "seq_idx"}
        gradients = apply(_Backward(self.fields), primals | cotangents, types)
        gradients["grad_residual"] = cotangents["output"]
        return {name: gradients[name.replace("tangent_", "grad_")] for name in unknown}

    def _formula(self, operands: Arrays) -> Arrays:
        tangents = {self.operand(name): operands[name] for name in operands if name != self.operand(name)}
        return _jvp_of(functools.partial(_formula, dict(self.fields)), operands, tangents)


class _Backward(_Forward):
    """It reads the gradients of the results under their names."""

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        def gradients(arrays: Arrays) -> Arrays:
            cotangents = {name: arrays[name] for name in _RESULTS if name in arrays}

            def forward(values: Arrays) -> Arrays:
                everything = _formula(dict(self.fields), arrays | values)
                return {name: everything[name] for name in cotangents}

            pull_back = jax.vjp(forward, {name: arrays[name] for name in arrays if f"grad_{name}" in results})[1]
            return {f"grad_{name}": gradient for name, gradient in pull_back(cotangents)[0].items()}

        return _jvp_of(gradients, operands, tangents)


@dataclasses.dataclass(frozen=True)
class _Update(_Filtering):
    indexed: bool  # Any row may then use any of the state's, so the batch does not divide.

    def axis(self, name: str, kind: str) -> int | None:
        return None if self.indexed and kind == "batch" else super().axis(name, kind)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("causal_conv_update has no derivative; causal_conv with initial_states has")
