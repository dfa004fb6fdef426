"""Products with a gate: two halves of a tensor, squeeze-and-excitation, and a scaled branch with its residual."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from chanwise.torch._accelerate.rules.block import Block, Call
from chanwise.torch._accelerate.rules.convolutions import is_depthwise
from chanwise.torch._accelerate.rules.examples import (
    REARRANGEMENTS,
    always_equal,
    arguments_of,
    calls,
    fusable_activation,
    if_first,
    is_product,
    is_tensor,
    other_operand,
    permutation_of,
    source_of,
    traced_shape,
)
from chanwise.torch._ops.gate import gate, glu
from chanwise.torch._rewrite.nodes import example_of, is_addition, readers_of, sole_user

# On an H100, a gate or a layer norm of this many elements is still bound by CPU overhead, and ours is the higher.
_LEAST_ALONE = 1 << 18
# PyTorch's backward pass keeps their result, where ours keeps their argument.
_KEEP_RESULT = ("relu", "sigmoid", "tanh")


class Parts(NamedTuple):
    """Tensors that are all the equal parts of one."""

    whole: fx.Node
    dim: int
    order: tuple[int, ...]  # which part each is
    nodes: tuple[fx.Node, ...]


def parts_of(values: Sequence[Any]) -> Parts | None:
    if not all(calls(one, "getitem") and is_tensor(one) for one in values):
        return None
    cut: Any = values[0].args[0]
    is_split = calls(cut, "chunk", "split", "tensor_split") and len(example_of(cut)) == len(values)
    if any(one.args[0] is not cut for one in values) or not (is_split or is_tensor(cut)):
        return None
    whole = source_of(cut) if is_split else cut
    full, part = example_of(whole), example_of(values[0])
    axes = [axis for axis in range(part.ndim) if not always_equal(full.shape[axis:][:1], part.shape[axis:][:1])]
    if len(axes) != 1 or not isinstance(size := part.shape[dim := axes[0]], int):
        return None
    if not always_equal(full.shape, (*part.shape[:dim], size * len(values), *part.shape[dim + 1 :])):
        return None
    # However the parts were cut, their strides and offsets tell which they are.
    places = [
        (*part.shape, *full.stride(), full.storage_offset() + i * size * full.stride(dim)) for i in range(len(values))
    ]
    views = [(*one.shape, *one.stride(), one.storage_offset()) for one in map(example_of, values)]
    order = tuple(next((i for i, place in enumerate(places) if always_equal(place, view)), -1) for view in views)
    if sorted(order) != list(range(len(values))) or not all(one._is_view() for one in map(example_of, values)):
        return None
    return Parts(whole, dim, order, (*[cut] * is_split, *values))


class Halves(NamedTuple):
    """The product of a tensor's halves, of which one may be activated."""

    whole: fx.Node
    activation: str
    dim: int
    gate_first: bool
    nodes: tuple[fx.Node, ...]  # of which the last gives the product

    @property
    def gate(self) -> str:
        return "first" if self.gate_first else "second"


def halves_at(node: fx.Node) -> Halves | None:
    if calls(node, "glu") and is_tensor(x := source_of(node)) and isinstance(dim := arguments_of(node, dim=-1)[0], int):
        return Halves(x, "sigmoid", dim % example_of(x).ndim, False, (node,))
    for a, b, activation, nodes in _factors_of(node):
        if (parts := parts_of((a, b))) is not None:
            return Halves(parts.whole, activation, parts.dim, parts.order[0] == 0, (*parts.nodes, *nodes))
    return None


def halves_of(whole: fx.Node) -> Halves | None:
    """The product is at most four nodes away: a split, a part of it, an activation, and itself."""
    node = whole
    for _ in range(4):
        node = next(iter(readers_of(node)), node)
        if (halves := halves_at(node)) is not None:
            return halves if halves.whole is whole else None
    return None


