"""The ways in which running Dynamo's graph could differ from running the code that it traced."""

import dis
import linecache
import os
import re
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo.eval_frame import always_optimize_code_objects
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

import chanwise

OURS = os.path.dirname(chanwise.__file__) + os.sep
_LIBRARIES = OURS, os.path.dirname(torch.__file__) + os.sep
_PYTORCHS_OWN = re.compile(r"(\._modules|\._parameters|\._buffers|__dict__|_hooks\w*)$")  # tables of a module
# What a `with` block becomes. In a graph, nothing would end it after an error, or after a checkpoint's early stop.
_SWITCH = re.compile(r"_?(enter|set|exchange|sdpa)_|.*_(nesting|disable)$")


def departures_of(output: Any, graph: fx.GraphModule, inputs: list[Any]) -> Iterator[str]:
    """`output` is Dynamo's OutputGraph, which forgets the side effects once its backend has returned."""
    nodes = list(graph.graph.nodes)
    yield from _of_effects(output)
    yield from _of_nodes(nodes)
    yield from _of_code(output.traced_code, nodes)
    yield from _of_inputs(inputs)


def cause_of(error: Exception) -> str:
    """Why Dynamo gave no graph, and where."""
    cause = str(getattr(error, "gb_type", None) or error).strip().partition("\n")[0] or type(error).__name__
    frames = [frame for frame in getattr(error, "real_stack", None) or () if not frame.filename.startswith(_LIBRARIES)]
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return f"Dynamo stops{place}: {cause}"


def _of_effects(output: Any) -> Iterator[str]:
    """Dynamo replays changes after the graph. That will do for an argument, such as a cache, but not for lasting state:
    it would trace again whenever a counter has moved. No guard tells whether a later argument is one of the model's own
    containers, so the graph may read none of the argument's type.
    """
    state = [one for one in output.side_effects.id_to_variable.values() if one.source and not _is_argument(one)]
    containers = (one for one in state if isinstance(one.mutation_type, ValueMutationExisting))
    lasting = {
        type(one)
        for one in containers
        if one.source.name.startswith("L['module']") and not _PYTORCHS_OWN.search(one.source.name)
    }
    for changed in output.side_effects._get_modified_vars():
        is_old = isinstance(changed.mutation_type, AttributeMutationExisting | ValueMutationExisting)
        if is_old and (not _is_argument(changed) or type(changed) in lasting):
            yield f"it changes a {changed.python_type_name()}"
    if output.random_calls:
        yield "it draws from Python's random"
    if output.side_effects.tensor_hooks or output.backward_state:
        yield "it puts a hook on a tensor"


def _is_argument(variable: Any) -> bool:
    return getattr(variable.source, "name", "").startswith(("L['args']", "L['kwargs']"))


def _of_nodes(nodes: list[fx.Node]) -> Iterator[str]:
    for node in nodes:
        name = getattr(node.target, "__name__", "")
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            yield "it has a checkpoint" if "checkpoint" in name else f"it calls {name}"
        if node.op == "call_module":
            yield f"Dynamo cannot look into {node.target}"
        if _SWITCH.match(name):
            yield f"it switches a mode, with {name}"
        if any(
            torch.is_tensor(one) and free_unbacked_symbols(one) for one in tree_leaves(node.meta.get("example_value"))
        ):
            yield "a size in it depends on the data"


def _of_code(traced: list[types.CodeType], nodes: list[fx.Node]) -> Iterator[str]:
    """Only functions that work on tensors count."""
    stacks = "".join({node.meta.get("stack_trace") or "" for node in nodes})
    working = set(re.findall(r'File "(.*)", line \d+, in (.*)', stacks))
    for code in set(traced):
        if code.co_filename.startswith(_LIBRARIES) or (code.co_filename, code.co_name) not in working:
            continue
        if code in always_optimize_code_objects:
            yield f"{code.co_name} is already compiled"
        if _has_try(code):
            yield f"{code.co_name} handles exceptions"
        if re.match(r"\s*@.*cache", linecache.getline(code.co_filename, code.co_firstlineno)):
            yield f"{code.co_name} caches its results"


def _has_try(code: types.CodeType) -> bool:
    """The handler of a `with` block does not count."""
    names = [instruction.opname for instruction in dis.get_instructions(code)]
    return "SETUP_FINALLY" in names or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def _of_inputs(inputs: list[Any]) -> Iterator[str]:
    for value in inputs:
        if isinstance(value, torch.Tensor) and type(value) not in (torch.Tensor, torch.nn.Parameter):
            yield f"it works on a {type(value).__name__}"
