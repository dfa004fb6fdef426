"""Depthwise convolution. Up to the epilogue, each pass makes one of input, weight and output from the other two, and is
linear in either. So the three are each other's derivatives and transposes, to any order."""

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal, SupportsFloat

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._options import int8_scales
from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.depthwise import Mode, PaddingMode, form_of, labels_of, scales_of
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.problem_line import Fields
from chanwise.jax._activations import CURVES
from chanwise.jax._arguments import array_of, floating, numeric, optional
from chanwise.jax._operation import PASSES, Arrays, Operation, Types, split_is_allowed
from chanwise.jax._primitive import apply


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
    form = shared_fields(x, w, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    operands = {"input": x, "weight": w, **optional(bias=bias, residual=residual, **labels_of(regions))}
    if "bias" in operands and operands["bias"].ndim > 1:
        operands["full_bias"] = operands.pop("bias")
    scales = scales_of(alpha, beta, gamma)
    epilogue = check_choice("activation", activation, ACTIVATIONS), *scales
    operation = DepthwisePass(form, *epilogue, allow_split=split_is_allowed())
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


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
    scales, per_filter = int8_scales.scales_of(x_scale, w_scale, y_scale, residual, residual_scale, activation)
    x, w = array_of("x", x), numeric("w", w)
    int8_scales.check_int8("x", x.dtype)
    form = shared_fields(x, w, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    operands = {"input": x, "weight": w, **optional(bias=bias, residual=residual, weight_scales=per_filter)}
    dtype = "int32" if y_scale is None else "int8"
    operation = _Quantized((*form, *scales._asdict().items(), ("output.dtype", dtype)), activation)
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


def shared_fields(
    x: jax.Array, w: jax.Array, stride: PerAxis, padding: Any, *options: Any
) -> tuple[tuple[str, Any], ...]:
    """The fields that all passes share."""
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"x must be (batch, 1 to 3 spatial axes, channels), but has shape {x.shape}")
    if w.ndim != x.ndim or w.shape[-2] != x.shape[-1] or w.shape[-1] < 1:
        wanted = f"({x.ndim - 2} filter sizes, {x.shape[-1]} channels, a multiplier of at least 1)"
        raise ValueError(f"w must be {wanted}, but has shape {w.shape}")
    pads: Any = padding.lower() if isinstance(padding, str) and padding in ("SAME", "VALID") else padding
    return tuple(form_of(stride, pads, *options).items())


def filters_view(like: Any) -> _core.View:
    """A weight of shape (*taps, C, M), as the operators take it."""
    *taps, channels, multiplier = like.shape
    strides = [math.prod(like.shape[axis + 1 :]) for axis in range(len(taps))]
    return _core.View(_core.DType[like.dtype.name], (channels * multiplier, 1, *taps), (1, 1, *strides))


def _labels_in(operands: Arrays) -> Arrays:
    return {name: array for name, array in operands.items() if name.endswith("_labels")}


@dataclasses.dataclass(frozen=True)
class DepthwisePass(Operation):
    activation: str = "identity"
    alpha: float = 1.0
    beta: float = 1.0
    gamma: float = 1.0
    derivative: bool = False

    def operand(self, name: str) -> str:
        return name.removeprefix("full_")

    def order(self, name: str, rank: int) -> Sequence[int]:
        return range(rank) if name.endswith("_labels") else super().order(name, rank)

    def view(self, name: str, like: Any) -> _core.View:
        return filters_view(like) if name == "weight" else super().view(name, like)

    def axis(self, name: str, kind: str) -> int | None:
        if (name, kind) == ("weight", "channel"):
            return -2
        return super().axis("output" if name == "full_bias" else name, kind)

    def pass_fields(self, results: Collection[str]) -> Fields:
        epilogue = {key: getattr(self, key) for key in ("activation", "alpha", "beta", "gamma", "derivative")}
        return {"pass": PASSES[next(iter(results))], **epilogue}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        ((name, result),) = results.items()
        wide = jnp.promote_types(result.dtype, jnp.float32)
        # float16 may lack the range for what is not yet scaled.
        dtype = wide if result.dtype == jnp.float16 and self.alpha != 1 else result.dtype
        factors = {key: operands[key].astype(dtype) for key in PASSES if key != name}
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

    def _without_epilogue(self) -> "DepthwisePass":
        return DepthwisePass(self.fields, allow_split=self.allow_split)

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


class _Quantized(DepthwisePass):
    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("quantized_depthwise has no derivative")
