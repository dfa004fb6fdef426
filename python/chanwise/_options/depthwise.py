"""What a depthwise convolution is apart from its arrays, and the checks of the options that say so."""

import numbers
from typing import Any, Literal, TypeAlias, get_args

from chanwise import _core
from chanwise._options.choices import check_choice
from chanwise._options.geometry import Padding, PerAxis, integers, padding_ends
from chanwise._options.problem_line import Fields, padding_field

Mode: TypeAlias = Literal["correlation", "convolution"]
PaddingMode: TypeAlias = Literal["zeros", "reflect", "replicate", "circular"]

MODES, PADDING_MODES = get_args(Mode), get_args(PaddingMode)


def form_of(
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    mode: Mode,
    padding_mode: PaddingMode,
    transposed: bool,
    output_padding: PerAxis,
) -> Fields:
    """The fields that all three passes share."""
    ends, extras = padding_ends(padding), output_padding_of(transposed, output_padding, padding)
    return {
        "": "depthwise",
        "stride": tuple(integers("stride", stride)),
        "dilation": tuple(integers("dilation", dilation)),
        "padding": "same" if ends is None else padding_field(*ends),
        "mode": check_choice("mode", mode, MODES),
        "padding_mode": check_choice("padding_mode", padding_mode, PADDING_MODES),
        "transposed": extras is not None,
        "output_padding": tuple(extras or ()),
    }


def refuse_int8(x: _core.View) -> None:
    if x.dtype is _core.DType.int8:
        raise ValueError("input must have a floating-point dtype; for int8 there is quantized_depthwise")


def labels_of(regions: Any) -> dict[str, Any]:
    """The two label maps by name. Both are None if `regions` is."""
    if regions is None:
        return {"input_labels": None, "output_labels": None}
    if not isinstance(regions, tuple | list) or len(regions) != 2 or regions[0] is None or regions[1] is None:
        raise TypeError("regions must be a pair: the labels of the input, and those of the output")
    return {"input_labels": regions[0], "output_labels": regions[1]}


def scales_of(alpha: float, beta: float, gamma: float) -> tuple[float, float, float]:
    return _scale_of("alpha", alpha), _scale_of("beta", beta), _scale_of("gamma", gamma)


def _scale_of(name: str, value: float) -> float:
    """A tensor is refused, since it would get no gradient."""
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    return float(value)


def output_padding_of(transposed: bool, output_padding: PerAxis, padding: Padding) -> list[int] | None:
    """None unless `transposed`."""
    extras = integers("output_padding", output_padding)
    if not transposed and any(extras):
        raise ValueError("output_padding needs transposed=True")
    if transposed and isinstance(padding, str) and padding == "same":
        raise ValueError('a transposed convolution needs its padding in numbers, not "same"')
    return extras if transposed else None
