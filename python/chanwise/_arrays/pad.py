"""Padding and its gradient, on the arrays of any library."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from chanwise._arrays.call import Array, Call, Result
from chanwise._options.choices import check_choice
from chanwise._options.geometry import padding_ends
from chanwise._options.problem_line import Fields, padding_field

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
    fields = pad_fields(*ends_of(pad_width, len(view.shape)), mode) | {"value": value_of(value, view.dtype.name)}
    (y,) = call.run(fields, {"input": call.first}, [Result("output", call.channels_last)], out, algorithm)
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
    fields = pad_fields(*ends_of(pad_width, len(call.first.view.shape)), mode) | {"pass": "backward"}
    (dx,) = call.run(fields, {"output": call.first}, [Result("input", call.channels_last)], out, algorithm)
    return dx  # type: ignore[no-any-return]


def pad_fields(before: Sequence[int], after: Sequence[int], mode: str) -> Fields:
    return {"": "pad", "padding": padding_field(before, after), "mode": mode_of(mode)}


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
