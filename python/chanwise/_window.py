"""The stride, padding and dilation arguments, in all the forms that callers may write them."""

import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from chanwise import _core

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["same", "valid"]


def integers(name: str, value: Any) -> list[int]:
    """An integer, or a sequence of them, as a list."""
    if type(value) is int and abs(value) < 2**63:  # most options of most calls, so it is worth a short cut
        return [value]
    try:
        values = [operator.index(item) for item in _items(value)]
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, but is {value!r}") from None
    if any(abs(item) >= 2**63 for item in values):
        raise ValueError(f"{name} must fit in 64 bits, but is {value!r}")
    return values


def padding_ends(padding: Padding) -> tuple[list[int], list[int]] | None:
    """The padding before and after the input, each for all axes or per axis. None stands for "same"."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be "same", "valid" or integers, but is {padding!r}')
        return None if padding == "same" else ([0], [0])
    ends = [integers("padding", item) for item in _items(padding)]
    if any(len(pair) not in (1, 2) for pair in ends):
        raise ValueError(f"padding must give an integer or a (before, after) pair for each axis, but is {padding!r}")
    return [pair[0] for pair in ends], [pair[-1] for pair in ends]


def window_of(
    input_shape: Sequence[int], weight_shape: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis
) -> _core.Window:
    steps = integers("stride", stride), integers("dilation", dilation)
    if (ends := padding_ends(padding)) is None:
        return _core.with_same_padding(input_shape, weight_shape, _core.Window(*steps, (), ()))
    return _core.Window(*steps, *ends)


def _items(value: Any) -> Any:
    return value if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0 else (value,)
