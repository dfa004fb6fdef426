"""Test data on the host, laid out as a problem's views describe."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chanwise import _core

Values: TypeAlias = NDArray[Any]

_MAX_ALIGNMENT = 16

# Drawing every element would take longer than the benchmark, so a block of random ones repeats. Its length is a prime,
# so that no two images or channels come out equal.
_BLOCK = 1_000_003

# NumPy has no bfloat16. It is the upper half of a float32, which we keep in a uint16.
_STORAGE = {"float16": np.float16, "bfloat16": np.uint16, "float32": np.float32, "float64": np.float64}


class Operand:
    """The memory under one view. Its first element is `origin` bytes in."""

    def __init__(self, view: _core.View, fill: Values) -> None:
        self.view = view
        reaches = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0) * view.itemsize
        self.origin = math.ceil(below / _MAX_ALIGNMENT) * _MAX_ALIGNMENT + view.alignment % _MAX_ALIGNMENT
        count = self.origin // view.itemsize + sum(reach for reach in reaches if reach > 0) + 1
        if view.dtype is _core.DType.bfloat16:
            fill = fill.astype(np.float32).view(np.uint32) >> 16
        self.memory: Values = np.resize(fill[:count].astype(_STORAGE[view.dtype.name]), count)

    def read(self, index: Any) -> Values:
        """Part of the view, in float64."""
        strides = [stride * self.view.itemsize for stride in self.view.strides]
        part: Values = np.ndarray(self.view.shape, self.memory.dtype, self.memory.data, self.origin, strides)[index]
        if self.view.dtype is _core.DType.bfloat16:
            part = (part.astype(np.uint32) << 16).view(np.float32)
        return part.astype(np.float64)


def written_slots(problem: _core.Depthwise) -> list[int]:
    """Keys of the result of `operands_for`."""
    weights = [1] if problem.bias is None else [1, 3]
    return {"forward": [2], "grad_input": [0], "grad_weight": weights}[problem.which.name]


def operands_for(problem: _core.Depthwise) -> dict[int, Operand]:
    """By their place in the arguments of `Plan.run`. Results start as NaN, so that an unwritten element shows."""
    random = np.random.default_rng(0)
    written = written_slots(problem)
    return {
        slot: Operand(view, np.full(_BLOCK, np.nan) if slot in written else random.standard_normal(_BLOCK))
        for slot, view in enumerate((problem.input, problem.weight, problem.output, problem.bias, problem.residual))
        if view is not None
    }
