"""Decides by the planner's estimate which parallel filters become one."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._arrays.libraries import PYTORCH
from chanwise._options.problem_line import line_of
from chanwise.torch._rewrite.filter import Filter
from chanwise.torch._rewrite.layers import copy_of, is_plain_conv

# By rank. A large image is the cautious guess: on a small one, most of a needlessly large filter meets only padding.
_TYPICAL_SIZES = {1: 1024, 2: 56, 3: 16}
_TYPICAL_BATCH = 32


class Image(NamedTuple):
    """What a convolution is given, in the type that it computes in."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_channels_last: bool = False


def images_in(model: nn.Module, example: Any) -> dict[nn.Module, Image]:
    """Of each convolution that runs. A copy does the running, since that may change a model's state."""
    images, twin = {}, copy_of(model)
    originals = dict(zip(twin.modules(), model.modules(), strict=True))

    def note(conv: Any, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        if inputs and (x := inputs[0]).ndim == conv.weight.ndim and x.numel() > 0:
            images[originals[conv]] = Image(tuple(x.shape), y.dtype, is_channels_last(x.shape, x.stride()))

    given = example if isinstance(example, tuple) else (example,)
    arguments = tuple(one.clone() if isinstance(one, Tensor) else one for one in given)
    for conv in filter(is_plain_conv, twin.modules()):
        conv.register_forward_hook(note)
    twin(*arguments)
    return images


def merge_where_faster(filters: list[Filter], image: Image | None) -> list[tuple[list[int], Filter]]:
    """Merges the pair that gains most, until none gains. Returns what remains, each with the indices of its parts."""
    groups = [([index], one) for index, one in enumerate(filters)]
    if image is None:
        first = filters[0]
        side = max(_TYPICAL_SIZES[len(first.axes)], *(axis.span for one in filters for axis in one.axes))
        image = Image((_TYPICAL_BATCH, first.channels, *[side] * len(first.axes)), first.layer.weight.dtype)
    while True:
        offers = []
        for (i, (_, left)), (j, (_, right)) in itertools.combinations(enumerate(groups), 2):
            if not left.why_not_beside(right):
                both = left.beside(right)
                # Apart, they need no pass for their sum either, since one takes the other as its residual.
                apart = _estimate_us(left, image, False) + _estimate_us(right, image, True)
                offers.append((apart - _estimate_us(both, image, False), i, j, both))
        gain, i, j, both = max(offers, key=lambda offer: offer[0], default=(0, 0, 0, filters[0]))
        if gain <= 0:
            return groups
        groups[i] = groups[i][0] + groups.pop(j)[0], both


def _estimate_us(one: Filter, image: Image, with_residual: bool) -> float:
    if not one.is_depthwise:  # PyTorch runs it, in a time that goes with its taps, and then adds
        return math.prod(axis.taps for axis in one.axes) + with_residual / 2
    fields = {
        "": "depthwise",
        "input": image.shape,
        "filter": one.size,
        "stride": [axis.stride for axis in one.axes],
        "dilation": [axis.dilation for axis in one.axes],
        "padding": [":".join(map(str, axis.padding or ())) for axis in one.axes],
        "padding_mode": one.padding_mode,
        "multiplier": len(one.weight) // one.channels,
        "bias": True,
        "residual": with_residual,
        "dtype": str(image.dtype).removeprefix("torch."),
        "layout": "last" if image.is_channels_last else "first",
    }
    problem = _core.parse_problem(line_of(fields))
    return _core.explain(problem, _card_of(one.weight.device), PYTORCH.allows_split())[0].estimate_us


def _card_of(device: torch.device) -> _core.Gpu | None:
    return _core.describe_gpu(device.index) if device.type == "cuda" else None
