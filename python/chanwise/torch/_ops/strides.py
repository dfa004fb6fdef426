"""The layouts that PyTorch's elementwise operators give their results, for kernels and fake tensors alike."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from chanwise import _core
from chanwise.torch._ops.recipe import Buffer, Recipe

Order: TypeAlias = list[int]  # the axes in memory, the outermost first


def order_of(shape: Sequence[int], *operands: Sequence[int]) -> Order:
    """Each operand is its strides. For a pair of axes, the first that is broadcast along neither decides."""

    def lies_outside(axis: int, other: int) -> bool | None:
        for strides in operands:
            if strides[axis] != 0 and strides[other] != 0:
                if strides[axis] != strides[other]:
                    return bool(strides[axis] > strides[other])
                if shape[axis] > shape[other]:
                    return True
        return None

    order: list[int] = []
    for axis in reversed(range(len(shape))):
        order.insert(place := 0, axis)
        for inner in range(1, len(order)):
            if (swaps := lies_outside(order[inner], axis)) is False:
                break
            if swaps:
                order[place], order[inner], place = order[inner], axis, inner
    return order


def empty_like(x: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Dense, with its axes in the order of `x`."""
    shape = x.shape if shape is None else shape
    return torch.empty_permuted(shape, order_of(x.shape, x.stride()), dtype=dtype or x.dtype, device=x.device)


def new_in_order(recipe: Recipe, dtype: _core.DType, shape: Sequence[int], order: Order) -> Buffer:
    dense = _core.View.dense(dtype, [shape[axis] for axis in order])
    return recipe.new(dense.transposed([order.index(axis) for axis in range(len(shape))]))


def new_like(recipe: Recipe, x: Buffer, shape: Sequence[int] | None = None, dtype: _core.DType | None = None) -> Buffer:
    """`empty_like`, in a recipe."""
    view = x.view
    order = order_of(view.shape, view.strides)
    return new_in_order(recipe, view.dtype if dtype is None else dtype, view.shape if shape is None else shape, order)


def channels_at(dim: int, x: Buffer) -> Buffer:
    """With that axis as the second, where problems have their channels."""
    others = [axis for axis in range(len(x.view.shape)) if axis != dim] or [-1]
    return x.transposed([others[0], dim, *others[1:]])


def axis_of(dim: int, rank: int) -> int:
    if not isinstance(dim, int):
        raise TypeError(f"dim must be an integer, but is {dim!r}")
    if not -rank <= dim < rank:
        raise IndexError(f"dim is {dim}, but x has {rank} axes")
    return dim % rank
