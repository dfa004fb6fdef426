"""Local-share convolution and the fused weight gradient.

Each pass of the first makes one of its three arrays from the other two, and is linear in either.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chanwise import _core
from chanwise._choices import check_choice
from chanwise._form import MODES, Mode
from chanwise._geometry import Padding, PerAxis
from chanwise._mixing_options import Steps, blend_of, fused_weight_shape, mixing_steps
from chanwise._words import line_of
from chanwise.jax._arguments import channels_first, floating, matching
from chanwise.jax._operation import Arrays, Operation, Role, Types, split_is_allowed
from chanwise.jax._primitive import apply, bilinear_jvp

_SLOTS = ("input", "weight", "output", "scale", "bias")
_PASSES = {"output": "forward", "input": "grad_input", "weight": "grad_weight"}


def local_share(
    x: ArrayLike, w: ArrayLike, stride: PerAxis = 1, padding: Padding = 0, *, mode: Mode = "correlation"
) -> jax.Array:
    """Convolves (N, H, W, C) images with a filter for each tile of the output.

    `w` and the options are those of `chanwise.local_share`.
    """
    x, w, steps = floating("x", x), floating("w", w), mixing_steps(stride, padding)
    if x.ndim != 4:
        raise ValueError(f"x must be (batch, height, width, channels), but has shape {x.shape}")
    images, outputs, *size = _core.local_share_output_shape(channels_first(x.shape), w.shape, steps.window())
    operation = _Share(steps, check_choice("mode", mode, MODES), allow_split=split_is_allowed())
    operands = {"input": x, "weight": matching("w", w, x.dtype, w.shape)}
    return apply(operation, operands, {"output": jax.ShapeDtypeStruct((images, *size, outputs), x.dtype)})["output"]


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
    steps, (alpha, beta) = mixing_steps(stride, padding, dilation), blend_of(alpha, beta, dw0)
    shape, wide = fused_weight_shape(x.shape, dy.shape, kernel, steps), jnp.promote_types(x.dtype, jnp.float32)
    dtype = jnp.dtype((x if dw0 is None else floating("dw0", dw0)).dtype if dtype is None else dtype)
    if dtype not in (x.dtype, wide):
        raise ValueError(f"the result must have the dtype of x or, if that has 16 bits, float32, but not {dtype}")
    previous: Any = matching("dw0", dw0, dtype, shape)
    operands = {
        "input": x,
        "output": matching("dy", dy, x.dtype, dy.shape),
        "scale": matching("scale", scale, scale.dtype, x.shape[3:]),
        "bias": matching("bias", bias, scale.dtype, x.shape[3:]),
    }
    # Each shard of a batch would add dw0, so that is done here.
    result = {"weight": jax.ShapeDtypeStruct(shape, dtype if beta == 0 else wide)}
    dw = apply(_WeightGradient(steps, alpha, allow_split=split_is_allowed()), operands, result)["weight"]
    return dw if beta == 0 else (dw + beta * previous.astype(wide)).astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Pass(Operation):
    steps: Steps

    def role(self, name: str) -> Role:
        return Role(_SLOTS.index(name), batch=0 if name in ("input", "output") else None)

    def words(self, types: Types) -> dict[str, Any]:
        x = types["input"]
        sizes = {"input": channels_first(x.shape), "outputs": types["output"].shape[3]}
        return sizes | self.steps.words() | {"dtype": x.dtype, "layout": "last"}


@dataclasses.dataclass(frozen=True)
class _Share(_Pass):
    mode: str

    def line(self, operands: Types, results: Types) -> str:
        types = {**operands, **results}
        shape = types["weight"].shape
        filters = {"filter": shape[-3:-1], "tiles": shape[-6:-4], "groups": shape[0] if len(shape) == 7 else None}
        which = _PASSES[next(iter(results))]
        return line_of({"": "local_share", "pass": which, "mode": self.mode, **filters, **self.words(types)})

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return bilinear_jvp(self, operands, results, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if len(unknown) != 1:
            return super().transpose(known, unknown, cotangents)
        return apply(self, known | cotangents, unknown)


@dataclasses.dataclass(frozen=True)
class _WeightGradient(_Pass):
    alpha: float

    def line(self, operands: Types, results: Types) -> str:
        weight = results["weight"]
        words = {"": "fused_wgrad", "filter": weight.shape[1:3], "dilation": self.steps.dilation, "alpha": self.alpha}
        return line_of(
            words | self.words(operands) | {"weight.dtype": weight.dtype, "scale.dtype": operands["scale"].dtype}
        )

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        raise NotImplementedError("fused_wgrad has no derivative")
