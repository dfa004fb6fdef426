"""Layer norm over one axis in PyTorch.

The kernels give the result and its gradients. Higher and forward derivatives come from the formulas here.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise import _core
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.jit_trace import sizes_of
from chanwise.torch._ops.operators import FLOATING, MOST_AXES, check_tensors, define, has_kernels, kernels_mix, widened
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.strides import axis_of, channels_at, empty_like, new_like
from chanwise.torch._ops.transforms import Rules, compute, is_differentiated, register


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int = 1,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`F.layer_norm` over the axis `dim`, with the result rounded once to `dtype`.

    By default that is the dtype of `x`, or float32 under autocast on a GPU, as in PyTorch. The weight and the bias may
    have another. Over the last axis the result is contiguous, and otherwise it has the layout of `x`.
    """
    check_tensors({"x": x}, weight=weight, bias=bias)
    if x.dtype not in FLOATING:
        raise ValueError(f"x must have a floating-point dtype, but has {x.dtype}")
    if dtype is None:
        is_cast = x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
        dtype = torch.float32 if is_cast else x.dtype
    elif dtype not in FLOATING:
        raise ValueError(f"dtype must be a floating-point dtype, but is {dtype!r}")
    dim = axis_of(dim, x.ndim)
    if x.ndim > MOST_AXES or not has_kernels(x):
        return plain_layer_norm(x, weight, bias, eps, dim).to(dtype)
    y: Tensor = checked_layer_norm(x, weight, bias, eps, dim, FLOATING[dtype])
    return y


def plain_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dim: int) -> Tensor:
    """In the dtype of the sums. Unlike `F.layer_norm`, it keeps the layout of `x`."""
    y = _normalized(x.transpose(dim, -1), eps, -1)[0]
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).transpose(dim, -1)


@decomposition("_layer_norm")
def _decomposed(x: Tensor, weight: Any, bias: Any, eps: float, dim: int, dtype: str) -> Tensor:
    if any(one is not None and one.dtype != x.dtype for one in (weight, bias)) or dtype != FLOATING[x.dtype]:
        x, (weight, bias) = widened(x), (one if one is None else widened(one) for one in (weight, bias))
    y = F.layer_norm(x.transpose(dim, -1), (sizes_of(x)[dim],), weight, bias, eps)
    return y.transpose(dim, -1).to(getattr(torch, dtype))


def _normalized(x: Tensor, eps: float, dim: int) -> tuple[Tensor, Tensor]:
    """Also the inverse of the deviation."""
    centred = widened(x) - widened(x).mean(dim, keepdim=True)
    scale = (centred.square().mean(dim, keepdim=True) + eps).rsqrt()
    return centred * scale, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, dim: int) -> Tensor:
    along = (..., *[None] * (x.ndim - 1 - dim))
    x = x if weight is None else x * weight[along]
    return x if bias is None else x + bias[along]


def _through_norm(change: Tensor, normalized: Tensor, scale: Tensor, dim: int) -> Tensor:
    """The product with the normalization's Jacobian, which is symmetric."""
    return (
        change - change.mean(dim, keepdim=True) - normalized * (change * normalized).mean(dim, keepdim=True)
    ) * scale


def _check_parameters(channels: int, **shapes: Sequence[int] | None) -> None:
    for name, shape in shapes.items():
        if shape is not None and tuple(shape) != (channels,):
            raise ValueError(f"{name} must have shape ({channels},), but has {tuple(shape)}")


def _fake_forward(x: Tensor, weight: Any, bias: Any, eps: float, dim: int, dtype: str) -> Tensor:
    _check_parameters(x.shape[dim], weight=getattr(weight, "shape", None), bias=getattr(bias, "shape", None))
    own, parameters = getattr(torch, dtype), {one.dtype for one in (weight, bias) if one is not None}
    if len(parameters) > 1 or not kernels_mix({x.dtype, own, *parameters}):
        raise ValueError("weight and bias must have one floating-point dtype, and float64 mixes with no other")
    return x.new_empty(x.shape, dtype=own) if dim == x.ndim - 1 else empty_like(x, dtype=own)


