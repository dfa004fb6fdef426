"""What an operator says of one of its passes, and the custom call that runs it. `_primitive.py` does the rest."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from chanwise import _core

Arrays: TypeAlias = dict[str, jax.Array]
Types: TypeAlias = Mapping[str, Any]  # the values have a shape and a dtype

_TARGET = "chanwise"
_WORKSPACE_SLOT = -1
# The settings under which XLA's own convolutions may use TF32.
_INEXACT = (None, "default", "bfloat16", "high", "tensorfloat32")

for _platform, _handler in _core.xla_handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


class Role(NamedTuple):
    """An array's place among the operands of a plan, and its axes along which the work falls into independent parts.

    An operand without such an axis serves all the parts, and a result without it is their sum. The axis may be longer
    in some arrays than in others, by a whole factor.
    """

    slot: int
    batch: int | None = None
    channel: int | None = None


KINDS = ("batch", "channel")


def split_is_allowed() -> bool:
    return jax.config.jax_default_matmul_precision in _INEXACT  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def _workspace_bytes(line: str, allow_split: bool) -> int:
    """What the problem needs on this process's first GPU, if it has one."""
    device = jax.local_devices()[0]
    if device.platform != "gpu":
        return 0
    card = _core.describe_gpu(device.local_hardware_id)
    return _core.explain(_core.parse_problem(line), card, allow_split)[0].workspace_bytes


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A pass with its options, for any batch size and channel count. Its operands and results go by name."""

    allow_split: bool = dataclasses.field(default=False, kw_only=True)

    @abc.abstractmethod
    def role(self, name: str) -> Role:
        """A result with the slot of an operand is that operand, changed in place."""

    @abc.abstractmethod
    def line(self, operands: Types, results: Types) -> str:
        """The problem line."""

    @abc.abstractmethod
    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        """The tangent of each result. `tangents` has those of the operands that are not zero."""

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        """The cotangents of the `unknown` operands, in which the results are linear."""
        raise TypeError(f"this call of chanwise cannot be transposed with respect to {', '.join(unknown)}")

    def run(self, operands: Arrays, results: Types) -> Arrays:
        """Computes the results on one device."""
        reads, writes = ([self.role(name).slot for name in names] for names in (operands, results))
        in_place = {reads.index(slot): index for index, slot in enumerate(writes) if slot in reads}
        line, types = self.line(operands, results), list(results.values())
        if size := _workspace_bytes(line, self.allow_split):
            types.append(jax.ShapeDtypeStruct((size,), np.uint8))
            writes.append(_WORKSPACE_SLOT)
        arrays = jax.ffi.ffi_call(_TARGET, types, input_output_aliases=in_place)(
            *operands.values(), problem=line, slots=np.array(reads + writes, np.int32), allow_split=self.allow_split
        )
        return dict(zip(results, arrays[: len(results)], strict=True))


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation with the names of its operands and the types of its results: the parameter of the primitive."""

    operation: Operation
    operands: tuple[str, ...]
    results: tuple[tuple[str, jax.ShapeDtypeStruct], ...]

    def by_operand(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.operands, values, strict=True))

    def by_result(self, values: Any) -> dict[str, Any]:
        return dict(zip(dict(self.results), values, strict=True))

    def axis(self, name: str, kind: str, rank: int) -> int | None:
        """Where an array of that rank has its axis of one of the KINDS, counted from the front."""
        axis = getattr(self.operation.role(name), kind)
        return None if axis is None else axis % rank
