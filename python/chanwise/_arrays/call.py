"""From a caller's arrays to a finished run, for any operator and any array library."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from chanwise import _core
from chanwise._arrays.libraries import Library, library_of
from chanwise._options.problem_line import Fields, line_of, roles_of, views_of

Array = TypeVar("Array")

# For each axis of an array, the axes of the operand that it stands for. One that is in no group has a single element.
Groups: TypeAlias = Sequence[Sequence[int]]


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """`View.has_channels_last`, for sizes that may be symbols."""
    if len(shape) < 3 or shape[1] == 1 or strides[1] == 0:
        return False
    pixel_strides = [abs(strides[axis]) for axis in range(2, len(shape)) if shape[axis] > 1]
    return len(pixel_strides) > 0 and abs(strides[1]) < min(pixel_strides)


def check_gradient(dy: _core.Array, shape: tuple[int, ...]) -> None:
    """Runs before anything of the caller's shape is allocated."""
    if dy.view.shape != shape:
        raise ValueError(f"dy must have the shape of the forward result, {shape}, but has {dy.view.shape}")


class Regrouped(NamedTuple):
    """An array as an operand whose axes are not its own."""

    view: _core.View
    address: int

    @classmethod
    def of(cls, array: _core.Array, groups: Groups | None, shape: Sequence[int]) -> "Regrouped":
        """`shape` is the operand's."""
        view = array.view
        if groups is not None:
            for axis, group in reversed(list(enumerate(groups))):
                view = view.split_axis(axis, [shape[part] for part in group]) if len(group) > 1 else view
            order = [axis for group in groups for axis in group]
            view = view.transposed(sorted(range(len(order)), key=order.__getitem__))
            for axis in range(len(shape)):
                view = view if axis in order else view.with_axis(axis)
        return cls(view, array.address)


class Result(NamedTuple):
    """An operand that a call returns."""

    name: str
    channels_last: bool = False  # of a new one
    shape: Sequence[int] | None = None  # the operand's, where the others do not tell it
    groups: Groups | None = None


class Call:
    """One call of an operator. Its first array settles the library, the device and the layout of the results."""

    def __init__(self, name: str, array: Any) -> None:
        self._name = name
        self._library: Library = library_of(name, array)
        self.first = self._library.borrow(name, array, False)
        self.channels_last = self.first.view.has_channels_last
        self._given = {name: self.first}  # the caller's arrays
        self._by_dtype = {self.first.view.dtype: array}
        self._written: list[str] = []

    def read(self, name: str, array: Any) -> _core.Array:
        self._given[name] = self._borrow(name, array, False)
        self._by_dtype.setdefault(self._given[name].view.dtype, array)
        return self._given[name]

    def read_optional(self, name: str, array: Any) -> _core.Array | None:
        return None if array is None else self.read(name, array)

    def dtype_name_of(self, name: str, array: Any) -> str | None:
        """That of a result, if the caller has given its array."""
        return None if array is None else self._borrow(name, array, True).view.dtype.name

    def write(self, name: str, array: Any) -> _core.Array:
        self._given[name] = self._borrow(name, array, True)
        self._written.append(name)
        self._library.check_no_copy(name, array, self._given[name])
        return self._given[name]

    def run(
        self,
        fields: Fields,
        operands: Mapping[str, _core.Array | Regrouped | None],
        results: Sequence[Result | None],
        out: Any,
        algorithm: str | None,
    ) -> list[Any]:
        """Returns the results: the arrays in `out`, or new ones where that has None."""
        if not isinstance(algorithm, str | None):
            raise TypeError(f"algorithm must be a name or None, but is {algorithm!r}")
        line, taken = line_of(fields), {name: array for name, array in operands.items() if array is not None}
        views = {name: array.view for name, array in taken.items()}
        for result in results:
            if result is not None and result.shape is not None:
                views[result.name] = _core.View.dense(self.first.view.dtype, result.shape)
        expected, arrays = views_of(_core.make_problem(line, views)), []
        for (name, array), result in zip(_outs(out, len(results)), results, strict=True):
            if result is not None:
                shape, dtype = expected[result.name].shape, expected[result.name].dtype
                own = [math.prod(shape[axis] for axis in group) for group in result.groups] if result.groups else shape
                array, borrowed = self.result(name, array, own, dtype, result.channels_last)
                taken[result.name] = Regrouped.of(borrowed, result.groups, shape)
                views[result.name] = taken[result.name].view
            elif array is not None:
                raise ValueError(f"{name} must be None, as there is no such result")
            arrays.append(array)
        self._check_no_overlap()
        plan = _core.Plan(
            _core.make_problem(line, views), self.first.gpu, algorithm or "", self._library.allows_split()
        )
        self._library.run(
            plan, [taken[name].address if name in taken else 0 for name in roles_of(fields[""])], self.first.gpu
        )
        return arrays

    def result(
        self, name: str, out: Any, shape: Sequence[int], dtype: _core.DType, channels_last: bool = False
    ) -> tuple[Any, _core.Array]:
        """`out` or, if that is None, a new array; and the same borrowed."""
        if out is not None:
            if (array := self.write(name, out)).view.shape != tuple(shape):
                raise ValueError(f"{name} must have shape {tuple(shape)}, but has {array.view.shape}")
            return out, array
        like = self._by_dtype.get(dtype, self._by_dtype[self.first.view.dtype])
        named = None if dtype in self._by_dtype else dtype.name
        if channels_last and len(shape) == 2:
            out = self._library.empty(like, shape[::-1], False, named).T
        else:
            out = self._library.empty(like, shape, channels_last, named)
        # Nobody has seen it yet, so it may be filled even if the library's arrays are immutable.
        array = self._borrow(name, out, False)
        self._library.check_no_copy(f"a new {type(out).__name__}", out, array)
        return out, array

    def _check_no_overlap(self) -> None:
        for written in self._written:
            for name, array in self._given.items():
                if name != written and array.overlaps(self._given[written]):
                    raise ValueError(f"{written} is written, so it cannot share memory with {name}")

    def _borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        if library_of(name, array) is not self._library:
            raise TypeError(f"{name} must come from the same array library as {self._name}")
        borrowed = self._library.borrow(name, array, written)
        if borrowed.gpu != self.first.gpu:
            raise ValueError(f"{name} must be on the same device as {self._name}")
        return borrowed


def _outs(out: Any, count: int) -> list[tuple[str, Any]]:
    if count == 1:
        return [("out", out)]
    if out is not None and not (isinstance(out, tuple | list) and len(out) == count):
        raise TypeError(f"out must be a tuple of {count} arrays, one for each result")
    return [(f"out[{index}]", out and out[index]) for index in range(count)]
