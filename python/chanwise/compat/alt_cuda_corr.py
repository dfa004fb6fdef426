"""Stands in for RAFT's extension `alt_cuda_corr`: one level of the lookup, unscaled, with the channels last.

It also takes every floating dtype and runs on the CPU, and `forward` has gradients of its own.
"""

from typing import Any

import torch
from torch import Tensor

from chanwise._options import lookup as _options
from chanwise.torch._ops import lookup as _lookup
from chanwise.torch._ops.jit_trace import shape_of as _shape_of

__all__ = ["backward", "forward"]


def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """From (B, H, W, C) and (B, H2, W2, C) features and (B, N, H, W, 2) coordinates, one (B, N, n * n, H, W)."""
    images, places, settings = _arguments(fmap1, fmap2, coords, radius)
    return [_stacked([_lookup.look_up(*images, one, *settings) for one in places])]


def backward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """The gradients of the three tensors."""
    images, places, settings = _arguments(fmap1, fmap2, coords, radius)
    gradients = [
        _lookup.lookup_gradients(*images, one, dy, *settings, True, True, True)
        for one, dy in zip(places, corr_grad.unbind(1), strict=True)
    ]
    of_first, of_second, of_coords = zip(*gradients, strict=True)
    return [
        sum(of_first[1:], of_first[0]).permute(0, 2, 3, 1).contiguous(),
        sum(of_second[1:], of_second[0]).transpose(1, 2).reshape(fmap2.shape),
        _stacked(of_coords).movedim(2, 4).contiguous(),
    ]


def _arguments(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> tuple[Any, Any, Any]:
    if fmap1.ndim != 4 or fmap2.ndim != 4 or coords.ndim != 5 or _shape_of(coords)[1] == 0:
        raise ValueError("fmap1 and fmap2 must be (B, H, W, C), and coords (B, N, H, W, 2) with N of at least 1")
    a, b, places = fmap1.permute(0, 3, 1, 2), fmap2.permute(0, 3, 1, 2), coords.movedim(4, 2).unbind(1)
    _options.check_images(_shape_of(a), _shape_of(b), False)
    _options.check_coords(_shape_of(places[0]), _shape_of(a), (2,))
    settings = _shape_of(b)[2:], 1, _options.checked_radius(radius, False), False, False, False, False
    return (a, b.flatten(2)), places, settings


def _stacked(tensors: Any) -> Tensor:
    return tensors[0][:, None] if len(tensors) == 1 else torch.stack(tensors, 1)
