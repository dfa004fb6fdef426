"""Stands in for RAFT-Stereo's extension `corr_sampler`: one level of the lookup in a stored volume."""

from torch import Tensor

from chanwise.torch._ops.lookup import volume_gradients as _volume_gradients
from chanwise.torch._ops.lookup_functional import volume_lookup as _volume_lookup

__all__ = ["backward", "forward"]


def forward(volume: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """From a (B, H, W1, W2) volume and the first channel of (B, 1 or 2, H, W1) coordinates, one (B, n, H, W1)."""
    return [_volume_lookup(volume.movedim(3, 1), coords[:, :1], 1, radius)]


def backward(volume: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """The volume's gradient."""
    gradient, _ = _volume_gradients(volume.movedim(3, 1)[:, None], coords[:, :1], corr_grad, 1, radius, True, False)
    return [gradient[:, 0].movedim(1, 3)]
