"""Each operator in PyTorch's own operations, and how the exporters get those.

An exported program keeps our operators, so that it and AOTInductor run our kernels. They are replaced by
`run_decompositions()`, which `torch.onnx.export` calls too, and in the trace that the legacy ONNX exporter makes.

A decomposition takes the arguments of its operator's schema. It must not branch on the batch size or an image's size:
those are symbols in an exported program, tensors in a trace, and `torch.fx` proxies in `plain`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export import ExportedProgram
from torch.export.decomp_utils import CustomDecompTable
from torch.utils._pytree import tree_map

from chanwise.torch._ops.jit_trace import is_exporting_to_onnx, is_tracing, traced, untraced
from chanwise.torch._ops.strides import Order, order_of

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Both by the operator's name.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}
FAKES: dict[str, Callable[..., Any]] = {}


def decomposition(name: str) -> Callable[[_Function], _Function]:
    def note(function: _Function) -> _Function:
        DECOMPOSITIONS[name] = function
        return function

    return note


def is_constant(size: Any, value: int | None = None) -> bool:
    """Whether it is the same for every input, and if `value` is given, that."""
    return type(size) is int and value in (None, size)


def positive_part(size: Any) -> Any:
    """max(size, 0) without a branch."""
    return (size + abs(size)) // 2


def decompose(operator: Any, *arguments: Any) -> Any:
    """On fake tensors. The results lie in memory as the kernel's do, since the program may take views of them."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    results = DECOMPOSITIONS[operator._opname](*arguments)
    if operator.written:
        return results
    with disable_proxy_modes_tracing():
        orders = tree_map(_Layout, FAKES[operator._opname](*arguments))
    return tree_map(_Layout.given_to, orders, results)


def trace_decomposition(operator: Any, arguments: Sequence[Any]) -> Any:
    """The same under the legacy ONNX exporter. The kernel runs too, unseen, to check the arguments."""
    function = DECOMPOSITIONS[operator._opname]
    given = [list(map(traced, one)) if isinstance(one, list | tuple) else one for one in arguments]
    if operator.written:
        return function(*given)
    with untraced():
        orders = tree_map(_Layout, operator(*arguments))
    return tree_map(_Layout.given_to, orders, function(*given))


class _Layout:
    def __init__(self, tensor: Tensor) -> None:
        self.order: Order = order_of(tensor.shape, tensor.stride())

    def given_to(self, tensor: Tensor) -> Tensor:
        with untraced() if is_tracing() else contextlib.nullcontext():
            is_right = tensor.permute(self.order).is_contiguous()
        if is_right:
            return tensor
        if self.order == sorted(self.order):
            return tensor.contiguous()
        return tensor.permute(self.order).contiguous().permute([*map(self.order.index, range(tensor.ndim))])


@contextlib.contextmanager
def _decomposing() -> Iterator[None]:
    """It steps in before functionalization, so it serves the operators that write to an argument too."""

    def rule(operator: Any, mode: FunctionalTensorMode, *arguments: Any) -> Any:
        with mode:
            return decompose(operator, *arguments)

    operators = [getattr(torch.ops.chanwise, name).default for name in DECOMPOSITIONS]
    try:
        for operator in operators:
            operator.py_impl(FunctionalTensorMode)(functools.partial(rule, operator))
        yield
    finally:
        for operator in operators:
            operator.python_key_table.pop(FunctionalTensorMode, None)
            operator._dispatch_cache.clear()


def _has_our_operators(program: ExportedProgram) -> bool:
    graphs = (one.graph for one in program.graph_module.modules() if isinstance(one, torch.fx.GraphModule))
    return any(getattr(node.target, "namespace", None) == "chanwise" for graph in graphs for node in graph.nodes)


_stock_run_decompositions = ExportedProgram.run_decompositions


@functools.wraps(_stock_run_decompositions)
def _run_decompositions(self: ExportedProgram, decomp_table: Any = None, *others: Any, **options: Any) -> Any:
    # A table that the caller wrote names all that is to be decomposed.
    is_default = decomp_table is None or isinstance(decomp_table, CustomDecompTable) or is_exporting_to_onnx()
    with _decomposing() if is_default and _has_our_operators(self) else contextlib.nullcontext():
        return _stock_run_decompositions(self, decomp_table, *others, **options)


# The default table takes only composite operators, and Inductor would then decompose ours too.
ExportedProgram.run_decompositions = _run_decompositions  # type: ignore[method-assign]
