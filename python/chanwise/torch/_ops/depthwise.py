"""The operators of depthwise convolution: three passes and the int8 form.

Each takes its tensors, the window and the form; a pass also the two label maps or None. The third tensor of a gradient
is the one whose gradient it computes, and only its shape and layout are read.

Up to the activation, each pass is linear in either operand and has the other two as its derivatives, so gradients of
any order run on the same kernels.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.activations import CLAMPS
from chanwise._options.depthwise import refuse_int8
from chanwise._options.int8_scales import Scales
from chanwise._options.problem_line import Fields, padding_field
from chanwise.torch._ops.activations import CURVES, times
from chanwise.torch._ops.operators import AUTOCAST, autocast, define, dispatch, empty_in_layout_of, library
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, is_final, register

# Per spatial axis: the stride, the dilation, the padding before, the padding after and the output padding.
Window = list[int]

# As every padding of a window, this asks for "same", which the kernel works out from the sizes that it meets.
SAME = -1

# The form is the name of a padding mode or this, which goes only with zero padding.
TRANSPOSED = "transposed"

_aten: Any = torch.ops.aten
_FORM = "Tensor? input_labels, Tensor? output_labels, SymInt[] window, str form"


def _forward_under_autocast(*arguments: Any) -> Any:
    """For a program that was exported or traced without autocast, and then runs with it."""
    tensors = autocast(*arguments[:4])
    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        return _Forward.operator(*tensors, *arguments[4:])


def output_shape(x: Tensor, w: Tensor, window: Window, form: str) -> list[int]:
    """Worked out in Python, because sizes may be symbols."""
    shape = [x.shape[0], w.shape[0]]
    for axis in range(2, x.ndim):
        stride, dilation, before, after, extra = window[5 * (axis - 2) :][:5]
        shrinkage = dilation * (w.shape[axis] - 1) - before - after
        if form == TRANSPOSED:
            shape.append((x.shape[axis] - 1) * stride + shrinkage + extra + 1)
        elif before == SAME:
            shape.append((x.shape[axis] + stride - 1) // stride)
        else:
            shape.append((x.shape[axis] - 1 - shrinkage) // stride + 1)
    return shape


def _fake_forward(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    return empty_in_layout_of(x, output_shape(x, w, *others[4:6]))


def _fake_quantized(x: Tensor, w: Tensor, *others: Any) -> Tensor:
    gives_sums = others[-1]
    return _fake_forward(x, w, None, *others).to(torch.int32 if gives_sums else torch.int8)


def _fake_grad_input(dy: Tensor, w: Tensor, x: Tensor, *_: Any) -> Tensor:
    return empty_in_layout_of(x, x.shape)


def _fake_grad_weight(x: Tensor, dy: Tensor, w: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    with_bias = others[-1]
    return torch.empty_like(w), w.new_empty(w.shape[0] if with_bias else 0)


def fields_of(window: Window, form: str) -> Fields:
    stride, dilation, before, after, extra = (tuple(window[field::5]) for field in range(5))
    padding = "same" if before[:1] == (SAME,) else padding_field(before, after)
    fields = {"": "depthwise", "stride": stride, "dilation": dilation, "padding": padding}
    return fields | ({"transposed": True, "output_padding": extra} if form == TRANSPOSED else {"padding_mode": form})


def _translate_forward(recipe: Recipe, x: Buffer, w: Buffer, bias: Any, z: Any, *others: Any) -> list[Buffer]:
    refuse_int8(x.view)
    input_labels, output_labels, window, form, *epilogue = others
    fields = fields_of(window, form) | dict(
        zip(("activation", "alpha", "beta", "gamma", "derivative"), epilogue, strict=True)
    )
    labels = {"input_labels": input_labels, "output_labels": output_labels}
    return [recipe.run(fields, input=x, weight=w, bias=bias, residual=z, **labels)["output"]]


def _translate_quantized(recipe: Recipe, x: Buffer, w: Buffer, bias: Any, z: Any, *others: Any) -> list[Buffer]:
    w_scales, window, form, activation, *scales, gives_sums = others
    fields = fields_of(window, form) | Scales(*scales)._asdict()
    fields |= {"activation": activation, "output.dtype": "int32" if gives_sums else "int8"}
    return [recipe.run(fields, input=x, weight=w, bias=bias, residual=z, weight_scales=w_scales)["output"]]


def _gradient(recipe: Recipe, name: str, form: Sequence[Any], **operands: Buffer | None) -> dict[str, Buffer]:
    return recipe.run(fields_of(*form[2:]) | {"pass": name}, input_labels=form[0], output_labels=form[1], **operands)


def _translate_grad_input(recipe: Recipe, dy: Buffer, w: Buffer, x: Buffer, *form: Any) -> list[Buffer]:
    return [_gradient(recipe, "grad_input", form, input=recipe.new_like(x), weight=w, output=dy)["input"]]


def new_weight_gradients(recipe: Recipe, w: Buffer, with_bias: bool) -> tuple[Buffer, Buffer]:
    dtype, shape = w.view.dtype, w.view.shape
    strides = torch.empty_like(torch.empty_strided(shape, w.view.strides, dtype=torch.uint8, device="cpu")).stride()
    return recipe.new(_core.View(dtype, shape, strides)), recipe.new_like(w, shape[:1] if with_bias else (0,))


def _translate_grad_weight(recipe: Recipe, x: Buffer, dy: Buffer, w: Buffer, *others: Any) -> list[Buffer]:
    *form, with_bias = others
    dw, dbias = new_weight_gradients(recipe, w, with_bias)
    _gradient(recipe, "grad_weight", form, input=x, weight=dw, output=dy, bias=dbias if with_bias else None)
    return [dw, dbias]


def _translate_gradients(recipe: Recipe, x: Buffer, dy: Buffer, w: Buffer, *others: Any) -> list[Buffer]:
    """One pass gives them all where that is faster. Its gradients lie like the tensors that they belong to."""
    *form, with_bias = others
    dx, (dw, dbias) = recipe.new_like(x), new_weight_gradients(recipe, w, with_bias)
    bias = dbias if with_bias else None
    if form[0] is None and x.view.lies_like(dx.view) and w.view.lies_like(dw.view) and 0 not in x.view.shape:
        fields = fields_of(*form[2:]) | {"pass": "backward"}
        operands = {"input": x, "weight": w, "output": dy, "bias": bias}
        operands |= {"grad_input": dx._replace(view=x.view), "grad_weight": dw._replace(view=w.view)}
        if recipe.joins_gradients(fields, **operands):
            recipe.run(fields, **operands)
            return [dx, dw, dbias]
    _gradient(recipe, "grad_input", form, input=dx, weight=w, output=dy)
    _gradient(recipe, "grad_weight", form, input=x, weight=dw, output=dy, bias=bias)
    return [dx, dw, dbias]


class _Forward(Rules):
    operator = define(
        f"_depthwise_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, {_FORM}, "
        "str activation, float alpha, float beta, float gamma, bool derivative) -> Tensor",
        _fake_forward,
        _translate_forward,
    )
    input_axes, output_axes = (1, 0, 1, 1, None, None), (1,)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], y: Any) -> Any:
        x, w, bias, z, input_labels, output_labels, window, form, ctx.activation, alpha, beta, gamma, ctx.derivative = (
            arguments
        )
        ctx.options, ctx.scales = (window, form), (alpha, beta, gamma)
        ctx.full_bias = bias is not None and bias.ndim > 1
        extras = () if ctx.activation == "identity" else (y,) if _needs_only_result(ctx) else (bias, z)
        return x, w, input_labels, output_labels, *extras

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (x, w), form = kept[:2], (*kept[2:4], *ctx.options)
        alpha, beta, gamma = ctx.scales
        needs_x, needs_w, needs_bias, needs_z = ctx.needs_input_grad[:4]
        dv = _times_slope(ctx, gradients[0], kept)
        if dv.dtype == torch.float16 and (alpha, beta) != (1, 1):
            x, w, dv = x.float(), w.float(), dv.float()  # float16 may lack the range for what is not yet scaled
        # The scales go on the small tensors where there is a choice.
        scaled, with_bias = _scaled(w, alpha) if needs_x else w, needs_bias and not ctx.full_bias
        if needs_x and needs_w and is_final():
            dx, dw, dbias = dispatch(_gradients, x, dv, scaled, *form, with_bias)
        else:
            dx = grad_input(dv, scaled, x, *form) if needs_x else None
            dw, dbias = grad_weight(x, dv, w, *form, with_bias) if needs_w else (None, None)
        if needs_bias and ctx.full_bias:
            dbias = dv
        elif needs_bias and not needs_w:
            dbias = dv.sum((0, *range(2, dv.ndim)))
        return (
            dx,
            _scaled(dw, alpha) if needs_w else None,
            _scaled(dbias, beta) if needs_bias else None,
            _scaled(dv, gamma) if needs_z else None,
        )

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, w), (x_tangent, w_tangent, bias_tangent, z_tangent) = kept[:2], tangents[:4]
        linear = *kept[2:4], *ctx.options, "identity", *ctx.scales, False
        tangent = forward(x_tangent, w, bias_tangent, z_tangent, *linear) + forward(x, w_tangent, None, None, *linear)
        return _times_slope(ctx, tangent, kept)


def _scaled(tensor: Any, scale: float) -> Any:
    return tensor if scale == 1 else tensor * scale


def _needs_only_result(ctx: Any) -> bool:
    """Whether PyTorch has a kernel that takes a gradient through the activation, given its result."""
    return not ctx.derivative and (ctx.activation in CLAMPS or ctx.activation == "sigmoid")


def _times_slope(ctx: Any, change: Tensor, kept: Sequence[Any]) -> Any:
    """`change` times the derivative of a forward pass's result by the argument of its activation."""
    if ctx.activation == "identity":
        return change
    x, w, input_labels, output_labels, *extras = kept
    if _needs_only_result(ctx):
        if ctx.activation not in CLAMPS:
            return _aten.sigmoid_backward.default(change, *extras)
        low, high = CLAMPS[ctx.activation]
        if high == math.inf:
            return _aten.threshold_backward.default(change, *extras, low)
        return _aten.hardtanh_backward.default(change, *extras, low, high)
    # Convolving again costs about as much as storing the argument, and no memory.
    if not ctx.derivative:
        return change * forward(
            x, w, *extras, input_labels, output_labels, *ctx.options, ctx.activation, *ctx.scales, True
        )
    v = forward(x, w, *extras, input_labels, output_labels, *ctx.options, "identity", *ctx.scales, False)
    return times(change, CURVES[ctx.activation].curvature, v)


