"""Between real values and integers. None of it waits for a GPU."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from chanwise.torch._ops.jit_trace import shape_of

LEAST, MOST = -128, 127  # a weight leaves out the least
TINY = torch.finfo(torch.float32).tiny  # the least scale whose inverse is finite
_LEAST_SHARE = 2.0**-40  # keeps the factor of an unused channel far from overflow


class Grid(NamedTuple):
    """The values `scale * (q - zero_point)` that an int8 `q` stands for. Both have one element for each channel."""

    scale: Tensor
    zero_point: Tensor

    @classmethod
    def over(cls, low: Tensor, high: Tensor) -> "Grid":
        """The range must hold 0, which stays exact."""
        scale = ((high - low) / (MOST - LEAST)).clamp(min=TINY)
        return cls(scale, (LEAST - low / scale).round().to(torch.int8))

    def ends(self) -> Tensor:
        """The least and the greatest value, as (2, channels)."""
        return torch.stack([(end - self.zero_point.float()) * self.scale for end in (LEAST, MOST)])

    def quantize(self, x: Tensor) -> Tensor:
        return self._in_steps(x).round_().clamp_(LEAST, MOST).to(torch.int8)

    def rounded(self, x: Tensor) -> Tensor:
        """What `quantize(x)` stands for."""
        return self._from_steps(self.quantize(x).float())

    def fake_quantize(self, x: Tensor) -> Tensor:
        """The same, with a gradient of 1 inside the range and 0 outside."""
        return self._from_steps(_round(self._in_steps(x), LEAST))

    def _from_steps(self, steps: Tensor) -> Tensor:
        return steps.sub_(along_channels(self.zero_point, steps)).mul_(along_channels(self.scale, steps))

    def _in_steps(self, x: Tensor) -> Tensor:
        return torch.addcmul(along_channels(self.zero_point, x), x, along_channels(self.scale.reciprocal(), x))


def weight_steps(weight: Tensor, per_channel: bool, *, keeps_sums: bool) -> tuple[Tensor, Tensor]:
    """The integers as floats, with the gradient of fake quantisation, and each filter's scale."""
    magnitudes = weight.detach().abs().amax(list(range(1, weight.ndim)))
    scale = ((magnitudes if per_channel else magnitudes.amax().expand_as(magnitudes)) / MOST).clamp(min=TINY)
    exact = weight / along_filters(scale, weight)
    steps = _round(exact, -MOST)
    if keeps_sums and math.prod(shape_of(weight)[2:]) > 1:
        steps = steps + _to_keep_sums((exact - steps).detach().flatten(2)).view_as(steps)
    return steps, scale


def _to_keep_sums(errors: Tensor) -> Tensor:
    """Neighbouring pixels are alike, so what counts most is the sum of a window's errors, which lie on the last axis.

    This gives a step to the taps that were nearest to rounding the other way, until that sum is under half a step.
    """
    missing = errors.sum(-1, keepdim=True).round()
    order = (errors * missing).argsort(dim=-1, descending=True, stable=True)
    is_moved = torch.arange(errors.shape[-1], device=errors.device) < missing.abs()
    return torch.zeros_like(errors).scatter(-1, order, is_moved * missing.sign())


def in_whole_units(bias: Tensor, unit: Tensor) -> Tensor:
    """Rounded as an integer bias is, with a gradient of 1. It does not saturate: a large float is whole already."""
    steps = bias.detach() / unit
    return bias + ((steps.round() - steps) * unit).nan_to_num(0)


def balancing_scale(weight: Tensor, groups: int) -> Tensor:
    """A factor for each input channel, after which the weights of none are much smaller than those of another.

    It does not depend on the sizes of the filters, so a folded norm does not change it.
    """
    sizes = weight.detach().abs().flatten(2).amax(2).unflatten(0, (groups, -1))  # group, filter, channel

    def mean(values: Tensor, axis: int) -> Tensor:
        return values.mean(axis, keepdim=True).clamp(min=TINY)

    # One huge channel would distort the filters' sizes, so they are taken again once the channels are roughly even.
    filter_sizes = mean(sizes / mean(sizes / mean(sizes, 2), 1), 2)
    return torch.reciprocal((sizes / filter_sizes).amax(1).flatten().clamp(min=_LEAST_SHARE))


def along_channels(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.ndim - 2))


def along_filters(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def _round(steps: Tensor, least: int) -> Tensor:
    # PyTorch's per-channel operator reads its zero points back from the GPU.
    return torch.fake_quantize_per_tensor_affine(steps, 1.0, 0, least, MOST)
