"""What an operator says of one of its passes, and the custom call that runs it. `_primitive.py` does the rest."""

import abc
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from chanwise import _core
from chanwise._options.problem_line import Fields, line_of, roles_of, views_of

Arrays: TypeAlias = dict[str, jax.Array]
Types: TypeAlias = Mapping[str, Any]  # the values have a shape and a dtype

_TARGET = "chanwise"
_WORKSPACE_SLOT = -1
# The settings under which XLA's own convolutions may use TF32.
_INEXACT = (None, "default", "bfloat16", "high", "tensorfloat32")

for _platform, _handler in _core.xla_handlers().items():
    jax.ffi.register_ffi_target(_TARGET, _handler, platform=_platform)


KINDS = ("batch", "channel")
PASSES = {"input": "grad_input", "weight": "grad_weight", "output": "forward"}  # of a convolution, by their result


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

    fields: tuple[tuple[str, Any], ...]  # the operator's name and options
    allow_split: bool = dataclasses.field(default=False, kw_only=True)

    def operand(self, name: str) -> str:
        """The operator's name for an array. A result that shares it with an operand is that one, changed in place."""
        return name

    def order(self, name: str, rank: int) -> Sequence[int]:
        """An array's axes in the order of the operator's. As a rule, its channels are last."""
        return (0, rank - 1, *range(1, rank - 1)) if rank > 2 else range(rank)

    def view(self, name: str, like: Any) -> _core.View:
        return _core.View.dense(_core.DType[like.dtype.name], like.shape).transposed(self.order(name, like.ndim))

    def axis(self, name: str, kind: str) -> int | None:
        """An array's axis of one of the KINDS, along which the work falls into independent parts.

        An operand without it serves all the parts, and a result without it is their sum. The axis may be longer in some
        arrays than in others, by a whole factor.
        """
        _, has_batch, has_channels = roles_of(dict(self.fields)[""])[self.operand(name)]
        return (0 if has_batch else None) if kind == "batch" else (-1 if has_channels else None)

    def pass_fields(self, results: Collection[str]) -> Fields:
        """What tells the pass that has these results, if their views do not."""
        return {}

    def problem(self, operands: Types, results: Types) -> _core.Problem:
        """Raises if it is invalid."""
        return self._problem({**operands, **results}, self.pass_fields(results))

    def output(self, operands: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        """The type of the forward pass's result."""
        view = views_of(self._problem(operands, {}))["output"]
        places = np.argsort(self.order("output", len(view.shape)))
        return jax.ShapeDtypeStruct([view.shape[place] for place in places], jax.numpy.dtype(view.dtype.name))

    def _problem(self, arrays: Types, fields: Fields) -> _core.Problem:
        views = {self.operand(name): self.view(name, like) for name, like in arrays.items() if like is not None}
        try:
            return _core.make_problem(line_of(dict(self.fields) | fields), views)
        except ValueError as error:
            error.add_note("chanwise lists an image's sizes as batch x channels x the spatial sizes")
            raise

    @abc.abstractmethod
    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        """The tangent of each result. `tangents` has those of the operands that are not zero."""

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        """The cotangents of the `unknown` operands, in which the results are linear."""
        raise TypeError(f"this call of chanwise cannot be transposed with respect to {', '.join(unknown)}")

    def run(self, operands: Arrays, results: Types) -> Arrays:
        """Computes the results on one device."""
        order = list(roles_of(dict(self.fields)[""]))
        reads, writes = ([order.index(self.operand(name)) for name in names] for names in (operands, results))
        in_place = {reads.index(slot): index for index, slot in enumerate(writes) if slot in reads}
        line, types = _core.problem_line(self.problem(operands, results)), list(results.values())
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
        axis = self.operation.axis(name, kind)
        return None if axis is None else axis % rank
