"""Derivatives of the three passes, and their rule for vmap.

Up to the activation, each pass is linear in either operand and has the other two as its derivatives, so gradients of
any order run on the same kernels.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from chanwise.torch import _operators


class _Pass(torch.autograd.Function):
    """A Function rather than the operator's own formula, which has no forward mode and fails under torch.func."""

    operator: ClassVar[Any]
    # Where the tensors and the results have their channels, unless they have just one axis.
    input_axes: ClassVar[tuple[int, ...]]
    output_axes: ClassVar[tuple[int, ...]]

    @classmethod
    def forward(cls, *arguments: Any) -> Any:
        # The operator has its own autograd kernel, in Python, with nothing left to do.
        with torch._C._AutoDispatchBelowAutograd():
            return cls.operator(*arguments)

    @classmethod
    def vmap(cls, info: Any, mapped_axes: Any, *arguments: Any) -> Any:
        """Channels are independent, so the mapped axis just makes more of them."""
        count = info.batch_size

        def merge(tensor: Tensor | None, mapped_axis: int | None, axis: int) -> Tensor | None:
            if tensor is None:
                return None
            if mapped_axis is None:
                tensor, mapped_axis = tensor.expand(count, *tensor.shape), 0
            axis = min(axis, tensor.ndim - 2)
            return tensor.movedim(mapped_axis, axis).flatten(axis, axis + 1)

        def split(tensor: Tensor, axis: int) -> Tensor:
            return torch.unflatten(tensor, axis, (count, tensor.shape[axis] // count))

        tensors = map(merge, arguments, mapped_axes, cls.input_axes)
        results = cls.apply(*tensors, *arguments[len(cls.input_axes) :])  # type: ignore[no-untyped-call]
        if isinstance(results, Tensor):
            return split(results, cls.output_axes[0]), cls.output_axes[0]
        return tuple(map(split, results, cls.output_axes)), cls.output_axes

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.save_for_forward(*inputs[:3])
        ctx.options = inputs[3:]


class _Forward(_Pass):
    operator = _operators.forward
    input_axes, output_axes = (1, 0, 1, 1), (1,)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        x, w, bias, z, window, form, ctx.activation, alpha, beta, gamma, ctx.derivative = inputs
        ctx.options, ctx.scales = (window, form), (alpha, beta, gamma)
        ctx.full_bias = bias is not None and bias.ndim > 1
        kept = () if ctx.activation == "identity" else (output,) if ctx.activation in ("relu", "sigmoid") else (bias, z)
        ctx.save_for_backward(x, w, *kept)
        ctx.save_for_forward(x, w, *kept)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w, *kept = ctx.saved_tensors
        alpha, beta, gamma = ctx.scales
        needs_x, needs_w, needs_bias, needs_z = ctx.needs_input_grad[:4]
        dv = _times_slope(ctx, dy, x, w, *kept)
        if dv.dtype == torch.float16 and (alpha, beta) != (1, 1):
            x, w, dv = x.float(), w.float(), dv.float()  # float16 may lack the range for what is not yet scaled
        # The scales go on the small tensors where there is a choice.
        dx = grad_input(dv, _scaled(w, alpha), x, *ctx.options) if needs_x else None
        dw, dbias = grad_weight(x, dv, w, *ctx.options, needs_bias and not ctx.full_bias) if needs_w else (None, None)
        if needs_bias and ctx.full_bias:
            dbias = dv
        elif needs_bias and not needs_w:
            dbias = dv.sum((0, *range(2, dv.ndim)))
        return (
            dx,
            _scaled(dw, alpha) if needs_w else None,
            _scaled(dbias, beta) if needs_bias else None,
            _scaled(dv, gamma) if needs_z else None,
            *[None] * 7,
        )

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, w_tangent: Tensor, bias_tangent: Any, z_tangent: Any, *_: None) -> Any:
        x, w, *kept = ctx.saved_tensors
        linear = *ctx.options, "identity", *ctx.scales, False
        tangent = forward(x_tangent, w, bias_tangent, z_tangent, *linear) + forward(x, w_tangent, None, None, *linear)
        return _times_slope(ctx, tangent, x, w, *kept)


def _scaled(tensor: Any, scale: float) -> Any:
    return tensor if scale == 1 else tensor * scale


def _times_slope(ctx: Any, change: Tensor, x: Tensor, w: Tensor, *kept: Any) -> Any:
    """`change` times the derivative of a forward pass's result by the argument of its activation."""
    if ctx.activation == "identity":
        return change
    if ctx.activation == "relu":
        return torch.ops.aten.threshold_backward(change, *kept, 0)
    if ctx.activation == "sigmoid":
        return torch.ops.aten.sigmoid_backward(change, *kept)
    # The others cannot be inverted. Convolving again costs about as much as storing the argument, and no memory.
    if not ctx.derivative:
        return change * forward(x, w, *kept, *ctx.options, ctx.activation, *ctx.scales, True)
    v = forward(x, w, *kept, *ctx.options, "identity", *ctx.scales, False)
    if ctx.activation == "hswish":
        return change * (v.abs() <= 3) / 3
    sigmoid = v.sigmoid()
    return change * sigmoid * (1 - sigmoid) * (2 + v * (1 - 2 * sigmoid))


class _GradInput(_Pass):
    operator = _operators.grad_input
    input_axes, output_axes = (1, 0, 1), (1,)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Any:
        dy, w, _ = ctx.saved_tensors
        needs_dy, needs_w = ctx.needs_input_grad[:2]
        ddy = convolve(ddx, w, None, *ctx.options) if needs_dy else None
        dw = grad_weight(ddx, dy, w, *ctx.options, False)[0] if needs_w else None
        return ddy, dw, None, None, None

    @staticmethod
    def jvp(ctx: Any, dy_tangent: Tensor, w_tangent: Tensor, *_: Any) -> Any:
        dy, w, x = ctx.saved_tensors
        return grad_input(dy_tangent, w, x, *ctx.options) + grad_input(dy, w_tangent, x, *ctx.options)


class _GradWeight(_Pass):
    operator = _operators.grad_weight
    input_axes, output_axes = (1, 1, 0), (0, 0)

    @staticmethod
    def backward(ctx: Any, ddw: Tensor, ddbias: Tensor) -> Any:
        x, dy, _ = ctx.saved_tensors
        window, form, with_bias = ctx.options
        needs_x, needs_dy = ctx.needs_input_grad[:2]
        dx = grad_input(dy, ddw, x, window, form) if needs_x else None
        ddy = convolve(x, ddw, ddbias if with_bias else None, window, form) if needs_dy else None
        return dx, ddy, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, dy_tangent: Tensor, *_: Any) -> Any:
        x, dy, w = ctx.saved_tensors
        window, form, with_bias = ctx.options
        dw, dbias = grad_weight(x, dy_tangent, w, window, form, with_bias)
        return dw + grad_weight(x_tangent, dy, w, window, form, False)[0], dbias


def _may_be_differentiated(tensors: tuple[Tensor | None, ...]) -> bool:
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    # A wrapper that has outlived its transform hides whether the tensor inside requires a gradient.
    return torch.is_grad_enabled() and any(
        tensor is not None and (tensor.requires_grad or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
        for tensor in tensors
    )


def _differentiable(function: Any) -> Any:
    """Dynamo cannot trace a Function that has a forward mode, so it gets the operator, with the same formula."""
    operator = function.operator
    torch.library.register_autograd(
        operator, function.backward, setup_context=function.setup_context, lib=_operators.library
    )

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling():
            return operator(*arguments)
        # `apply` takes longer than all the rest of a call, so inference and a plain backward pass go without it.
        recorded = _may_be_differentiated(arguments[: len(function.input_axes)])
        return function.apply(*arguments) if recorded else function.forward(*arguments)

    return call


forward = _differentiable(_Forward)
grad_input = _differentiable(_GradInput)
grad_weight = _differentiable(_GradWeight)


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, window: _operators.Window, form: str) -> Any:
    """The forward pass without an epilogue."""
    return forward(x, w, bias, None, window, form, "identity", 1.0, 1.0, 1.0, False)
