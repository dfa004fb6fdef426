"""Which nodes, of those that no join has taken, a call in `streaming` or a chain of int8 layers may stand for."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from chanwise._options.activations import CLAMPS, Activation
from chanwise.torch._rewrite import streaming
from chanwise.torch._rewrite.layers import ignores_autocast, is_depthwise, is_int8, is_stock
from chanwise.torch._rewrite.lookalikes import is_metadata
from chanwise.torch._rewrite.nodes import (
    Role,
    activation_of,
    input_of,
    is_addition,
    is_in_place,
    is_undisturbed,
    layer_of,
    role_of,
    sole_user,
)
from chanwise.torch._rewrite.rules import Join

_PRODUCTS = (operator.mul, torch.mul, "mul")
_CHUNKS = (torch.chunk, "chunk")
_IN_HALVES = ((2, 1), (2, ("dim", 1)), (("chunks", 2), ("dim", 1)))  # their arguments after the tensor
_NORM_DEFAULTS = {"input": None, "normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5}


@dataclass(frozen=True, eq=False)
class Pass:
    """A call that gives the value of the last of some nodes, or else None, and then they run after all."""

    story: str  # empty if only the tensors can tell whether it gains anything
    nodes: tuple[fx.Node, ...]  # of which only the last is used outside
    function: Callable[..., Tensor | None]
    arguments: tuple[Any, ...]

    @property
    def reach(self) -> tuple[fx.Node, ...]:
        return self.nodes


def passes_in(graph: fx.Graph, joins: Sequence[Join]) -> Iterator[Pass]:
    """They share no nodes with each other or the joins, but for one that follows a pass and holds it and a join."""
    taken = {node for join in joins for node in join.nodes}
    starting = {join.nodes[0]: join for join in joins}
    for node in graph.nodes:
        convolutions = _of_dense(node), _of_int8(node, taken), _of_halves(node)
        for one in itertools.chain(*convolutions, _of_product(node), _of_layer_norm(node)):
            if taken.isdisjoint(one.nodes) and is_undisturbed(one.nodes[0], one.nodes[-1]):
                taken.update(one.nodes)
                yield one
                if (reader := sole_user(one.nodes[-1])) in starting:
                    yield from _into_depthwise(one, starting[reader])
                break


def _is_dense(node: fx.Node) -> bool:
    conv = layer_of(node)
    is_call = role_of(node) is Role.CONV and input_of(node) is not None
    return is_call and not is_depthwise(conv) and not ignores_autocast(conv)


def _sum_after(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """The addition that alone reads it and overwrites nothing else, and its other operand."""
    if (total := sole_user(node)) is None or not is_addition(total):
        return None
    other = total.args[total.args[0] is node]
    return (
        (total, other) if isinstance(other, fx.Node) and not (is_in_place(total) and total.args[0] is other) else None
    )


def _activation_after(node: fx.Node) -> tuple[fx.Node, Activation] | None:
    user = sole_user(node)
    return (user, name) if user is not None and (name := activation_of(user)) else None


def _of_dense(node: fx.Node) -> Iterator[Pass]:
    if not _is_dense(node):
        return
    conv = layer_of(node)
    choices: list[tuple[tuple[fx.Node, ...], fx.Node | None]] = [((node,), None)]
    if added := _sum_after(node):
        choices.insert(0, ((node, added[0]), added[1]))
    for nodes, residual in choices:
        endings: list[tuple[tuple[fx.Node, ...], Activation]] = [((), "identity")]
        if (activated := _activation_after(nodes[-1])) and not (residual is None and _is_gate(activated[0])):
            endings.insert(0, (activated[:1], activated[1]))
        for last, activation in endings:
            parts = ["residual"] * (residual is not None) + [activation] * bool(last)
            if conv.bias is not None or len(parts) == 2:
                story = " and ".join(["bias"] * (conv.bias is not None) + parts)
                yield Pass(
                    f"its {story} in one pass",
                    nodes + last,
                    streaming.Dense(conv, activation),
                    (node.args[0], residual),
                )


def _is_plain_depthwise(conv: Any) -> bool:
    is_torch = isinstance(conv, nn.modules.conv._ConvNd)
    return is_torch and is_depthwise(conv) and not ignores_autocast(conv) and conv.padding_mode == "zeros"


def _into_depthwise(first: Pass, join: Join) -> Iterator[Pass]:
    """Where the pass is a dense convolution and the join a depthwise one, each with only an activation."""
    nodes, conv = first.nodes + join.nodes, layer_of(join.nodes[0])
    if not (isinstance(dense := first.function, streaming.Dense) and _is_plain_depthwise(conv)):
        return
    is_chain = len(first.nodes) == len(join.nodes) == 2 and activation_of(nodes[1]) and activation_of(nodes[3])
    if is_chain and is_undisturbed(nodes[0], nodes[-1]):
        both = functools.partial(dense.into_depthwise, conv, join.activation)
        yield Pass(f"its {dense.activation} in the next depthwise layer", nodes, both, first.arguments[:1])


def _of_halves(node: fx.Node) -> Iterator[Pass]:
    """A depthwise convolution, and the product of its halves, of which one may be activated."""
    is_call = role_of(node) is Role.CONV and input_of(node) is not None and _is_plain_depthwise(layer_of(node))
    if not is_call or (cut := sole_user(node)) is None or cut.op == "call_module" or cut.target not in _CHUNKS:
        return
    parts = list(cut.users)
    if (*cut.args[1:], *cut.kwargs.items()) not in _IN_HALVES or any(
        one.target is not operator.getitem for one in parts
    ):
        return
    if [one.args[1] for one in parts] not in ([0, 1], [1, 0]):
        return
    for part, other in (parts, parts[::-1]):
        last, activation = _activation_after(part) or (part, "identity")
        product = sole_user(last)
        if product is not None and product is sole_user(other) and _is_product(product):
            nodes = tuple(sorted({node, cut, *parts, last, product}))
            gated = streaming.Gated(layer_of(node), activation, "first" if part.args[1] == 0 else "second")
            yield Pass("the product of its halves in one pass", nodes, gated, node.args[:1])


def _is_int8(node: fx.Node) -> bool:
    return is_int8(layer := layer_of(node)) and input_of(node) is not None and layer._has_kernel


def _of_int8(first: fx.Node, taken: set[fx.Node]) -> Iterator[Pass]:
    """The chains that start here, the longest first."""
    nodes, layers, activations, residuals = list[fx.Node](), list[Any](), list[Activation](), list[Any]()
    ends: list[tuple[int, int]] = []
    node: fx.Node | None = first
    while node is not None and node not in taken and _is_int8(node):
        if layers and not layers[-1]._can_feed(layer_of(node)):
            break
        nodes.append(node)
        layers.append(layer := layer_of(node))
        added = _sum_after(node) if layer.activation == "identity" else None
        added = None if added is None or added[0] in taken else added
        nodes += added[:1] if added else ()
        residuals.append(added and added[1])
        user, name = _activation_after(nodes[-1]) or (None, "identity")
        # A clamp changes nothing the second time.
        is_joined = user is not None and layer.activation in ("identity", name if name in CLAMPS else None)
        nodes += [user] if user is not None and is_joined else []
        activations.append(name if is_joined else "identity")
        ends.append((len(nodes), len(layers)))
        node = sole_user(nodes[-1])
    for length, count in reversed(ends):
        if length > 1:
            chain = functools.partial(layers[0]._run_chain, layers[:count], activations[:count])
            yield Pass("", tuple(nodes[:length]), chain, (first.args[0], *residuals[:count]))


def _is_product(node: fx.Node) -> bool:
    is_call = node.op != "call_module" and node.target in _PRODUCTS and not node.kwargs and len(node.args) == 2
    return is_call and all(isinstance(one, fx.Node) and not is_metadata(one) for one in node.args)


def _gate_of(node: fx.Node) -> Any:
    """The factor whose activation a product can take, or None."""
    factors: Any = node.args if _is_product(node) else ()
    return next((one for one in factors if sole_user(one) and activation_of(one) and not is_in_place(one)), None)


def _is_gate(node: fx.Node) -> bool:
    return (user := sole_user(node)) is not None and _gate_of(user) is node


def _of_product(node: fx.Node) -> Iterator[Pass]:
    if not _is_product(node):
        return
    gate = _gate_of(node)
    operands: Any = node.args
    nodes = (node,) if gate is None else (gate, node)
    factors = tuple(gate.args[0] if one is gate else one for one in operands)
    activations = [activation_of(gate) if one is gate else "identity" for one in operands]
    if added := _sum_after(node):
        product = streaming.Product(activations, is_in_place(added[0]))
        yield Pass("product and sum", (*nodes, added[0]), product, (*factors, added[1]))
    if gate is not None:
        yield Pass("gate", nodes, streaming.Product(activations), factors)
    yield Pass("", (node,), streaming.Product(), node.args)


def _of_layer_norm(node: fx.Node) -> Iterator[Pass]:
    layer = layer_of(node)
    if type(layer) is nn.LayerNorm and is_stock(layer) and input_of(node) is not None:
        yield Pass("layer norm", (node,), streaming.LayerNorm().of_layer, (layer, node.args[0]))
    elif node.target is nn.LayerNorm.forward and len(node.args) == 2:
        yield Pass("layer norm", (node,), streaming.LayerNorm().of_layer, node.args)
    elif node.target is F.layer_norm:
        given = _NORM_DEFAULTS | dict(zip(_NORM_DEFAULTS, node.args, strict=False)) | node.kwargs
        if len(given) == len(_NORM_DEFAULTS) >= len(node.args):
            yield Pass("layer norm", (node,), streaming.LayerNorm(), tuple(given.values()))
