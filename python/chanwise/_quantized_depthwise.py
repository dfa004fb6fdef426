"""Int8 depthwise convolution, on the arrays of any library."""

from typing import SupportsFloat

from chanwise import _core
from chanwise._activations import Activation
from chanwise._call import Array, Call, Result
from chanwise._form import Mode, PaddingMode, form_of
from chanwise._geometry import Padding, PerAxis
from chanwise._int8_scales import check_int8, scales_of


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
    input, weight, own_scales = call.first, call.read("w", w), call.read_optional("w_scale", per_filter)
    check_int8("x", input.view.dtype.name)
    offset, added = call.read_optional("bias", bias), call.read_optional("residual", residual)
    shapes = input.view.shape, weight.view.shape
    form = form_of(*shapes, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    dtype = "int32" if y_scale is None else "int8"
    (y,), (output,) = call.results(out, [Result(form.output_shape(*shapes), image=True, dtype=dtype)])
    if output.view.dtype.name != dtype:
        raise ValueError(f"out must have dtype {dtype}, but has {output.view.dtype.name}")
    operands = input, weight, output, offset, added, None, None, None, None
    epilogue = _core.Epilogue(_core.Activation[activation], 1, 1, 1, False)
    quantization = _core.Quantization(*scales, None if own_scales is None else own_scales.view)
    call.run(form.problem(_core.Pass.forward, operands, epilogue, quantization), (*operands, own_scales), algorithm)
    return y  # type: ignore[no-any-return]
