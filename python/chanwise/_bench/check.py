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


def is_right(problem: _core.Depthwise, operands: dict[int, Operand]) -> bool:
    """An element may be off by the rounding of the result, and by that of its sum, which scales with sum |x*w|."""
    sample = _sample(problem)
    parts = {slot: operand.read(sample[slot]) for slot, operand in operands.items()}
    epilogue = problem.epilogue
    scales = {"alpha": epilogue.alpha, "beta": epilogue.beta, "gamma": epilogue.gamma}
    exact = _reference(problem, parts, activation=epilogue.activation.name, derivative=epilogue.derivative, **scales)
    absolute_scales = {name: abs(scale) for name, scale in scales.items()}
    magnitudes = _reference(problem, {slot: np.abs(part) for slot, part in parts.items()}, **absolute_scales)
    if epilogue.activation is not _core.Activation.identity:  # it has rounding errors of its own
        magnitudes = [magnitudes[0] + 4 * np.abs(exact[0])]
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
    outputs = np.ix_(images, filters)
    full_bias = problem.bias is not None and len(problem.bias.shape) > 1
    return [np.ix_(images, channels), filters, outputs, outputs if full_bias else filters, outputs]


def _spread(count: int) -> list[int]:
    return sorted({0, count // 2, count - 1})


def _terms(problem: _core.Depthwise) -> int:
    """At most how many terms one element of the result sums, a bias included."""
    if problem.which is _core.Pass.grad_weight:
        return math.prod(problem.output.shape) // problem.output.shape[1]
    return math.prod(problem.weight.shape) // problem.input.shape[1] + 1


def _reference(problem: _core.Depthwise, parts: dict[int, Values], **epilogue: Any) -> list[Values]:
    x, w, y, bias, residual = parts[0], parts[1], parts[2], parts.get(3), parts.get(4)
    window = problem.window
    options: dict[str, Any] = {
        "stride": window.stride,
        "dilation": window.dilation,
        "padding": list(zip(window.pad_before, window.pad_after, strict=True)),
        "mode": problem.mode.name,
        "padding_mode": problem.padding_mode.name,
        "transposed": problem.transposed,
        "output_padding": problem.output_padding,
        "algorithm": "reference",
    }
    if problem.which is _core.Pass.forward:
        return [chanwise.depthwise_conv(x, w, bias, residual=residual, **options, **epilogue)]
    if problem.which is _core.Pass.grad_input:
        return [chanwise.depthwise_conv_grad_input(y, w, x.shape, **options)]
    dw, dbias = chanwise.depthwise_conv_grad_weight(x, y, w.shape, with_bias=True, **options)
    return [dw] if bias is None else [dw, dbias]
