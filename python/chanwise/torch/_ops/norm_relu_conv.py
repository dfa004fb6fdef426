"""Batch norm, ReLU and a convolution, as one function that keeps only its input for the backward pass.

With its statistics known, a batch norm is a scale and a bias for each channel. Those and a ReLU are a causal
convolution of one tap, whose backward pass gives the two sums that the norm's gradient needs. The statistics, the
convolution and its input gradient are PyTorch's.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise.torch._ops.dense_conv import weight_gradient
from chanwise.torch._ops.operators import AUTOCAST, autocast, define, dispatch, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe

_RECTIFIER = {"": "causal", "activation": "relu"}


def _fake_forward(x: Tensor, mean: Tensor, *_: Any) -> tuple[Tensor, ...]:
    channels = x.shape[1]
    return (
        empty_in_layout_of(x, x.shape),
        mean.new_empty(2, channels),
        mean.new_empty(channels),
        mean.new_empty(channels),
    )


def _fake_backward(x: Tensor, dt: Tensor, moments: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return empty_in_layout_of(x, x.shape), moments.new_empty(x.shape[1]), moments.new_empty(x.shape[1])


def _signal(image: Buffer) -> Buffer:
    """An image's pixels in a row or, with the channels last, those of the whole batch."""
    view, (images, channels, height, width) = image.view, image.view.shape
    last = view.has_channels_last
    shape = (1, channels, images * height * width) if last else (images, channels, height * width)
    strides = _core.View.dense(view.dtype, shape, last).strides
    return image._replace(view=_core.View(view.dtype, shape, strides, view.alignment))


def _tap(vector: Buffer) -> Buffer:
    return vector._replace(view=_core.View(vector.view.dtype, (*vector.view.shape, 1), (1, 1), vector.view.alignment))


def _translate_forward(recipe: Recipe, x: Buffer, mean: Buffer, variance: Buffer, *others: Any) -> list[Buffer]:
    (gain, shift, eps), t = others, recipe.new_like(x)
    norm = recipe.run({"": "norm", "epsilon": eps}, input=x, mean=mean, variance=variance, gain=gain, shift=shift)
    recipe.run(_RECTIFIER, input=_signal(x), weight=_tap(norm["scale"]), output=_signal(t), bias=norm["bias"])
    return [t, norm["moments"], norm["scale"], norm["bias"]]


def _translate_backward(recipe: Recipe, x: Buffer, dt: Buffer, moments: Buffer, *others: Any) -> list[Buffer]:
    scale, bias, of_batch = others
    dx, dgain, dshift = recipe.new_like(x), recipe.new_like(scale), recipe.new_like(scale)
    if not dt.view.lies_like(dx.view):
        raise ValueError("the gradient must be dense, with the shape and layout of the input")
    gradients = {"grad_input": _signal(dx), "grad_weight": _tap(dgain), "grad_bias": dshift}
    recipe.run(_RECTIFIER, input=_signal(x), weight=_tap(scale), output=_signal(dt), bias=bias, **gradients)
    gradients = {"grad_scale": dgain, "grad_bias": dshift} | ({"grad_input": dx} if of_batch else {})
    recipe.run({"": "norm"}, input=x, moments=moments, scale=scale, **gradients)
    return [dx, dgain, dshift]


# The results after the first are the means and inverse deviations, the scales and the biases.
_forward = define(
    "_norm_relu(Tensor x, Tensor mean, Tensor variance, Tensor gain, Tensor shift, float eps) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _fake_forward,
    _translate_forward,
)
_backward = define(
    "_norm_relu_grad(Tensor x, Tensor dt, Tensor moments, Tensor scale, Tensor bias, bool of_batch) "
    "-> (Tensor, Tensor, Tensor)",
    _fake_backward,
    _translate_backward,
)


def norm_relu_conv(x: Tensor, norm: Any, conv: torch.nn.Conv2d) -> Tensor:
    if x.ndim != 4 or x.shape[1] != norm.num_features:
        raise ValueError(f"input must be (batch, {norm.num_features}, height, width), but has shape {tuple(x.shape)}")
    x, wide = _dense_like(x, x), torch.float64 if x.dtype == torch.float64 else torch.float32
    of_batch = norm.training or norm.running_mean is None
    mean, variance = _statistics(x.detach(), norm, wide) if of_batch else (norm.running_mean, norm.running_var)
    gain, shift = norm.weight, norm.bias
    vectors = (
        mean,
        variance,
        torch.ones_like(mean) if gain is None else gain,
        torch.zeros_like(mean) if shift is None else shift,
    )
    mean, variance, gain, shift = (vector if vector.dtype == wide else vector.to(wide) for vector in vectors)
    options = of_batch, norm.eps, (conv.stride, conv.padding, conv.dilation)
    y: Tensor = _Block.apply(x, gain, shift, *autocast(conv.weight, conv.bias), mean, variance, *options)  # type: ignore[no-untyped-call]
    return y


