"""Batch norm. The moments are constants to JAX: the derivatives of the step that applies them include theirs."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._options.activations import Activation
from chanwise._options.batch_norm import apply_fields, by_prefix, prefixed, statistics_fields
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
    branch: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    """`chanwise.batch_norm` of `x`, of shape (N, ..., C). Returns the result, and the new running mean and variance.

    Those of the branch follow, if there is one. They have no derivatives, and the result has none with respect to the
    old ones.
    """
    fields, operands, statistics = apply_fields(activation), optional(residual=residual), []
    for prefix, norm in by_prefix(
        (x, running_mean, running_var, weight, bias, training, momentum, eps), branch
    ).items():
        image, parameters = floating(f"{prefix}x", norm[0]), optional(weight=norm[3], bias=norm[4])
        running = jax.lax.stop_gradient(optional(running_mean=norm[1], running_var=norm[2]))
        if image.ndim < 2:
            raise ValueError(f"{prefix}x must be (batch, ..., channels), but has shape {image.shape}")
        own = statistics_fields(*norm[1:3], *norm[5:])
        batch = jnp.zeros((0, image.shape[-1]), image.dtype) if own["frozen"] else image
        found = running | apply(
            _Statistics(tuple(own.items())),
            jax.lax.stop_gradient({"input": batch} | parameters) | running,
            {"moments": table_for(image, 4)} | ({} if own["frozen"] else running),
        )
        fields |= prefixed(prefix, own)
        operands |= prefixed(prefix, {"input": image, "moments": found["moments"]} | parameters)
        statistics += [found.get("running_mean"), found.get("running_var")]
    kind = _Apply if branch is None else _ApplyPair
    return apply(kind(tuple(fields.items())), operands, {"output": operands["input"]})["output"], *statistics


def table_for(x: jax.Array, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, x.shape[-1]), jnp.promote_types(x.dtype, jnp.float32))


def normalised(x: jax.Array, prefix: str, operands: Arrays, fields: Fields, moments: Any = None) -> jax.Array:
    """The formula of the norm with this prefix. Without `moments` it takes the batch's."""
    axes = tuple(range(x.ndim - 1))
    if moments is None:
        moments = x.mean(axes), jax.lax.rsqrt(x.var(axes) + fields[f"{prefix}epsilon"])
    scaled: jax.Array = (x - moments[0]) * moments[1] * operands.get(f"{prefix}weight", 1)
    return scaled + operands.get(f"{prefix}bias", 0)


class _Statistics(Operation):
    def axis(self, name: str, kind: str) -> int | None:
        return -1 if kind == "channel" else None

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "statistics"}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise AssertionError("its operands are constants")


class _Apply(WithFormula):
    """Only the formula reads the weight and the bias. The kernels find them in the moments."""

    @property
    def training(self) -> list[str]:
        """The prefixes of the norms that use the batch's statistics."""
        return [key.removesuffix("frozen") for key, value in self.fields if key.endswith("frozen") and not value]

    def axis(self, name: str, kind: str) -> int | None:
        if kind == "channel":
            return -1
        return None if self.training else super().axis(name, kind)

    def formula(self, operands: Arrays) -> jax.Array:
        fields, total = dict(self.fields), jnp.asarray(operands.get("residual", 0))
        for prefix in (name.removesuffix("input") for name in self.always_written):
            x, known = operands[f"{prefix}input"], None if prefix in self.training else operands[f"{prefix}moments"]
            total += normalised(x, prefix, operands, fields, known)
        return activate(fields["activation"], total)

    def operand(self, name: str) -> str:
        return name.replace("grad_branch_", "branch_grad_")

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "apply" if "output" in results else "backward"}

    def problem(self, operands: Types, results: Types) -> _core.Problem:
        return super().problem(_without_parameters(operands), results)

    def run(self, operands: Arrays, results: Types) -> Arrays:
        if any(name.startswith("grad_") for name in operands):
            return super().run(operands, results)
        corrected = [] if "output" in results else self.training
        scratch = {f"{prefix}correction": table_for(operands["input"], 2) for prefix in corrected}
        found = super().run(_without_parameters(operands), {**results, **scratch})
        return {name: found[name] for name in results}


class _ApplyPair(_Apply):
    always_written = "input", "branch_input"


def _without_parameters(operands: Types) -> Arrays:
    return {name: array for name, array in operands.items() if not name.endswith(("weight", "bias"))}