class _GradInput(Rules):
    operator = define(
        f"_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, {_FORM}) -> Tensor",
        _fake_grad_input,
        _translate_grad_input,
    )
    input_axes, output_axes = (1, 0, 1, None, None), (1,)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (dy, w, _, *labels), (ddx,) = kept, gradients
        needs_dy, needs_w = ctx.needs_input_grad[:2]
        ddy = convolve(ddx, w, None, *labels, *ctx.options) if needs_dy else None
        dw = grad_weight(ddx, dy, w, *labels, *ctx.options, False)[0] if needs_w else None
        return ddy, dw

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (dy, w, x, *labels), (dy_tangent, w_tangent) = kept, tangents[:2]
        return grad_input(dy_tangent, w, x, *labels, *ctx.options) + grad_input(dy, w_tangent, x, *labels, *ctx.options)


class _GradWeight(Rules):
    operator = define(
        f"_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, {_FORM}, bool with_bias) -> (Tensor, Tensor)",
        _fake_grad_weight,
        _translate_grad_weight,
    )
    input_axes, output_axes = (1, 1, 0, None, None), (0, 0)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        (x, dy, _, *labels), (ddw, ddbias) = kept, gradients
        window, form, with_bias = ctx.options
        needs_x, needs_dy = ctx.needs_input_grad[:2]
        dx = grad_input(dy, ddw, x, *labels, window, form) if needs_x else None
        ddy = convolve(x, ddw, ddbias if with_bias else None, *labels, window, form) if needs_dy else None
        return dx, ddy

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        (x, dy, w, *labels), (x_tangent, dy_tangent) = kept, tangents[:2]
        window, form, with_bias = ctx.options
        dw, dbias = grad_weight(x, dy_tangent, w, *labels, window, form, with_bias)
        return dw + grad_weight(x_tangent, dy, w, *labels, window, form, False)[0], dbias