def _factors_of(product: fx.Node) -> Iterator[tuple[Any, fx.Node, str, tuple[fx.Node, ...]]]:
    """The ways to read it as activation(a) * b, each with the nodes that compute that."""
    if not is_product(product) or product.args[0] is product.args[1]:
        return
    factors: list[Any] = sorted(
        product.all_input_nodes, key=lambda one: not (fusable_activation(one) and sole_user(one))
    )
    for a, b in (factors, factors[::-1]):
        nodes: tuple[fx.Node, ...] = (product,)
        activation = "identity"
        if calls(a, "expand", "expand_as") and sole_user(a):
            nodes, a = (a, *nodes), source_of(a)
        if (name := fusable_activation(a)) and sole_user(a):
            nodes, a, activation = (a, *nodes), source_of(a), name
        if traced_shape(b) == traced_shape(product):
            yield a, b, activation, nodes


def follows_depthwise(value: fx.Node) -> bool:
    while calls(value, *REARRANGEMENTS) and "fused" not in value.meta:
        value = source_of(value)
    return is_depthwise(value)


def why_not_alone(result: fx.Node, inductor: bool) -> str | None:
    """For a gate or a layer norm that is not next to a depthwise convolution."""
    if inductor:
        return "Inductor fuses it with its neighbours"
    is_small = statically_known_true(math.prod(example_of(result).shape) <= _LEAST_ALONE)
    return "its tensors are too small to gain" if is_small else None


def _advice(source: fx.Node, result: fx.Node, inductor: bool) -> str | None:
    """Next to a convolution of ours, Inductor has nothing to fuse a gate with."""
    is_near = follows_depthwise(source) or any(map(is_depthwise, readers_of(result)))
    return None if is_near else why_not_alone(result, inductor)


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    if (halves := halves_at(node)) is not None:
        call = Call(glu, halves.whole, halves.activation, halves.dim, halves.gate_first)
        yield Block("gated halves", halves.nodes, {node: call}, reason=_advice(halves.whole, node, inductor))
    for factors in _factors_of(node):
        yield from _gates(*factors, inductor)


def _gates(a: Any, b: fx.Node, activation: str, nodes: tuple[fx.Node, ...], inductor: bool) -> Iterator[Block]:
    """activation(a) * b"""
    product = nodes[-1]
    if a is b or not (_is_scale(a, b) or (traced_shape(a) == traced_shape(b) and activation != "identity")):
        return
    needs_a, needs_b = (example_of(one).requires_grad for one in (a, b))
    keeps_a = needs_b if activation == "identity" else needs_a and activation not in _KEEP_RESULT
    kept, leader = [a] * (not keeps_a) + [b] * (not needs_a), if_first(product, b)
    block = Block("gate", nodes, {product: Call(gate, a, b, activation)}, kept, leader=leader)
    yield from _with_residual(block, inductor)
    if needs_a or activation != "identity":
        yield dataclasses.replace(block, reason=_advice(b, product, inductor))


def _is_scale(a: fx.Node, b: fx.Node) -> bool:
    """Whether `a` has one value for each image or channel of `b`, or for both."""
    shape = traced_shape(b)
    varying = {axis for axis, size in enumerate(traced_shape(a), len(shape) - example_of(a).ndim) if size != 1}
    return len(shape) > 2 and example_of(a).ndim > 0 and (varying <= {0, 1} or varying <= {0, len(shape) - 1})


def _with_residual(block: Block, inductor: bool) -> Iterator[Block]:
    """The product may have its axes reordered before it is added."""
    nodes, user = [block.place], sole_user(block.place)
    if (order := permutation_of(user)) is not None and user is not None:
        nodes, user = [*nodes, user], sole_user(user)
    if user is None or not is_addition(user) or not is_tensor(other := other_operand(user, nodes[-1])):
        return
    if traced_shape(other) != traced_shape(nodes[-1]):
        return
    residual = other if order is None else Call("permute", other, [order.index(axis) for axis in range(len(order))])
    call = Call(gate, *block.results[block.place].arguments, residual=residual)
    result = call if order is None else Call("permute", call, order)
    leader = if_first(user, other) or (block.leader if order is None else None)
    replaced, reason = (*block.nodes, *nodes[1:], user), why_not_alone(user, inductor)
    yield Block("gate + residual", replaced, {user: result}, block.kept, leader=leader, reason=reason)
