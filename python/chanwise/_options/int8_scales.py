"""The scales of an int8 convolution, for every array library."""

import math
from typing import Any, NamedTuple

from chanwise._options.activations import INT8_ACTIVATIONS
from chanwise._options.choices import check_choice
from chanwise._options.geometry import real


class Scales(NamedTuple):
    input_scale: float
    weight_scale: float
    residual_scale: float
    output_scale: float


def scales_of(
    x_scale: Any, w_scale: Any, y_scale: Any, residual: Any, residual_scale: Any, activation: str
) -> tuple[Scales, Any]:
    """The numbers, and the array with a scale for each filter or None. Without `y_scale`, none of them counts."""
    check_choice("activation", activation, INT8_ACTIVATIONS)
    if y_scale is None:
        if residual is not None or activation != "identity":
            raise ValueError("without y_scale the result is the int32 sums, which take no residual or activation")
        return Scales(1.0, 1.0, 1.0, 1.0), None
    if residual is not None and residual_scale is None:
        raise ValueError("a residual needs its residual_scale")
    per_filter = getattr(w_scale, "ndim", 0) > 0
    scales = Scales(
        _scale_of("x_scale", x_scale),
        1.0 if per_filter else _scale_of("w_scale", w_scale),
        1.0 if residual is None else _scale_of("residual_scale", residual_scale),
        _scale_of("y_scale", y_scale),
    )
    return scales, w_scale if per_filter else None


def check_int8(name: str, dtype: Any) -> None:
    if str(dtype).rpartition(".")[2] != "int8":
        raise ValueError(f"{name} must have dtype int8, but has {dtype}")


def _scale_of(name: str, value: Any) -> float:
    if not 0 < (scale := real(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and positive, but is {scale}")
    return scale
