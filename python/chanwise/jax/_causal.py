"""Causal convolution. Kernels compute the result and its gradient. Other derivatives come from the formula, in XLA."""

import dataclasses
import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise._activations import ACTIVATIONS, Activation
from chanwise._choices import check_choice
from chanwise._words import line_of
from chanwise.jax._activations import activate
from chanwise.jax._arguments import array_of, channels_first, floating, matching
from chanwise.jax._operation import Arrays, Operation, Role, Types
from chanwise.jax._primitive import apply

_FILTERING = {
    "input": Role(0, batch=0, channel=2),
    "weight": Role(1, channel=1),
    "output": Role(2, batch=0, channel=2),
    "bias": Role(3, channel=0),
}
_CONVOLUTION = _FILTERING | {
    "initial_states": Role(4, batch=0, channel=2),
    "final_states": Role(5, batch=0, channel=2),
    "seq_idx": Role(6, batch=0),
    "grad_input": Role(8, batch=0, channel=2),
    "grad_weight": Role(9, channel=1),
    "grad_bias": Role(10, channel=0),
    "grad_initial_states": Role(11, batch=0, channel=2),
}
_UPDATE = _FILTERING | {
    "state": Role(4, batch=0, channel=2),
    "cache_seqlens": Role(5, batch=0),
    "state_indices": Role(6, batch=0),
}
_RESULTS = ("output", "final_states")


@overload
def causal_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    activation: Activation = ...,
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
        initial_states: (batch, taps - 1, channels), the steps before `x`, oldest first. None means zeros.
            They may have another dtype than `x`, which the final states then have too.
        return_final_states: Whether to return the last taps - 1 steps too.
        seq_idx: (batch, steps), integers. A tap counts only where the id is the output's. A negative id gives zero.
            The initial states have the first step's id.

    Returns:
        The output, shaped as `x`; with `return_final_states`, a pair of it and the final states.
    """
    if seq_idx is not None and return_final_states:
        raise ValueError("seq_idx does not go with return_final_states")
    x, w, bias = _filtering(x, w, bias, activation)
    state_dtype = x.dtype if initial_states is None else floating("initial_states", initial_states).dtype
    states = jax.ShapeDtypeStruct((x.shape[0], w.shape[0] - 1, x.shape[2]), state_dtype)
    operands = {
        "input": x,
        "weight": w,
        "bias": bias,
        "initial_states": matching("initial_states", initial_states, state_dtype, states.shape),
        "seq_idx": _indices("seq_idx", seq_idx, x.shape[:2]),
    }
    types = {"output": x, "final_states": states} if return_final_states else {"output": x}
    results = apply(_Forward(activation), operands, types)
    return (results["output"], results["final_states"]) if return_final_states else results["output"]


def causal_conv_update(
    x: ArrayLike,
    state: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = "identity",
    cache_seqlens: ArrayLike | None = None,
    state_indices: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Decoding: filters new steps, whose history is in `state`, and records them. It has no gradient.

    Args:
        x: (batch, channels), or (batch, steps, channels).
        state: (batch, slots, channels), with at least taps - 1 slots: the last steps, oldest first. It may have
            another dtype than `x`.
        w: (taps, channels).
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        cache_seqlens: (batch,), integers. Makes the state a ring, with step t in slot (cache_seqlens + t) mod slots.
        state_indices: (batch,), distinct integers: the rows to use of a larger state. One outside it gives zero.

    Returns:
        The output, shaped as `x`, and the new state. That takes the memory of the old one if nothing else needs it.
    """
    x, state = floating("x", x), floating("state", state)
    steps, w, bias = _filtering(x[:, None] if x.ndim == 2 else x, w, bias, activation)
    if state.ndim != 3 or state.shape[1] < len(w) - 1:
        raise ValueError(f"state must be (rows, at least {len(w) - 1} slots, channels), but has shape {state.shape}")
    rows = len(x) if state_indices is None else len(state)
    operands = {
        "input": steps,
        "weight": w,
        "bias": bias,
        "state": matching("state", state, state.dtype, (rows, state.shape[1], x.shape[-1])),
        "cache_seqlens": _indices("cache_seqlens", cache_seqlens, x.shape[:1]),
        "state_indices": _indices("state_indices", state_indices, x.shape[:1]),
    }
    results = apply(_Update(activation, state_indices is not None), operands, {"output": steps, "state": state})
    return results["output"].reshape(x.shape), results["state"]


