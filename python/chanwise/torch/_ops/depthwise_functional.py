"""The convolutions of torch.nn.functional, with the depthwise ones on chanwise, and their fused form."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._options.activations import Activation
from chanwise._options.depthwise import Mode, PaddingMode, labels_of
from chanwise._options.geometry import Padding, PerAxis, per_axis
from chanwise._options.problem_line import line_of
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.decisions import remembered
from chanwise.torch._ops.depthwise import TRANSPOSED, Window
from chanwise.torch._ops.depthwise_formula import STOCK, STOCK_TRANSPOSED
from chanwise.torch._ops.jit_trace import is_tracing, shape_of, size_of
from chanwise.torch._ops.operators import FLOATING, autocast, check_tensors, empty_in_layout_of, has_kernels
from chanwise.torch._ops.options import forward_options, mirrored, window_of
from chanwise.torch._ops.transforms import is_transformed

_PLAIN = (Tensor, torch.nn.Parameter)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv1d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    """`torch.nn.functional.conv2d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    """`torch.nn.functional.conv3d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    """`torch.nn.functional.conv_transpose1d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    """`torch.nn.functional.conv_transpose2d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    """`torch.nn.functional.conv_transpose3d`. A depthwise one runs on chanwise, unless PyTorch is faster."""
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
    def stock() -> Tensor:
        return STOCK[rank](x, w, bias, stride, padding, dilation, groups)

    if (geometry := _geometry_of(rank, x, w, stride, padding, dilation, groups)) is None:
        _count_hand_back()
        return stock()
    window, stride, padding, dilation = geometry
    return _convolve(x, w, bias, window, "zeros", stock)


@remembered
def _geometry_of(
    rank: int, x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[Window, Any, Any, Any] | None:
    """The window, and the stride, padding and dilation as PyTorch takes them. None unless it is depthwise."""
    if not _is_depthwise(rank, x, w, groups):
        return None
    if not isinstance(padding, str):
        padding = per_axis("padding", padding, rank)  # PyTorch takes no (before, after) pairs
    elif padding == "same" and per_axis("stride", stride, rank) != [1] * rank:
        raise ValueError(f'padding="same" needs stride 1, as in PyTorch, but stride is {stride!r}')
    window = window_of(rank, stride, padding, dilation, 0)
    return window, per_axis("stride", stride, rank), padding, per_axis("dilation", dilation, rank)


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
    def stock() -> Tensor:
        return STOCK_TRANSPOSED[rank](x, w, bias, stride, padding, output_padding, groups, dilation)

    if not _is_depthwise(rank, x, w, groups) or shape_of(w)[0] != size_of(groups):
        _count_hand_back()
        return stock()
    padding, output_padding = per_axis("padding", padding, rank), per_axis("output_padding", output_padding, rank)
    stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)  # as PyTorch takes them
    window = window_of(rank, stride, padding, dilation, output_padding)
    return _convolve(x, w.flatten(0, 1).unsqueeze(1), bias, window, TRANSPOSED, stock)


def _count_hand_back() -> None:
    # Under enable() the override counts the call. A compiled graph runs no Python to count with.
    if not torch.compiler.is_compiling() and not _core.has_torch_override():
        _core.count_hand_back()


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, window: Window, form: str, stock: Callable[[], Tensor]
) -> Tensor:
    """By PyTorch's rules: the batch axis is optional, and a bias has one axis."""
    if bias is not None and not (isinstance(bias, Tensor) and bias.ndim == 1):
        check_tensors({"bias": bias})
        raise ValueError(f"bias must have one axis, but has shape {tuple(bias.shape)}")
    x, w, bias = autocast(x, w, bias)
    batched = x.ndim == w.ndim
    x = x if batched else x.unsqueeze(0)
    if not is_transformed() and _is_faster_in_pytorch(x, w, bias, window, form):
        _count_hand_back()
        y = _in_layout_of(x, stock() if batched else stock().unsqueeze(0))
    else:
        y = depthwise.convolve(x, w, bias, None, None, window, form)
    return y if batched else y.squeeze(0)


@remembered
def _is_faster_in_pytorch(x: Tensor, w: Tensor, bias: Tensor | None, window: Window, form: str) -> bool:
    """As enable() judges it. Our operator explains an invalid call, and takes those that PyTorch may refuse."""
    # A graph may be run on other sizes, so it always holds our operator.
    if torch.compiler.is_compiling() or is_tracing() or type(x) not in _PLAIN or type(w) not in _PLAIN:
        return False
    has_odd_bias = bias is not None and (bias.dtype, bias.device, bias.shape[0]) != (w.dtype, w.device, w.shape[0])
    if has_odd_bias or (w.device, w.dtype) != (x.device, x.dtype) or 0 in x.shape:
        return False
    if any(extra >= stride for extra, stride in zip(window[4::5], window[::5], strict=True)):
        return False
    dtype = _core.DType[FLOATING[x.dtype]]
    views = {"input": _core.View(dtype, x.shape, x.stride()), "weight": _core.View(dtype, w.shape, w.stride())}
    try:
        problem = _core.make_problem(line_of(depthwise.fields_of(window, form)), views)
    except ValueError:
        return False
    return _core.torch_is_fast(problem, x.get_device() if x.is_cuda else None) is False


def _in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    if not is_channels_last(x.shape, x.stride()):
        return y.contiguous()
    return y if y.movedim(1, -1).is_contiguous() else empty_in_layout_of(x, y.shape).copy_(y)


def _is_depthwise(rank: int, x: Tensor, w: Tensor, groups: int) -> bool:
    """Whether it is, on tensors of a kind that chanwise has kernels for."""
    return (
        isinstance(x, Tensor)
        and isinstance(w, Tensor)
        and has_kernels(x)
        and x.dtype in FLOATING
        and w.layout == torch.strided
        and w.ndim == rank + 2
        and x.ndim in (rank + 1, rank + 2)
        and shape_of(x)[-rank - 1] == size_of(groups) > 0
    )
