"""From the options that callers write to the arguments of the depthwise operators."""

from collections.abc import Sequence
from typing import Any, get_args

from chanwise._form import Activation, Mode, PaddingMode
from chanwise._window import integers, padding_ends
from chanwise.torch._operators import SAME, Window

_MODES, _PADDING_MODES, _ACTIVATIONS = get_args(Mode), get_args(PaddingMode), get_args(Activation)


def check_choices(padding_mode: str, activation: str, mode: str = "correlation") -> None:
    _check_choice("mode", mode, _MODES)
    _check_choice("padding_mode", padding_mode, _PADDING_MODES)
    _check_choice("activation", activation, _ACTIVATIONS)


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")


def window_of(rank: int, stride: Any, padding: Any, dilation: Any, output_padding: Any) -> Window:
    window = [0] * (5 * rank)
    window[0::5] = per_axis("stride", stride, rank)
    window[1::5] = per_axis("dilation", dilation, rank)
    window[2::5], window[3::5] = _ends_of(padding, rank)
    window[4::5] = per_axis("output_padding", output_padding, rank)
    return window


def _ends_of(padding: Any, rank: int) -> tuple[list[int], list[int]]:
    if _is_plain(padding, rank):
        befores = afters = per_axis("padding", padding, rank)
    elif (ends := padding_ends(padding)) is not None:
        befores, afters = per_axis("padding", ends[0], rank), per_axis("padding", ends[1], rank)
    else:
        return [SAME] * rank, [SAME] * rank
    if min(befores + afters) < 0:
        raise ValueError(f"padding must not be negative, but is {padding!r}")
    return befores, afters


def _is_plain(value: Any, rank: int) -> bool:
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
    if _is_plain(value, rank):
        return list(value)
    values = integers(name, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} needs one value, or one for each of the {rank} spatial axes, but is {value!r}")
    return values * rank if len(values) == 1 else values
