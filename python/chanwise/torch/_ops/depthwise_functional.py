"""The convolutions of torch.nn.functional, with the depthwise ones on chanwise, and their fused form."""

from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.activations import Activation
from chanwise._options.depthwise import Mode, PaddingMode, labels_of
from chanwise._options.geometry import Padding, PerAxis, per_axis
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.depthwise import TRANSPOSED, Window
from chanwise.torch._ops.depthwise_formula import STOCK, STOCK_TRANSPOSED
from chanwise.torch._ops.jit_trace import shape_of, size_of
from chanwise.torch._ops.operators import autocast, check_tensors, has_kernels
from chanwise.torch._ops.options import forward_options, mirrored, window_of

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv3d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose1d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv_transpose(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose2d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv_transpose(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.conv_transpose3d`. If `groups` is the number of input channels, it runs on chanwise."""
    return _conv_transpose(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def depthwise_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    regions: tuple[Tensor, Tensor] | None = None,
    residual: Tensor | None = None,
    activation: Activation = "identity",
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 1.0,
) -> Tensor:
    """activation(alpha * conv(x, w) + beta * bias + gamma * residual) in one pass, with autograd and autocast.

    `x` is (N, C, *size) and `w` is (C*M, 1, *taps), with one to three spatial axes. The options are those of
    `chanwise.depthwise_conv`, so padding="same" takes any stride.
    """
    labels = labels_of(regions)
    check_tensors({"x": x, "w": w}, bias=bias, residual=residual, **labels)
    geometry = x.ndim, w.ndim, stride, padding, dilation, padding_mode, transposed, output_padding
    options = forward_options(mode, activation, alpha, beta, gamma, *geometry)
    y: Tensor = depthwise.forward(*autocast(x, mirrored(w, mode), bias, residual), *labels.values(), *options)
    return y


def _conv(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    if not _is_depthwise(rank, x, w, groups):
        _count_hand_back()
        return STOCK[rank](x, w, bias, stride, padding, dilation, groups)
    if not isinstance(padding, str):
        padding = per_axis("padding", padding, rank)  # PyTorch takes no (before, after) pairs
    elif padding == "same" and per_axis("stride", stride, rank) != [1] * rank:
        raise ValueError(f'padding="same" needs stride 1, as in PyTorch, but stride is {stride!r}')
    return _convolve(x, w, bias, window_of(rank, stride, padding, dilation, 0), "zeros")


def _conv_transpose(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Tensor:
    if not _is_depthwise(rank, x, w, groups) or shape_of(w)[0] != size_of(groups):
        _count_hand_back()
        return STOCK_TRANSPOSED[rank](x, w, bias, stride, padding, output_padding, groups, dilation)
    window = window_of(rank, stride, per_axis("padding", padding, rank), dilation, output_padding)
    return _convolve(x, w.flatten(0, 1).unsqueeze(1), bias, window, TRANSPOSED)


def _count_hand_back() -> None:
    # Under enable() the override counts the call. A compiled graph runs no Python to count with.
    if not torch.compiler.is_compiling() and not _core.has_torch_override():
        _core.count_hand_back()


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, window: Window, form: str) -> Tensor:
    """By PyTorch's rules: the batch axis is optional, and a bias has one axis."""
    if bias is not None and not (isinstance(bias, Tensor) and bias.ndim == 1):
        check_tensors({"bias": bias})
        raise ValueError(f"bias must have one axis, but has shape {tuple(bias.shape)}")
    x, w, bias = autocast(x, w, bias)
    batched = x.ndim == w.ndim
    y: Tensor = depthwise.convolve(x if batched else x.unsqueeze(0), w, bias, None, None, window, form)
    return y if batched else y.squeeze(0)


def _is_depthwise(rank: int, x: Tensor, w: Tensor, groups: int) -> bool:
    """Whether it is, on tensors of a kind that chanwise has kernels for."""
    return (
        isinstance(x, Tensor)
        and isinstance(w, Tensor)
        and has_kernels(x)
        and x.dtype in _DTYPES
        and w.layout == torch.strided
        and w.ndim == rank + 2
        and x.ndim in (rank + 1, rank + 2)
        and shape_of(x)[-rank - 1] == size_of(groups) > 0
    )
