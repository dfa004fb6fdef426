"""The checks of array arguments that come before the library's own."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chanwise import _core


def array_of(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be a JAX or NumPy array, but is a {type(value).__name__}")
    array = jnp.asarray(value)
    if not all(isinstance(size, int) for size in array.shape):
        raise TypeError(f"{name} must have a shape of plain numbers, but has {array.shape}")
    return array


def numeric(name: str, value: Any, dtypes: Collection[str] = _core.DType.__members__) -> jax.Array:
    if (array := array_of(name, value)).dtype.name not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(dtypes)}, but has {array.dtype}")
    return array


def floating(name: str, value: Any) -> jax.Array:
    return numeric(name, value, ("float16", "bfloat16", "float32", "float64"))


def optional(**arrays: Any) -> dict[str, jax.Array]:
    """Those that are not None."""
    return {name: numeric(name, value) for name, value in arrays.items() if value is not None}
