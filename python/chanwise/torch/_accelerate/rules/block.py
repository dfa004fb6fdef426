"""Proves that a fused call does what the nodes of a block did, and puts it in their place."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import is_channels_last_contiguous_or_false, is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate

from chanwise.torch._accelerate.rules.convolutions import conv_of
from chanwise.torch._accelerate.rules.examples import CONVOLUTIONS, always_equal, calls, hints, is_tensor, source_of
from chanwise.torch._accelerate.rules.tidying import autocast_at
from chanwise.torch._ops.operators import FLOATING, has_kernels
from chanwise.torch._rewrite.nodes import (
    between,
    example_of,
    is_alias,
    is_in_place,
    is_opaque,
    is_undisturbed,
    name_of,
    overwrites_shared,
    readers_of,
    storages_of,
)

# Below this, a call's CPU overhead is all that counts, and PyTorch's is lower.
_LEAST_ELEMENTS = 1024


class Call:
    """A node to be made. The target is a function or a method's name, and an argument may be another call."""

    def __init__(self, target: Any, *arguments: Any, **keywords: Any) -> None:
        self.target, self.arguments, self.keywords = target, arguments, keywords


@dataclasses.dataclass(frozen=True)
class Block:
    kind: str
    nodes: Sequence[fx.Node]  # that it replaces
    results: Mapping[fx.Node, Call]  # those of them that others may use. The calls run where the first one was.
    kept: Sequence[fx.Node] = ()  # what our backward pass keeps, while that of the nodes may not
    retyped: Sequence[fx.Node] = ()  # the result and views of it, if they get the dtype that their reader casts to
    leader: fx.Node | None = None  # the operand that gave the result its layout, if our function follows another
    reason: str | None = None  # why the rule itself advises against it

    @property
    def place(self) -> fx.Node:
        return next(iter(self.results))

    @property
    def inputs(self) -> list[fx.Node]:
        return list(dict.fromkeys(one for node in self.nodes for one in node.all_input_nodes if one not in self.nodes))


