"""Depthwise convolution. Up to the epilogue, each pass makes one of input, weight and output from the other two, and is
linear in either. So the three are each other's derivatives and transposes, to any order."""

import dataclasses
import functools
import math
import operator
from typing import Any, Literal, SupportsFloat

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise import _int8_scales
from chanwise._activations import ACTIVATIONS, Activation
from chanwise._choices import check_choice
from chanwise._form import Form, Mode, PaddingMode, form_of, labels_of, scales_of
from chanwise._geometry import Padding, PerAxis
from chanwise._words import line_of
from chanwise.jax._activations import CURVES
from chanwise.jax._arguments import array_of, channels_first, floating, matching
from chanwise.jax._operation import Arrays, Operation, Role, Types, split_is_allowed
from chanwise.jax._primitive import apply

_ROLES = {
    "input": Role(0, batch=0, channel=-1),
    "weight": Role(1, channel=-2),
    "output": Role(2, batch=0, channel=-1),
    "bias": Role(3, channel=0),
    "full_bias": Role(3, batch=0, channel=-1),
    "residual": Role(4, batch=0, channel=-1),
    "input_labels": Role(7, batch=0),
    "output_labels": Role(8, batch=0),
    "weight_scales": Role(9, channel=0),
}
_PASSES = {"input": "grad_input", "weight": "grad_weight", "output": "forward"}  # by their result


