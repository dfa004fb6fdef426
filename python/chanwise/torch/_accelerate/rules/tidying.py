"""Takes out of the way what would keep the layers of a block apart."""

import collections
import itertools
from typing import Any, TypeAlias

import torch
from torch import fx

from chanwise.torch._accelerate.rules.examples import arguments_of, calls, is_cast, is_tensor, source_of
from chanwise.torch._ops.operators import has_kernels
from chanwise.torch._rewrite.nodes import example_of, is_in_place, is_opaque, name_of, storages_of

Autocast: TypeAlias = dict[str, torch.dtype | None]  # for each type of device, None while it is off


def current_autocast() -> Autocast:
    return {one: torch.get_autocast_dtype(one) if torch.is_autocast_enabled(one) else None for one in ("cpu", "cuda")}


def note_autocast(graph: fx.Graph, state: Autocast) -> None:
    """Gives each node the state in which it runs, as `meta["autocast"]`."""
    for node in graph.nodes:
        node.meta["autocast"] = state
        if name_of(node) == "_enter_autocast":
            dtype, enabled = arguments_of(node, dtype=None, enabled=True)
            dtype = dtype or state.get(node.args[0]) or torch.get_autocast_dtype(node.args[0])
            state = state | {node.args[0]: dtype if enabled else None}
        elif name_of(node) == "_exit_autocast":
            state = node.args[0].meta["autocast"]


def autocast_at(node: fx.Node) -> torch.dtype | None:
    dtype: torch.dtype | None = node.meta["autocast"].get(example_of(node).device.type)
    return dtype


def tidy(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if not (is_tensor(node) and name_of(node) and is_tensor(source := source_of(node))):
            continue
        if _does_nothing(node, source):
            node.replace_all_uses_with(source)
            graph.erase_node(node)
        elif is_in_place(node) and example_of(node) is example_of(source) and name_of(source):
            # After the statement `y.relu_()`, the code goes on with the name y.
            source.replace_all_uses_with(node, node.__lt__)
    for is_barrier, stretch in itertools.groupby(list(graph.nodes), is_opaque):
        if not is_barrier:
            _batch_counters(graph, list(stretch))


def _does_nothing(node: fx.Node, source: fx.Node) -> bool:
    if calls(node, "dropout"):
        p, training = arguments_of(node, p=0.5, training=node.kwargs.get("train", True))
        return p == 0 or training is False
    return is_cast(node) and example_of(node).dtype == example_of(source).dtype


def _batch_counters(graph: fx.Graph, stretch: list[fx.Node]) -> None:
    """Each norm adds 1 to its `num_batches_tracked`, in a kernel launch of its own. One at the start does all."""
    increments = set(filter(_is_increment, stretch))
    others = [node for node in stretch if node not in increments and node.op != "output"]
    read = storages_of(*(one for node in others for one in node.all_input_nodes))
    free = sorted(node for node in increments if storages_of(node).isdisjoint(read))
    counts = collections.Counter(node.args[0] for node in free)
    if len(storages_of(*counts)) < len(counts):
        return
    groups: dict[tuple[torch.device, int], list[Any]] = {}
    for counter, count in counts.items():
        groups.setdefault((example_of(counter).device, count), []).append(counter)
    for (_, count), counters in groups.items():
        with graph.inserting_before(next(node for node in stretch if name_of(node))):
            graph.call_function(torch._foreach_add_, (counters, count))
    for node in free:
        graph.erase_node(node)


def _is_increment(node: fx.Node) -> bool:
    if not (calls(node, "add_", "iadd") and not node.users and not node.kwargs and node.args[1:] == (1,)):
        return False
    counter: Any = node.args[0]
    if not (is_tensor(counter) and counter.op == "placeholder" and storages_of(counter)):
        return False
    return example_of(counter).dtype == torch.int64 and example_of(counter).ndim == 0 and has_kernels(example_of(node))
