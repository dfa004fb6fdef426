"""From a caller's arrays to a finished run, for any operator and any array library."""

from collections.abc import Sequence
from typing import Any

from chanwise import _core
from chanwise._libraries import Library, library_of


def is_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the channels lie closer together than the pixels. If the shape leaves that open, they do not."""
    if len(shape) < 3 or shape[1] == 1 or strides[1] == 0:
        return False
    pixel_strides = [abs(strides[axis]) for axis in range(2, len(shape)) if shape[axis] > 1]
    return len(pixel_strides) > 0 and abs(strides[1]) < min(pixel_strides)


class Call:
    """One call of an operator. Its first array settles the library, the device and the layout of the results."""

    def __init__(self, name: str, array: Any) -> None:
        self._name = name
        self._like = array
        self._library: Library = library_of(name, array)
        self.first = self._library.borrow(name, array, False)

    def read(self, name: str, array: Any) -> _core.Array:
        return self._borrow(name, array, False)

    def result(self, name: str, out: Any, shape: Sequence[int], image: bool = False) -> tuple[Any, _core.Array]:
        """The array `out` or, if that is None, a new one. An `image` takes the layout of the first array."""
        if out is None:
            view = self.first.view
            out = self._library.empty(self._like, shape, image and is_channels_last(view.shape, view.strides))
            # Nobody has seen it yet, so it may be filled even if the library's arrays are immutable.
            return out, self._borrow(name, out, False)
        array = self._borrow(name, out, True)
        if array.view.shape != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, but has {array.view.shape}")
        return out, array

    def run(self, problem: "_core.Problem", operands: Sequence[_core.Array | None], algorithm: str | None) -> None:
        if not isinstance(algorithm, str | None):
            raise TypeError(f"algorithm must be a name or None, but is {algorithm!r}")
        run(self._library, problem, operands, self.first.gpu, algorithm or "")

    def _borrow(self, name: str, array: Any, written: bool) -> _core.Array:
        if library_of(name, array) is not self._library:
            raise TypeError(f"{name} must come from the same array library as {self._name}")
        borrowed = self._library.borrow(name, array, written)
        if borrowed.gpu != self.first.gpu:
            raise ValueError(f"{name} must be on the same device as {self._name}")
        return borrowed


def run(
    library: Library, problem: "_core.Problem", operands: Sequence[_core.Array | None], gpu: int | None, algorithm: str
) -> None:
    addresses = [0 if array is None else array.address for array in operands]
    library.run(_core.Plan(problem, gpu, algorithm, library.allows_split()), addresses, gpu)
