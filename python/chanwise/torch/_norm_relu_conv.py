"""Batch norm, ReLU and a convolution, as one function that keeps only its input for the backward pass.

With its statistics known, the norm is a scale and a bias for each channel. Those and the ReLU are a causal convolution
of one tap, whose backward pass gives the two sums that the norm's gradient needs.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise.torch import _causal
from chanwise.torch._autograd import forward as convolve
from chanwise.torch._mixing import weight_gradient
from chanwise.torch._operators import AUTOCAST, autocast

_POINTWISE = [1, 1, 0, 0, 0] * 2  # the window of a 1x1 filter


def norm_relu_conv(x: Tensor, norm: torch.nn.BatchNorm2d, conv: torch.nn.Conv2d) -> Tensor:
    norm._check_input_dim(x)  # type: ignore[no-untyped-call]
    if x.shape[1] != norm.num_features:
        raise ValueError(f"input must have {norm.num_features} channels, but has shape {tuple(x.shape)}")
    wide = torch.promote_types(x.dtype, torch.float32)
    of_batch = norm.training or norm.running_mean is None
    with torch.no_grad():
        mean, variance = _statistics(x, norm) if of_batch else (norm.running_mean, norm.running_var)
        # The copy keeps a later update of the running mean from the backward pass.
        mean, inverse = mean.to(wide, copy=not of_batch), (variance.to(wide) + norm.eps).rsqrt()  # type: ignore[union-attr]
    gain, shift = (norm.weight.to(wide), norm.bias) if norm.affine else (torch.ones_like(mean), None)
    shift = torch.zeros_like(mean) if shift is None else shift.to(wide)
    options = of_batch, norm.eps, (conv.stride, conv.padding, conv.dilation)
    y: Tensor = _Block.apply(x, gain, shift, *autocast(conv.weight, conv.bias), mean, inverse, *options)  # type: ignore[no-untyped-call]
    return y


def _statistics(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, with which the running ones are updated as the norm would."""
    count = x.numel() // x.shape[1]
    if count == 1:
        raise ValueError(f"batch norm needs more than one value for each channel, but input has shape {tuple(x.shape)}")
    if x.is_cuda and not torch.compiler.is_compiling():
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0)
    else:
        variance, mean = torch.var_mean(x.to(torch.promote_types(x.dtype, torch.float32)), (0, 2, 3), correction=0)
    if norm.training and norm.running_mean is not None:
        norm.num_batches_tracked.add_(1)
        weight = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), weight)
        norm.running_var.mul_(1 - weight).add_(variance, alpha=weight * count / (count - 1))
    return mean, variance


def _rectified(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return _causal.forward(x.flatten(2), scale[:, None], bias, None, None, None, "relu", False)[0].view(x.shape)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        weight: Tensor,
        conv_bias: Tensor | None,
        mean: Tensor,
        inverse: Tensor,
        of_batch: bool,
        eps: float,
        window: Any,
    ) -> Tensor:
        scale = gain * inverse
        bias = torch.addcmul(shift, mean, scale, value=-1)
        ctx.save_for_backward(x, gain, shift, weight, conv_bias, mean, inverse, scale, bias)
        ctx.options = of_batch, eps, window
        return F.conv2d(_rectified(x, scale, bias), weight, conv_bias, *window)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        gradients = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        if torch.compiler.is_compiling():
            return *_gradients(ctx, dy), *[None] * 5
        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
            return *gradients(ctx, dy), *[None] * 5


def _gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    x, _, _, weight, conv_bias, mean, inverse, scale, bias = ctx.saved_tensors
    (of_batch, _, (stride, padding, dilation)), needs = ctx.options, ctx.needs_input_grad
    dx = dgain = dshift = dweight = None
    if needs[3]:
        steps = [*stride, *dilation, *padding, *padding]
        dweight = weight_gradient(x, dy.to(x.dtype), scale, bias, None, weight.shape[2:], steps, 1.0, 0.0, False)
    if any(needs[:3]):
        like = x if x.dtype == dy.dtype else torch.empty_like(x, dtype=dy.dtype)
        form = None, stride, padding, dilation, False, (0, 0), 1, (True, False, False)
        dt = torch.ops.aten.convolution_backward(dy, like, weight, *form)[0].to(x.dtype)
        operands = x.flatten(2), scale[:, None], bias, None, None, None, "relu"
        dx, dscale, dshift, _ = _causal.backward(*operands, dt.flatten(2), None, False)
        del dt
        dx, dgain = dx.view(x.shape), torch.addcmul(dscale[:, 0], mean, dshift, value=-1) * inverse  # type: ignore[arg-type]
    if needs[0] and of_batch:  # each value has moved the statistics too
        share = scale * (-x.shape[1] / x.numel())
        slope = share * inverse * dgain
        offset = torch.addcmul(share * dshift, slope, mean, value=-1)
        taps = slope.to(x.dtype).view(-1, 1, 1, 1)
        dx = convolve(x, taps, offset.to(x.dtype), dx, None, None, _POINTWISE, "zeros", "identity", 1.0, 1.0, 1.0, False)
    return [dx, dgain, dshift, dweight, dy.sum((0, 2, 3)) if conv_bias is not None and needs[4] else None]


def _differentiable_gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """Those of the plain operations, for `create_graph`."""
    *inputs, mean, inverse, _, _ = ctx.saved_tensors
    (x, gain, shift, weight, conv_bias), (of_batch, eps, window) = inputs, ctx.options
    statistics = (None, None) if of_batch else (mean, inverse**-2 - eps)
    t = F.batch_norm(x, *statistics, gain, shift, of_batch, eps=eps).relu().to(weight.dtype)
    wanted = [tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(F.conv2d(t, weight, conv_bias, *window), wanted, dy, create_graph=True))
    return [next(found) if needed else None for needed in ctx.needs_input_grad[: len(inputs)]]
