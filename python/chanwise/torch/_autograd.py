"""Derivatives of the three passes, and their rule for vmap.

Each pass is linear in either operand and has the other two as its derivatives, so gradients of any order run on the
same kernels.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from chanwise.torch import _operators


class _Pass(torch.autograd.Function):
    """A Function rather than the operator's own formula, which has no forward mode and fails under torch.func."""

    operator: ClassVar[Any]
    # Where the three tensors and the results have their channels.
    input_axes: ClassVar[tuple[int, int, int]]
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
            return tensor.movedim(mapped_axis, axis).flatten(axis, axis + 1)

        def split(tensor: Tensor, axis: int) -> Tensor:
            return torch.unflatten(tensor, axis, (count, tensor.shape[axis] // count))

        results = cls.apply(*map(merge, arguments, mapped_axes, cls.input_axes), *arguments[3:])  # type: ignore[no-untyped-call]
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
    input_axes, output_axes = (1, 0, 0), (1,)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, w, _ = ctx.saved_tensors
        (window,) = ctx.options
        needs_x, needs_w, needs_bias = ctx.needs_input_grad[:3]
        dx = grad_input(dy, w, x, window) if needs_x else None
        dw = dbias = None
        if needs_w:
            dw, dbias = grad_weight(x, dy, w, window, needs_bias)
        elif needs_bias:
            dbias = dy.sum((0, *range(2, dy.ndim)))
        return dx, dw, dbias if needs_bias else None, None

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, w_tangent: Tensor, bias_tangent: Tensor | None, *_: None) -> Any:
        x, w, _bias = ctx.saved_tensors
        return forward(x_tangent, w, bias_tangent, *ctx.options) + forward(x, w_tangent, None, *ctx.options)


class _GradInput(_Pass):
    operator = _operators.grad_input
    input_axes, output_axes = (1, 0, 1), (1,)

    @staticmethod
    def backward(ctx: Any, ddx: Tensor) -> Any:
        dy, w, _ = ctx.saved_tensors
        (window,) = ctx.options
        needs_dy, needs_w = ctx.needs_input_grad[:2]
        ddy = forward(ddx, w, None, window) if needs_dy else None
        dw = grad_weight(ddx, dy, w, window, False)[0] if needs_w else None
        return ddy, dw, None, None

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
        window, with_bias = ctx.options
        needs_x, needs_dy = ctx.needs_input_grad[:2]
        dx = grad_input(dy, ddw, x, window) if needs_x else None
        ddy = forward(x, ddw, ddbias if with_bias else None, window) if needs_dy else None
        return dx, ddy, None, None, None

    @staticmethod
    def jvp(ctx: Any, x_tangent: Tensor, dy_tangent: Tensor, *_: Any) -> Any:
        x, dy, w = ctx.saved_tensors
        window, with_bias = ctx.options
        dw, dbias = grad_weight(x, dy_tangent, w, window, with_bias)
        return dw + grad_weight(x_tangent, dy, w, window, False)[0], dbias


def _differentiable(function: Any) -> Any:
    """Dynamo cannot trace a Function that has a forward mode, so it gets the operator, with the same formula."""
    operator = function.operator
    torch.library.register_autograd(
        operator, function.backward, setup_context=function.setup_context, lib=_operators.library
    )

    def call(*arguments: Any) -> Any:
        return operator(*arguments) if torch.compiler.is_compiling() else function.apply(*arguments)

    return call


forward = _differentiable(_Forward)
grad_input = _differentiable(_GradInput)
grad_weight = _differentiable(_GradWeight)
