"""Compares a few channels of a result with the float64 reference."""

import math
from typing import Any

import numpy as np

import chanwise
from chanwise import _core
from chanwise._bench.operands import Operand, Values, written_slots

# The spacing of each type's numbers near 1, and near 0.
_SPACINGS = {
    "float16": (2.0**-10, 2.0**-24),
    "bfloat16": (2.0**-7, 2.0**-133),
    "float32": (2.0**-23, 2.0**-149),
    "float64": (2.0**-52, 2.0**-1074),
}


def is_right(problem: _core.Depthwise, operands: list[Operand]) -> bool:
    """An element may be off by the rounding of the result, and by that of its sum, which scales with sum |x*w|."""
    parts = [operand.read(index) for operand, index in zip(operands, _sample(problem), strict=False)]
    exact = _reference(problem, parts)
    magnitudes = _reference(problem, [np.abs(part) for part in parts])
    relative, absolute = _SPACINGS[problem.input.dtype.name]
    # Roundings are independent, so n of them add up to about sqrt(n) times one.
    summing = min(relative, _SPACINGS["float32"][0]) * math.sqrt(_terms(problem))
    return all(
        np.all(np.abs(parts[slot] - want) <= relative * np.abs(want) + absolute + summing * magnitude)
        for slot, want, magnitude in zip(written_slots(problem), exact, magnitudes, strict=True)
    )


def _sample(problem: _core.Depthwise) -> list[Any]:
    """An index for each operand: the first, middle and last channel and, unless they are summed over, image."""
    image_count, channel_count = problem.input.shape[:2]
    multiplier = problem.weight.shape[0] // channel_count
    images = range(image_count) if problem.which is _core.Pass.grad_weight else _spread(image_count)
    channels = _spread(channel_count)
    filters = [channel * multiplier + offset for channel in channels for offset in range(multiplier)]
    return [np.ix_(images, channels), filters, np.ix_(images, filters), filters]


def _spread(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})


def _terms(problem: _core.Depthwise) -> int:
    """At most how many terms one element of the result sums, a bias included."""
    if problem.which is _core.Pass.grad_weight:
        return math.prod(problem.output.shape) // problem.output.shape[1]
    return math.prod(problem.weight.shape) // problem.input.shape[1] + 1


def _reference(problem: _core.Depthwise, parts: list[Values]) -> list[Values]:
    x, w, y, *bias = parts
    window = problem.window
    options: dict[str, Any] = {
        "stride": window.stride,
        "dilation": window.dilation,
        "padding": list(zip(window.pad_before, window.pad_after, strict=True)),
        "mode": problem.mode.name,
        "algorithm": "reference",
    }
    if problem.which is _core.Pass.forward:
        return [chanwise.depthwise_conv(x, w, *bias, **options)]
    if problem.which is _core.Pass.grad_input:
        return [chanwise.depthwise_conv_grad_input(y, w, x.shape, **options)]
    dw, dbias = chanwise.depthwise_conv_grad_weight(x, y, w.shape, with_bias=True, **options)
    return [dw, dbias] if bias else [dw]
