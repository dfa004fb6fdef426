"""How one of our PyTorch operators says what its kernel does.

Its `translate` function gets a Recipe, then the operator's arguments with a Buffer in place of each tensor, and returns
the results. It runs once for each distinct set of views and options. adapters/torch/kernel.cpp keeps the recipe with
its plans, and from then on only allocates and launches.

AOTInductor repeats a recipe on other sizes. So keep tensors' sizes out of its fields, and reshape only with
`Buffer.transposed`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from chanwise import _core
from chanwise._options.problem_line import Fields, line_of


class Buffer(NamedTuple):
    """A tensor's memory, under a view that need not be the tensor's own."""

    number: int
    view: _core.View
    axes: tuple[int, ...] | None = None  # those of the tensor, if `transposed` made the view

    def transposed(self, axes: Sequence[int]) -> "Buffer":
        """-1 adds an axis of size 1, and such an axis may be left out."""
        own = tuple(axis if axis < 0 or self.axes is None else self.axes[axis] for axis in axes)
        return Buffer(self.number, self.view.transposed(axes), own)


class Recipe:
    def __init__(self, arguments: int, gpu: int | None = None) -> None:
        self._arguments, self._gpu = arguments, gpu
        self.tensors: list[_core.View] = []
        self.steps: list[tuple[_core.Problem, list[int]]] = []

    @property
    def is_for_gpu(self) -> bool:
        return self._gpu is not None

    def new(self, view: _core.View) -> Buffer:
        self.tensors.append(view)
        return Buffer(self._arguments + len(self.tensors) - 1, view)

    def new_like(self, image: Buffer, shape: Sequence[int] | None = None) -> Buffer:
        """Dense, in the dtype and layout of `image`."""
        view = image.view
        return self.new(_core.View.dense(view.dtype, view.shape if shape is None else shape, view.has_channels_last))

    def joins_gradients(self, fields: Fields, **operands: Buffer | None) -> bool:
        """Whether this backward pass is faster than a pass for each gradient. It compiles nothing."""
        return _core.torch_joins_gradients(self._problem(fields, operands), self._gpu)

    def run(self, fields: Fields, **operands: Buffer | None) -> dict[str, Buffer]:
        """Adds a problem to run. Returns all its operands, with new tensors for the results that were not given."""
        buffers = {name: buffer for name, buffer in operands.items() if buffer is not None}
        problem = self._problem(fields, buffers)
        numbers = [-1] * (max(by_slot := _core.operands(problem)) + 1)
        for slot, (name, view, written) in by_slot.items():
            if name not in buffers:
                if not written:
                    raise ValueError(f"{name} is missing")
                buffers[name] = self.new(view)
            numbers[slot] = buffers[name].number
        self.steps.append((problem, numbers))
        return buffers

    def translate(self, operator: Any, values: Sequence[Any]) -> Sequence[Buffer | None]:
        """Adds an operator's steps, and returns its results. `values` has a view in place of each tensor."""
        arguments = [Buffer(at, value) if isinstance(value, _core.View) else value for at, value in enumerate(values)]
        return translations[operator](self, *arguments)

    def _problem(self, fields: Fields, operands: Mapping[str, Buffer | None]) -> _core.Problem:
        return _core.make_problem(self._line(fields), {name: one.view for name, one in operands.items() if one})

    def _line(self, fields: Fields) -> str:
        return line_of(fields)


translations: dict[Any, Callable[..., Sequence[Buffer | None]]] = {}  # by operator


def with_defaults(operator: Any, arguments: Sequence[Any]) -> list[Any]:
    return [*arguments, *(argument.default_value for argument in operator._schema.arguments[len(arguments) :])]


def problems_of(operator: Any, arguments: Sequence[Any], gpu: int | None) -> list[_core.Problem]:
    """What a call would run. Its tensors may be fake."""
    if operator not in translations:
        return []
    values = [_view_of(value) if isinstance(value, Tensor) else value for value in with_defaults(operator, arguments)]
    recipe = Recipe(len(values), gpu)
    recipe.translate(operator, values)
    return [problem for problem, _ in recipe.steps]


def _view_of(tensor: Tensor) -> _core.View:
    alignment = math.gcd(16, int(tensor.storage_offset()) * tensor.itemsize)
    return _core.View(_core.DType[str(tensor.dtype).removeprefix("torch.")], tensor.shape, tensor.stride(), alignment)


def install_kernel(operator: Any, translate: Callable[..., Sequence[Buffer | None]]) -> int:
    """Returns the kernel's number."""

    def steps_for(values: Sequence[Any], gpu: int | None) -> tuple[Any, ...]:
        recipe = Recipe(len(values), gpu)
        results = recipe.translate(operator, values)
        # The kernel allocates nothing under an argument's number, so that result is None.
        return recipe.tensors, recipe.steps, [0 if result is None else result.number for result in results]

    translations[operator] = translate
    schema = [(argument.name, str(argument.type), argument.is_write) for argument in operator._schema.arguments]
    return _core.install_torch_kernel(operator._opname, schema, steps_for)
