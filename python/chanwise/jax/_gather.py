"""Sliding windows and padding. Each is linear, but for the constant of a padding, and has its transpose as its
derivative."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
from jax.typing import ArrayLike

from chanwise._arrays.pad import PadMode, PadWidth, ends_of, pad_fields, value_of
from chanwise._options.geometry import PerAxis, pair_of
from chanwise._options.problem_line import Fields
from chanwise._options.sliding_window import sliding_steps
from chanwise.jax._arguments import numeric
from chanwise.jax._operation import Arrays, Operation, Types
from chanwise.jax._primitive import apply


def sliding_window(
    x: ArrayLike, window: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> jax.Array:
    """Every window of (N, H, W, C) images, as (N, OH, OW, WH, WW, C), with the options of `chanwise.sliding_window`."""
    x, steps, size = numeric("x", x), sliding_steps(stride, padding, dilation), pair_of("window", window, 1)
    operation = _Gather(tuple(steps.fields(size).items()))
    return apply(operation, {"input": x}, {"output": operation.output({"input": x})})["output"]


def sliding_window_transpose(
    y: ArrayLike, output_size: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> jax.Array:
    """Adds each window in `y` to its place in images of `output_size`."""
    y, steps, size = numeric("y", y), sliding_steps(stride, padding, dilation), pair_of("output_size", output_size, 0)
    steps.check_windows((y.shape[0], y.shape[5], *y.shape[1:5]) if y.ndim == 6 else y.shape, size)
    x = jax.ShapeDtypeStruct((y.shape[0], *size, y.shape[5]), y.dtype)
    return apply(_Gather(tuple(steps.fields().items())), {"output": y}, {"input": x})["input"]


def unfold(
    x: ArrayLike, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> jax.Array:
    """The windows of `sliding_window` as the rows of a matrix for each image, (N, OH*OW, WH*WW*C)."""
    windows = sliding_window(x, pair_of("kernel_size", kernel_size, 1), padding, stride, dilation)
    return jax.lax.collapse(jax.lax.collapse(windows, 3), 1, 3)


def fold(
    y: ArrayLike,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> jax.Array:
    """The transpose of `unfold`, and so its gradient."""
    y, size = numeric("y", y), pair_of("kernel_size", kernel_size, 1)
    grid = sliding_steps(stride, padding, dilation).checked_grid(pair_of("output_size", output_size, 0), size)
    rows, taps = grid[0] * grid[1], size[0] * size[1]
    if y.ndim != 3 or y.shape[1] != rows or y.shape[2] % taps != 0:
        wanted = f"(batch, {rows}, a multiple of {taps})"
        raise ValueError(f"for this output_size and kernel_size the input must be {wanted}, but is {y.shape}")
    windows = y.reshape(y.shape[0], *grid, *size, y.shape[2] // taps)
    return sliding_window_transpose(windows, output_size, padding, stride, dilation)


def pad(x: ArrayLike, pad_width: PadWidth, mode: PadMode = "constant", value: float = 0) -> jax.Array:
    """Pads any axes of `x`, with the options of `chanwise.pad`."""
    x = numeric("x", x)
    fields = pad_fields(*ends_of(pad_width, x.ndim), mode)
    operation = _Pad(tuple(fields.items()), repr(value_of(value, x.dtype.name)))
    return apply(operation, {"input": x}, {"output": operation.output({"input": x})})["output"]


@dataclasses.dataclass(frozen=True)
class _Gather(Operation):
    value: str | None = None  # as text, in which NaN equals itself

    def pass_fields(self, results: Collection[str]) -> Fields:
        return {"pass": "backward" if "input" in results else "forward", "value": self.value}

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return apply(dataclasses.replace(self, value=None), tangents, results)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        return apply(dataclasses.replace(self, value=None), cotangents, unknown)


class _Pad(_Gather):
    def order(self, name: str, rank: int) -> Sequence[int]:
        return range(rank)

    def axis(self, name: str, kind: str) -> int | None:
        """The first and the last, where they are not padded."""
        ends, axis = dict(self.fields)["padding"], 0 if kind == "batch" else -1
        return axis if ends[axis] == "0:0" and (axis == 0 or len(ends) > 1) else None
