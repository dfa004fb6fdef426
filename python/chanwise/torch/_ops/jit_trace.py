"""What torch.jit.trace needs."""

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._options.geometry import TO_INTEGER, TO_REAL

_C: Any = torch._C


def is_tracing() -> bool:
    return not torch.compiler.is_compiling() and _C._get_tracing_state() is not None


def is_exporting() -> bool:
    # In the older releases, which have this flag, Dynamo takes the public function to be true under torch.compile too.
    return bool(getattr(torch.compiler, "_is_exporting_flag", torch.compiler.is_exporting()))


def is_exporting_to_onnx() -> bool:
    """By either exporter. It does not import them."""
    if torch.compiler.is_dynamo_compiling() or (onnx := sys.modules.get("torch.onnx")) is None:
        return False
    return bool(onnx.is_in_onnx_export())


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    state = _C._get_tracing_state()
    _C._set_tracing_state(None)
    try:
        yield
    finally:
        _C._set_tracing_state(state)


def _arithmetic(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method of `TracedSize` for a binary operator, and its reflection."""

    def method(first: Any, second: Any) -> Any:
        if not isinstance(first, int) or not isinstance(second, int):
            return NotImplemented
        operation(int(first), int(second))  # raises what Python would
        return TracedSize.of(operation(traced(first), traced(second)))

    return method, lambda second, first: method(first, second)


class TracedSize(int):
    """A size that the trace computes from its inputs, and that checks of options can still treat as a number.

    Code that finds it equal to another may build that into the trace, which will therefore check it on every run.
    """

    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "TracedSize":
        with untraced():
            size = cls(operator.index(tensor))
        size.tensor = tensor
        return size

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __hash__ = int.__hash__

    def __neg__(self) -> int:
        return TracedSize.of(-self.tensor)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int):
            return int(self) == other
        if is_equal := int(self) == int(other):
            require(self.tensor == traced(other), f"two sizes to be equal, which were both {int(self)}")
        return is_equal

    def __ne__(self, other: object) -> bool:
        return not self == other


TO_INTEGER[Tensor] = lambda size: TracedSize.of(size) if is_tracing() else operator.index(size)
TO_INTEGER[TracedSize] = lambda size: size
TO_REAL[Tensor] = lambda number: float(constant_of(number))


def traced(size: Any) -> Any:
    """A size as PyTorch's own functions must get it, or the trace would keep its present value."""
    return size.tensor if isinstance(size, TracedSize) else size


def size_of(value: Any) -> Any:
    """The reverse of `traced`."""
    return TracedSize.of(value) if isinstance(value, Tensor) and is_tracing() else value


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Numbers, where the tracer would give tensors and warn of any branch on them."""
    shape: Any = tensor.shape
    return tuple(map(TracedSize.of, shape)) if is_tracing() else shape


def sizes_of(tensor: Tensor) -> tuple[int, ...]:
    """Plain numbers under torch.jit.trace, so that a check leaves nothing in the trace."""
    return tuple(map(int, shape_of(tensor)) if is_tracing() else tensor.shape)


def require(condition: Tensor, expectation: str) -> None:
    """Makes the trace refuse the inputs for which `condition` is false. ONNX has no way to."""
    if not is_tracing() or is_exporting_to_onnx():
        return
    graph, value = _C._get_tracing_state().graph(), _C._get_value_trace(condition)
    branch = graph.insertNode(graph.create("prim::If", [graph.insert("aten::Bool", [value])], 0))
    _, otherwise = branch.addBlock(), branch.addBlock()
    with graph.insert_point_guard(otherwise):
        message = f"this input does not fit the program that torch.jit.trace recorded: it needs {expectation}"
        failure = graph.insert(
            "aten::_functional_assert_scalar", [graph.insertConstant(0), graph.insertConstant(message), value]
        )
        graph.insertNode(graph.create("prim::Print", [failure], 0))  # never reached, but keeps the assertion alive


def constant_of(tensor: Tensor) -> Any:
    """Its one element. A trace keeps that number, and so refuses the inputs that lead to another."""
    if not is_tracing():
        return tensor.item()
    with untraced():
        number = tensor.item()
    require(tensor.isnan() if math.isnan(number) else tensor == number, f"an option to keep its value, {number}")
    return number


def require_same(tensor: Tensor, method: str) -> None:
    """Makes the trace refuse the inputs for which this method of `tensor` would give another number than now."""
    graph, now = _C._get_tracing_state().graph(), getattr(tensor, method)()
    with untraced():
        number = torch.tensor(now, dtype=torch.float64 if isinstance(now, float) else torch.int64)
    value = graph.insert("prim::NumToTensor", [graph.insert(f"aten::{method}", [_C._get_value_trace(tensor)])])
    _C._set_value_trace(number, value)
    require(number == now, f"a {method}() of {now}")


def trace_operator(overload: Any, arguments: Sequence[Any]) -> Any:
    """Calls one of our operators that has results. The tracer alone would record its lists of sizes as constants."""
    graph = _C._get_tracing_state().graph()
    lists = {
        index: _list_in(graph, argument)
        for index, argument in enumerate(arguments)
        if isinstance(argument, list | tuple) and any(isinstance(item, TracedSize) for item in argument)
    }
    results = overload(*arguments)
    for index, value in lists.items():
        _C._get_value_trace(results if isinstance(results, Tensor) else results[0]).node().replaceInput(index, value)
    return results


def _list_in(graph: Any, sizes: Sequence[int]) -> Any:
    items = [
        graph.insert("aten::Int", [_C._get_value_trace(size.tensor)])
        if isinstance(size, TracedSize)
        else graph.insertConstant(size)
        for size in sizes
    ]
    return graph.insertNode(graph.create("prim::ListConstruct", items)).output().setType(_C.ListType.ofInts())
