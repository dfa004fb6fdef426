"""The convolutions of torch.nn.functional, with the depthwise ones on chanwise, and their fused form."""

from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from chanwise import _core
from chanwise._form import Activation, Mode, PaddingMode, output_padding_of, scale_of
from chanwise._window import Padding, PerAxis, integers, padding_ends
from chanwise.torch import _autograd
from chanwise.torch._operators import TRANSPOSED, Window, check_tensors

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STOCK = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_STOCK_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}
_MODES, _PADDING_MODES, _ACTIVATIONS = get_args(Mode), get_args(PaddingMode), get_args(Activation)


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
    check_tensors({"x": x, "w": w}, bias=bias, residual=residual)
    if not (3 <= x.ndim == w.ndim <= 5):
        raise ValueError(f"x and w must both have 3, 4 or 5 axes, but have {x.ndim} and {w.ndim}")
    _check_choice("mode", mode, _MODES)
    _check_choice("padding_mode", padding_mode, _PADDING_MODES)
    _check_choice("activation", activation, _ACTIVATIONS)
    if transposed and padding_mode != "zeros":
        raise ValueError("a transposed convolution takes only padding_mode zeros")
    extras = output_padding_of(transposed, output_padding, padding)
    window = _window_of(x, w, stride, padding_ends(padding), dilation, extras or 0)
    scales = scale_of("alpha", alpha), scale_of("beta", beta), scale_of("gamma", gamma)
    if mode == "convolution":
        w = w.flip(list(range(2, w.ndim)))
    form = TRANSPOSED if transposed else padding_mode
    y: Tensor = _autograd.forward(*_autocast(x, w, bias, residual), window, form, activation, *scales, False)
    return y


def _conv(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    if not _is_depthwise(rank, x, w, groups):
        _count_hand_back()
        return _STOCK[rank](x, w, bias, stride, padding, dilation, groups)
    if not isinstance(padding, str):
        padding = integers("padding", padding)  # PyTorch takes no (before, after) pairs
    ends = padding_ends(padding)
    if ends is None and _per_axis("stride", stride, rank) != [1] * rank:
        raise ValueError(f'padding="same" needs stride 1, as in PyTorch, but stride is {stride!r}')
    return _convolve(x, w, bias, _window_of(x, w, stride, ends, dilation, 0), "zeros")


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
    if not _is_depthwise(rank, x, w, groups) or w.shape[0] != groups:
        _count_hand_back()
        return _STOCK_TRANSPOSED[rank](x, w, bias, stride, padding, output_padding, groups, dilation)
    pads = integers("padding", padding)
    window = _window_of(x, w, stride, (pads, pads), dilation, output_padding)
    return _convolve(x, w.flatten(0, 1).unsqueeze(1), bias, window, TRANSPOSED)


def _count_hand_back() -> None:
    # Under enable() the override counts the call. A compiled graph runs no Python to count with.
    if not torch.compiler.is_compiling() and not _core.has_torch_override():
        _core.count_hand_back()


def _convolve(x: Tensor, w: Tensor, bias: Tensor | None, window: Window, form: str) -> Tensor:
    """By PyTorch's rules: the batch axis is optional, and a bias has one axis."""
    check_tensors({}, bias=bias)
    if bias is not None and bias.ndim != 1:
        raise ValueError(f"bias must have one axis, but has shape {tuple(bias.shape)}")
    x, w, bias = _autocast(x, w, bias)
    batched = x.ndim == w.ndim
    y: Tensor = _autograd.convolve(x if batched else x.unsqueeze(0), w, bias, window, form)
    return y if batched else y.squeeze(0)


def _is_depthwise(rank: int, x: Tensor, w: Tensor, groups: int) -> bool:
    """Whether it is, on tensors of a kind that chanwise has kernels for."""
    return (
        isinstance(x, Tensor)
        and isinstance(w, Tensor)
        and (x.is_cpu or (x.is_cuda and torch.version.hip is None))
        and x.dtype in _DTYPES
        and x.layout == w.layout == torch.strided
        and w.ndim == rank + 2
        and x.ndim in (rank + 1, rank + 2)
        and x.shape[-rank - 1] == groups > 0
    )


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}")


def _window_of(x: Tensor, w: Tensor, stride: Any, ends: Any, dilation: Any, output_padding: Any) -> Window:
    """`ends` is a result of `padding_ends`. "same" is worked out in Python, because sizes may be symbols."""
    rank = w.ndim - 2
    strides, dilations = _per_axis("stride", stride, rank), _per_axis("dilation", dilation, rank)
    extras = _per_axis("output_padding", output_padding, rank)
    if ends is None:
        axes = zip(x.shape[-rank:], w.shape[2:], strides, dilations, strict=True)
        # With a stride below 1 the operator raises the error.
        totals = [max(gap * (taps - 1) - (size - 1) % max(step, 1), 0) for size, taps, step, gap in axes]
        befores, afters = [total // 2 for total in totals], [total - total // 2 for total in totals]
    else:
        befores, afters = _per_axis("padding", ends[0], rank), _per_axis("padding", ends[1], rank)
    return [value for axis in zip(strides, dilations, befores, afters, extras, strict=True) for value in axis]


def _per_axis(name: str, value: Any, rank: int) -> list[int]:
    values = integers(name, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} needs one value, or one for each of the {rank} spatial axes, but is {value!r}")
    return values * rank if len(values) == 1 else values


def _autocast(*tensors: Any) -> Sequence[Any]:
    """The tensors, of which all but the first may be None, as autocast would hand them to a convolution."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]
