"""A depthwise convolution between two batch norms or gates: one call where that gains, and otherwise three.

With a norm, the one call cannot be sharded by its batch. Nor can a norm in training, so that loses nothing.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.batch_norm import prefixed
from chanwise._options.choices import check_choice
from chanwise._options.depthwise_block import (
    MOST_TAPS_BEFORE_GATE,
    SIDES,
    Gate,
    Norm,
    block_fields,
    check_gates,
    norms_of,
)
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.problem_line import Fields
from chanwise.jax._activations import activate
from chanwise.jax._arguments import floating, optional
from chanwise.jax._batch_norm import batch_norm, normalised, table_for
from chanwise.jax._depthwise import DepthwisePass, depthwise_conv, filters_view, shared_fields
from chanwise.jax._formula import WithFormula
from chanwise.jax._gate import glu
from chanwise.jax._operation import Arrays, Types, split_is_allowed
from chanwise.jax._primitive import apply

_RUNNING = "running_mean", "running_var"
_SAVED = "convolved", "before_moments", "after_moments"
_VECTORS = "bias", "before_weight", "before_bias", "after_weight", "after_bias"


def depthwise_block(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding | Literal["SAME", "VALID"] = 0,
    dilation: PerAxis = 1,
    *,
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    gate_before: Gate | None = None,
    after: Sequence[Any] | None = None,
    activation: Activation = "identity",
    gate: Gate | None = None,
) -> tuple[jax.Array, Any, Any]:
    """`chanwise.depthwise_block`, with the shapes of `depthwise_conv`.

    Returns the result, and for each norm a pair of its new running mean and variance, or None if it is absent.
    """
    norms = norms_of(before, after)
    check_gates(gate_before, before, gate, after)
    check_choice("activation_before", activation_before, ACTIVATIONS)
    check_choice("activation", activation, ACTIVATIONS)
    x, w = floating("x", x), floating("w", w)
    if gate_before is not None:
        x, activation_before = glu(x, activation_before, gate_before == "first"), "identity"
    form = shared_fields(x, w, stride, padding, dilation, "correlation", "zeros", False, 0)
    activations = dict(zip(SIDES, (activation_before, activation), strict=True))
    operands = {"input": x, "weight": w, **optional(bias=bias)}
    is_gated = gate is not None and not norms and activation_before == "identity" and _gate_gains(operands, form)
    if is_gated or (gate is None and _is_one_call(operands, norms, activations)):
        fields = block_fields(norms, (activation_before, activation), (None, gate), 1, 0, 1)
        fields |= {key: value for key, value in form if key in fields and key}
        return _in_one_call(_Block(tuple(fields.items()), form, allow_split=split_is_allowed()), operands, norms)

    def normed(y: jax.Array, side: str, name: Activation) -> tuple[jax.Array, Any]:
        if side not in norms:
            return activate(name, y), None
        y, mean, variance = batch_norm(y, *norms[side], activation=name)
        return y, (mean, variance)

    y, first = normed(x, "before", activation_before)
    y = depthwise_conv(y, w, bias, stride=stride, padding=padding, dilation=dilation)
    y, second = normed(y, "after", activation) if gate is None else (glu(y, activation, gate == "first"), None)
    return y, first, second


def _is_plain(operands: Arrays) -> bool:
    return operands["weight"].shape[-1] == 1 and ("bias" not in operands or operands["bias"].ndim == 1)


def _has_stages() -> bool:
    """Whether the kernels can take a gate on the way."""
    return jax.default_backend() == "gpu"


def _gate_gains(operands: Arrays, form: tuple[tuple[str, Any], ...]) -> bool:
    """Where no kernel gives all gradients, it is faster to keep what the gate reads than to compute it again."""
    x, w, fields = operands["input"], operands["weight"], dict(form)
    is_short = (
        max(w.shape[:-2]) <= MOST_TAPS_BEFORE_GATE
        and np.all(np.equal(fields["stride"], 1))
        and np.all(np.equal(fields["dilation"], 1))
    )
    return bool(_has_stages() and _is_plain(operands) and x.ndim == 4 and x.dtype != np.float64 and is_short)


def _is_one_call(operands: Arrays, norms: dict[str, Norm], activations: dict[str, Activation]) -> bool:
    sides = (norms[side].training if side in norms else activations[side] == "identity" for side in SIDES)
    return bool(norms) and _is_plain(operands) and all(sides)


def _in_one_call(block: "_Block", operands: Arrays, norms: dict[str, Norm]) -> tuple[jax.Array, Any, Any]:
    results: dict[str, Any] = {"output": (block if block.is_gated else DepthwisePass(block.form)).output(operands)}
    if "after" in norms:
        results["convolved"] = results["output"]
    for side, norm in norms.items():
        running = prefixed(f"{side}_", optional(running_mean=norm.running_mean, running_var=norm.running_var))
        operands |= prefixed(f"{side}_", optional(weight=norm.weight, bias=norm.bias)) | jax.lax.stop_gradient(running)
        results |= {f"{side}_moments": table_for(operands["input"], 4)} | running
    found = apply(block, operands, results)
    first, second = (
        tuple(found.get(f"{side}_{name}") for name in _RUNNING) if side in norms else None for side in SIDES
    )
    return found["output"], first, second


@dataclasses.dataclass(frozen=True)
class _Block(WithFormula):
    """What the forward pass saves is constant to JAX, as only the backward kernels read it."""

    form: tuple[tuple[str, Any], ...]  # the fields of the convolution alone
    always_written = "input", "weight"

    @property
    def is_gated(self) -> bool:
        return "gate" in dict(self.fields)

    def operand(self, name: str) -> str:
        return name.removeprefix("grad_") if name.removeprefix("grad_") in _VECTORS else name

    def view(self, name: str, like: Any) -> _core.View:
        return filters_view(like) if name in ("weight", "grad_weight") else super().view(name, like)

    def axis(self, name: str, kind: str) -> int | None:
        if self.is_gated:  # The halves do not let the channels be cut.
            return super().axis(name, kind) if kind == "batch" else None
        return None if kind == "batch" else -2 if name in ("weight", "grad_weight") else -1

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "forward" if "output" in results else "backward"}

    def formula(self, operands: Arrays) -> jax.Array:
        fields = dict(self.fields)

        def normed(y: jax.Array, side: str) -> jax.Array:
            return activate(fields[side], normalised(y, f"{side}_", operands, fields)) if side in fields else y

        convolution = DepthwisePass(self.form, allow_split=self.allow_split)
        factors: Arrays = {name: operands[name] for name in ("weight", "bias") if name in operands}
        factors["input"] = normed(operands["input"], "before")
        y = apply(convolution, factors, {"output": convolution.output(factors)})["output"]
        return glu(y, fields["gate"], fields["gate_first"]) if self.is_gated else normed(y, "after")

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        saved = {name: results[name] for name in _SAVED if name in results}
        if not saved:
            return super().jvp(operands, results, tangents)
        kept = {name: array for name, array in operands.items() if not name.endswith(_RUNNING)} | saved
        constants: Any = {name: ad.Zero(jax.typeof(array).to_tangent_aval()) for name, array in results.items()}
        return dict(constants) | super().jvp(kept, {"output": results["output"]}, tangents)

    def problem(self, operands: Types, results: Types) -> _core.Problem:
        return super().problem(self._as_read(operands, results), results)

    def run(self, operands: Arrays, results: Types) -> Arrays:
        return super().run(self._as_read(operands, results), results)

    def _as_read(self, operands: Types, results: Types) -> Arrays:
        """In the backward pass, the vectors' names stand for their gradients. Only a gate's kernel reads one then."""
        if "output" in results:
            return dict(operands)
        bias = {"gate_bias": operands["bias"]} if self.is_gated and "bias" in operands else {}
        return {name: array for name, array in operands.items() if name not in _VECTORS} | bias
