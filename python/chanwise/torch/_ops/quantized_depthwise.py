"""Int8 depthwise convolution in PyTorch."""

from typing import SupportsFloat

from torch import Tensor

from chanwise._options.activations import Activation
from chanwise._options.depthwise import Mode, PaddingMode
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.int8_scales import check_int8, scales_of
from chanwise.torch._ops.depthwise import quantized
from chanwise.torch._ops.operators import check_tensors, dispatch
from chanwise.torch._ops.options import forward_options, mirrored


def quantized_depthwise(
    x: Tensor,
    w: Tensor,
    x_scale: SupportsFloat | None,
    w_scale: SupportsFloat | Tensor | None,
    y_scale: SupportsFloat | None,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    activation: Activation = "identity",
    *,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    residual: Tensor | None = None,
    residual_scale: SupportsFloat | None = None,
) -> Tensor:
    """`depthwise_conv` of `torch.int8` tensors. The arguments are those of `chanwise.quantized_depthwise`."""
    scales, per_filter = scales_of(x_scale, w_scale, y_scale, residual, residual_scale, activation)
    check_tensors({"x": x, "w": w}, bias=bias, residual=residual, w_scale=per_filter)
    check_int8("x", x.dtype)
    geometry = x.ndim, w.ndim, stride, padding, dilation, padding_mode, transposed, output_padding
    window, form, *_ = forward_options(mode, activation, 1.0, 1.0, 1.0, *geometry)
    per_filter = None if per_filter is None else per_filter.detach()
    arguments = x, mirrored(w, mode), bias, residual, per_filter, window, form, activation, *scales, y_scale is None
    y: Tensor = dispatch(quantized, *arguments)
    return y
