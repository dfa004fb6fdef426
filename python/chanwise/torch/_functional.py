"""The convolutions of torch.nn.functional, with the depthwise ones on chanwise."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._window import PerAxis, integers
from chanwise.torch import _autograd

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STOCK = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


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


def _conv(
    rank: int, x: Tensor, w: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    if not _is_depthwise(rank, x, w, groups):
        # Under enable() the override counts the call. A compiled graph runs no Python to count with.
        if not torch.compiler.is_compiling() and not _core.has_torch_override():
            _core.count_hand_back()
        return _STOCK[rank](x, w, bias, stride, padding, dilation, groups)

    window = _window_of(w.shape[2:], stride, padding, dilation)
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, w, bias = _autocast(x, dtype), _autocast(w, dtype), None if bias is None else _autocast(bias, dtype)
    batched = x.ndim == w.ndim
    y: Tensor = _autograd.forward(x if batched else x.unsqueeze(0), w, bias, window)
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


def _window_of(taps: Sequence[int], stride: Any, padding: Any, dilation: Any) -> list[int]:
    strides, dilations = _per_axis("stride", stride, len(taps)), _per_axis("dilation", dilation, len(taps))
    if not isinstance(padding, str):
        totals = [2 * pad for pad in _per_axis("padding", padding, len(taps))]
    elif padding == "valid":
        totals = [0] * len(taps)
    elif padding != "same":
        raise ValueError(f'padding must be "same", "valid" or integers, but is {padding!r}')
    elif strides != [1] * len(taps):
        raise ValueError(f'padding="same" needs stride 1, as in PyTorch, but stride is {stride!r}')
    else:
        totals = [step * (count - 1) for step, count in zip(dilations, taps, strict=True)]
    window = []
    for axis, total in enumerate(totals):
        window += [strides[axis], dilations[axis], total // 2, total - total // 2]
    return window


def _per_axis(name: str, value: Any, rank: int) -> list[int]:
    values = integers(name, value)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} needs one value, or one for each of the {rank} spatial axes, but is {value!r}")
    return values * rank if len(values) == 1 else values


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor
