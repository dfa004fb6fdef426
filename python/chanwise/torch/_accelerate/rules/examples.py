"""What a node's fake result and arguments tell. Nothing here adds a guard."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from chanwise.torch._rewrite.nodes import activation_of, example_of, input_of, inputs_of, name_of, readers_of, sole_user

HALVES = (torch.float16, torch.bfloat16)
CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")
CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
# Views and copies that keep every element.
REARRANGEMENTS = ("permute", "transpose", "movedim", "view", "reshape", "flatten", "unflatten", "contiguous")
_PRODUCTS = ("mul", "mul_", "imul", "multiply")


def calls(node: Any, *names: str) -> bool:
    """Whether it calls a function of PyTorch's, a tensor's method or an operator by one of these names."""
    if name_of(node) not in names:
        return False
    home = getattr(node.target, "__module__", None) or ""
    is_stock = home in ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator")
    return (is_stock or node.op == "call_method") and "out" not in node.kwargs


def arguments_of(node: fx.Node, **defaults: Any) -> list[Any]:
    """Its arguments after the first, whose names and defaults these are. A symbol that has one value becomes that."""
    given = defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)
    return [fx.map_arg(given[name], _constant) for name in defaults]


def _constant(node: fx.Node) -> Any:
    value = example_of(node)
    if isinstance(value, torch.SymInt | torch.SymFloat) and value.node.expr.is_number:
        return value.node.pytype(value.node.expr)
    return node


def source_of(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def is_tensor(node: Any) -> bool:
    return isinstance(example_of(node), Tensor)


def hints(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """As they were when the graph was traced. None is a size that depends on data."""
    return tuple(getattr(one.node, "hint", None) if isinstance(one, torch.SymInt) else one for one in sizes)


def traced_shape(node: Any) -> tuple[Any, ...]:
    """Between operands that broadcast, it is enough to compare these: Dynamo has guards on which axes do."""
    return hints(example_of(node).shape)


def always_equal(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def is_like(node: Any, other: fx.Node) -> bool:
    """Whether two operands of an elementwise operation have the same shape and dtype."""
    if not is_tensor(node):
        return False
    return traced_shape(node) == traced_shape(other) and example_of(node).dtype == example_of(other).dtype


def is_cast(node: Any) -> bool:
    """Whether it changes nothing but, perhaps, the dtype."""
    if not (calls(node, *CASTS) and is_tensor(node) and is_tensor(source_of(node))):
        return False
    is_plain = set(node.kwargs) <= {"dtype"} and all(isinstance(one, fx.Node | torch.dtype) for one in node.args)
    return is_plain and example_of(node).device == example_of(source_of(node)).device


def is_product(node: Any) -> bool:
    return calls(node, *_PRODUCTS) and not node.kwargs and len(node.args) == 2 and all(map(is_tensor, node.args))


def other_operand(node: fx.Node, operand: fx.Node) -> Any:
    return node.args[1] if node.args[0] is operand else node.args[0]


def permutation_of(node: Any) -> list[int] | None:
    """Which axis of its input each of its axes is, if it only reorders them."""
    if not (calls(node, "permute", "transpose", "movedim") and is_tensor(node) and input_of(node)):
        return None
    # In this stand-in, each size is the number of its axis.
    with unset_fake_temporarily():
        numbered = torch.empty(tuple(range(example_of(node).ndim)), device="meta")
        return list(getattr(numbered, name_of(node))(*node.args[1:], **node.kwargs).shape)


def if_first(node: fx.Node, operand: fx.Node) -> fx.Node | None:
    """The operand, if it is written first. That one gives the result its layout."""
    return operand if node.args[0] is operand else None


def fusable_activation(node: Any) -> str | None:
    """At its bounds, `clamp` passes the gradient that ReLU stops, and a norm with zero weights is all at one."""
    if not is_tensor(node) or not name_of(node):
        return None
    if calls(node, "clamp", "clamp_", "clip") and example_of(node).requires_grad:
        return None
    name: str | None = activation_of(node)
    return name


def activation_after(node: fx.Node) -> tuple[str, tuple[fx.Node, ...]]:
    """The activation that alone reads a value, and its nodes. Identity has none."""
    if (user := sole_user(node)) is not None and (name := fusable_activation(user)):
        return name, (user,)
    if len(readers := sorted(readers_of(node))) == 2 and fusable_activation(readers[0]) == "sigmoid":
        sigmoid, product = readers
        if is_product(product) and sole_user(sigmoid) is product and set(inputs_of(product)) == {node, sigmoid}:
            return "silu", (sigmoid, product)
    return "identity", ()
