"""The arithmetic of folding a batch norm into a convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise.torch._ops.operators import check_tensors


def fold_batch_norm(weight: Tensor, bias: Tensor | None, norm: torch.nn.Module) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that equals this one followed by `norm` in evaluation mode.

    They are computed in float64, have the type of `weight`, and are differentiable. The first axis of `weight` is the
    output channel, so the convolution may be dense, but not transposed.
    """
    check_tensors({"weight": weight}, bias=bias)
    scale, shift = scale_and_shift(norm)
    if not weight.is_floating_point():
        raise TypeError(f"weight must have a floating-point type, but has {weight.dtype}")
    if weight.shape[:1] != scale.shape:
        raise ValueError(f"norm has {len(scale)} channels, but weight has shape {tuple(weight.shape)}")
    if bias is not None:
        if bias.shape != scale.shape:
            raise ValueError(f"norm has {len(scale)} channels, but bias has shape {tuple(bias.shape)}")
        shift = shift + scale * bias.double()
    return (weight.double() * scale.view(-1, *[1] * (weight.ndim - 1))).to(weight.dtype), shift.to(weight.dtype)


def scale_and_shift(norm: Any) -> tuple[Tensor, Tensor]:
    """In evaluation mode a batch norm is `scale * x + shift`, per channel. Both are float64."""
    if not isinstance(norm, _BatchNorm):
        raise TypeError(f"norm must be a batch norm, but is a {type(norm).__name__}")
    if norm.running_mean is None or norm.running_var is None:
        raise ValueError("norm has no running statistics, so what it does depends on the batch")
    # Copies, because a training norm updates its statistics in place before the backward pass.
    mean, variance = (one.to(torch.float64, copy=True) for one in (norm.running_mean, norm.running_var))
    scale = (1 if norm.weight is None else norm.weight.double()) / (variance + norm.eps).sqrt()
    return scale, (0 if norm.bias is None else norm.bias.double()) - scale * mean
