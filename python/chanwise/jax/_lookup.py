"""RAFT's correlation lookup."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise._options import lookup as options
from chanwise._options.problem_line import Fields
from chanwise.jax._arguments import floating
from chanwise.jax._formula import WithFormula
from chanwise.jax._operation import Arrays, Operation, Types, split_is_allowed
from chanwise.jax._primitive import apply, bilinear_jvp

_FORMULA = options.Formula(
    jnp,
    arange=lambda count, like: jnp.arange(count),
    select=lambda array, axis, indices: jnp.take(array, indices, axis),
    take=lambda array, indices: jnp.take_along_axis(array, indices, -1),
    merge=jax.lax.collapse,
    join=jnp.concatenate,
    swap=jnp.swapaxes,
    cast=lambda array, like: array.astype(like.dtype),
)


def correlation_pyramid(b: ArrayLike, levels: int = 4, *, stereo: bool = False) -> jax.Array:
    """The levels of `b` that `correlation_lookup` samples, as one array of shape (N, pixels of all levels, C)."""
    operands = {"input": floating("b", b)}
    fields = options.pyramid_fields(options.checked_levels(levels), options.checked_flag("stereo", stereo))
    operation = _Pyramid(tuple(fields.items()))
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


def correlation_lookup(
    a: ArrayLike,
    b: ArrayLike,
    coords: ArrayLike,
    levels: int = 4,
    radius: int = 4,
    *,
    normalize: bool = True,
    pyramid: ArrayLike | None = None,
) -> jax.Array:
    """`chanwise.correlation_lookup` of (N, H, W, C) features at (N, H, W, 2) `coords`, as (N, H, W, levels * n * n)."""
    a, b, coords = floating("a", a), floating("b", b), floating("coords", coords)
    stereo = options.is_stereo(_channels_first(coords))
    options.check_images(_channels_first(a), _channels_first(b), stereo)
    options.check_coords(_channels_first(coords), _channels_first(a))
    if b.dtype != a.dtype:
        raise ValueError(f"b must have the dtype of a, {a.dtype}, but has {b.dtype}")
    levels, radius = options.checked_levels(levels), options.checked_radius(radius, stereo)
    fields = options.lookup_fields(b.shape[1:3], levels, radius, options.checked_flag("normalize", normalize), stereo)
    pyramid = correlation_pyramid(b, levels, stereo=stereo) if pyramid is None else floating("pyramid", pyramid)
    operation = _Lookup(tuple(fields.items()), allow_split=split_is_allowed())
    operands = {"input": a, "pyramid": pyramid, "coords": coords}
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


def volume_lookup(volume: ArrayLike, coords: ArrayLike, levels: int = 4, radius: int = 4) -> jax.Array:
    """`chanwise.volume_lookup` in a volume of shape (N, H, W, D) or (N, H, W, G, D), at (N, H, W, 1) `coords`."""
    volume, coords = floating("volume", volume), floating("coords", coords)
    options.check_volume((*volume.shape[:1], *volume.shape[3:], *volume.shape[1:3]), _channels_first(coords))
    fields = options.volume_fields(options.checked_levels(levels), options.checked_radius(radius, True))
    operation = _VolumeLookup(tuple(fields.items()))
    operands = {"input": volume[:, :, :, None] if volume.ndim == 4 else volume, "coords": coords}
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


def _channels_first(image: jax.Array) -> tuple[int, ...]:
    return (image.shape[0], image.shape[3], *image.shape[1:3]) if image.ndim == 4 else image.shape


class _Pyramid(Operation):
    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "backward" if "input" in results else "forward"}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return bilinear_jvp(self, operands, results, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        return apply(self, cotangents, unknown)


@dataclasses.dataclass(frozen=True)
class _Lookup(WithFormula):
    always_written = ()

    def operand(self, name: str) -> str:
        return name.replace("input", "first")

    def formula(self, operands: Arrays) -> jax.Array:
        fields: dict[str, Any] = dict(self.fields)
        a, pyramid, coords = (operands[name] for name in ("input", "pyramid", "coords"))
        settings = (fields[key] for key in ("second", "levels", "radius", "stereo"))
        y: jax.Array = _FORMULA.lookup(a, pyramid, coords, *settings)
        return y if fields["normalize"] == "no" else y / a.shape[3] ** 0.5


@dataclasses.dataclass(frozen=True)
class _VolumeLookup(WithFormula):
    always_written = ()

    def operand(self, name: str) -> str:
        return name.replace("input", "volume")

    def order(self, name: str, rank: int) -> Sequence[int]:
        return (0, 3, 4, 1, 2) if rank == 5 else super().order(name, rank)

    def formula(self, operands: Arrays) -> jax.Array:
        fields, volume = dict(self.fields), operands["input"]
        places = jnp.broadcast_to(operands["coords"], volume.shape[:4])[..., None]
        y: jax.Array = _FORMULA.volume_lookup(volume, places, fields["levels"], fields["radius"])
        return y
