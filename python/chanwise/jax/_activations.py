"""The activations in JAX's own operations."""

import jax
import jax.numpy as jnp

from chanwise._options.activations import Activation, curves_in

CURVES = curves_in(where=jnp.where, full_like=jnp.full_like, sigmoid=jax.nn.sigmoid, exp=jnp.exp, erfc=jax.lax.erfc)


def activate(activation: Activation, v: jax.Array) -> jax.Array:
    """Its slope at a corner is the kernels'."""
    curve = CURVES[activation]
    function = jax.custom_jvp(curve.value)
    function.defjvps(lambda change, _, v: change * curve.slope(v))
    result: jax.Array = function(v)
    return result
