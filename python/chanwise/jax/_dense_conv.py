"""Local-share convolution and the fused weight gradient.

Each pass of the first makes one of its three arrays from the other two, and is linear in either.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chanwise._arrays.dense_conv import local_share_fields
from chanwise._options.dense_conv import blend_of, conv_steps, fused_weight_shape
from chanwise._options.depthwise import Mode
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.problem_line import Fields
from chanwise.jax._arguments import floating
from chanwise.jax._operation import PASSES, Arrays, Operation, Types, split_is_allowed
from chanwise.jax._primitive import apply, bilinear_jvp


def local_share(
    x: ArrayLike, w: ArrayLike, stride: PerAxis = 1, padding: Padding = 0, *, mode: Mode = "correlation"
) -> jax.Array:
    """Convolves (N, H, W, C) images with a filter for each tile of the output.

    `w` and the options are those of `chanwise.local_share`.
    """
    x, w, fields = floating("x", x), floating("w", w), local_share_fields(stride, padding, mode)
    operation = _Share(tuple(fields.items()), allow_split=split_is_allowed())
    operands = {"input": x, "weight": w}
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


def fused_wgrad(
    x: ArrayLike,
    dy: ArrayLike,
    scale: ArrayLike,
    bias: ArrayLike,
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    dw0: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The (K, KH, KW, C) weight gradient of a convolution of relu(scale * x + bias), for an (N, H, W, C) `x`.

    The options are those of `chanwise.fused_wgrad`. With 16-bit inputs, `dtype` may ask for a float32 result.
    """
    x, dy, scale = floating("x", x), floating("dy", dy), floating("scale", scale)
    steps, (alpha, beta) = conv_steps(stride, padding, dilation), blend_of(alpha, beta, dw0)
    shape, wide = fused_weight_shape(x.shape, dy.shape, kernel, steps), jnp.promote_types(x.dtype, jnp.float32)
    dtype = jnp.dtype((x if dw0 is None else floating("dw0", dw0)).dtype if dtype is None else dtype)
    if dtype not in (x.dtype, wide):
        raise ValueError(f"the result must have the dtype of x or, if that has 16 bits, float32, but not {dtype}")
    previous: Any = None if dw0 is None else floating("dw0", dw0)
    if previous is not None and (previous.shape, previous.dtype) != (shape, dtype):
        raise ValueError(f"dw0 must have the result's shape and dtype, {shape} and {dtype}")
    operands = {"input": x, "output": dy, "scale": scale, "bias": floating("bias", bias)}
    # Each shard of a batch would add dw0, so that is done here.
    result = {"weight": jax.ShapeDtypeStruct(shape, dtype if beta == 0 else wide)}
    fields = ("", "fused_wgrad"), *steps.fields().items(), ("alpha", alpha)
    dw = apply(_WeightGradient(fields, allow_split=split_is_allowed()), operands, result)["weight"]
    return dw if beta == 0 else (dw + beta * previous.astype(wide)).astype(dtype)


class _Share(Operation):
    def order(self, name: str, rank: int) -> Sequence[int]:
        return range(rank) if name == "weight" else super().order(name, rank)

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": PASSES[next(iter(results))]}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return bilinear_jvp(self, operands, results, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if len(unknown) != 1:
            return super().transpose(known, unknown, cotangents)
        return apply(self, known | cotangents, unknown)


class _WeightGradient(Operation):
    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("fused_wgrad has no derivative")
