"""Batch norm. The moments are constants to JAX: the derivatives of the step that applies them include theirs."""

from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._options.activations import Activation
from chanwise._options.batch_norm import apply_fields, statistics_fields
from chanwise._options.problem_line import Fields
from chanwise.jax._activations import activate
from chanwise.jax._arguments import floating, optional
from chanwise.jax._formula import WithFormula
from chanwise.jax._operation import Arrays, Operation, Types
from chanwise.jax._primitive import apply


def batch_norm(
    x: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = "identity",
    residual: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    """`chanwise.batch_norm` of `x`, of shape (N, ..., C). Returns the result, and the new running mean and variance.

    Those have no derivatives, and the result has none with respect to the old ones.
    """
    x, parameters = floating("x", x), optional(weight=weight, bias=bias)
    running = jax.lax.stop_gradient(optional(running_mean=running_mean, running_var=running_var))
    if x.ndim < 2:
        raise ValueError(f"x must be (batch, ..., channels), but has shape {x.shape}")
    fields = statistics_fields(running_mean, running_var, training, momentum, eps)
    batch = x if training else jnp.zeros((0, x.shape[-1]), x.dtype)
    found = apply(
        _Statistics(tuple(fields.items())),
        jax.lax.stop_gradient({"input": batch} | parameters) | running,
        {"moments": _table(x, 4)} | (running if training else {}),
    )
    operands = {"input": x, "moments": found["moments"]} | parameters | optional(residual=residual)
    y = apply(_Apply(tuple((fields | apply_fields(activation)).items())), operands, {"output": x})["output"]
    return y, (running | found).get("running_mean"), (running | found).get("running_var")


def _table(x: jax.Array, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, x.shape[-1]), jnp.promote_types(x.dtype, jnp.float32))


class _Step(Operation):
    @property
    def is_frozen(self) -> bool:
        return bool(dict(self.fields)["frozen"])

    def axis(self, name: str, kind: str) -> int | None:
        if kind == "channel":
            return -1
        return super().axis(name, kind) if self.is_frozen else None


class _Statistics(_Step):
    def axis(self, name: str, kind: str) -> int | None:
        return -1 if kind == "channel" else None

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "statistics"}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise AssertionError("its operands are constants")


class _Apply(_Step, WithFormula):
    """Only the formula reads the weight and the bias. The kernels find them in the moments."""

    def formula(self, operands: Arrays) -> jax.Array:
        x, fields = operands["input"], dict(self.fields)
        mean, inverse = operands["moments"][:2]
        if not self.is_frozen:
            axes = tuple(range(x.ndim - 1))
            mean, inverse = x.mean(axes), jax.lax.rsqrt(x.var(axes) + fields["epsilon"])
        v = (x - mean) * inverse * operands.get("weight", 1) + operands.get("bias", 0) + operands.get("residual", 0)
        return activate(fields["activation"], v)

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "apply" if "output" in results else "backward"}

    def problem(self, operands: Types, results: Types) -> _core.Problem:
        return super().problem(_without_parameters(operands), results)

    def run(self, operands: Arrays, results: Types) -> Arrays:
        if any(name.startswith("grad_") for name in operands):
            return super().run(operands, results)
        scratch = {} if "output" in results or self.is_frozen else {"correction": _table(operands["input"], 2)}
        found = super().run(_without_parameters(operands), {**results, **scratch})
        return {name: found[name] for name in results}


def _without_parameters(operands: Types) -> Arrays:
    return {name: array for name, array in operands.items() if name not in ("weight", "bias")}
