"""A convolution as a float64 value, which absorbs norms and other convolutions and is rounded once, into a layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise._arrays.libraries import PYTORCH
from chanwise._options.geometry import padding_ends, per_axis
from chanwise.torch._rewrite.folding import fold_batch_norm, scale_and_shift
from chanwise.torch._rewrite.layers import CONVS, ignores_autocast, is_depthwise, twin_of, why_not_foldable
from chanwise.torch._rewrite.stand_ins import has_channels_last
from chanwise.torch.nn import DepthwiseConv1d, DepthwiseConv2d, DepthwiseConv3d
from chanwise.torch.nn._depthwise import _DepthwiseConv

_LAYERS = {1: DepthwiseConv1d, 2: DepthwiseConv2d, 3: DepthwiseConv3d}


@dataclass(frozen=True)
class Axis:
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int] | None  # None is "same" with a stride, which depends on the input's size

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def sizing(self) -> tuple[int, int]:
        """The stride and the growth in: output size = ceil((input size + growth) / stride)."""
        return self.stride, 0 if self.padding is None else sum(self.padding) - self.span + 1


@dataclass(frozen=True)
class Filter:
    layer: Any  # that it started from, which has the type, the device and the layout
    weight: Tensor
    bias: Tensor
    channels: int  # of the input
    axes: tuple[Axis, ...]
    padding_mode: Any

    @classmethod
    def of(cls, layer: Any) -> "Filter":
        """Of a plain convolution without an activation."""
        weight = layer.weight.detach().double()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().double()
        if isinstance(layer, _DepthwiseConv):
            return cls(
                layer, layer.alpha * weight, layer.beta * bias, layer.channels, axes_of(layer), layer.padding_mode
            )
        return cls(layer, weight, bias, layer.in_channels, axes_of(layer), layer.padding_mode)

    @property
    def is_depthwise(self) -> bool:
        return is_depthwise(self.layer)

    @property
    def is_padded(self) -> bool:
        return any(axis.padding != (0, 0) for axis in self.axes)

    @property
    def size(self) -> str:
        return "x".join(str(axis.taps) for axis in self.axes)

    def identity(self) -> "Filter":
        """The filter with the same groups that passes on this one's input."""
        width = self.weight.shape[1]
        weight = (
            torch.eye(width).to(self.weight).repeat(self.channels // width, 1).view(-1, width, *[1] * len(self.axes))
        )
        axes = (Axis(1, 1, 1, (0, 0)),) * len(self.axes)
        return replace(self, weight=weight, bias=weight.new_zeros(self.channels), axes=axes)

    def before(self, norm: nn.Module, *, shifts: bool = True) -> "Filter":
        """Of the terms of a sum, all take the norm's scale, but only one its shift."""
        weight, bias = fold_batch_norm(self.weight, self.bias, norm)
        return replace(self, weight=weight, bias=bias if shifts else self.bias * scale_and_shift(norm)[0])

    def after(self, norm: nn.Module) -> "Filter":
        """Only for one group, and without padding, which the norm's shift would miss."""
        scale, shift = (one.view(-1, *[1] * len(self.axes)) for one in scale_and_shift(norm))
        return replace(self, weight=self.weight * scale, bias=self.bias + (self.weight * shift).flatten(1).sum(1))

    def why_not_beside(self, other: "Filter") -> str:
        """Why no single filter gives the sum of the two. Empty if one does."""
        if (self.channels, len(self.weight)) != (other.channels, len(other.weight)):
            return "their channels differ"
        if self.weight.shape[1] != other.weight.shape[1]:
            return "their groups differ"
        if [axis.sizing for axis in self.axes] != [axis.sizing for axis in other.axes]:
            return "their strides or output sizes differ"
        if any(axis.padding is None for axis in self.axes + other.axes):
            return 'padding "same" with a stride depends on the size of the input'
        if self.is_padded and other.is_padded and self.padding_mode != other.padding_mode:
            return "their padding modes differ"
        axes = [union_of(*pair)[0] for pair in zip(self.axes, other.axes, strict=True)]
        is_fixed = ignores_autocast(self.layer) or ignores_autocast(other.layer)  # the drop-in layer has few options
        if is_fixed and (
            any(axis.dilation > 1 for axis in axes) or {self.padding_mode, other.padding_mode} != {"zeros"}
        ):
            return "the drop-in layer cannot hold their sum"
        if (is_fixed or not self.is_depthwise) and not _is_centred(axes) and tuple(axes) not in (self.axes, other.axes):
            return "their sum would need uneven padding"
        return ""

    def beside(self, other: "Filter") -> "Filter":
        """Each tap keeps its offset from the output's position, so the two need not share a centre."""
        axes, places = zip(*map(union_of, self.axes, other.axes), strict=True)
        weight = self.weight.new_zeros(*self.weight.shape[:2], *(axis.taps for axis in axes))
        for part, place in zip((self, other), zip(*places, strict=True), strict=True):
            weight[(..., *place)] += part.weight
        padding_mode = (self if self.is_padded else other).padding_mode
        larger = max(self, other, key=lambda one: one.weight.numel())
        return replace(larger, weight=weight, bias=self.bias + other.bias, axes=axes, padding_mode=padding_mode)

    def to_layer(self, *, as_ours: bool = False) -> Any:
        """Of its old class, where that can hold it."""
        like, taps = self.layer.weight, tuple(axis.taps for axis in self.axes)
        stride, dilation = tuple(axis.stride for axis in self.axes), tuple(axis.dilation for axis in self.axes)
        is_reshaped = (self.axes, self.padding_mode) != (axes_of(self.layer), self.layer.padding_mode)
        if as_ours or isinstance(self.layer, _DepthwiseConv) or (is_reshaped and not _is_centred(self.axes)):
            options = {"multiplier": len(self.weight) // self.channels, "padding_mode": self.padding_mode}
            kind = _LAYERS[len(self.axes)]
            layer: Any = kind(self.channels, taps, stride, _padding_of(self.axes), dilation, device="meta", **options)
            layer.training = self.layer.training
        else:
            layer = twin_of(self.layer)
            if is_reshaped:
                layer.kernel_size, layer.dilation, layer.padding = taps, dilation, _padding_of(self.axes)
                layer.padding_mode = self.padding_mode
                layer._reversed_padding_repeated_twice = [end for end in layer.padding[::-1] for _ in range(2)]
        # A weight's strides decide the layout of what PyTorch's convolution returns.
        if like.shape == self.weight.shape:
            weight = torch.empty_like(like)
        else:
            weight = PYTORCH.empty(like, self.weight.shape, has_channels_last(like))
        layer.weight = nn.Parameter(weight.copy_(self.weight), like.requires_grad)
        layer.bias = nn.Parameter(self.bias.to(like.dtype, copy=True), like.requires_grad)
        return layer


@torch.no_grad()
def merge_branches(*branches: nn.Module) -> nn.Module:
    """One `nn.DepthwiseConv1d`, `2d` or `3d` of ours that gives the sum of the branches in evaluation mode.

    A branch is a depthwise convolution, a batch norm, an `nn.Identity`, or an `nn.Sequential` of these in which only
    the first may be a convolution. The result is a single filter whether or not that is faster.
    """
    chains = [list(branch) if type(branch) is nn.Sequential else [branch] for branch in branches]
    filters: dict[int, Filter] = {}
    for index, chain in enumerate(chains):
        chain[:] = [layer for layer in chain if type(layer) is not nn.Identity]
        for position, layer in enumerate(chain):
            if not isinstance(layer, _BatchNorm if position else (*CONVS, _BatchNorm)):
                raise TypeError(
                    f"branch {index} must be a convolution and then batch norms, but has a {type(layer).__name__} "
                    f"at position {position}"
                )
            if reason := why_not_foldable(layer):
                raise ValueError(f"the {type(layer).__name__} of branch {index} {reason}")
        if chain and isinstance(chain[0], CONVS):
            filters[index] = Filter.of(chain.pop(0))
            if not filters[index].is_depthwise:
                raise ValueError(f"the convolution of branch {index} is not depthwise")
    if not filters:
        raise ValueError("at least one branch must have a convolution")

    first, total = next(iter(filters.values())), None
    for index, norms in enumerate(chains):
        part = filters.get(index) or first.identity()
        for norm in norms:
            part = part.before(norm)
        if total is not None and (reason := total.why_not_beside(part)):
            raise ValueError(f"branch {index} does not merge with those before it: {reason}")
        total = part if total is None else total.beside(part)
    merged: nn.Module = (total or first).to_layer(as_ours=True)
    return merged.eval()


def axes_of(conv: Any) -> tuple[Axis, ...]:
    rank = len(conv.kernel_size)
    ends = padding_ends(conv.padding)
    pairs = ends and list(zip(*(per_axis("padding", end, rank) for end in ends), strict=True))
    is_strided = any(stride > 1 for stride in conv.stride)
    axes = []
    for index, (taps, stride, dilation) in enumerate(zip(conv.kernel_size, conv.stride, conv.dilation, strict=True)):
        total = dilation * (taps - 1)
        same = None if is_strided else (total // 2, total - total // 2)
        axes.append(Axis(taps, stride, dilation, pairs[index] if pairs else same))
    return tuple(axes)


def union_of(*axes: Any) -> tuple[Axis, list[slice]]:
    """The smallest axis that has the taps of all, and where those of each lie in it."""
    before, after = (max(axis.padding[end] for axis in axes) for end in (0, 1))
    starts = [before - axis.padding[0] for axis in axes]
    step = math.gcd(*starts, *(axis.dilation for axis in axes if axis.taps > 1)) or 1
    places = [
        slice(start // step, (start + axis.span - 1) // step + 1, max(axis.dilation // step, 1))
        for start, axis in zip(starts, axes, strict=True)
    ]
    return Axis(max(place.stop for place in places), axes[0].stride, step, (before, after)), places


def _is_centred(axes: Sequence[Axis]) -> bool:
    return all(axis.padding is not None and axis.padding[0] == axis.padding[1] for axis in axes)


def _padding_of(axes: tuple[Axis, ...]) -> Any:
    pairs = [axis.padding for axis in axes if axis.padding is not None]
    if not pairs:
        return "same"
    # Plain numbers take the layer less time to check on each call.
    return tuple(before if before == after else (before, after) for before, after in pairs)
