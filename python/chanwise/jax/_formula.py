"""An operator that is linear in no sense, with kernels for its forward and backward passes and a formula for the rest.

A third pass turns the operands' tangents into the output's. It is the backward pass's transpose, so reverse mode never
runs it. The gradient of an operand, or as an operand its tangent, is called grad_NAME.
"""

import abc
import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from chanwise import _core
from chanwise.jax._operation import Arrays, Operation, Types
from chanwise.jax._primitive import apply

_GRAD = "grad_"


def widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))


@dataclasses.dataclass(frozen=True)
class WithFormula(Operation):
    addend: ClassVar[str | None] = None  # an operand that is only added, and so has no part in any derivative
    always_written: ClassVar[tuple[str, ...]] = ("input",)  # the operands whose gradients a backward pass must have

    @abc.abstractmethod
    def formula(self, operands: Arrays) -> jax.Array:
        """The output, from operands that are float32 or wider."""

    def problem(self, operands: Types, results: Types) -> _core.Problem:
        return super().problem({name: like for name, like in operands.items() if not name.startswith(_GRAD)}, results)

    def run(self, operands: Arrays, results: Types) -> Arrays:
        return self._by_formula(operands, results) if _changes(operands) else super().run(operands, results)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        if "output" not in operands and not _changes(operands):
            fixed = {name: array for name, array in operands.items() if name != self.addend}
            return apply(self, fixed | {_GRAD + name: tangent for name, tangent in tangents.items()}, results)
        moving = {name: operands[name] for name in tangents}
        changes: Arrays = jax.jvp(lambda moved: self._by_formula(operands | moved, results), (moving,), (tangents,))[1]
        return changes

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if unknown.keys() == {"output"}:
            return apply(self, known | cotangents, unknown)
        if len(_changes(unknown)) != len(unknown):
            return super().transpose(known, unknown, cotangents)
        fixed = {name: array for name, array in known.items() if not name.startswith(_GRAD)}
        return apply(
            self, fixed | cotangents, {_GRAD + name: known[name] for name in self.always_written} | dict(unknown)
        )

    def _by_formula(self, operands: Arrays, results: Types) -> Arrays:
        """The backward pass, or the one for tangents."""
        wide = {name: widened(array) for name, array in operands.items()}
        changes = _changes(wide) or _changes(results)
        fixed = {name: array for name, array in wide.items() if not name.startswith(_GRAD) and name != "output"}
        moving = {name: fixed.get(name, jnp.zeros(like.shape, wide["input"].dtype)) for name, like in changes.items()}

        def output(moved: Arrays) -> jax.Array:
            return self.formula(fixed | moved)

        if "output" in results:
            found = {"output": jax.jvp(output, (moving,), (changes,))[1]}
        else:
            found = {_GRAD + name: one for name, one in jax.vjp(output, moving)[1](wide["output"])[0].items()}
        return {name: found[name].astype(like.dtype) for name, like in results.items()}


def _changes(arrays: Types) -> dict[str, Any]:
    """By the names of their operands."""
    return {name.removeprefix(_GRAD): array for name, array in arrays.items() if name.startswith(_GRAD)}
