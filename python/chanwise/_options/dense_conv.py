"""The options of local-share convolution and the fused weight gradient, and the shapes that follow from them.

Sizes may be symbols, so none of this asks the library.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from chanwise._options.depthwise import scales_of
from chanwise._options.geometry import Padding, PerAxis, padding_ends, pair_of
from chanwise._options.problem_line import Fields, padding_field


class Steps(NamedTuple):
    """Each has a value for the height and one for the width."""

    stride: Sequence[int]
    dilation: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]

    @classmethod
    def of_flat(cls, values: Sequence[int]) -> "Steps":
        return cls(values[0:2], values[2:4], values[4:6], values[6:8])

    def flat(self) -> list[int]:
        return [*self.stride, *self.dilation, *self.before, *self.after]

    def fields(self) -> Fields:
        dilation = None if tuple(self.dilation) == (1, 1) else self.dilation  # which local-share convolution lacks
        return {"stride": self.stride, "dilation": dilation, "padding": padding_field(self.before, self.after)}

    def output_size(self, size: Sequence[int], taps: Sequence[int]) -> list[int]:
        outputs = []
        for axis in range(2):
            padded = size[axis] + self.before[axis] + self.after[axis]
            if padded < (span := self.dilation[axis] * (taps[axis] - 1) + 1):
                raise ValueError(
                    f"on spatial axis {axis} the filter spans {span} elements, "
                    f"but the input with its padding only {padded}"
                )
            outputs.append((padded - span) // self.stride[axis] + 1)
        return outputs


def conv_steps(stride: PerAxis, padding: Padding, dilation: PerAxis = 1) -> Steps:
    if (ends := padding_ends(padding)) is None:
        raise ValueError('padding must be given in numbers here, not as "same"')
    before, after = pair_of("padding", ends[0], 0), pair_of("padding", ends[1], 0)
    return Steps(*map(tuple, (pair_of("stride", stride, 1), pair_of("dilation", dilation, 1), before, after)))


def fused_weight_shape(x: Sequence[int], dy: Sequence[int], kernel: PerAxis, steps: Steps) -> tuple[int, ...]:
    """From the shapes of the input and the output's gradient. All three have their channels last."""
    for name, shape in (("x", x), ("dy", dy)):
        if len(shape) != 4:
            raise ValueError(f"{name} must be (batch, height, width, channels), but has shape {tuple(shape)}")
    taps = pair_of("kernel", kernel, 1)
    if tuple(dy) != (expected := (x[0], *steps.output_size(x[1:3], taps), dy[3])):
        raise ValueError(f"dy must have the shape of the convolution's result, {expected}, but has {tuple(dy)}")
    return (dy[3], *taps, x[3])


def blend_of(alpha: float, beta: float, dw0: Any) -> tuple[float, float]:
    alpha, beta, _ = scales_of(alpha, beta, 1)
    if not (abs(alpha) < math.inf and abs(beta) < math.inf):
        raise ValueError(f"alpha and beta must be finite, but are {alpha} and {beta}")
    if beta != 0 and dw0 is None:
        raise ValueError("beta needs dw0, the values that it multiplies")
    return alpha, beta
