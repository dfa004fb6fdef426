"""What a node of a graph is known to compute.

A node that calls a layer has the op `call_module`, and the layer as `meta["layer"]`. For a convolution or a norm,
`meta["role"]` tells what the rules may take it for, or else `meta["reason"]` why they may not.
"""

import enum
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from chanwise.torch._ops.activations import activation_of_call, activation_of_layer
from chanwise.torch._rewrite.layers import is_quantised, is_stock
from chanwise.torch.nn._layer import has_additions


class Role(enum.Enum):
    CONV = enum.auto()
    OWN_CONV = enum.auto()  # ends in a convolution with its weight and bias, of an input that it may have changed
    NORM = enum.auto()
    FROZEN_NORM = enum.auto()  # multiplies and adds, and so promotes the type of its input
    ZEROS = enum.auto()  # what is left of a merged branch


UPDATES = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
]
_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")


def one_of(*values: Any) -> Any:
    """The target of a node that is any of its arguments, or is made of them, depending on the path taken."""


def layer_of(node: Any) -> Any:
    return node.meta.get("layer") if isinstance(node, fx.Node) else None


def role_of(node: Any) -> Role | None:
    return node.meta.get("role") if isinstance(node, fx.Node) else None


def inputs_of(node: fx.Node) -> list[fx.Node]:
    """Each as often as it is read."""
    inputs: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), inputs.append)
    return inputs


def input_of(node: fx.Node) -> fx.Node | None:
    """The only value that a node reads, if it is the first argument."""
    inputs = inputs_of(node)
    return inputs[0] if len(inputs) == 1 and node.args and node.args[0] is inputs[0] else None


def sole_user(node: fx.Node) -> fx.Node | None:
    """The node that reads it, if it is read just once."""
    user = next(iter(node.users)) if len(node.users) == 1 else None
    return user if user is not None and inputs_of(user).count(node) == 1 else None


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    while first is not last and (first := first.next) is not last:
        yield first


def activation_of(node: fx.Node) -> Any:
    """The name of the activation that a node is, however it is spelt, or None."""
    if input_of(node) is None or "out" in node.kwargs:
        return None
    if (layer := layer_of(node)) is None:
        return activation_of_call(node.target, node.args[1:], node.kwargs)
    return None if has_additions(layer) else activation_of_layer(layer)


def is_addition(node: fx.Node) -> bool:
    return node.op != "call_module" and node.target in _ADDITIONS and not node.kwargs and len(node.args) == 2


def is_in_place(node: fx.Node) -> bool:
    """Whether one of PyTorch's layers or functions may write to its first argument."""
    if (layer := layer_of(node)) is not None:
        return bool(getattr(layer, "inplace", False))
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]  # an overload is mul_.Tensor
    is_told = bool(node.kwargs.get("inplace")) or (_package_of(node) == "torch" and any(a is True for a in node.args))
    return node.target in (*UPDATES, operator.setitem, setattr) or name.endswith("_") or is_told


def is_undisturbed(first: fx.Node, last: fx.Node) -> bool:
    """Whether what `first` reads would still be the same at `last`."""
    return not any(_is_opaque(node) or overwrites_shared(node) for node in between(first, last))


def overwrites_shared(node: fx.Node) -> bool:
    """Whether it writes to a tensor that something else may read."""
    return "out" in node.kwargs or (is_in_place(node) and not (node.args and _is_fresh(node.args[0])))


def _is_fresh(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return isinstance(value, int | float)
    if sole_user(value) is None:
        return False
    if activation_of(value) or is_addition(value):
        return not overwrites_shared(value)
    return role_of(value) is not None or is_quantised(layer_of(value))


def _is_opaque(node: fx.Node) -> bool:
    if (layer := layer_of(node)) is not None:
        return not (is_stock(layer) or is_quantised(layer)) and role_of(node) in (None, Role.OWN_CONV)
    if node.op == "call_method":
        return not hasattr(torch.Tensor, str(node.target))
    is_known = node.target is one_of or _package_of(node) in ("torch", "_operator", "builtins", "math")
    return node.op == "call_function" and not is_known


def _package_of(node: fx.Node) -> str:
    return (getattr(node.target, "__module__", None) or "").partition(".")[0]