def _dense_like(tensor: Tensor, x: Tensor) -> Tensor:
    last = is_channels_last(x.shape, x.stride())
    return tensor.contiguous(memory_format=torch.channels_last if last else torch.contiguous_format)


def _statistics(x: Tensor, norm: Any, wide: torch.dtype) -> tuple[Tensor, Tensor]:
    """The batch's mean and variance, with which the running ones are updated as the norm would."""
    count, means, variances, weight = x.numel() // x.shape[1], norm.running_mean, norm.running_var, norm.momentum
    if count == 1:
        raise ValueError(f"batch norm needs more than one value for each channel, but input has shape {tuple(x.shape)}")
    if means is not None and norm.track_running_stats:
        norm.num_batches_tracked.add_(1)
        weight = 1 / float(norm.num_batches_tracked) if weight is None else weight
    else:
        means = variances = None
    # The compiler does not know that this operator changes its arguments.
    if x.is_cuda and not torch.compiler.is_compiling():
        if x.dtype == wide or norm.bias is None or norm.bias.dtype != wide:
            return torch.batch_norm_update_stats(x, means, variances, weight or 0)
        # cuDNN's whole norm takes half the time of those statistics alone.
        arguments = norm.weight.detach(), norm.bias.detach(), means, variances, True, weight or 0, norm.eps, True
        _, mean, inverse, *_ = torch._batch_norm_impl_index(x, *arguments)
        return mean, inverse.pow_(-2).sub_(norm.eps)
    variance, mean = torch.var_mean(x.to(wide), (0, 2, 3), correction=0)
    if means is not None:
        means.lerp_(mean.to(means.dtype), weight)
        variances.lerp_((variance * (count / (count - 1))).to(variances.dtype), weight)
    return mean, variance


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
        variance: Tensor,
        of_batch: bool,
        eps: float,
        window: Any,
    ) -> Tensor:
        t, *per_channel = dispatch(_forward, x, mean, variance, gain, shift, eps)
        ctx.save_for_backward(x, gain, shift, weight, conv_bias, *per_channel)
        ctx.options = of_batch, eps, window
        return F.conv2d(t, weight, conv_bias, *window)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.compiler.is_compiling():
            return *_gradients(ctx, dy), *[None] * 5
        gradients = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
            return *gradients(ctx, dy), *[None] * 5


def _gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    x, _, _, weight, conv_bias, moments, scale, bias = ctx.saved_tensors
    (of_batch, _, (stride, padding, dilation)), needs = ctx.options, ctx.needs_input_grad
    mixed = x.dtype != dy.dtype  # as when autocast meets a float32 input
    dweight = None
    if needs[3]:
        steps = [*stride, *dilation, *padding, *padding]
        dweight = weight_gradient(
            x, dy.to(x.dtype) if mixed else dy, scale, bias, None, weight.shape[2:], steps, 1.0, 0.0, False
        )
    wanted = any(needs[:3]), False, conv_bias is not None and needs[4]
    form = weight.shape[:1], stride, padding, dilation, False, (0, 0), 1, wanted
    like = torch.empty_like(x, dtype=dy.dtype) if mixed else x
    dt, _, dconv_bias = torch.ops.aten.convolution_backward.default(dy, like, weight, *form)
    if not wanted[0]:
        return [None, None, None, dweight, dconv_bias]
    dt = _dense_like(dt.to(x.dtype) if mixed else dt, x)
    return [*dispatch(_backward, x, dt, moments, scale, bias, of_batch and needs[0]), dweight, dconv_bias]


def _differentiable_gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """Those of the plain operations, for `create_graph`."""
    *saved, (mean, inverse), _, _ = ctx.saved_tensors
    # Aliases keep out what reaches a parameter through `x`, when a block is used twice.
    inputs: list[Any] = [None if tensor is None else tensor.view_as(tensor) for tensor in saved]
    (x, gain, shift, weight, conv_bias), (of_batch, eps, window) = inputs, ctx.options
    statistics = (None, None) if of_batch else (mean, inverse**-2 - eps)
    t = F.batch_norm(x, statistics[0], statistics[1], gain, shift, of_batch, eps=eps).relu().to(weight.dtype)
    wanted = [tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed]
    found = iter(torch.autograd.grad(F.conv2d(t, weight, conv_bias, *window), wanted, dy, create_graph=True))
    return [next(found) if needed else None for needed in ctx.needs_input_grad[: len(inputs)]]
