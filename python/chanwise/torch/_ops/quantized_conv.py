"""A layer of an int8 network as one operator: a convolution with any groups, between int8 and floats."""

import math
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._arrays.libraries import PYTORCH
from chanwise._options.activations import Activation
from chanwise._options.depthwise import PaddingMode
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.problem_line import output_shape as checked_shape
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.depthwise import Window, fields_of, output_shape
from chanwise.torch._ops.depthwise_formula import convolution
from chanwise.torch._ops.jit_trace import sizes_of
from chanwise.torch._ops.operators import check_tensors, define, dispatch
from chanwise.torch._ops.options import check_choices, window_of
from chanwise.torch._ops.recipe import Buffer, Recipe

RESULTS = {getattr(torch, name): name for name in ("int8", "int32", "float16", "bfloat16", "float32")}

_OPTIONAL = ("residual", "padding_values", "affine", "rounded_affine", "output_affine")
_MOST_EXACT_TERMS = 512  # that float32 sums without rounding, if each is an int8 times a difference of two


def quantized_conv2d(
    x: Tensor,
    w: Tensor,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    padding_mode: PaddingMode = "zeros",
    padding_values: Tensor | None = None,
    affine: Tensor | None = None,
    rounded_affine: Tensor | None = None,
    residual: Tensor | None = None,
    activation: Activation = "identity",
    output_affine: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """output_affine(activation(affine(conv(x, w)) + residual)) in one kernel, without gradients.

    Args:
        x: Int8, whose products are summed exactly, or float16, bfloat16 or float32.
        w: Of the same dtype, in the shape that `F.conv2d` takes. That shape tells the groups.
        padding_values: What the mode "zeros" pads each channel with, such as its zero point.
        affine: Float32 of shape (2, filters), as are the other two. Each takes v to v * [0] + [1].
        rounded_affine: If given, the result of `affine` is rounded to int8, and then goes through this.
        dtype: Of the result, and by default that of `x`. With `torch.int32` it is the bare sums of an int8 `x`.
    """
    optional = (residual, padding_values, affine, rounded_affine, output_affine)
    check_tensors({"x": x, "w": w}, **dict(zip(_OPTIONAL, optional, strict=True)))
    check_choices(padding_mode, activation)
    if not x.ndim == w.ndim == 4:
        raise ValueError(f"x and w must both have 4 axes, but have {x.ndim} and {w.ndim}")
    if (dtype := dtype or x.dtype) not in RESULTS:
        raise ValueError(f"the result's dtype must be one of {', '.join(RESULTS.values())}, but is {dtype}")
    tensors = [None if one is None else one.detach() for one in (x, w, *optional)]
    options = window_of(2, stride, padding, dilation, 0), padding_mode, activation, RESULTS[dtype]
    y: Tensor = dispatch(layer_operator, *tensors, *options, is_channels_last(sizes_of(x), x.stride()))
    return y


def _fake(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    window, padding_mode, _, dtype, channels_last = others[len(_OPTIONAL) :]
    like = x.new_empty(0, dtype=getattr(torch, dtype))
    y: Tensor = PYTORCH.empty(like, output_shape(x, w, window, padding_mode), channels_last)
    return y


def _translate(recipe: Recipe, x: Buffer, w: Buffer, *others: Any) -> list[Buffer]:
    window, padding_mode, activation, dtype, channels_last = others[len(_OPTIONAL) :]
    operands = {"input": x, "weight": w, **dict(zip(_OPTIONAL, others, strict=False))}
    fields = fields_of(window, padding_mode) | {"": "quantized_conv", "activation": activation, "output.dtype": dtype}
    shape = checked_shape(fields, **{name: one.view for name, one in operands.items() if one is not None})
    y = recipe.new(_core.View.dense(_core.DType[dtype], shape, channels_last))
    return [recipe.run(fields, output=y, **operands)["output"]]


layer_operator = define(
    f"_quantized_conv(Tensor x, Tensor w, {', '.join(f'Tensor? {name}' for name in _OPTIONAL)}, "
    "SymInt[] window, str padding_mode, str activation, str dtype, bool channels_last) -> Tensor",
    _fake,
    _translate,
)


def sums_over_channels(w: Tensor, values: Tensor) -> Tensor:
    """What each filter gives on an image that has one value in each channel."""
    filters, depth = map(int, sizes_of(w)[:2])
    by_group = values.reshape(-1, 1, depth)
    weights = w.to(values.dtype).flatten(2).sum(2).reshape(int(sizes_of(by_group)[0]), -1, depth)
    return (weights * by_group).sum(2).reshape(filters)


def _sums(x: Tensor, w: Tensor, padding_values: Tensor | None, window: Window, padding_mode: str) -> Tensor:
    groups, is_int8 = int(sizes_of(x)[1]) // int(sizes_of(w)[1]), x.dtype == torch.int8
    dtype = torch.float64 if is_int8 and math.prod(sizes_of(w)[1:]) > _MOST_EXACT_TERMS else torch.float32
    x, w = x.to(dtype), w.to(dtype)
    if padding_values is None:
        sums = convolution(x, w, None, window, padding_mode, groups)
    else:
        values = padding_values.to(dtype)
        sums = convolution(x - values.reshape(-1, 1, 1), w, sums_over_channels(w, values), window, "zeros", groups)
    return sums.round() if is_int8 else sums  # A runtime may convolve by a transform, which is not exact.


@decomposition("_quantized_conv")
def _formula(x: Tensor, w: Tensor, residual: Any, padding_values: Any, *others: Any) -> Tensor:
    affine, rounded_affine, output_affine, window, padding_mode, activation, dtype, _ = others

    def through(table: Tensor | None, v: Tensor) -> Tensor:
        return v if table is None else v * table[0].reshape(-1, 1, 1) + table[1].reshape(-1, 1, 1)

    sums = _sums(x, w, padding_values, window, padding_mode)
    if dtype == "int32":
        return sums.int()
    v = through(affine, sums.float())
    if rounded_affine is not None:
        v = through(rounded_affine, v.round().clamp(-128, 127))
    v = through(output_affine, activate(activation, v if residual is None else v + residual.float()))
    return (v.round().clamp(-128, 127) if dtype == "int8" else v).to(getattr(torch, dtype))