def depthwise_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding | Literal["SAME", "VALID"] = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    regions: tuple[ArrayLike, ArrayLike] | None = None,
    residual: ArrayLike | None = None,
    activation: Activation = "identity",
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 1.0,
) -> jax.Array:
    """activation(alpha * conv(x, w) + beta * bias + gamma * residual) in one pass, with the channels last.

    `x` is (N, *size, C) and `w` is (*taps, C, M), with one to three spatial axes. The result is (N, *output size, C*M),
    with filter m of channel c at c*M + m. The options are those of `chanwise.depthwise_conv`, and the padding may also
    be spelled "SAME" or "VALID".
    """
    x, w = floating("x", x), floating("w", w)
    form, shape = _form_of(x, w, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    y = jax.ShapeDtypeStruct(shape, x.dtype)
    bias = matching("bias", bias, x.dtype, shape[-1:], shape)
    operands = {
        "input": x,
        "weight": matching("w", w, x.dtype, w.shape),
        "bias" if bias is None or bias.ndim == 1 else "full_bias": bias,
        "residual": matching("residual", residual, x.dtype, y.shape),
    }
    if regions is not None:
        labels = labels_of(regions)
        dtype = array_of("input_labels", labels["input_labels"]).dtype
        if dtype.name not in ("int32", "uint8"):
            raise ValueError(f"input_labels must have dtype int32 or uint8, but has {dtype}")
        operands |= {
            name: matching(name, labels[name], dtype, sizes[:-1])
            for name, sizes in zip(labels, (x.shape, shape), strict=True)
        }
    scales = scales_of(alpha, beta, gamma)
    epilogue = check_choice("activation", activation, ACTIVATIONS), *scales
    operation = _Pass(_words_of(form), *epilogue, allow_split=split_is_allowed())
    return apply(operation, operands, {"output": y})["output"]


def quantized_depthwise(
    x: ArrayLike,
    w: ArrayLike,
    x_scale: SupportsFloat | None,
    w_scale: SupportsFloat | ArrayLike | None,
    y_scale: SupportsFloat | None,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: Padding | Literal["SAME", "VALID"] = 0,
    activation: Activation = "identity",
    *,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    residual: ArrayLike | None = None,
    residual_scale: SupportsFloat | None = None,
) -> jax.Array:
    """`chanwise.quantized_depthwise`, with the shapes of `depthwise_conv`. No single scale may be traced."""
    scales, per_filter = _int8_scales.scales_of(x_scale, w_scale, y_scale, residual, residual_scale, activation)
    x, w = array_of("x", x), array_of("w", w)
    _int8_scales.check_int8("x", x.dtype)
    form, shape = _form_of(x, w, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    operands = {
        "input": x,
        "weight": matching("w", w, x.dtype, w.shape),
        "bias": matching("bias", bias, jnp.int32, shape[-1:]),
        "residual": matching("residual", residual, x.dtype, shape),
        "weight_scales": matching("w_scale", per_filter, jnp.float32, shape[-1:]),
    }
    y = jax.ShapeDtypeStruct(shape, jnp.int32 if y_scale is None else jnp.int8)
    operation = _Quantized((*_words_of(form), *scales._asdict().items(), ("output.dtype", y.dtype.name)), activation)
    return apply(operation, operands, {"output": y})["output"]


def _form_of(x: jax.Array, w: jax.Array, stride: PerAxis, padding: Any, *options: Any) -> tuple[Form, tuple[int, ...]]:
    """And the result's shape."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be (batch, 1 to 3 spatial axes, channels), but has shape {x.shape}")
    if w.ndim != x.ndim or w.shape[-2] != x.shape[-1] or w.shape[-1] < 1:
        wanted = f"({x.ndim - 2} filter sizes, {x.shape[-1]} channels, a multiplier of at least 1)"
        raise ValueError(f"w must be {wanted}, but has shape {w.shape}")
    shapes = channels_first(x.shape), (w.shape[-2] * w.shape[-1], 1, *w.shape[:-2])
    pads: Any = padding.lower() if isinstance(padding, str) and padding in ("SAME", "VALID") else padding
    form = form_of(*shapes, stride, pads, *options)
    images, filters, *size = form.output_shape(*shapes)
    return form, (images, *size, filters)


def _words_of(form: Form) -> tuple[tuple[str, object], ...]:
    """An option has one value for all axes or one for each, and so may its word."""
    window = form.window
    ends = zip(window.pad_before, window.pad_after, strict=True)
    return (
        ("stride", window.stride or None),
        ("dilation", window.dilation or None),
        ("padding", tuple(f"{before}:{after}" for before, after in ends) or None),
        ("mode", form.mode.name),
        ("padding_mode", form.padding_mode.name),
        ("transposed", form.output_padding is not None),
        ("output_padding", tuple(form.output_padding or ()) or None),
    )


def _labels_in(operands: Arrays) -> Arrays:
    return {name: array for name, array in operands.items() if name.endswith("_labels")}


@dataclasses.dataclass(frozen=True)
class _Pass(Operation):
    form: tuple[tuple[str, object], ...]
    activation: str = "identity"
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0
    derivative: bool = False

    def role(self, name: str) -> Role:
        return _ROLES[name]

    def line(self, operands: Types, results: Types) -> str:
        x, w = ({**operands, **results}[name] for name in ("input", "weight"))
        rank = w.ndim - 2
        words = {
            "": "depthwise",
            "pass": _PASSES[next(iter(results))],
            "input": channels_first(x.shape),
            "filter": w.shape[:rank],
            "multiplier": w.shape[-1],
            **dict(self.form),
            "bias": "full" if "full_bias" in operands else "bias" in operands,
            "residual": "residual" in operands,
            "weight_scales": "weight_scales" in operands,
            **{key: getattr(self, key) for key in ("activation", "alpha", "beta", "gamma", "derivative")},
            "labels": operands["input_labels"].dtype if "input_labels" in operands else None,
            "dtype": x.dtype,
            "layout": "last",
            "weight.strides": (1, 1, *(math.prod(w.shape[axis + 1 :]) for axis in range(rank))),
        }
        return line_of(words)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        ((name, result),) = results.items()
        wide = jnp.promote_types(result.dtype, jnp.float32)
        # float16 may lack the range for what is not yet scaled.
        dtype = wide if result.dtype == jnp.float16 and self.alpha != 1 else result.dtype
        factors = {key: operands[key].astype(dtype) for key in _PASSES if key != name}
        terms = []
        for key, tangent in tangents.items():
            scale = self.alpha if key in factors else self.gamma if key == "residual" else self.beta
            if key in factors:
                tangent = self._plain(
                    factors | _labels_in(operands) | {key: tangent.astype(dtype)}, name, result.shape, dtype
                )
            tangent = jnp.expand_dims(tangent, tuple(range(result.ndim - tangent.ndim)))
            terms.append(tangent.astype(wide) if scale == 1 else scale * tangent.astype(wide))
        change = functools.reduce(operator.add, terms)
        if self.activation != "identity":
            change *= self._slope(operands, result, wide)
        elif list(tangents) == ["bias"]:
            change *= jnp.ones_like(result, wide)  # gives it the result's shape and sharding
        return {name: change.astype(result.dtype)}

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if self.activation != "identity" or len(unknown) != 1 or len(known) - len(_labels_in(known)) != 1:
            return super().transpose(known, unknown, cotangents)
        results = apply(self._without_epilogue(), known | cotangents, unknown)
        return {name: result if self.alpha == 1 else self.alpha * result for name, result in results.items()}

    def _without_epilogue(self) -> "_Pass":
        return _Pass(self.form, allow_split=self.allow_split)

    def _plain(self, factors: Arrays, name: str, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return apply(self._without_epilogue(), factors, {name: jax.ShapeDtypeStruct(shape, dtype)})[name]

    def _slope(self, operands: Arrays, result: jax.Array, dtype: Any) -> jax.Array:
        """The derivative of a forward pass's result by the argument of its activation."""

        def again(**changes: Any) -> jax.Array:
            return apply(dataclasses.replace(self, **changes), operands, {"output": result})["output"].astype(dtype)

        curve = CURVES[self.activation]
        slope: jax.Array
        if self.derivative:
            slope = curve.curvature(again(activation="identity", derivative=False))
        elif curve.slope_from_value:
            slope = curve.slope_from_value(result.astype(dtype))
        else:
            slope = again(derivative=True)
        return slope


class _Quantized(_Pass):
    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("quantized_depthwise has no derivative")
