"""From the options that callers write to the arguments of the depthwise operators."""

from collections.abc import Sequence
from typing import Any, get_args

from chanwise._form import Activation, Mode, PaddingMode
from chanwise._window import is_plain, padding_ends, per_axis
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
    if is_plain(padding, rank):
        befores = afters = per_axis("padding", padding, rank)
    elif (ends := padding_ends(padding)) is not None:
        befores, afters = per_axis("padding", ends[0], rank), per_axis("padding", ends[1], rank)
    else:
        return [SAME] * rank, [SAME] * rank
    if min(befores + afters) < 0:
        raise ValueError(f"padding must not be negative, but is {padding!r}")
    return befores, afters
