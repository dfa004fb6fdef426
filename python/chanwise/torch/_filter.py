"""A convolution as a float64 value, which absorbs norms and other convolutions and is rounded once, into a layer."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise._activations import Activation
from chanwise._geometry import padding_ends, per_axis
from chanwise.torch._folding import fold_batch_norm, scale_and_shift
from chanwise.torch._graph import CONVS, childless, why_not_plain
from chanwise.torch.nn import DepthwiseConv1d, DepthwiseConv2d, DepthwiseConv3d, _DepthwiseConv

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
    is_merged: bool = False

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
        return isinstance(self.layer, _DepthwiseConv) or self.layer.groups == self.channels > 1

    @property
    def is_padded(self) -> bool:
        return any(axis.padding != (0, 0) for axis in self.axes)

    @property
    def size(self) -> str:
        return "x".join(str(axis.taps) for axis in self.axes)

    def identity(self) -> "Filter":
        """The depthwise filter that passes on this one's input."""
        weight = self.weight.new_ones(self.channels, 1, *[1] * len(self.axes))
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
        """Why no single depthwise filter gives the sum of the two. Empty if one does."""
        if (self.channels, len(self.weight)) != (other.channels, len(other.weight)):
            return "their channels differ"
        if [axis.sizing for axis in self.axes] != [axis.sizing for axis in other.axes]:
            return "their strides or output sizes differ"
        if any(axis.padding is None for axis in self.axes + other.axes):
            return 'padding "same" with a stride depends on the size of the input'
        if self.is_padded and other.is_padded and self.padding_mode != other.padding_mode:
            return "their padding modes differ"
        return ""

    def beside(self, other: "Filter") -> "Filter":
        """Each tap keeps its offset from the output's position, so the two need not share a centre."""
        axes, places = zip(*map(_union, self.axes, other.axes), strict=True)
        weight = self.weight.new_zeros(len(self.weight), 1, *(axis.taps for axis in axes))
        for part, place in zip((self, other), zip(*places, strict=True), strict=True):
            weight[(..., *place)] += part.weight
        padding_mode = (self if self.is_padded else other).padding_mode
        bias = self.bias + other.bias
        return replace(self, weight=weight, bias=bias, axes=axes, padding_mode=padding_mode, is_merged=True)

    def to_layer(self, activation: Activation = "identity", *, with_residual: bool = False) -> nn.Module:
        """Where its old kind of layer will do, it stays that: under enable(), an nn.Conv costs the host less."""
        like = self.layer.weight
        if self.is_merged or with_residual or activation != "identity" or isinstance(self.layer, _DepthwiseConv):
            layer: nn.Module = _LAYERS[len(self.axes)](
                self.channels,
                [axis.taps for axis in self.axes],
                [axis.stride for axis in self.axes],
                _padding_of(self.axes),
                [axis.dilation for axis in self.axes],
                multiplier=len(self.weight) // self.channels,
                padding_mode=self.padding_mode,
                activation=activation,
                device="meta",
            )
        else:
            layer = childless(self.layer)
        # A weight's strides decide the layout of what PyTorch's convolution returns.
        weight = torch.empty_like(like) if like.shape == self.weight.shape else like.new_empty(self.weight.shape)
        layer.weight = nn.Parameter(weight.copy_(self.weight), like.requires_grad)
        layer.bias = nn.Parameter(self.bias.to(like.dtype, copy=True), like.requires_grad)
        return layer.eval()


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
    return replace(total or first, is_merged=True).to_layer()


def why_not_foldable(layer: nn.Module) -> str:
    has_activation = isinstance(layer, _DepthwiseConv) and layer.activation != "identity"
    return why_not_plain(layer) or ("has an activation already" if has_activation else "")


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


def _union(*axes: Any) -> tuple[Axis, list[slice]]:
    """The smallest axis that has the taps of all, and where those of each lie in it."""
    before, after = (max(axis.padding[end] for axis in axes) for end in (0, 1))
    starts = [before - axis.padding[0] for axis in axes]
    step = math.gcd(*starts, *(axis.dilation for axis in axes if axis.taps > 1)) or 1
    places = [
        slice(start // step, (start + axis.span - 1) // step + 1, max(axis.dilation // step, 1))
        for start, axis in zip(starts, axes, strict=True)
    ]
    return Axis(max(place.stop for place in places), axes[0].stride, step, (before, after)), places


def _padding_of(axes: tuple[Axis, ...]) -> Any:
    pairs = [axis.padding for axis in axes if axis.padding is not None]
    if not pairs:
        return "same"
    # Plain numbers take the layer less time to check on each call.
    return tuple(before if before == after else (before, after) for before, after in pairs)
