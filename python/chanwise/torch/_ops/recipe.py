"""How one of our PyTorch operators says what its kernel does.

Its `translate` function gets a Recipe, then the operator's arguments with a Buffer in place of each tensor, and returns
the results. It runs once for each distinct set of views and options. adapters/torch/kernel.cpp keeps the recipe with
its plans, and from then on only allocates and launches.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from chanwise import _core
from chanwise._options.problem_line import Fields, line_of


class Buffer(NamedTuple):
    """A tensor's memory, under a view that need not be the tensor's own."""

    number: int
    view: _core.View


class Recipe:
    def __init__(self, arguments: int, gpu: int | None = None) -> None:
        self._arguments, self._gpu = arguments, gpu
        self._tensors: list[_core.View] = []
        self._steps: list[tuple[_core.Problem, list[int]]] = []

    @property
    def is_for_gpu(self) -> bool:
        return self._gpu is not None

    def new(self, view: _core.View) -> Buffer:
        self._tensors.append(view)
        return Buffer(self._arguments + len(self._tensors) - 1, view)

    def new_like(self, image: Buffer, shape: Sequence[int] | None = None) -> Buffer:
        """Dense, in the dtype and layout of `image`."""
        view = image.view
        return self.new(_core.View.dense(view.dtype, view.shape if shape is None else shape, view.has_channels_last))

    def estimate_us(self, fields: Fields, **operands: Buffer | None) -> float:
        """What `run` would take, for a choice between ways to the same results. It compiles nothing."""
        views = {name: buffer.view for name, buffer in operands.items() if buffer is not None}
        return _core.torch_estimate_us(_core.make_problem(line_of(fields), views), self._gpu)

    def run(self, fields: Fields, **operands: Buffer | None) -> dict[str, Buffer]:
        """Adds a problem to run. Returns all its operands, with new tensors for the results that were not given."""
        buffers = {name: buffer for name, buffer in operands.items() if buffer is not None}
        problem = _core.make_problem(line_of(fields), {name: buffer.view for name, buffer in buffers.items()})
        numbers = [-1] * (max(by_slot := _core.operands(problem)) + 1)
        for slot, (name, view, written) in by_slot.items():
            if name not in buffers:
                if not written:
                    raise ValueError(f"{name} is missing")
                buffers[name] = self.new(view)
            numbers[slot] = buffers[name].number
        self._steps.append((problem, numbers))
        return buffers


translations: dict[Any, Callable[..., tuple[Any, ...]]] = {}  # by operator


def problems_of(operator: Any, arguments: Sequence[Any], gpu: int | None) -> list[_core.Problem]:
    """What a call would run. Its tensors may be fake."""
    if operator not in translations:
        return []
    values = [_view_of(value) if isinstance(value, Tensor) else value for value in arguments]
    values += [argument.default_value for argument in operator._schema.arguments[len(values) :]]
    return [problem for problem, _ in translations[operator](values, gpu)[1]]


def _view_of(tensor: Tensor) -> _core.View:
    alignment = math.gcd(16, int(tensor.storage_offset()) * tensor.itemsize)
    return _core.View(_core.DType[str(tensor.dtype).removeprefix("torch.")], tensor.shape, tensor.stride(), alignment)


def install_kernel(operator: Any, translate: Callable[..., Sequence[Buffer | None]]) -> None:
    def steps_for(values: Sequence[Any], gpu: int | None) -> tuple[Any, ...]:
        recipe = Recipe(len(values), gpu)
        arguments = [Buffer(at, value) if isinstance(value, _core.View) else value for at, value in enumerate(values)]
        results = translate(recipe, *arguments)
        # The kernel allocates nothing under an argument's number, so that result is None.
        return recipe._tensors, recipe._steps, [0 if result is None else result.number for result in results]

    translations[operator] = steps_for
    schema = [(argument.name, str(argument.type), argument.is_write) for argument in operator._schema.arguments]
    _core.install_torch_kernel(operator._opname, schema, steps_for)
