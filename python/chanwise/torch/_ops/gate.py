"""The gates in PyTorch.

The kernels give the results and their gradients. Higher and forward derivatives come from the activations' formulas.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.activations import CURVES, activate, times
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.operators import FLOATING, MOST_AXES, check_tensors, define, has_kernels, kernels_mix, widened
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.strides import Order, axis_of, channels_at, empty_like, new_in_order, new_like, order_of
from chanwise.torch._ops.transforms import Rules, compute, is_differentiated, register


def gate(a: Tensor, b: Tensor, activation: Activation = "identity", *, residual: Tensor | None = None) -> Tensor:
    """`activation(a) * b + residual`, rounded once, with the dtype and the layout that PyTorch would give it.

    `a` may be broadcast to the shape of `b`, as in squeeze-and-excitation or a layer scale. `residual` has that shape.
    """
    check_tensors({"a": a, "b": b}, residual=residual)
    check_choice("activation", activation, ACTIVATIONS)
    dtypes = {a.dtype, b.dtype, b.dtype if residual is None else residual.dtype}
    if kernels_mix(dtypes) and 0 < b.ndim <= MOST_AXES and has_kernels(b) and a.is_cpu == b.is_cpu:
        y: Tensor = checked_gate(a, b, residual, activation)
        return y
    return plain_gate(a, b, residual, activation)


@decomposition("_gate")
def plain_gate(a: Tensor, b: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    y = activate(activation, a) * b
    return y if residual is None else y + residual


def glu(x: Tensor, activation: Activation = "sigmoid", dim: int = 1, gate_first: bool = False) -> Tensor:
    """The first half of `x` along `dim` times the activation of the second, as in `F.glu`.

    With `gate_first`, the first half is the one that is activated.
    """
    check_tensors({"x": x})
    check_choice("activation", activation, ACTIVATIONS)
    dim = axis_of(dim, x.ndim)
    if x.dtype in FLOATING and x.ndim <= MOST_AXES and has_kernels(x):
        y: Tensor = checked_glu(x, activation, dim, gate_first)
        return y
    _halved(x.shape, dim)
    return plain_glu(x, activation, dim, gate_first)


@decomposition("_glu")
def plain_glu(x: Tensor, activation: Activation, dim: int, gate_first: bool) -> Tensor:
    if activation == "sigmoid" and not gate_first and x.is_floating_point():
        return torch.nn.functional.glu(x, dim)
    return plain_gate(*_halves(x, dim, gate_first), None, activation)


def _change(activation: Activation, a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Any:
    """How the product changes if its operands change so."""
    curve = CURVES[activation]
    return times(widened(of_a), curve.slope, a) * b + curve.value(widened(a)) * of_b


def _gradients(activation: Activation, a: Tensor, b: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    curve = CURVES[activation]
    return times((widened(dy) * b).sum_to_size(a.shape), curve.slope, a), curve.value(widened(a)) * dy


def _layout_of(a: Sequence[int], a_strides: Sequence[int], b: Sequence[int], b_strides: Sequence[int]) -> Order:
    """That of the result. Raises unless `a` can be broadcast."""
    missing = len(b) - len(a)
    if missing < 0 or any(own != whole and own != 1 for own, whole in zip(a, b[missing:], strict=True)):
        raise ValueError(f"a must broadcast to the shape of b, {tuple(b)}, but has shape {tuple(a)}")
    strides = [stride if own == whole else 0 for own, whole, stride in zip(a, b[missing:], a_strides, strict=True)]
    return order_of(b, [0] * missing + strides, b_strides)


def _check_residual(shape: Sequence[int], b: Sequence[int]) -> None:
    if tuple(shape) != tuple(b):
        raise ValueError(f"residual must have the shape of b, {tuple(b)}, but has {tuple(shape)}")


def _dtype_of(a: Tensor, b: Tensor, residual: Tensor | None) -> torch.dtype:
    """A scalar does not widen the result."""
    is_mixed = (a.ndim > 0 and a.dtype != b.dtype) or (residual is not None and residual.dtype != b.dtype)
    return torch.float32 if is_mixed else b.dtype


def _fake_gate(a: Tensor, b: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    if residual is not None:
        _check_residual(residual.shape, b.shape)
    order = _layout_of(a.shape, a.stride(), b.shape, b.stride())
    return torch.empty_permuted(b.shape, order, dtype=_dtype_of(a, b, residual), device=b.device)


def _with_rank_of(b: Buffer, a: Buffer) -> Buffer:
    rank = len(a.view.shape)
    return a.transposed([-1] * (len(b.view.shape) - rank) + list(range(rank)))


def _translate_gate(recipe: Recipe, a: Buffer, b: Buffer, residual: Buffer | None, activation: Activation) -> Any:
    if residual is not None:
        _check_residual(residual.view.shape, b.view.shape)
    order = _layout_of(a.view.shape, a.view.strides, b.view.shape, b.view.strides)
    is_mixed = any(one and one.view.shape and one.view.dtype != b.view.dtype for one in (a, residual))
    y = new_in_order(recipe, _core.DType.float32 if is_mixed else b.view.dtype, b.view.shape, order)
    recipe.run({"": "gate", "activation": activation}, input=b, gate=_with_rank_of(b, a), residual=residual, output=y)
    return [y]


def _translate_gate_gradients(recipe: Recipe, a: Buffer, b: Buffer, dy: Buffer, activation: Activation) -> Any:
    da, db = new_like(recipe, a), new_like(recipe, b)
    gates = {"gate": _with_rank_of(b, a), "grad_gate": _with_rank_of(b, da)}
    recipe.run({"": "gate", "activation": activation}, input=b, output=dy, grad_input=db, **gates)
    return [da, db]


_gate_gradients = define(
    "_gate_grad(Tensor a, Tensor b, Tensor dy, str activation) -> (Tensor, Tensor)",
    lambda a, b, *_: (empty_like(a), empty_like(b)),
    _translate_gate_gradients,
)


class _Gate(Rules):
    operator = define(
        "_gate(Tensor a, Tensor b, Tensor? residual, str activation) -> Tensor", _fake_gate, _translate_gate
    )
    input_axes = (0, 0, 0)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Sequence[Tensor | None]:
        ctx.activation, ctx.dtype = arguments[3], results.dtype
        return arguments[:2]

    @classmethod
    def vmap(cls, info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
        a, b, residual = (
            None if one is None else one.expand(info.batch_size, *one.shape) if axis is None else one.movedim(axis, 0)
            for one, axis in zip(arguments[:3], mapped_axes, strict=False)
        )
        assert a is not None and b is not None
        a = a.to(b.dtype) if a.ndim == 1 else a
        return gate(a[(slice(None), *[None] * (b.ndim - a.ndim))], b, arguments[3], residual=residual), 0

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (a, b), (dy,) = kept, gradients
        if is_differentiated():
            da, db = _gradients(ctx.activation, a, b, dy)
        else:
            da, db = compute(_gate_gradients, (a, b, dy, ctx.activation))
        return da, db, dy if ctx.needs_input_grad[2] else None

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        change = _change(ctx.activation, kept[0], kept[1], tangents[0], tangents[1])
        return (change if tangents[2] is None else change + tangents[2]).to(ctx.dtype)


def _halved(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    if shape[dim] % 2 != 0:
        raise ValueError(f"x must have an even size along dim {dim}, but has shape {tuple(shape)}")
    return (*shape[:dim], shape[dim] // 2, *shape[dim + 1 :])


def _halves(x: Tensor, dim: int, gate_first: bool) -> tuple[Tensor, Tensor]:
    """The gate, and the other."""
    half = x.shape[dim] // 2
    first, second = x.narrow(dim, 0, half), x.narrow(dim, half, half)
    return (first, second) if gate_first else (second, first)


def glu_gradient(x: Tensor, dy: Tensor, activation: Activation, dim: int, gate_first: bool) -> Tensor:
    """In operations that have derivatives."""
    halves = _gradients(activation, *_halves(x, dim, gate_first), dy)
    return torch.cat(halves if gate_first else halves[::-1], dim).to(x.dtype)


def _translate_glu(recipe: Recipe, x: Buffer, activation: Activation, dim: int, gate_first: bool) -> list[Buffer]:
    y = new_like(recipe, x, _halved(x.view.shape, dim))
    fields = {"": "glu", "activation": activation, "gate_first": gate_first}
    recipe.run(fields, input=channels_at(dim, x), output=channels_at(dim, y))
    return [y]


def _translate_glu_gradient(
    recipe: Recipe, x: Buffer, dy: Buffer, activation: Activation, dim: int, gate_first: bool
) -> list[Buffer]:
    dx, fields = new_like(recipe, x), {"": "glu", "activation": activation, "gate_first": gate_first}
    recipe.run(fields, input=channels_at(dim, x), output=channels_at(dim, dy), grad_input=channels_at(dim, dx))
    return [dx]


_glu_grad = define(
    "_glu_grad(Tensor x, Tensor dy, str activation, int dim, bool gate_first) -> Tensor",
    lambda x, *_: empty_like(x),
    _translate_glu_gradient,
)


class _Glu(Rules):
    operator = define(
        "_glu(Tensor x, str activation, int dim, bool gate_first) -> Tensor",
        lambda x, activation, dim, gate_first: empty_like(x, _halved(x.shape, dim)),
        _translate_glu,
    )
    input_axes = (0,)

    @classmethod
    def vmap(cls, info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
        x, activation, dim, gate_first = arguments
        return glu(x.movedim(mapped_axes[0], 0), activation, dim + 1, gate_first), 0

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        if not is_differentiated():
            return (compute(_glu_grad, (*kept, *gradients, *ctx.options)),)
        return (glu_gradient(kept[0], gradients[0], *ctx.options),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        activation, *cut = ctx.options
        return _change(activation, *_halves(kept[0], *cut), *_halves(tangents[0], *cut)).to(kept[0].dtype)


# For a caller that has made the checks of `gate` or `glu`. They take the arguments of the schemas.
checked_gate = register(_Gate)
checked_glu = register(_Glu)
