"""Batch norm, ReLU and a convolution, as one function that keeps only its input for the backward pass.

The convolution and its input gradient are PyTorch's. The weight gradient applies the norm again as it loads the input,
or is PyTorch's too, after a pass that does so.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise.torch._ops.batch_norm import arguments_of, differentiable_gradients, kernels_take, plain_norm
from chanwise.torch._ops.batch_norm_operators import AGAIN, BACKWARD, FORWARD, INPUTS
from chanwise.torch._ops.dense_conv import weight_gradient
from chanwise.torch._ops.operators import AUTOCAST, autocast, call_unrecorded, dispatch

# With so many products for each input, PyTorch's weight gradient gains more than it costs to write its input again.
_LEAST_PRODUCTS = 1024


def norm_relu_conv(x: Tensor, norm: Any, conv: torch.nn.Conv2d) -> Tensor:
    if x.ndim != 4 or x.shape[1] != norm.num_features:
        raise ValueError(f"input must be (batch, {norm.num_features}, height, width), but has shape {tuple(x.shape)}")
    arguments: Any = x, *arguments_of(norm)
    if not kernels_take(*arguments):
        return conv.forward(F.batch_norm(*arguments).relu())
    _, mean, variance, gain, shift, *options = arguments
    window = conv.stride, conv.padding, conv.dilation
    y: Tensor = _Block.apply(x, gain, shift, *autocast(conv.weight, conv.bias), mean, variance, tuple(options), window)  # type: ignore[no-untyped-call]
    return y


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gain: Tensor | None,
        shift: Tensor | None,
        weight: Tensor,
        conv_bias: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        options: tuple[bool, float, float],
        window: Any,
    ) -> Tensor:
        operator = FORWARD[False, options[0] and mean is not None]
        arguments = x, mean, variance, gain, shift, *options, None, "relu", False
        t, _, moments = operator(*arguments) if torch.compiler.is_compiling() else call_unrecorded(operator, arguments)
        ctx.save_for_backward(x, gain, shift, moments, weight, conv_bias)
        ctx.options = options, window
        return F.conv2d(t, weight, conv_bias, *window)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        if torch.compiler.is_compiling():
            gradients = _gradients(ctx, dy)
        else:
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
                gradients = (_differentiable_gradients if torch.is_grad_enabled() else _gradients)(ctx, dy)
        needed = [gradient if ctx.needs_input_grad[at] else None for at, gradient in enumerate(gradients)]
        return *needed, *[None] * 4


def _convolution_gradients(ctx: Any, dy: Tensor, t: Tensor, weight: Tensor, of_weight: bool) -> Any:
    needs = ctx.needs_input_grad
    form = weight.shape[:1], *ctx.options[1], False, (0, 0), 1, (any(needs[:3]), of_weight, needs[4])
    return torch.ops.aten.convolution_backward.default(dy, t, weight, *form)


def _gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    x, gain, shift, moments, weight, _ = ctx.saved_tensors
    ((of_batch, _, _), (stride, padding, dilation)), needs = ctx.options, ctx.needs_input_grad
    mixed = x.dtype != dy.dtype  # as when autocast meets a float32 input
    if needs[3] and weight.numel() >= _LEAST_PRODUCTS * weight.shape[1] * stride[0] * stride[1]:
        t = dispatch(AGAIN, x, moments, "relu")
        dt, dweight, dconv_bias = _convolution_gradients(ctx, dy, t.to(dy.dtype) if mixed else t, weight, True)
    else:
        dweight = None
        if needs[3]:
            steps, change = [*stride, *dilation, *padding, *padding], dy.to(x.dtype) if mixed else dy
            dweight = weight_gradient(x, change, moments[2], moments[3], None, weight.shape[2:], steps, 1.0, 0.0, False)
        like = torch.empty_like(x, dtype=dy.dtype) if mixed else x
        dt, _, dconv_bias = _convolution_gradients(ctx, dy, like, weight, False)
    if not any(needs[:3]):
        return [None, None, None, dweight, dconv_bias]
    parameter = gain if needs[1] else shift if needs[2] else None
    arguments = dt.to(x.dtype) if mixed else dt, None, None, x, moments, parameter, of_batch
    dx, dgain, dshift, _ = dispatch(BACKWARD[False], *arguments, "relu", INPUTS if needs[0] else 0)
    return [dx, dgain, dshift, dweight, dconv_bias]


def _differentiable_gradients(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    """In PyTorch's operations, for `create_graph`."""
    (*norm, weight, _), (of_batch, _, eps) = ctx.saved_tensors, ctx.options[0]
    t = plain_norm(norm, of_batch, eps)[0].relu().to(weight.dtype)
    dt, dweight, dconv_bias = _convolution_gradients(ctx, dy, t, weight, ctx.needs_input_grad[3])
    if not any(ctx.needs_input_grad[:3]):
        return [None, None, None, dweight, dconv_bias]
    gradients = differentiable_gradients(dt.to(norm[0].dtype), None, None, norm, "relu", [of_batch], [eps])
    return [*gradients[:3], dweight, dconv_bias]
