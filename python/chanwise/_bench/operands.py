"""Test data on the host, laid out as a problem's views describe."""

import copy
import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from chanwise import _core
from chanwise._options.problem_line import fields_of

Values: TypeAlias = NDArray[Any]

_MAX_ALIGNMENT = 16

# Drawing every element would take longer than the benchmark, so a block of random ones repeats. Its length is a prime,
# so that no two images or channels come out equal.
_BLOCK = 1_000_003

_INDICES = ("seq_idx", "cu_seqlens", "cache_seqlens", "state_indices", "input_labels", "output_labels")


class Operand:
    """The memory under one view. Its first element is `origin` bytes in."""

    def __init__(self, name: str, view: _core.View, written: bool, random: np.random.Generator, updated: bool) -> None:
        self.name, self.view, self.written = name, view, written
        self.is_indices = name in _INDICES
        reaches = [max(size - 1, 0) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0) * view.itemsize
        self.origin = math.ceil(below / _MAX_ALIGNMENT) * _MAX_ALIGNMENT + view.alignment % _MAX_ALIGNMENT
        count = self.origin // view.itemsize + sum(reach for reach in reaches if reach > 0) + 1
        # Results start as NaN, so that an unwritten element shows, unless they are read too.
        drawn = 0 if self.is_indices else min(count, _BLOCK)
        fill: Values = np.full(drawn, np.nan) if written and not updated else random.standard_normal(drawn)
        if view.dtype is _core.DType.int8:
            fill = random.integers(-128, 128, drawn)
        elif name in ("weight_scales", "variance"):
            fill = random.uniform(0.5, 2, drawn)
        elif "int" in view.dtype.name:
            fill = random.integers(0, 4, drawn)
        self.memory: Values = np.resize(self._stored(fill), count)

    def _stored(self, values: Values) -> Values:
        if self.view.dtype is _core.DType.bfloat16:
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)  # which NumPy lacks
        return values.astype(self.view.dtype.name)

    def elements(self) -> Values:
        strides = [stride * self.view.itemsize for stride in self.view.strides]
        return np.ndarray(self.view.shape, self.memory.dtype, self.memory.data, self.origin, strides)

    def spoil(self, random: np.random.Generator) -> None:
        """Puts a NaN and both infinities among its elements, if it can hold them."""
        if "float" in self.view.dtype.name and (elements := self.elements()).size > 0:
            elements.flat[random.integers(0, elements.size, 3)] = self._stored(np.array([np.nan, np.inf, -np.inf]))

    def differs_around_elements(self, other: "Operand") -> bool:
        """Whether the memory that is no part of the view differs from that of a copy."""
        patched = copy.copy(other)
        patched.memory = other.memory.copy()
        patched.elements()[...] = self.elements()
        return patched.memory.tobytes() != self.memory.tobytes()

    def read(self, index: Any) -> Values:
        """Part of the view, dense, and in float64 unless it holds indices."""
        part = self.elements()[index]
        if self.view.dtype is _core.DType.bfloat16:
            part = (part.astype(np.uint32) << 16).view(np.float32)
        return np.array(part, np.int32 if self.is_indices else np.float64, order="C")


# By their place in the arguments of `Plan.run`.
Operands: TypeAlias = dict[int, Operand]


def operands_for(problem: _core.Problem, non_finite: bool = False) -> Operands:
    random = np.random.default_rng(0)
    fields = fields_of(problem)
    adds = fields[""] == "norm" or (fields[""] == "fused_wgrad" and "beta" in fields)
    roles = _core.operands(problem).items()
    operands = {slot: Operand(*role, random, adds or role[0] == "state") for slot, role in roles}
    for operand in operands.values():
        if operand.is_indices:
            operand.elements()[...] = _indices(operand, operands[0].view.shape[-1], random)
    if non_finite:
        # A weight gradient gets them in the image that is padded: their product with zero padding is not defined.
        is_adjoint = "transposed" in fields and fields.get("pass") in ("grad_weight", "backward")
        output = next((operand for operand in operands.values() if operand.name == "output"), operands[0])
        (output if is_adjoint or operands[0].written else operands[0]).spoil(random)
    return operands


def _indices(operand: Operand, steps: int, random: np.random.Generator) -> Values:
    shape = operand.view.shape
    if operand.name.endswith("_labels"):
        return random.integers(0, 3, shape)
    if operand.name == "state_indices":
        return random.permutation(shape[0])
    return np.sort(random.integers(0, steps + 1 if operand.name == "cu_seqlens" else 8, shape))
