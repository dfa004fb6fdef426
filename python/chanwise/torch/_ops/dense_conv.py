"""Local-share convolution and the fused weight gradient in PyTorch.

One operator makes any of a local-share convolution's three tensors from the other two. It is linear in either, so it
is its own derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.choices import check_choice
from chanwise._options.dense_conv import Steps, blend_of, conv_steps, fused_weight_shape
from chanwise._options.depthwise import MODES, Mode
from chanwise._options.geometry import Padding, PerAxis
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.gather_formula import pad_ends, windows_within
from chanwise.torch._ops.jit_trace import shape_of, sizes_of
from chanwise.torch._ops.operators import autocast, check_tensors, define, empty_in_layout_of, widened
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, register

_INPUT, _WEIGHT, _OUTPUT = range(3)


def local_share(
    x: Tensor, w: Tensor, stride: PerAxis = 1, padding: Padding = 0, *, mode: Mode = "correlation"
) -> Tensor:
    """A convolution with a filter for each tile of its output. The options are those of `chanwise.local_share`."""
    check_tensors({"x": x, "w": w})
    check_choice("mode", mode, MODES)
    if x.ndim != 4:
        raise ValueError(f"x must be (batch, channels, height, width), but has shape {tuple(shape_of(x))}")
    if w.ndim not in (6, 7):
        raise ValueError(f"w must be ([G,] SH, SW, C, KH, KW, O), but has shape {tuple(shape_of(w))}")
    x, w = autocast(x, w)
    options = conv_steps(stride, padding).flat(), mode == "convolution"
    y: Tensor = _share(x, w if w.ndim == 7 else w[None], None, _OUTPUT, *options)
    return y


def fused_wgrad(
    x: Tensor,
    dy: Tensor,
    scale: Tensor,
    bias: Tensor,
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    dw0: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The (K, KH, KW, C) weight gradient of a convolution of relu(scale * x + bias), for an (N, H, W, C) `x`.

    The options are those of `chanwise.fused_wgrad`. With 16-bit inputs, `dtype` may ask for a float32 result.
    """
    check_tensors({"x": x, "dy": dy, "scale": scale, "bias": bias}, dw0=dw0)
    steps, blend = conv_steps(stride, padding, dilation), blend_of(alpha, beta, dw0)
    shape = fused_weight_shape(shape_of(x), shape_of(dy), kernel, steps)
    if dw0 is not None and tuple(shape_of(dw0)) != shape:
        raise ValueError(f"dw0 must have the result's shape, {shape}, but has {tuple(shape_of(dw0))}")
    dtype = dtype or (x if dw0 is None else dw0).dtype
    if dtype not in (x.dtype, torch.promote_types(x.dtype, torch.float32)):
        raise ValueError(f"the result must have the dtype of x or, if that has 16 bits, float32, but not {dtype}")
    first, gradient, previous = (None if tensor is None else tensor.movedim(3, 1) for tensor in (x, dy, dw0))
    dw: Tensor = weight_gradient(
        first, gradient, scale, bias, previous, shape[1:3], steps.flat(), *blend, dtype != x.dtype
    )
    return dw.movedim(1, 3)