class Replacer:
    """Replaces blocks in one graph."""

    def __init__(self, graph: fx.Graph, inductor: bool) -> None:
        self.graph, self.inductor = graph, inductor
        nodes = list(graph.nodes)
        self.writers = [node for node in nodes if name_of(node) and _written_by(node)]
        self.reshaped = storages_of(*(node.args[0] for node in nodes if _changes_metadata(node)))
        self.vectors = storages_of(*(node for node in nodes if is_tensor(node) and example_of(node).ndim < 2))
        self.returned = storages_of(*graph.output_node().all_input_nodes)
        ends = [node for node in nodes if node.op in ("placeholder", "get_attr")]
        # The caller can overwrite these, but a working program leaves alone what PyTorch's own backward pass needs.
        self.exposed = storages_of(*ends) | self.returned
        self.exposed -= storages_of(*map(source_of, filter(_keeps_input, nodes)))

    def prove(self, block: Block) -> dict[Call, Any] | str:
        """Gives the fake results of its calls, or else says why it must stay as it is."""
        reason = self.why_not_ours(block) or block.reason or self.why_not_movable(block) or self.why_not_kept(block)
        if reason:
            return reason
        values: dict[Call, Any] = {}
        try:
            with _faking(block):
                results = {node: _evaluate(call, values) for node, call in block.results.items()}
        except (ValueError, TypeError, RuntimeError) as error:
            return f"the fused function does not take it: {error}"
        for node, value in results.items():
            if not _lie_alike(value, example_of(node)) or (value.dtype != example_of(node).dtype and not block.retyped):
                return "its result would get other strides or another dtype"
        return values

    def why_not_ours(self, block: Block) -> str | None:
        tensors = [example_of(node) for node in (*block.inputs, *block.nodes) if is_tensor(node)]
        if any(type(one) is not FakeTensor for one in tensors):
            return "it has a tensor subclass, or runs under a torch.func transform"
        if not all(has_kernels(one) and one.device == tensors[0].device for one in tensors):
            return "chanwise has no kernels for its device"
        if any(one.dtype not in FLOATING for one in tensors):
            return "chanwise has no kernels for its dtype"
        if any(None in hints(one.shape) for one in tensors):
            return "its sizes depend on data"
        if all(statically_known_true(math.prod(one.shape) < _LEAST_ELEMENTS) for one in tensors):
            return "its tensors are too small to gain"
        if not self.reshaped.isdisjoint(storages_of(*block.inputs, *block.nodes)):
            return "one of its tensors is reshaped or detached in place"
        return None

    def why_not_movable(self, block: Block) -> str | None:
        """All its nodes will run at one place."""
        first, last = min(block.nodes), max(block.nodes)
        for node in block.nodes:
            if node not in block.results and not set(readers_of(node)) <= set(block.nodes):
                return "a value inside it is used elsewhere"
            if overwrites_shared(node):
                return "it overwrites a value that is used elsewhere"
        if not all(_sized_like(node, query, block) for node, query in _queries(block)):
            return "the size of a value inside it is used elsewhere"
        if not is_undisturbed(first, last):
            return "code between its layers may change their inputs, or how they run"
        # Nothing in a norm's call shows that it writes to its running statistics.
        vectors = self.vectors & storages_of(*block.inputs)
        for node in between(first, last):
            if node not in block.nodes and not is_alias(node) and vectors & storages_of(*node.all_input_nodes):
                return "code between its layers uses their parameters or statistics"
        return None

    def why_not_kept(self, block: Block) -> str | None:
        """Autograd refuses a backward pass once a tensor that it needs has been overwritten."""
        if not example_of(block.place).requires_grad:
            return None
        layers = (node for node in block.nodes if calls(node, "batch_norm") or conv_of(node))
        if not all(example_of(node).requires_grad for node in layers):
            return "one of its layers needs no gradient, so PyTorch keeps nothing for that one"
        for value in block.kept:
            memory = storages_of(value)
            if any(not node._erased and node > block.place and memory & _written_by(node) for node in self.writers):
                return "its backward pass would need a tensor that is overwritten later"
            if memory & self.exposed:
                return "its backward pass would need a tensor that the caller may overwrite"
        return None

    def insert(self, block: Block, values: Mapping[Call, Any]) -> None:
        values, results = dict(values), dict(block.results)
        for node, call in () if self.inductor else block.results.items():
            if node is block.place and block.leader is not None:
                results[node] = Call(_lying_like, results[node], block.leader)
                values[results[node]] = values[call]
            if values[call]._is_view() and not example_of(node)._is_view() and storages_of(node) & self.returned:
                results[node] = Call(_no_view, results[node])
                values[results[node]] = values[call]
        block = dataclasses.replace(block, results=results)
        made: dict[Call, fx.Node] = {}
        with self.graph.inserting_before(block.place):
            for call, value in values.items():
                arguments: Any = map_aggregate((call.arguments, call.keywords), lambda one: _looked_up(one, made))
                op = "call_method" if isinstance(call.target, str) else "call_function"
                node = made[call] = self.graph.create_node(op, call.target, arguments[0], dict(arguments[1]))
                node.meta = {key: one for key, one in block.place.meta.items() if key != "val"}
                node.meta["example_value"] = value
                node.meta["fused"] = block.kind
        for node, query in _queries(block):
            query.replace_input_with(node, _sized_like(node, query, block))
        for node, call in block.results.items():
            # The views that others have taken share the memory of the old example.
            made[call].meta["example_value"] = example_of(node)
            node.replace_all_uses_with(made[call])
        if block.retyped:
            self.retype([made[block.results[block.place]], *block.retyped[1:]], values[block.results[block.place]])
        for node in sorted(block.nodes, reverse=True):
            self.graph.erase_node(node)

    @staticmethod
    def retype(nodes: Sequence[fx.Node], result: Tensor) -> None:
        with faking_like(result), torch.enable_grad():
            for node in nodes:
                node.meta["example_value"] = example_of(node).to(result.dtype)


def _lying_like(y: Tensor, leader: Tensor) -> Tensor:
    """Runs in the graph. The fake tensors lay alike, but only Inductor makes their strides come true."""
    if y.stride() == leader.stride() or 0 in leader.stride():
        return y
    like = torch.empty_like(leader, dtype=y.dtype)
    return y if _lie_alike(y, like) else like.copy_(y)


