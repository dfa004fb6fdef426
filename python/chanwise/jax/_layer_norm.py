"""Layer norm over the channels."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from chanwise._options.geometry import real
from chanwise.jax._arguments import floating, optional
from chanwise.jax._formula import WithFormula
from chanwise.jax._operation import Arrays
from chanwise.jax._primitive import apply


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
    *,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`chanwise.layer_norm` of `x`, of shape (N, ..., C), rounded once to `dtype`. That is its own by default."""
    x = floating("x", x)
    if x.ndim == 1:
        return layer_norm(x[None], weight, bias, eps, dtype=dtype)[0]
    operation = _LayerNorm((("", "layer_norm"), ("epsilon", real("eps", eps))))
    result = jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype if dtype is None else dtype))
    return apply(operation, {"input": x} | optional(weight=weight, bias=bias), {"output": result})["output"]


class _LayerNorm(WithFormula):
    addend = "bias"

    def formula(self, operands: Arrays) -> jax.Array:
        centred = operands["input"] - operands["input"].mean(-1, keepdims=True)
        scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + dict(self.fields)["epsilon"])
        return centred * scale * operands.get("weight", 1) + operands.get("bias", 0)
