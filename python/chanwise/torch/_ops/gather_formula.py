"""Sliding windows and padding in PyTorch's own operations."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise._options.geometry import positions
from chanwise.torch._ops.decompositions import decomposition, is_constant, positive_part
from chanwise.torch._ops.operators import widened


def pad_ends(x: Tensor, before: Sequence[Any], after: Sequence[Any], mode: str = "constant") -> Tensor:
    """`F.pad` of the last axes, with the amounts in the order of the axes."""
    if all(is_constant(amount, 0) for amount in (*before, *after)):
        return x
    return F.pad(x, _amounts(before, after), mode)


def _amounts(before: Sequence[Any], after: Sequence[Any]) -> list[Any]:
    return [amount for ends in zip(before[::-1], after[::-1], strict=True) for amount in ends]


@decomposition("_pad")
def pad(x: Tensor, before: Sequence[Any], after: Sequence[Any], mode: str, value: float) -> Tensor:
    axes = [axis for axis in range(x.ndim) if not (is_constant(before[axis], 0) and is_constant(after[axis], 0))]
    if not axes:
        return x.clone()
    amounts, first = _amounts(before[axes[0] :], after[axes[0] :]), axes[0]
    if mode == "constant":
        return F.pad(x, amounts, value=value if x.is_floating_point() else min(int(value), torch.iinfo(x.dtype).max))
    only_pads = all(is_constant(amount) and amount >= 0 for amount in amounts)
    if only_pads and x.is_floating_point() and first in (1, 2) and x.ndim - first <= 3:
        return F.pad(x, amounts, mode)
    for axis in axes:
        x = x.index_select(axis, _sources(x.shape[axis], before[axis], after[axis], mode, x.device))
    return x


def _sources(size: Any, before: Any, after: Any, mode: str, device: torch.device) -> Any:
    places = torch.arange(size + before + after, device=device) - before
    if mode == "reflect":
        return size - 1 - (size - 1 - places.abs()).abs()
    if mode == "replicate":
        return size - 1 - (size - 1 - places.clamp(min=0)).clamp(min=0)
    start = positive_part(-before)
    kept = size - start - positive_part(-after)
    return start + (places - start + kept) % (torch.zeros_like(places) + kept)  # ONNX takes no size as the modulus


def _taps(count: Any, taps: Any, stride: int, dilation: int, device: torch.device) -> Tensor:
    """Where each tap of each window lies on an axis, as (count, taps)."""
    return torch.arange(count, device=device)[:, None] * stride + torch.arange(taps, device=device) * dilation


def windows_within(x: Tensor, window: Sequence[Any], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """The windows of a batch of images that has its padding, as (N, C, OH, OW, WH, WW)."""
    rows, columns = (
        _taps(positions(x.shape[2 + axis], *steps, 0), *steps, x.device)
        for axis, steps in enumerate(zip(window, stride, dilation, strict=True))
    )
    return x[:, :, :, columns][:, :, rows].transpose(3, 4)


@decomposition("_sliding_window")
def _windows(x: Tensor, window: Any, stride: Any, dilation: Any, padding: Any, by_position: bool) -> Tensor:
    return windows_within(pad_ends(x, padding, padding), window, stride, dilation)


@decomposition("_sliding_window_transpose")
def _images(y: Tensor, size: Any, stride: Any, dilation: Any, padding: Any, by_position: bool) -> Tensor:
    sums = (widened(y) if y.is_floating_point() else y.long()).transpose(3, 4)
    for axis in (0, 1):
        places = _taps(y.shape[2 + axis], y.shape[4 + axis], stride[axis], dilation[axis], y.device).flatten()
        terms = sums.flatten(2 + axis, 3 + axis).transpose(2 + axis, -1)
        zeros = terms.new_zeros([*terms.shape[:-1], size[axis] + 2 * padding[axis]])
        sums = zeros.scatter_add(-1, places.expand_as(terms), terms).transpose(2 + axis, -1)
    crop = [-amount for amount in padding]
    return pad_ends(sums, crop, crop).to(y.dtype)
