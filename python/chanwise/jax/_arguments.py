"""The checks of array arguments. They give shapes in JAX's order of axes, where the library would use its own."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chanwise import _core


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    """The order in which the library gives the sizes of an array that has its channels last."""
    return (shape[0], shape[-1], *shape[1:-1])


def array_of(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be a JAX or NumPy array, but is a {type(value).__name__}")
    array = jnp.asarray(value)
    if not all(isinstance(size, int) for size in array.shape):
        raise TypeError(f"{name} must have a shape of plain numbers, but has {array.shape}")
    return array


def floating(name: str, value: Any) -> jax.Array:
    array = array_of(name, value)
    if array.dtype.name not in ("float16", "bfloat16", "float32", "float64"):
        raise ValueError(f"{name} must have dtype float16, bfloat16, float32 or float64, but has {array.dtype}")
    return array


def numeric(name: str, value: Any) -> jax.Array:
    array = array_of(name, value)
    if array.dtype.name not in _core.DType.__members__:
        raise ValueError(
            f"{name} must have dtype float16, bfloat16, float32 or float64, or hold integers, but has {array.dtype}"
        )
    return array


def matching(name: str, value: Any, dtype: Any, *shapes: tuple[int, ...]) -> jax.Array | None:
    """None, or an array of that dtype and of one of those shapes."""
    if value is None:
        return None
    array = array_of(name, value)
    if array.dtype != dtype:
        raise ValueError(f"{name} must have dtype {jnp.dtype(dtype)}, but has {array.dtype}")
    if array.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, but has {array.shape}")
    return array
