"""The gates."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise._options.activations import Activation
from chanwise._options.gate import gate_fields, glu_fields
from chanwise.jax._activations import activate
from chanwise.jax._arguments import floating, optional
from chanwise.jax._formula import WithFormula
from chanwise.jax._operation import KINDS, Arrays
from chanwise.jax._primitive import apply


def gate(
    a: ArrayLike, b: ArrayLike, activation: Activation = "identity", *, residual: ArrayLike | None = None
) -> jax.Array:
    """`activation(a) * b + residual`. `a` may be broadcast to the shape of `b`, which `residual` has.

    If the arrays have several dtypes, the result is float32.
    """
    a, b = floating("a", a), floating("b", b)
    if a.ndim > b.ndim:
        raise ValueError(f"a must broadcast to the shape of b, {b.shape}, but has shape {a.shape}")
    rank = max(b.ndim, 2)
    arrays = {"input": b, "gate": a} | optional(residual=residual)
    operands = {name: jnp.expand_dims(array, range(rank - array.ndim)) for name, array in arrays.items()}
    sizes = zip(KINDS, (0, -1), strict=True)
    shared = tuple(kind for kind, axis in sizes if operands["gate"].shape[axis] != operands["input"].shape[axis])
    operation = _Gate(tuple(gate_fields(activation).items()), shared)
    return apply(operation, operands, {"output": operation.output(operands)})["output"].reshape(b.shape)


def glu(x: ArrayLike, activation: Activation = "sigmoid", gate_first: bool = False) -> jax.Array:
    """`chanwise.glu` of `x`, of shape (N, ..., 2 * C)."""
    x = floating("x", x)
    if x.ndim == 1:
        return glu(x[None], activation, gate_first)[0]
    operation = _Glu(tuple(glu_fields(activation, gate_first).items()))
    return apply(operation, {"input": x}, {"output": operation.output({"input": x})})["output"]


@dataclasses.dataclass(frozen=True)
class _Gate(WithFormula):
    shared: tuple[str, ...]  # the KINDS of axis along which the gate is broadcast

    addend = "residual"
    always_written = ("input", "gate")

    def axis(self, name: str, kind: str) -> int | None:
        return None if name.endswith("gate") and kind in self.shared else super().axis(name, kind)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        """No kernel is needed for the residual's gradient."""
        if "residual" not in tangents:
            return super().jvp(operands, results, tangents)
        change = tangents["residual"].astype(results["output"].dtype)
        others = {name: tangent for name, tangent in tangents.items() if name != "residual"}
        return {"output": change + super().jvp(operands, results, others)["output"] if others else change}

    def formula(self, operands: Arrays) -> jax.Array:
        return activate(dict(self.fields)["activation"], operands["gate"]) * operands["input"]


class _Glu(WithFormula):
    def formula(self, operands: Arrays) -> jax.Array:
        fields, halves = dict(self.fields), jnp.split(operands["input"], 2, -1)
        gate, value = halves if fields["gate_first"] else halves[::-1]
        return activate(fields["activation"], gate) * value
