"""What can be proved about the values of a graph without running it."""

from typing import NamedTuple

from torch import fx

from chanwise.torch._filter import axes_of
from chanwise.torch._graph import (
    activation_of,
    input_of,
    is_addition,
    is_in_place,
    is_plain_conv,
    is_plain_norm,
    is_stock,
    module_of,
    sole_user,
)


class Shape(NamedTuple):
    """Values with equal ones have equal shapes, for any input of the graph."""

    origin: fx.Node
    channels: int | None
    sizings: tuple[tuple[tuple[int, int], ...], ...] = ()  # of each convolution since the origin that changed the size


def shapes_in(graph: fx.Graph) -> dict[fx.Node, Shape]:
    shapes: dict[fx.Node, Shape] = {}
    for node in graph.nodes:
        layer, inputs = module_of(node), [shapes[one] for one in node.args if isinstance(one, fx.Node)]
        if inputs and is_plain_conv(layer):
            sizing = tuple(axis.sizing for axis in axes_of(layer))
            change = () if set(sizing) == {(1, 0)} else (sizing,)
            shapes[node] = Shape(inputs[0].origin, len(layer.weight), inputs[0].sizings + change)
        elif len(set(inputs)) == 1 and (is_plain_norm(layer) or activation_of(node) or is_addition(node)):
            shapes[node] = inputs[0]
        else:
            shapes[node] = Shape(node, _channels_of(node))
    return shapes


def is_undisturbed(first: fx.Node, last: fx.Node) -> bool:
    """Whether what `first` reads would still be the same at `last`."""
    while first is not last and (first := first.next) is not last:
        if _is_opaque(first) or overwrites_shared(first):
            return False
    return True


def overwrites_shared(node: fx.Node) -> bool:
    """Whether it writes to a tensor that something else may read."""
    if "out" in node.kwargs:
        return True
    if not is_in_place(node):
        return False
    target = node.args[0] if node.args else None
    if not isinstance(target, fx.Node) or sole_user(target) is None:
        return True
    if activation_of(target) or is_addition(target):
        return overwrites_shared(target)
    return not (is_plain_conv(module_of(target)) or is_plain_norm(module_of(target)))


def _is_opaque(node: fx.Node) -> bool:
    if (layer := module_of(node)) is not None:
        return not (is_stock(layer) or is_plain_conv(layer))
    package = (getattr(node.target, "__module__", None) or "").partition(".")[0]
    return node.op == "call_function" and package not in ("torch", "_operator", "builtins", "math")


def _channels_of(node: fx.Node) -> int | None:
    """As the layers that read it demand."""
    for user in node.users:
        if input_of(user) is node and is_plain_conv(layer := module_of(user)):
            return int(getattr(layer, "in_channels", None) or layer.channels)
        if (is_plain_norm(module_of(user)) or activation_of(user)) and (channels := _channels_of(user)):
            return channels
    return None