def _no_view(y: Tensor) -> Tensor:
    """Runs in the graph. Autograd would not let the caller detach a view in place, or train one from `no_grad`."""
    if not y.requires_grad:
        return y.detach()
    same: Tensor = torch.ops.aten._unsafe_view(y, y.shape)
    return same if same.stride() == y.stride() else y.clone()


def _written_by(node: fx.Node) -> set[int]:
    if is_opaque(node) or "out" in node.kwargs:
        return storages_of(*node.all_input_nodes) if not _is_checkpoint(node) else set()
    return storages_of(*node.args[:1]) if is_in_place(node) else set()


def _is_checkpoint(node: fx.Node) -> bool:
    """One that wrote to its input could not run again."""
    return name_of(node).endswith("activation_checkpoint")


def _changes_metadata(node: fx.Node) -> bool:
    """Such a call also changes the fake result of the nodes before it."""
    if not (name := name_of(node)).endswith("_") or name.startswith("_") or not node.args:
        return False
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, one) for one in packet.overloads()] if packet else []
    return name == "requires_grad_" or any(torch.Tag.inplace_view in one.tags for one in overloads)


def is_copied_by_norms(node: fx.Node) -> bool:
    """Whether PyTorch's batch norm may keep a contiguous copy for its backward pass, as it does for cuDNN."""
    x = example_of(node)
    return bool(x.is_cuda and not (is_contiguous_or_false(x) or is_channels_last_contiguous_or_false(x)))


def _keeps_input(node: fx.Node) -> bool:
    """Whether it is one of the layers that keep their input itself for the backward pass."""
    if not (calls(node, "batch_norm", *CONVOLUTIONS) and is_tensor(node) and is_tensor(source := source_of(node))):
        return False
    if calls(node, "batch_norm") and is_copied_by_norms(source):
        return False
    return bool(example_of(node).requires_grad and example_of(node).dtype == example_of(source).dtype)


def _queries(block: Block) -> list[tuple[fx.Node, fx.Node]]:
    """The values that will no longer exist, with the nodes that ask for their sizes."""
    inner = [node for node in block.nodes if node not in block.results]
    return [(node, user) for node in inner for user in node.users if user not in block.nodes]


def _sized_like(node: fx.Node, query: fx.Node, block: Block) -> Any:
    """Another tensor that can answer the query, or None."""
    others = (one for one in (*block.inputs, block.place) if is_tensor(one) and is_tensor(node) and one < query)
    return next((one for one in others if always_equal(example_of(one).shape, example_of(node).shape)), None)


@contextlib.contextmanager
def faking_like(example: Any) -> Iterator[None]:
    """Adds no guards, and leaves in no cache a result that would have needed one."""
    mode = example.fake_mode
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, mode, "cache_enabled", mode.cache_enabled)
        mode.cache_enabled = False
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
        with mode, enable_python_dispatcher():
            yield


@contextlib.contextmanager
def _faking(block: Block) -> Iterator[None]:
    example, dtype = example_of(block.place), autocast_at(block.place)
    autocast = torch.autocast(example.device.type, dtype, dtype is not None, False)
    with faking_like(example), autocast, torch.set_grad_enabled(example.requires_grad):
        yield


def _looked_up(value: Any, made: Mapping[Call, Any]) -> Any:
    return made[value] if isinstance(value, Call) else value


def _evaluate(value: Any, values: dict[Call, Any]) -> Any:
    """On the fake tensors. `values` gets each call after those that it needs."""
    if not isinstance(value, Call):
        return example_of(value) if isinstance(value, fx.Node) else value
    if value not in values:
        given: Any = map_aggregate((value.arguments, value.keywords), lambda one: _evaluate(one, values))
        function = getattr(Tensor, value.target) if isinstance(value.target, str) else value.target
        values[value] = function(*given[0], **given[1])
    return values[value]


def _lie_alike(a: Tensor, b: Tensor) -> bool:
    axes = zip(hints(a.shape), hints(a.stride()), hints(b.stride()), strict=False)
    return hints(a.shape) == hints(b.shape) and all(size == 1 or one == other for size, one, other in axes)
