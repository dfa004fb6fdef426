"""The stride, padding and dilation arguments, in all the forms that callers may write them."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]

# How values of these types become numbers, in place of `operator.index` and `float`. A tracer follows its own by these.
TO_INTEGER: dict[type, Callable[[Any], int]] = {}
TO_REAL: dict[type, Callable[[Any], float]] = {}


def integers(name: str, value: Any) -> list[int]:
    """An integer, or a sequence of them, as a list."""
    if type(value) is int and abs(value) < 2**63:  # most options of most calls, so it is worth a short cut
        return [value]
    try:
        values = [TO_INTEGER.get(type(item), operator.index)(item) for item in _items(value)]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, but is {value!r}") from None
    if any(abs(item) >= 2**63 for item in values):
        raise ValueError(f"{name} must fit in 64 bits, but is {value!r}")
    return values


def real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) and getattr(value, "ndim", None) != 0:
        raise TypeError(f"{name} must be a number, but is {value!r}")
    return TO_REAL.get(type(value), float)(value)


def is_plain(value: Any, rank: int) -> bool:
    """Whether it is a small integer for each axis, as most options are, and so needs no conversion."""
    if type(value) not in (tuple, list) or len(value) != rank:
        return False
    for item in value:  # noqa: SIM110 (a generator takes twice as long)
        if type(item) is not int or not 0 <= item < 2**31:
            return False
    return True


def per_axis(name: str, value: Any, rank: int) -> list[int]:
    if type(value) is int and 0 <= value < 2**31:
        return [value] * rank
    if is_plain(value, rank):
        return list(value)
    values = integers(name, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} needs one value, or one for each of the {rank} spatial axes, but is {value!r}")
    return values * rank if len(values) == 1 else values


def pair_of(name: str, value: Any, least: int) -> list[int]:
    """A value for the height and one for the width."""
    height, width = pair = per_axis(name, value, 2)
    if height < least or width < least:
        raise ValueError(f"{name} must be at least {least}, but is {value!r}")
    return pair


def positions(size: int, taps: int, stride: int, dilation: int, padding: int) -> int:
    """How many windows fit on an axis. The size may be a symbol."""
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


def padding_ends(padding: Padding, name: str = "padding") -> tuple[list[int], list[int]] | None:
    """The padding before and after the input, each for all axes or per axis. None stands for "same"."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be "same", "valid" or integers, but is {padding!r}')
        return None if padding == "same" else ([0], [0])
    ends = [integers(name, item) for item in _items(padding)]
    if any(len(pair) not in (1, 2) for pair in ends):
        raise ValueError(f"{name} must give an integer or a (before, after) pair for each axis, but is {padding!r}")
    return [pair[0] for pair in ends], [pair[-1] for pair in ends]


def _items(value: Any) -> Any:
    if isinstance(value, int):  # which may be a symbol, whose attributes Dynamo cannot ask for
        return (value,)
    return value if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0 else (value,)