def plain_local_share(x: Tensor, w: Tensor, shape: Sequence[int], steps: Steps) -> Tensor:
    """The tiles, with their borders, become groups of an ordinary convolution. `shape` has all seven axes of `w`."""
    groups, *tiles, depth, rows, columns, filters = shape
    x = pad_ends(x, steps.before, steps.after)
    for axis, (count, taps, stride) in enumerate(zip(tiles, (rows, columns), steps.stride, strict=True)):
        pitch = ((x.shape[axis - 2] - taps) // stride + 1) // count * stride
        x = torch.stack([x.narrow(axis - 2, tile * pitch, pitch - stride + taps) for tile in range(count)], 1 + axis)
    weight = w.reshape(shape).permute(1, 2, 0, 6, 3, 4, 5).reshape(-1, depth, rows, columns)
    y = torch.conv2d(x.flatten(1, 3), weight, None, steps.stride, groups=groups * tiles[0] * tiles[1])
    y = y.reshape(y.shape[0], *tiles, groups * filters, y.shape[2], y.shape[3])
    return y.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


@decomposition("_local_share")
def _decomposed_share(x: Tensor, w: Tensor, y: Any, written: int, steps: Sequence[int], mirrored: bool) -> Tensor:
    if written != _OUTPUT:
        raise NotImplementedError("the gradients of local_share do not decompose")
    return plain_local_share(x, w.flip(4, 5) if mirrored else w, sizes_of(w), Steps.of_flat(steps))


@decomposition("_fused_wgrad")
def _decomposed_gradient(x: Tensor, dy: Tensor, scale: Tensor, bias: Tensor, dw0: Any, *others: Any) -> Tensor:
    kernel, flat, alpha, beta, in_float32 = others
    steps, activated = Steps.of_flat(flat), (widened(x) * scale[:, None, None] + bias[:, None, None]).relu()
    windows = windows_within(pad_ends(activated, steps.before, steps.after), kernel, steps.stride, steps.dilation)
    dw: Tensor = alpha * torch.einsum("nkhw,nchwij->kcij", widened(dy), windows)
    dw = dw if beta == 0 else dw + beta * dw0
    return dw.to(torch.float32 if in_float32 else x.dtype)


def _fake_share(x: Tensor, w: Tensor, y: Tensor | None, written: int, steps: Sequence[int], mirrored: bool) -> Tensor:
    if written != _OUTPUT:
        return empty_in_layout_of(x, x.shape) if written == _INPUT else w.new_empty(w.shape)
    size = Steps.of_flat(steps).output_size(x.shape[2:], w.shape[4:6])
    torch._check_value(
        x.shape[1] == w.shape[0] * w.shape[3], lambda: f"w {tuple(w.shape)} is not for {x.shape[1]} input channels"
    )
    for length, tiles in zip(size, w.shape[1:3], strict=True):
        torch._check_value(
            tiles > 0 and length % tiles == 0,
            lambda: f"the tiles of w {tuple(w.shape)} do not divide the output, {size}",
        )
    return empty_in_layout_of(x, (x.shape[0], w.shape[0] * w.shape[6], *size))


def _fake_gradient(x: Tensor, dy: Tensor, *others: Any) -> Tensor:
    kernel, in_float32 = others[3], others[-1]
    return x.new_empty((dy.shape[1], *kernel, x.shape[1]), dtype=torch.float32 if in_float32 else x.dtype).movedim(3, 1)


def _translate_share(recipe: Recipe, x: Buffer, w: Buffer, y: Buffer | None, *options: Any) -> list[Buffer]:
    """Of the operand that it writes, only the shape and the layout are read. The forward pass needs none."""
    written, steps, mirrored = options
    fields = {"": "local_share", **Steps.of_flat(steps).fields(), "mode": "convolution" if mirrored else None}
    if written == _INPUT:
        return [recipe.run(fields | {"pass": "grad_input"}, input=recipe.new_like(x), weight=w, output=y)["input"]]
    if written == _OUTPUT:
        return [recipe.run(fields, input=x, weight=w)["output"]]
    dw = recipe.new(_core.View.dense(w.view.dtype, w.view.shape))
    return [recipe.run(fields | {"pass": "grad_weight"}, input=x, weight=dw, output=y)["weight"]]


def _translate_gradient(recipe: Recipe, x: Buffer, dy: Buffer, scale: Buffer, bias: Buffer, *others: Any) -> Any:
    dw0, kernel, steps, alpha, beta, in_float32 = others
    fields = {"": "fused_wgrad", "filter": kernel, **Steps.of_flat(steps).fields(), "alpha": alpha, "beta": beta}
    fields |= {"weight.dtype": "float32" if in_float32 else None, "layout": "last"}
    return [recipe.run(fields, input=x, output=dy, scale=scale, bias=bias, previous=dw0)["weight"]]


def _with(operands: Sequence[Any], index: int, tensor: Tensor) -> list[Any]:
    return [*operands[:index], tensor, *operands[index + 1 :]]


class _Share(Rules):
    operator = define(
        "_local_share(Tensor x, Tensor w, Tensor? y, int written, SymInt[] steps, bool mirrored) -> Tensor",
        _fake_share,
        _translate_share,
    )
    input_axes, output_axes = (1, 0, 1), (1,)

    @classmethod
    def axes_of_results(cls, options: Sequence[Any]) -> Sequence[Any]:
        return (cls.input_axes[options[0]],)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        written, *options = ctx.options
        operands = _with(kept, written, gradients[0])
        return [
            _share(*operands, index, *options) if index != written and ctx.needs_input_grad[index] else None
            for index in range(3)
        ]

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        first, second = (
            _share(*_with(kept, index, tangents[index]), *ctx.options) for index in range(3) if index != ctx.options[0]
        )
        return first + second


class _WeightGradient(Rules):
    """Its tensors have their channels first."""

    operator = define(
        "_fused_wgrad(Tensor x, Tensor dy, Tensor scale, Tensor bias, Tensor? dw0, SymInt[] kernel, SymInt[] steps, "
        "float alpha, float beta, bool in_float32) -> Tensor",
        _fake_gradient,
        _translate_gradient,
    )
    input_axes, output_axes = (None,) * 5, (0,)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        raise NotImplementedError(
            "fused_wgrad has no derivative: call it under torch.no_grad(), or on detached tensors"
        )

    jvp = backward  # type: ignore[assignment]


_share = register(_Share)
weight_gradient = register(_WeightGradient)
