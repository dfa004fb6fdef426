"""Int8 depthwise convolution, on the arrays of any library."""

from typing import SupportsFloat

from chanwise._arrays.call import Array, Call, Result
from chanwise._options.activations import Activation
from chanwise._options.depthwise import Mode, PaddingMode, form_of
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.int8_scales import check_int8, scales_of


def quantized_depthwise(
    x: Array,
    w: Array,
    x_scale: SupportsFloat | None,
    w_scale: SupportsFloat | Array | None,
    y_scale: SupportsFloat | None,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    activation: Activation = "identity",
    *,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    residual: Array | None = None,
    residual_scale: SupportsFloat | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """`depthwise_conv` of int8 arrays, each of which stands for its integers times its scale.

    Args:
        w_scale: A number, or a float32 array with one for each filter.
        y_scale: That of the int8 result, which is rounded to nearest even and saturated. If it is None, the result is
            the int32 sums with their bias, and the other scales are not read.
        bias: One int32 for each filter, in units of x_scale * w_scale.
        residual: An int8 array of the result's shape, whose real values are added before the activation.
    """
    scales, per_filter = scales_of(x_scale, w_scale, y_scale, residual, residual_scale, activation)
    call = Call("x", x)
    check_int8("x", call.first.view.dtype.name)
    operands = {
        "input": call.first,
        "weight": call.read("w", w),
        "weight_scales": call.read_optional("w_scale", per_filter),
        "bias": call.read_optional("bias", bias),
        "residual": call.read_optional("residual", residual),
    }
    dtype = "int32" if y_scale is None else "int8"
    if out is not None and (given := call.write("out", out).view.dtype.name) != dtype:
        raise ValueError(f"out must have dtype {dtype}, but has {given}")
    fields = form_of(stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    fields |= {"activation": activation, "output.dtype": dtype, **scales._asdict()}
    (y,) = call.run(fields, operands, [Result("output", call.channels_last)], out, algorithm)
    return y  # type: ignore[no-any-return]
