"""Calls that make fewer passes over a large tensor than PyTorch's operations, where no gradient is needed.

Each gives None where it would gain nothing, or could not give the dtype and the strides of those operations.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chanwise._options.activations import Activation
from chanwise.torch._ops import layer_norm as layer_norms
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import batch_norm
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.gate import gate
from chanwise.torch._ops.operators import autocast, has_kernels
from chanwise.torch._rewrite.stand_ins import has_channels_last
from chanwise.torch._rewrite.step import Step

# In elements. A GPU passes over fewer in less time than a call of ours takes the CPU.
LARGE = 1 << 20
# The same for `depthwise_block`, whose two norms cost a kernel launch each.
VERY_LARGE = 1 << 24


class Dense:
    """activation(layer(x) + residual). On a GPU, PyTorch adds even a convolution's bias in a pass of its own."""

    def __init__(self, layer: Any, activation: Activation) -> None:
        self.layer, self.activation, self.step = layer, activation, Step(layer, activation)
        self.growth = layer.out_channels / layer.in_channels / math.prod(layer.stride)
        is_pointwise = layer.kernel_size == layer.stride == (1, 1) and self.step.sizings == [(1, 0)] * 2
        # With other counts, a matrix product's rows are not aligned for the tensor cores.
        self.is_product = is_pointwise and layer.groups == 1 and layer.in_channels % 8 == layer.out_channels % 8 == 0

    def __call__(self, x: Any, residual: Any) -> Tensor | None:
        layer, activation = self.layer, self.activation
        if not self.takes(x, residual, LARGE):
            return None
        weight, bias, dtype = layer.weight, layer.bias, _convolved_dtype(x)
        if residual is not None and residual.dtype != dtype:
            return None
        has_both = residual is not None and activation != "identity"
        # A matrix product adds the bias as it stores. In float32 it would lose the TF32 that a convolution may use.
        if self.is_product and not has_both and x.stride(1) == 1 and x.is_cuda == (dtype.itemsize == 2):
            y = F.linear(x.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
            return activate(activation, y, inplace=True) if residual is None else y.add_(residual)
        if not (x.is_cuda or has_both):
            return None
        y = layer._conv_forward(x, weight, None)
        return batch_norm(y, *_adding(bias, y), activation=activation, residual=residual)  # type: ignore[no-any-return]

    def into_depthwise(self, conv: Any, activation: Activation, x: Any) -> Tensor | None:
        """activation(conv(self(x))), where the depthwise kernel adds the bias and activates as it loads."""
        layer = self.layer
        if not self.takes(x, None, VERY_LARGE) or (x.stride(1) != 1 and has_channels_last(conv.weight)):
            return None
        y = layer._conv_forward(x, layer.weight, None)
        # Two norms with the very same tensors would run apart.
        mean, variance, *others = _adding(None, y, conv.out_channels)
        return depthwise_block(  # type: ignore[no-any-return]
            *(y, conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation),
            before=_adding(layer.bias, y),
            activation_before=self.activation,
            after=(mean.detach(), variance.detach(), *others),
            activation=activation,
        )

    def takes(self, x: Any, residual: Any, least: int) -> bool:
        is_large = type(x) is Tensor and x.numel() * self.growth >= least and 1 not in x.shape[1:]
        return is_large and self.step.takes_one_pass(x, self.layer.weight, residual)


def product(
    first_activation: Activation,
    second_activation: Activation,
    first: Any,
    second: Any,
    residual: Any = None,
    is_in_place: bool = False,
) -> Tensor | None:
    """The product of two factors, of which one may be activated, plus a residual, which may be added in place."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return None
    is_second = second_activation != "identity" or (first_activation == "identity" and second.numel() < first.numel())
    a, b, activation = (second, first, second_activation) if is_second else (first, second, first_activation)
    if not (_is_large(b) and _is_floating_beside(a, b) and _lies_along(a, b)):
        return None
    if residual is None:
        return None if activation == "identity" and a.shape == b.shape else gate(a, b, activation)
    if not (_is_floating_beside(residual, b) and residual.shape == b.shape and residual.stride() == b.stride()):
        return None
    if is_in_place and residual.dtype != torch.result_type(a, b):
        return None
    return gate(a, b, activation, residual=residual)


def layer_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor | None:
    """Takes the arguments of F.layer_norm."""
    if not (_is_large(x) and isinstance(shape, tuple | list) and tuple(shape) == x.shape[-1:] and x.stride(-1) == 1):
        return None
    is_cast = x.is_cuda and torch.is_autocast_enabled("cuda")
    for one in (weight, bias):
        if one is not None and not (_is_floating_beside(one, x) and (is_cast or one.dtype == x.dtype)):
            return None
    return layer_norms.layer_norm(x, weight, bias, eps, dim=-1)


def call_layer_norm(layer: nn.LayerNorm, x: Any) -> Tensor | None:
    return layer_norm(x, layer.normalized_shape, layer.weight, layer.bias, layer.eps) if _is_large(x) else None


def _is_large(x: Any) -> bool:
    return type(x) is Tensor and has_kernels(x) and x.numel() >= LARGE and x.is_floating_point()


def _is_floating_beside(one: Any, x: Tensor) -> bool:
    return type(one) in (Tensor, nn.Parameter) and one.is_floating_point() and one.device == x.device


def _lies_along(a: Tensor, b: Tensor) -> bool:
    """Whether `a` broadcasts to `b`, and their product has the same strides whichever comes first."""
    if not 0 < a.ndim <= b.ndim or 1 in b.shape[1:]:
        return False
    if a.shape == b.shape:
        return a.stride() == b.stride()
    sizes = (1,) * (b.ndim - a.ndim) + tuple(a.shape)
    if any(own not in (1, whole) for own, whole in zip(sizes, b.shape, strict=True)):
        return False
    steps = [step for own, step in zip(sizes, b.stride(), strict=True) if own > 1]
    return a.is_contiguous() and steps == sorted(steps, reverse=True) and b.stride(0) == max(b.stride())


def _convolved_dtype(x: Tensor) -> torch.dtype:
    return autocast(x.new_empty(0))[0].dtype if torch._C._is_any_autocast_enabled() else x.dtype


def _adding(bias: Tensor | None, x: Tensor, channels: int = 0) -> tuple[Any, ...]:
    """The arguments of a batch norm that only adds the bias."""
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    make = _unit_statistics if is_captured else _kept_unit_statistics
    mean, variance = make(channels or x.shape[1], (x if bias is None else bias).dtype, x.device)
    return mean, variance, None, bias, False, 0.0, 1e-30


def _unit_statistics(channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(channels, dtype=dtype, device=device), torch.ones(channels, dtype=dtype, device=device)


@functools.cache
def _kept_unit_statistics(channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """A copy from the host is complete on return, so any stream may read them."""
    mean, variance = _unit_statistics(channels, dtype, torch.device("cpu"))
    return mean.to(device), variance.to(device)
