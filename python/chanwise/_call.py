"""From a caller's arrays to a finished run, for any operator and any array library."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from chanwise import _core
from chanwise._libraries import Library, library_of

Array = TypeVar("Array")


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the channels lie closer together than the pixels. If the shape leaves that open, they do not."""
    if len(shape) < 3 or shape[1] == 1 or strides[1] == 0:
        return False
    pixel_strides = [abs(strides[axis]) for axis in range(2, len(shape)) if shape[axis] > 1]
    return len(pixel_strides) > 0 and abs(strides[1]) < min(pixel_strides)


def check_gradient(dy: _core.Array, shape: tuple[int, ...]) -> None:
    """Runs before anything of the caller's shape is allocated."""
    if dy.view.shape != shape:
        raise ValueError(f"dy must have the shape of the forward result, {shape}, but has {dy.view.shape}")


class Result(NamedTuple):
    """An array that a call returns."""

    shape: Sequence[int]
    image: bool = False  # whether a new one takes the layout of the call's first array
    dtype_of: Any = None  # the array whose dtype a new one takes, if not the first
    dtype: str | None = None  # or else its name
    packed: bool = False  # whether the call's first array is (channels, steps): an image without its batch axis


class Call:
    """One call of an operator. Its first array settles the library, the device and the layout of the results."""

    def __init__(self, name: str, array: Any) -> None:
        self._name = name
        self._like = array
        self._library: Library = library_of(name, array)
        self.first = self._library.borrow(name, array, False)
        self._given = {name: self.first}  # the caller's arrays
        self._written: list[str] = []

    def read(self, name: str, array: Any) -> _core.Array:
        self._given[name] = self._borrow(name, array, False)
        return self._given[name]

    def read_optional(self, name: str, array: Any) -> _core.Array | None:
        return None if array is None else self.read(name, array)

    def write(self, name: str, array: Any) -> _core.Array:
        self._given[name] = self._borrow(name, array, True)
        self._written.append(name)
        self._library.check_no_copy(name, array, self._given[name])
        return self._given[name]

    def results(self, out: Any, results: Sequence[Result | None]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The caller's arrays, and the same borrowed. They are those in `out`, or new ones where that has None."""
        if len(results) == 1:
            outs = {"out": out}
        elif out is None or (isinstance(out, tuple | list) and len(out) == len(results)):
            outs = {f"out[{index}]": out and out[index] for index in range(len(results))}
        else:
            raise TypeError(f"out must be a tuple of {len(results)} arrays, one for each result")
        arrays, borrowed = zip(*map(self._result, outs, outs.values(), results), strict=True)
        return arrays, borrowed

    def _result(self, name: str, out: Any, result: Result | None) -> tuple[Any, _core.Array | None]:
        if result is None:
            if out is not None:
                raise ValueError(f"{name} must be None, as there is no such result")
            return None, None
        if out is None:
            out = self._empty(result)
            # Nobody has seen it yet, so it may be filled even if the library's arrays are immutable.
            array = self._borrow(name, out, False)
            self._library.check_no_copy(f"a new {type(out).__name__}", out, array)
            return out, array
        array = self.write(name, out)
        if array.view.shape != tuple(result.shape):
            raise ValueError(f"{name} must have shape {tuple(result.shape)}, but has {array.view.shape}")
        return out, array

    def _empty(self, result: Result) -> Any:
        like = self._like if result.dtype_of is None else result.dtype_of
        view = self.first.view.with_axis(0) if result.packed else self.first.view
        channels_last = result.image and is_channels_last(view.shape, view.strides)
        if channels_last and len(result.shape) == 2:
            return self._library.empty(like, result.shape[::-1], False, result.dtype).T
        return self._library.empty(like, result.shape, channels_last, result.dtype)

    def run(self, problem: "_core.Problem", operands: Sequence[_core.Array | None], algorithm: str | None) -> None:
        if not isinstance(algorithm, str | None):
            raise TypeError(f"algorithm must be a name or None, but is {algorithm!r}")
        self._check_no_overlap()
        plan = _core.Plan(problem, self.first.gpu, algorithm or "", self._library.allows_split())
        self._library.run(plan, [0 if array is None else array.address for array in operands], self.first.gpu)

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