def _translate_forward(recipe: Recipe, x: Buffer, weight: Any, bias: Any, eps: float, dim: int, dtype: str) -> Any:
    shape, own = x.view.shape, _core.DType[dtype]
    _check_parameters(shape[dim], weight=weight and weight.view.shape, bias=bias and bias.view.shape)
    y = recipe.new(_core.View.dense(own, shape)) if dim == len(shape) - 1 else new_like(recipe, x, dtype=own)
    fields = {"": "layer_norm", "epsilon": eps}
    recipe.run(fields, input=channels_at(dim, x), weight=weight, bias=bias, output=channels_at(dim, y))
    return [y]


def _fake_gradients(x: Tensor, weight: Any, bias: Any, dy: Tensor, eps: float, dim: int, of_weight: bool) -> Any:
    wanted = (weight if of_weight else None, bias)
    return empty_like(x), *(x.new_empty(0) if one is None else one.new_empty(one.shape) for one in wanted)


def _translate_gradients(
    recipe: Recipe, x: Buffer, weight: Any, bias: Any, dy: Buffer, eps: float, dim: int, of_weight: bool
) -> list[Buffer]:
    dx = new_like(recipe, x)
    dweight, dbias = (one and new_like(recipe, one) for one in (weight if of_weight else None, bias))
    images = {name: channels_at(dim, one) for name, one in {"input": x, "output": dy, "grad_input": dx}.items()}
    recipe.run({"": "layer_norm", "epsilon": eps}, weight=weight, grad_weight=dweight, grad_bias=dbias, **images)
    return [one or recipe.new_like(x, (0,)) for one in (dx, dweight, dbias)]


# A bias is given only for its gradient. One that was not asked for is empty.
_gradients = define(
    "_layer_norm_grad(Tensor x, Tensor? weight, Tensor? bias, Tensor dy, float eps, int dim, bool of_weight) "
    "-> (Tensor, Tensor, Tensor)",
    _fake_gradients,
    _translate_gradients,
)


class _Forward(Rules):
    operator = define(
        "_layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, int dim, str dtype) -> Tensor",
        _fake_forward,
        _translate_forward,
    )
    input_axes = (0, None, None)

    @classmethod
    def vmap(cls, info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
        (x, weight, bias, eps, dim, name), (of_x, *of_parameters) = arguments, mapped_axes[:3]
        x, dtype = x[None] if of_x is None else x.movedim(of_x, 0), getattr(torch, name)
        if of_parameters == [None, None]:
            return layer_norm(x, weight, bias, eps, dim=dim + 1, dtype=dtype), 0
        weight, bias = (
            one if axis is None else one.movedim(axis, 0).reshape(info.batch_size, *[1] * dim, -1)
            for one, axis in zip((weight, bias), of_parameters, strict=True)
        )
        return _affine(layer_norm(widened(x), eps=eps, dim=dim + 1), weight, bias, dim + 1).to(dtype), 0

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (x, weight, bias), (dy,), (eps, dim, _) = kept, gradients, ctx.options
        of_weight, of_bias = ctx.needs_input_grad[1:3]
        if not is_differentiated():
            dx, dweight, dbias = compute(_gradients, (x, weight, bias if of_bias else None, dy, eps, dim, of_weight))
        else:
            normalized, scale = _normalized(x, eps, dim)
            dx = _through_norm(_affine(widened(dy), weight, None, dim), normalized, scale, dim)
            dweight, dbias = (
                terms.movedim(dim, -1).sum_to_size(x.shape[dim]) for terms in (dy * normalized, widened(dy))
            )
        return dx, dweight if of_weight else None, dbias if of_bias else None

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, weight, _), (dx, dweight, dbias), (eps, dim, dtype) = kept, tangents[:3], ctx.options
        normalized, scale = _normalized(x, eps, dim)
        change = _affine(_through_norm(widened(dx), normalized, scale, dim), weight, dbias, dim)
        return (change if weight is None else change + _affine(normalized, dweight, None, dim)).to(
            getattr(torch, dtype)
        )


# For a caller that has made the checks of `layer_norm`. It takes the arguments of the schema.
checked_layer_norm = register(_Forward)
