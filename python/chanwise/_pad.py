"""Padding and its gradient, on the arrays of any library."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from chanwise import _core
from chanwise._call import Array, Call, Result
from chanwise._choices import check_choice
from chanwise._geometry import padding_ends

PadWidth: TypeAlias = int | Sequence[int | Sequence[int]]
PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "edge", "circular"]

_MODES = get_args(PadMode)


def pad(
    x: Array,
    pad_width: PadWidth,
    mode: PadMode = "constant",
    value: float = 0,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Pads any axes of an array of any floating-point or integer dtype.

    Args:
        x: The input, with any strides.
        pad_width: One amount for both ends of all axes, or for each axis, from the first, an amount or a (before,
            after) pair. A negative amount crops.
        mode: "constant", "reflect", "replicate" (or "edge") or "circular".
        value: The constant. An integer dtype must hold it exactly.
        out: An array to write the result to. It must share no memory with `x`.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.
    """
    call = Call("x", x)
    view = call.first.view
    before, after = ends_of(pad_width, len(view.shape))
    options = before, after, _core_mode(mode), value_of(value, view.dtype.name)
    (y,), (output,) = call.results(out, [Result(_core.pad_output_shape(view.shape, before, after), image=True)])
    call.run(_core.Pad(False, view, output.view, *options), (call.first, output), algorithm)
    return y  # type: ignore[no-any-return]


def pad_grad(
    dy: Array,
    pad_width: PadWidth,
    mode: PadMode = "constant",
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `pad`, given the gradient `dy` of its result."""
    call = Call("dy", dy)
    view = call.first.view
    before, after = ends_of(pad_width, len(view.shape))
    shape = _core.pad_output_shape(view.shape, [-amount for amount in before], [-amount for amount in after])
    (dx,), (input,) = call.results(out, [Result(shape, image=True)])
    call.run(_core.Pad(True, input.view, view, before, after, _core_mode(mode), 0), (input, call.first), algorithm)
    return dx  # type: ignore[no-any-return]


def ends_of(pad_width: PadWidth, rank: int) -> tuple[list[int], list[int]]:
    """The amounts before and after, for each axis."""
    if isinstance(pad_width, str) or (ends := padding_ends(pad_width, "pad_width")) is None:
        raise TypeError(f"pad_width must hold integers, but is {pad_width!r}")
    if len(ends[0]) not in (1, rank):
        raise ValueError(f"pad_width needs one amount, or one for each of the {rank} axes, but is {pad_width!r}")
    before, after = (amounts * rank if len(amounts) == 1 else amounts for amounts in ends)
    return before, after


def mode_of(mode: str) -> str:
    """Its name in a problem line."""
    check_choice("mode", mode, _MODES)
    return "replicate" if mode == "edge" else mode


def value_of(value: Any, dtype: str) -> float:
    """The constant travels as a float64, which is exact for every integer up to 2**53, and stands for the largest."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"value must be a number, but is {value!r}")
    if "int" in dtype and isinstance(value, numbers.Integral):
        whole, largest = int(value), 2 ** (64 if dtype == "uint64" else 63) - 1
        if whole > largest or whole < -(2**63) or (float(whole) != whole and whole != largest):
            raise ValueError(f"value must fit in {dtype} and be exact as a float64, but is {value!r}")
    return float(value)


def _core_mode(mode: str) -> _core.PaddingMode:
    return _core.PaddingMode["zeros" if mode == "constant" else mode_of(mode)]
