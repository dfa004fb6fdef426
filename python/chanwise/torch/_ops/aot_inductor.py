"""Lets a package from AOTInductor run our kernels where there is no Python to translate their arguments.

While AOTInductor traces, each call is translated on the example's sizes. It becomes allocations of the results, whose
sizes stay symbolic, and a call of `chanwise::_run` with the recipe as text. adapters/torch/recipe_text.cpp reads that.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from chanwise import _core
from chanwise._options.problem_line import Fields, line_of
from chanwise.torch._ops.decompositions import DECOMPOSITIONS, FAKES, decompose
from chanwise.torch._ops.recipe import Buffer, Recipe, with_defaults

if not hasattr(torch.ops.chanwise, "_run"):  # else libchanwise_torch.so is loaded too
    _core.install_torch_recipe_operator()
_run: Any = torch.ops.chanwise._run.default  # as it returns nothing, it needs no fake kernel


class _SizeDependentError(Exception):
    """Says why a recipe would hold only for the example's sizes."""


def replace_in_packages(operator: Any, replacement: Callable[..., Any]) -> None:
    """AOTInductor traces `replacement` in place of the operator. It gets all arguments, by position."""

    def rule(mode: Any, function: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
        inductor = sys.modules.get("torch._inductor.virtualized")
        if inductor is not None and inductor.V.aot_compilation is True:
            with mode:
                results = replacement(*with_defaults(operator, arguments))
            if results is not NotImplemented:
                return results
        return mode.__torch_dispatch__(function, types, arguments, keywords)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule)


def run_recipe(operator: Any, *arguments: Any) -> Any:
    """The replacement of an operator that has a translation."""
    try:
        template = _Template(operator, arguments)
        text = template.text()
    except _SizeDependentError as error:
        return _without_kernel(operator, arguments, str(error))
    results = tree_map(_allocated_like, FAKES[operator._opname](*arguments))
    tensors = dict(enumerate(arguments))
    tensors |= {made.number: one for made, one in zip(template.results, tree_leaves(results), strict=False) if made}
    if text:
        inputs, outputs = ([tensors[number] for number in numbers] for numbers in (template.inputs, template.outputs))
        _run(inputs, outputs, text, template.symbols or None)  # AOTInductor cannot pass an empty list
    return results


class _Symbol:
    """An option that is computed from a dynamic size. It may go into a line or a result's shape, and nowhere else."""

    def __init__(self, index: int, value: torch.SymInt) -> None:
        self.index, self.value = index, value

    def __repr__(self) -> str:
        return f"{{{self.index}}}"

    def __index__(self) -> int:
        return _example_of(self.value)

    def __eq__(self, other: object) -> bool:
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        if isinstance(other, int | _Symbol) and not statically_known_true(self.value != getattr(other, "value", other)):
            self._refuse()
        return False

    def _refuse(self, *_: object) -> Any:
        raise _SizeDependentError("its recipe depends on an option that is computed from a dynamic size")

    __bool__ = __int__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __floordiv__ = __mod__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


class _Template(Recipe):
    """A call's recipe on the example's sizes, with what it takes to repeat it on others."""

    def __init__(self, operator: Any, arguments: Sequence[Any]) -> None:
        super().__init__(len(arguments), arguments[0].device.index if arguments[0].is_cuda else None)
        if any(isinstance(one, torch.SymFloat | torch.SymBool) for one in arguments):
            raise _SizeDependentError("an option that is not an integer is computed from a dynamic size")
        self.symbols: list[torch.SymInt] = []
        self._calls: list[tuple[Fields, dict[str, Buffer]]] = []
        self._temporaries: set[int] = set()
        values = tree_map_only(Tensor, _example_view, tree_map_only(torch.SymInt, self._symbol, list(arguments)))
        with _disable_current_modes():
            self.results = self.translate(operator, values)
        self._views = [*values, *self.tensors]

        # The buffers that the call passes.
        used = {buffer.number for _, buffers in self._calls for buffer in buffers.values()}
        written = {*operator.written, *(result.number for result in self.results if result)}
        self.inputs, self.outputs = sorted((used - written) & set(range(len(values)))), sorted(used & written)

    def run(self, fields: Fields, **operands: Buffer | None) -> dict[str, Buffer]:
        buffers = super().run(fields, **operands)
        self._calls.append((fields, dict(buffers)))
        self._temporaries |= {buffer.number for name, buffer in buffers.items() if operands.get(name) is None}
        return buffers

    def text(self) -> str:
        passed = self.inputs + self.outputs
        numbers = passed + sorted(self._temporaries.difference(passed))

        def binding(name: str, buffer: Buffer) -> str:
            own = self._views[buffer.number]
            if not buffer.view.lies_like(own if buffer.axes is None else own.transposed(buffer.axes)):
                raise _SizeDependentError(f"its {name} is a reshaped tensor")
            if buffer.number not in numbers:
                raise _SizeDependentError(f"its {name} is a temporary tensor")
            axes = "" if buffer.axes is None else ":" + ",".join(map(str, buffer.axes))
            return f"{name}@{numbers.index(buffer.number)}{axes}"

        steps = []
        for fields, buffers in self._calls:
            options = {key: value for key, value in fields.items() if key not in buffers}  # which would be a shape
            steps.append(" ".join([line_of(options), *(binding(*entry) for entry in buffers.items())]))
        return "; ".join(steps)

    def _symbol(self, value: torch.SymInt) -> _Symbol:
        self.symbols.append(value)
        return _Symbol(len(self.symbols) - 1, value)

    def _line(self, fields: Fields) -> str:
        return line_of(fields).format(*map(_example_of, self.symbols))


def _example_of(size: Any) -> int:
    """Reads a size without fixing it."""
    example: int | None = size if isinstance(size, int) else size.node.hint
    if example is None:
        raise _SizeDependentError("a size depends on the data")
    return example


def _example_view(tensor: Tensor) -> _core.View:
    dtype = _core.DType[str(tensor.dtype).removeprefix("torch.")]
    return _core.View(dtype, list(map(_example_of, tensor.shape)), list(map(_example_of, tensor.stride())))


def _allocated_like(fake: Tensor | None) -> Tensor | None:
    """A fake kernel may return a view or a copy, which Inductor would then compute."""
    return None if fake is None else fake.new_empty_strided(fake.shape, fake.stride())


def _without_kernel(operator: Any, arguments: Sequence[Any], reason: str) -> Any:
    has_formula = operator._opname in DECOMPOSITIONS
    outcome = "runs it in PyTorch's own operations" if has_formula else "will load only after `import chanwise.torch`"
    warnings.warn(f"chanwise cannot package {operator._opname}, as {reason}. The package {outcome}.", stacklevel=1)
    return decompose(operator, *arguments) if has_formula else NotImplemented
