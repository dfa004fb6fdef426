"""What a node of a graph is known to compute.

A node that calls a layer has the op `call_module`, and the layer as `meta["layer"]`. For a convolution or a norm,
`meta["role"]` tells what the rules may take it for, or else `meta["reason"]` why they may not.

Dynamo's graphs call functions instead. Their nodes have a fake result as `meta["example_value"]`, which also tells what
shares memory. `meta["fused"]` names the kind of block for a node that calls one of our fused functions.
"""

import enum
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves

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
# Whether these copy depends on strides, which a fake result only predicts.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel", "to")


def one_of(*values: Any) -> Any:
    """The target of a node that is any of its arguments, or is made of them, depending on the path taken."""


def layer_of(node: Any) -> Any:
    return node.meta.get("layer") if isinstance(node, fx.Node) else None


def role_of(node: Any) -> Role | None:
    return node.meta.get("role") if isinstance(node, fx.Node) else None


def example_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def name_of(node: Any) -> str:
    """Of the function or method that it calls."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]  # an overload is mul_.Tensor


def storages_of(*nodes: Any) -> set[int]:
    """Identifies the memory of their fake results."""
    values = tree_leaves([example_of(node) for node in nodes])
    tensors = [one for one in values if isinstance(one, FakeTensor) and one.layout == torch.strided]
    return {one.untyped_storage()._cdata for one in tensors}


def is_alias(node: fx.Node) -> bool:
    """Whether its result may share the memory of one of its inputs."""
    if "fused" in node.meta:
        return False
    return name_of(node) in _MAY_COPY or not storages_of(node).isdisjoint(storages_of(*node.all_input_nodes))


def readers_of(node: fx.Node) -> list[fx.Node]:
    """Its users, without those by which Dynamo asks for symbolic sizes."""
    return [one for one in node.users if example_of(one) is None or name_of(one) not in ("size", "sym_size", "numel")]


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
    readers = readers_of(node)
    return readers[0] if len(readers) == 1 and inputs_of(readers[0]).count(node) == 1 else None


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
    if example_of(node) is not None and name_of(node) and storages_of(node) and not is_alias(node):
        return False
    is_told = bool(node.kwargs.get("inplace")) or (_package_of(node) == "torch" and any(a is True for a in node.args))
    return node.target in (*UPDATES, operator.setitem, setattr) or name_of(node).endswith("_") or is_told


def is_undisturbed(first: fx.Node, last: fx.Node) -> bool:
    """Whether what `first` reads would still be the same at `last`."""
    return not any(is_opaque(node) or overwrites_shared(node) for node in between(first, last))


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
    if example_of(value) is not None:
        if not name_of(value) or is_opaque(value) or "out" in value.kwargs:
            return False
        return not is_alias(value) or (bool(value.args) and _is_fresh(value.args[0]))
    return role_of(value) is not None or is_quantised(layer_of(value))


def is_opaque(node: fx.Node) -> bool:
    """Whether it may do anything, such as to switch autocast or to write to any tensor."""
    if "fused" in node.meta or (_package_of(node), name_of(node)) == ("chanwise", "note"):  # which logs a message
        return False
    if (layer := layer_of(node)) is not None:
        return not (is_stock(layer) or is_quantised(layer)) and role_of(node) in (None, Role.OWN_CONV)
    if node.op == "call_method":
        return not hasattr(torch.Tensor, str(node.target))
    if isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        schema = getattr(node.target, "_schema", None)
        return schema is None or schema.is_mutable or not schema.name.startswith(("aten::", "chanwise::"))
    if _package_of(node) == "torch" and name_of(node).startswith(("_", "set_")):
        return True
    is_known = node.target is one_of or _package_of(node) in ("torch", "_operator", "builtins", "math")
    return node.op == "call_function" and not is_known


def _package_of(node: fx.Node) -> str:
    return (getattr(node.target, "__module__", None) or "").partition(".")[0]
