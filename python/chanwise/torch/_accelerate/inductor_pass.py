"""The rewrite under `torch.compile`, before autograd."""

import functools
from pathlib import Path
from typing import Any

from torch import fx
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard
from torch._inductor import ir, lowering
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch._inductor.virtualized import V

from chanwise import _core
from chanwise.torch._accelerate.kernels import is_ours
from chanwise.torch._accelerate.rules import rewrite
from chanwise.torch._ops.recipe import translations


def fuse(graph: fx.GraphModule) -> None:
    output = _dynamo_output()
    if output is None or not _core.has_torch_override():
        return  # Without Dynamo, as in AOTInductor, no guard could follow disable().
    if any(graph is one for one in output.nn_modules.values()):
        return  # a subgraph, which the rules reach from the top
    if any(decision.reason is None for decision in rewrite(graph, inductor=True)):
        guard_on_switch()
        for operator in translations:
            _register(operator)
        for node in filter(is_ours, graph.graph.nodes):  # AOTAutograd caches no graph with an unknown function
            node.meta |= {"is_wrapped": True, "user_cache_hash": source_hash().hex()}


def guard_on_switch() -> None:
    """After `disable()`, Dynamo will not run the code that it is now compiling."""
    if (output := _dynamo_output()) is not None:
        output.guards.add(Guard(GlobalStateSource(), _while_enabled))


def _dynamo_output() -> Any:
    try:
        output = InstructionTranslator.current_tx().output
    except AttributeError:
        return None
    return None if output.export else output


def _while_enabled(builder: Any, guard: Guard) -> None:
    builder.guard_manager.root.add_lambda_guard(lambda _: _core.has_torch_override(), ["chanwise is enabled"], None)


@functools.cache
def source_hash() -> bytes:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parents[1].rglob("*.py")))))


@functools.cache
def _register(operator: Any) -> None:
    lowering.make_fallback(operator, _lay_out, warn=False)


def _lay_out(node: fx.Node, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Chooses the strides of an operator's tensors. Inductor then asks its fake kernel again, with exactly those.

    By default it would copy each into the strides of eager mode, and so undo its own choice of channels-last between
    any two dense convolutions. Here a tensor that is in memory stays as it lies, and one yet to be computed follows it.
    """
    stored = {tuple(arg.get_size()): arg for arg in reversed(args) if _is_stored(arg)}

    def laid_out(arg: Any, source: Any) -> Any:
        if not isinstance(arg, ir.TensorBox) or _is_stored(arg):
            return arg
        if (other := stored.get(tuple(arg.get_size()))) is not None:
            order = ir.get_stride_order(other.get_stride(), V.graph.sizevars.shape_env)
            return ir.ExternKernel.require_stride_order(arg, order)
        if V.graph.layout_opt:
            return arg  # it will lie like what it is computed from
        return ir.ExternKernel.require_exact_strides(arg, source.meta["val"].stride())

    return tuple(map(laid_out, args, node.args)), kwargs


def _is_stored(arg: Any) -> bool:
    is_buffer = isinstance(arg, ir.TensorBox) and ir.is_storage_and_layout(arg)
    return is_buffer and isinstance(arg.maybe_get_layout(), ir.FixedLayout)
