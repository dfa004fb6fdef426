"""Depthwise convolution in PyTorch's own operations."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise.torch._ops.activations import CURVES, activate
from chanwise.torch._ops.decompositions import decomposition, is_constant
from chanwise.torch._ops.depthwise import SAME, TRANSPOSED, Window
from chanwise.torch._ops.gather_formula import pad_ends, windows_within
from chanwise.torch._ops.jit_trace import sizes_of

STOCK = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
STOCK_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}

_MOST_EXACT_TAPS = 1024  # whose int8 products float32 sums without rounding


def ends_of(x: Any, taps: Sequence[int], window: Window) -> tuple[list[Any], list[Any]]:
    """The padding before and after each spatial axis. It reads `x` only if `depends_on_size`."""
    befores, afters = list(window[2::5]), list(window[3::5])
    if is_constant(befores[0], SAME):
        for axis, (count, stride, dilation) in enumerate(zip(taps, window[0::5], window[1::5], strict=True)):
            total = reach = dilation * (count - 1)
            if stride > 1 and reach > 0:
                total = reach - (x.shape[axis - len(taps)] - 1) % stride
                if reach < stride - 1:  # max(total, 0), with no branch, and no `abs` for TorchScript to refuse
                    total = total * ((total + stride) // stride)
            befores[axis], afters[axis] = total // 2, total - total // 2
    return befores, afters


def depends_on_size(window: Window) -> bool:
    return window[2] == SAME and max(window[0::5]) > 1


def is_symmetric(befores: Sequence[Any], afters: Sequence[Any]) -> bool:
    """Whether PyTorch's convolutions take this padding."""
    return all(map(is_constant, (*befores, *afters))) and list(befores) == list(afters)


def padded(x: Tensor, taps: Sequence[int], window: Window, mode: str, *, fully: bool = False) -> tuple[Tensor, Any]:
    """`x` with its padding, unless a convolution can add that, and what is left for the convolution to add."""
    befores, afters = ends_of(x, taps, window)
    if mode == "zeros" and is_symmetric(befores, afters) and not fully:
        return x, befores
    return pad_ends(x, befores, afters, "constant" if mode == "zeros" else mode), [0] * len(taps)


def convolution(x: Tensor, w: Tensor, bias: Tensor | None, window: Window, form: str, groups: int) -> Tensor:
    """With any groups, unless it is transposed."""
    taps, stride, dilation = sizes_of(w)[2:], window[0::5], window[1::5]
    if form != TRANSPOSED:
        x, padding = padded(x, taps, window, form)
        return STOCK[len(taps)](x, w, bias, stride, padding, dilation, groups)
    scatter, w = STOCK_TRANSPOSED[len(taps)], w.reshape(groups, -1, *taps)
    befores, afters, extras = window[2::5], window[3::5], window[4::5]
    if is_symmetric(befores, afters):
        return scatter(x, w, bias, stride, befores, extras, groups, dilation)
    y = scatter(x, w, None, stride, 0, 0, groups, dilation)
    y = pad_ends(y, [-one for one in befores], [extra - one for extra, one in zip(extras, afters, strict=True)])
    return y if bias is None else y + _along_channels(bias, y)


def within_regions(x: Tensor, w: Tensor, input_labels: Tensor, output_labels: Tensor, window: Window) -> Tensor:
    channels, taps = _channels_of(x), sizes_of(w)[2:]
    values, labels = (
        windows_within(padded(one, taps, window, "zeros", fully=True)[0], taps, window[0::5], window[1::5])
        for one in (x, input_labels[:, None].int())
    )
    values = values.masked_fill(labels != output_labels[:, None, :, :, None, None].int(), 0)
    return torch.einsum("nchwk,cmk->ncmhw", values.flatten(4), w.reshape(channels, -1, math.prod(taps))).flatten(1, 2)


@decomposition("_depthwise_conv")
def _forward(x: Tensor, w: Tensor, bias: Any, residual: Any, *others: Any) -> Any:
    input_labels, output_labels, window, form, activation, alpha, beta, gamma, derivative = others
    w, bias = scaled(w, alpha), scaled(bias, beta)
    if input_labels is not None:
        v = within_regions(x, w, input_labels, output_labels, window)
    elif bias is None or bias.ndim > 1:
        v = convolution(x, w, None, window, form, _channels_of(x))
    else:
        v, bias = convolution(x, w, bias, window, form, _channels_of(x)), None
    if bias is not None:
        v = v + (bias if bias.ndim > 1 else _along_channels(bias, v))
    if residual is not None:
        v = v + scaled(residual, gamma)
    return CURVES[activation].slope(v) if derivative else activate(activation, v)


@decomposition("_quantized_depthwise")
def _quantized(x: Tensor, w: Tensor, bias: Any, residual: Any, w_scales: Any, *others: Any) -> Any:
    window, form, activation, x_scale, w_scale, residual_scale, y_scale, gives_sums = others
    dtype = torch.float32 if math.prod(sizes_of(w)[2:]) <= _MOST_EXACT_TAPS else torch.float64
    # A runtime may convolve by a transform, which is not exact.
    sums = convolution(x.to(dtype), w.to(dtype), None, window, form, _channels_of(x)).round()
    if bias is not None:
        limits = torch.iinfo(torch.int32)
        sums = (sums.double() + _along_channels(bias, sums).double()).clamp(limits.min, limits.max)
    if gives_sums:
        return sums.int()
    v = sums.float() * (x_scale * w_scale if w_scales is None else x_scale * _along_channels(w_scales, sums))
    if residual is not None:
        v = v + residual.float() * residual_scale
    return (activate(activation, v) / y_scale).round().clamp(-128, 127).to(torch.int8)


def _channels_of(x: Tensor) -> int:
    return int(sizes_of(x)[1])


def scaled(tensor: Any, scale: float) -> Any:
    return tensor if tensor is None or scale == 1 else tensor * scale


def _along_channels(values: Tensor, batch: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (batch.ndim - 2))