def _filtering(x: Any, w: Any, bias: Any, activation: str) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Checks what the two functions share."""
    check_choice("activation", activation, ACTIVATIONS)
    x, w = floating("x", x), floating("w", w)
    if x.ndim != 3:
        raise ValueError(f"x must be (batch, steps, channels), but has shape {x.shape}")
    if w.ndim != 2 or w.shape[0] < 1 or w.shape[1] != x.shape[2]:
        raise ValueError(f"w must be (at least 1 tap, {x.shape[2]} channels), but has shape {w.shape}")
    return x, w, matching("bias", bias, w.dtype, w.shape[1:])


def _indices(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array | None:
    is_int64 = value is not None and array_of(name, value).dtype == jnp.int64
    return matching(name, value, jnp.int64 if is_int64 else jnp.int32, shape)


def _filtering_words(operator: str, operands: Types, activation: str) -> dict[str, object]:
    x, w = operands["input"], operands["weight"]
    indices = [name for name in ("seq_idx", "cache_seqlens", "state_indices") if name in operands]
    return {
        "": operator,
        "input": channels_first(x.shape),
        "filter": w.shape[0],
        "bias": "bias" in operands,
        "activation": activation,
        "dtype": x.dtype,
        "weight.dtype": w.dtype,
        "state.dtype": operands.get("state", operands.get("initial_states", x)).dtype,
        **{f"{name}.dtype": operands[name].dtype for name in indices},
        "layout": "last",
        "weight.strides": (1, w.shape[1]),
    }


def _formula(activation: str, operands: Arrays) -> Arrays:
    x, w = operands["input"], operands["weight"]
    steps, history = x.shape[1], len(w) - 1
    states = operands.get("initial_states", jnp.zeros((len(x), history, x.shape[2]), x.dtype))
    wide = jnp.promote_types(x.dtype, jnp.float32)
    signal = jnp.concatenate([states.astype(wide), x.astype(wide)], axis=1)
    windows = [signal[:, tap : tap + steps] for tap in range(len(w))]
    if (ids := operands.get("seq_idx")) is not None:
        earlier = jnp.concatenate([ids[:, :1]] * history + [ids], axis=1)
        counts = [(earlier[:, tap : tap + steps] == ids)[..., None] for tap in range(len(w))]
        windows = [jnp.where(mask, window, 0) for mask, window in zip(counts, windows, strict=True)]
    v = functools.reduce(jnp.add, [window * w[tap, None, None].astype(wide) for tap, window in enumerate(windows)])
    if "bias" in operands:
        v += operands["bias"][None, None].astype(wide)
    y = activate(activation, v)
    if ids is not None:
        y = jnp.where(ids[..., None] < 0, 0, y)
    return {"output": y.astype(x.dtype), "final_states": signal[:, steps:].astype(states.dtype)}


def _jvp_of(function: Any, operands: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of a function from arrays to arrays, when only some operands change."""
    moving = {name: operands[name] for name in tangents}
    changes: Arrays = jax.jvp(lambda values: function(operands | values), (moving,), (tangents,))[1]
    return changes


@dataclasses.dataclass(frozen=True)
class _Forward(Operation):
    activation: str

    def role(self, name: str) -> Role:
        return _CONVOLUTION[name.removeprefix("tangent_")]

    def line(self, operands: Types, results: Types) -> str:
        names = {*operands, *results}
        words = _filtering_words("causal", operands, self.activation)
        words |= {key: key in names for key in ("initial_states", "final_states", "seq_idx", "grad_initial_states")}
        if "grad_weight" in results:
            words |= {"pass": "backward", "grad_weight.strides": words["weight.strides"]}
        return line_of(words)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        named = {f"tangent_{name}": tangent for name, tangent in tangents.items()}
        return apply(_Tangent(self.activation), operands | named, results)


class _Tangent(_Forward):
    """The tangents of the results, as one operation, so that its transpose is one backward pass."""

    def run(self, operands: Arrays, results: Types) -> Arrays:
        return self._formula(operands)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return _jvp_of(self._formula, operands, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        primals = {name: array for name, array in known.items() if name in _CONVOLUTION}
        types = {f"grad_{name}": array for name, array in primals.items() if name != "seq_idx"}
        gradients = apply(_Backward(self.activation), primals | cotangents, types)
        return {name: gradients[name.replace("tangent_", "grad_")] for name in unknown}

    def _formula(self, operands: Arrays) -> Arrays:
        tangents = {name.removeprefix("tangent_"): operands[name] for name in operands if name not in _CONVOLUTION}
        return _jvp_of(functools.partial(_formula, self.activation), operands, tangents)


class _Backward(_Forward):
    """It reads the gradients of the results under their names."""

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        def gradients(arrays: Arrays) -> Arrays:
            cotangents = {name: arrays[name] for name in _RESULTS if name in arrays}

            def forward(values: Arrays) -> Arrays:
                everything = _formula(self.activation, arrays | values)
                return {name: everything[name] for name in cotangents}

            pull_back = jax.vjp(forward, {name: arrays[name] for name in arrays if f"grad_{name}" in results})[1]
            return {f"grad_{name}": gradient for name, gradient in pull_back(cotangents)[0].items()}

        return _jvp_of(gradients, operands, tangents)


@dataclasses.dataclass(frozen=True)
class _Update(Operation):
    activation: str
    indexed: bool  # Any row may then use any of the state's, so the batch does not divide.

    def role(self, name: str) -> Role:
        return _UPDATE[name]._replace(batch=None) if self.indexed else _UPDATE[name]

    def line(self, operands: Types, results: Types) -> str:
        rows, slots, _ = operands["state"].shape
        words = {"slots": slots, "cache_seqlens": "cache_seqlens" in operands, "rows": rows if self.indexed else None}
        return line_of(_filtering_words("causal_update", operands, self.activation) | words)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("causal_conv_update has no derivative; causal_conv with initial_states has")
