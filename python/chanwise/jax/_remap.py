"""Sliding windows and padding. Each is linear, but for the constant of a padding, and has its transpose as its
derivative."""

import dataclasses

import jax
from jax.typing import ArrayLike

from chanwise import _core
from chanwise._geometry import PerAxis, pair_of
from chanwise._pad import PadMode, PadWidth, ends_of, mode_of, value_of
from chanwise._sliding_options import Steps, check_image, sliding_steps
from chanwise._words import line_of
from chanwise.jax._arguments import channels_first, numeric
from chanwise.jax._operation import Arrays, Operation, Role, Types
from chanwise.jax._primitive import apply


def sliding_window(
    x: ArrayLike, window: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> jax.Array:
    """Every window of (N, H, W, C) images, as (N, OH, OW, WH, WW, C), with the options of `chanwise.sliding_window`."""
    x, steps, size = numeric("x", x), sliding_steps(stride, padding, dilation), pair_of("window", window, 1)
    check_image(x.shape)
    y = jax.ShapeDtypeStruct((x.shape[0], *steps.checked_grid(x.shape[1:3], size), *size, x.shape[3]), x.dtype)
    return apply(_windows(size, steps), {"input": x}, {"output": y})["output"]


def sliding_window_transpose(
    y: ArrayLike, output_size: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> jax.Array:
    """Adds each window in `y` to its place in images of `output_size`."""
    y, steps, size = numeric("y", y), sliding_steps(stride, padding, dilation), pair_of("output_size", output_size, 0)
    steps.check_windows(channels_first(y.shape) if y.ndim == 6 else y.shape, size)
    x = jax.ShapeDtypeStruct((y.shape[0], *size, y.shape[5]), y.dtype)
    return apply(_windows(list(y.shape[3:5]), steps), {"output": y}, {"input": x})["input"]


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
    before, after = ends_of(pad_width, x.ndim)
    y = jax.ShapeDtypeStruct(_core.pad_output_shape(x.shape, before, after), x.dtype)
    ends = tuple(f"{front}:{back}" for front, back in zip(before, after, strict=True))
    batch, channel = 0 if ends[0] == "0:0" else None, -1 if ends[-1] == "0:0" and x.ndim > 1 else None
    operation = _Remap(
        (("", "pad"), ("padding", ends), ("mode", mode_of(mode))), batch, channel, repr(value_of(value, x.dtype.name))
    )
    return apply(operation, {"input": x}, {"output": y})["output"]


def _windows(size: list[int], steps: Steps) -> "_Remap":
    words = ((key, tuple(values)) for key, values in {"window": size, **steps._asdict()}.items())
    return _Remap((("", "sliding_window"), *words, ("layout", "last")), 0, -1)


@dataclasses.dataclass(frozen=True)
class _Remap(Operation):
    words: tuple[tuple[str, object], ...]
    batch: int | None
    channel: int | None
    value: str | None = None  # as text, in which NaN equals itself

    def role(self, name: str) -> Role:
        return Role(("input", "output").index(name), self.batch, self.channel)

    def line(self, operands: Types, results: Types) -> str:
        words, x = dict(self.words), {**operands, **results}["input"]
        shape = channels_first(x.shape) if "layout" in words else x.shape
        direction = "backward" if "input" in results else "forward"
        return line_of({**words, "pass": direction, "input": shape, "value": self.value, "dtype": x.dtype})

    def jvp(self, operands: Arrays, results: Arrays, tangents: Arrays) -> Arrays:
        return apply(dataclasses.replace(self, value=None), tangents, results)

    def transpose(self, known: Arrays, unknown: Types, cotangents: Arrays) -> Arrays:
        return apply(dataclasses.replace(self, value=None), cotangents, unknown)
