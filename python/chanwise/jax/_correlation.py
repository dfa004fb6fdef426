"""Correlation. Each pass of the product makes one of its three arrays from the other two, and is linear in either."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._options.correlation import Comparison, flownet, sampler, stereo
from chanwise._options.geometry import PerAxis
from chanwise.jax._arguments import floating
from chanwise.jax._operation import Arrays, Operation, Types, split_is_allowed
from chanwise.jax._primitive import apply, bilinear_jvp

_IMAGES = ("first", "second")
_CHANGES = ("grad_first", "grad_second")  # the images' gradients, or as operands their tangents


def correlation(
    a: ArrayLike,
    b: ArrayLike,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
) -> jax.Array:
    """FlowNet's cost volume of two (N, H, W, C) images, as (N, OH, OW, displacements).

    The options are those of `chanwise.correlation`.
    """
    volume = _correlate(a, b, flownet(kernel_size, max_displacement, stride1, stride2, pad_size, is_multiply))
    return jax.lax.collapse(volume, 3)


def correlation_sample(
    a: ArrayLike,
    b: ArrayLike,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
) -> jax.Array:
    """The cost volume of shape (N, OH, OW, PH, PW), with the options of `chanwise.correlation_sample`."""
    return _correlate(a, b, sampler(kernel_size, patch_size, stride, padding, dilation, dilation_patch))


def group_correlation(
    left: ArrayLike, right: ArrayLike, disparities: int, groups: int = 1, *, mean: bool = True
) -> jax.Array:
    """A stereo pair's cost volume, as (N, disparities, H, W, groups), from two (N, H, W, C) arrays of features.

    The options are those of `chanwise.group_correlation`.
    """
    return _correlate(left, right, stereo(disparities, groups, mean)).transpose(0, 4, 1, 2, 3)


def _correlate(a: ArrayLike, b: ArrayLike, comparison: Comparison) -> jax.Array:
    operands = {"first": floating(comparison.names[0], a), "second": floating(comparison.names[1], b)}
    kind, fields = _Difference if comparison.difference else _Product, tuple(comparison.fields().items())
    operation = kind(fields, comparison._replace(pairs=tuple(comparison.pairs)), allow_split=split_is_allowed())
    return apply(operation, operands, {"output": operation.output(operands)})["output"]


@dataclasses.dataclass(frozen=True)
class _Pass(Operation):
    comparison: Comparison

    def order(self, name: str, rank: int) -> Sequence[int]:
        return (0, 3, 4, 1, 2) if name == "output" else super().order(name, rank)


class _Product(_Pass):
    def problem(self, operands: Types, results: Types) -> _core.Problem:
        return super().problem(_with_both_images(operands), results)

    def run(self, operands: Arrays, results: Types) -> Arrays:
        return super().run(_with_both_images(operands), results)

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return bilinear_jvp(self, operands, results, tangents)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if len(unknown) != 1:
            return super().transpose(known, unknown, cotangents)
        ((name, like),), ((result, cotangent),) = unknown.items(), cotangents.items()
        wanted = name if name == "output" else f"grad_{name}"
        return {name: apply(self, known | {result.removeprefix("grad_"): cotangent}, {wanted: like})[wanted]}


class _Difference(_Pass):
    """Given the images, a third pass turns their tangents into the output's. It is the backward pass's transpose."""

    def run(self, operands: Arrays, results: Types) -> Arrays:
        if not operands.keys() & set(_CHANGES):
            return super().run(operands, results)
        dtype = operands["first"].dtype
        zeros = jnp.zeros_like(operands["first"])
        a, b, da, db = (
            jnp.moveaxis(operands.get(name, zeros), 3, 1).astype(jnp.promote_types(dtype, jnp.float32))
            for name in (*_IMAGES, *_CHANGES)
        )
        volume = self.comparison.by_definition(
            lambda a, da, b, db: jnp.sign(a - b) * (da - db), (a, da), (b, db), _pad_pixels, jnp.stack
        )
        return {"output": volume.transpose(0, 3, 4, 1, 2).astype(dtype)}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        images = {name: operands[name] for name in _IMAGES}
        if len(operands) == 2:
            return apply(self, images | {f"grad_{name}": tangent for name, tangent in tangents.items()}, results)
        # The other passes are linear in what they take beside the images, and flat in those.
        if changes := {name: tangent for name, tangent in tangents.items() if name not in _IMAGES}:
            return apply(self, images | changes, results)
        return {name: jnp.zeros_like(result) for name, result in results.items()}

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        if unknown.keys() & set(_IMAGES):
            return super().transpose(known, unknown, cotangents)
        return apply(self, {name: known[name] for name in _IMAGES} | cotangents, unknown)


def _with_both_images(operands: Types) -> Arrays:
    """A product's gradient does not read its own image, so the other one stands in for it."""
    return dict.fromkeys(_IMAGES, next(operands[name] for name in _IMAGES if name in operands)) | dict(operands)


def _pad_pixels(image: jax.Array, before: Sequence[int], after: Sequence[int]) -> Any:
    ends = [(0, 0, 0)] * (image.ndim - 2) + [(*pair, 0) for pair in zip(before, after, strict=True)]
    return jax.lax.pad(image, jnp.zeros((), image.dtype), ends)