# Both gradients in one call, which saves CPU overhead. It has no derivatives of its own.
_gradients = define(
    f"_depthwise_conv_gradients(Tensor x, Tensor dy, Tensor w, {_FORM}, bool with_bias) -> (Tensor, Tensor, Tensor)",
    lambda x, dy, w, *others: (_fake_grad_input(dy, w, x), *_fake_grad_weight(x, dy, w, *others)),
    _translate_gradients,
)
quantized = define(
    "_quantized_depthwise(Tensor x, Tensor w, Tensor? bias, Tensor? residual, Tensor? w_scales, "
    "SymInt[] window, str form, str activation, float x_scale, float w_scale, float residual_scale, "
    "float y_scale, bool gives_sums) -> Tensor",
    _fake_quantized,
    _translate_quantized,
)
forward = register(_Forward)
grad_input = register(_GradInput)
grad_weight = register(_GradWeight)
library.impl(_Forward.operator, _forward_under_autocast, "AutocastCPU")
library.impl(_Forward.operator, _forward_under_autocast, "AutocastCUDA")


def convolve(x: Tensor, w: Tensor, bias: Tensor | None, *form: Any) -> Any:
    """The forward pass without an epilogue."""
    return forward(x, w, bias, None, *form, "identity", 1.0, 1.0, 1.0, False)
