"""Short causal convolutions, with the gates on both sides, or an activation and a residual."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import fx

from chanwise.torch._accelerate.rules.block import Block, Call
from chanwise.torch._accelerate.rules.convolutions import Conv, conv_of, forms_of, why_slow
from chanwise.torch._accelerate.rules.examples import (
    activation_after,
    if_first,
    is_like,
    is_product,
    other_operand,
    permutation_of,
)
from chanwise.torch._accelerate.rules.gates import parts_of
from chanwise.torch._ops.causal import causal_conv, gated_causal_conv
from chanwise.torch._rewrite.nodes import example_of, is_addition, sole_user

_MOST_TAPS = 16  # that the streaming kernels hold in registers


class _Closing(NamedTuple):
    """What follows the convolution in its block."""

    nodes: tuple[fx.Node, ...]
    activation: str = "identity"
    is_transposed: bool = False  # whether the steps come before the channels from then on
    operand: fx.Node | None = None  # of the last node, which is a product or a sum


def _is_causal(conv: Conv) -> bool:
    if conv.stride != (1,) or conv.taps[0] > _MOST_TAPS or not is_like(conv.source, conv.nodes[-1]):
        return False
    return conv.padding == ((conv.dilation[0] * (conv.taps[0] - 1), 0),)


def _factors_of(conv: Conv) -> Iterator[tuple[Any, ...]]:
    """The input as a product of two, and as it is."""
    if is_product(product := conv.source) and sole_user(product) and all(is_like(one, product) for one in product.args):
        yield product.args
    yield (product,)


def _closings_of(conv: Conv) -> Iterator[_Closing]:
    activation, nodes = activation_after(conv.nodes[-1])
    alone, last = _Closing(nodes, activation), (conv.nodes + nodes)[-1]
    user: Any = sole_user(last)
    if is_transposed := permutation_of(user) == [0, 2, 1]:
        nodes, last, user = (*nodes, user), user, sole_user(user)
    if (
        user is not None
        and (is_product(user) or is_addition(user))
        and is_like(other := other_operand(user, last), last)
    ):
        yield _Closing((*nodes, user), activation, is_transposed, other)
    yield alone


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    """A convolution with neither gate nor residual is left to the rule for depthwise ones."""
    if (plain := conv_of(node)) is None or (conv := next(filter(_is_causal, forms_of(plain)), None)) is None:
        return
    for factors, closing in itertools.product(_factors_of(conv), _closings_of(conv)):
        if len(factors) > 1 or closing.operand is not None:
            yield from _blocks_of(conv, factors, closing)


def _blocks_of(conv: Conv, factors: tuple[fx.Node, ...], closing: _Closing) -> Iterator[Block]:
    nodes = (*[conv.source] * (len(factors) > 1), *conv.nodes, *closing.nodes)
    result, operand = nodes[-1], closing.operand
    options: dict[str, Any] = {"input_gate": factors[1]} if len(factors) > 1 else {}
    if closing.activation != "identity":
        options["activation"] = closing.activation
    if operand is not None:
        name = "output_gate" if is_product(result) else "residual"
        options[name] = Call("transpose", operand, 1, 2) if closing.is_transposed else operand
    words = (closing.activation if name == "activation" else name.replace("_", " ") for name in options)
    kind = " + ".join(["causal depthwise", *words])
    leader = None if operand is None else if_first(result, operand)
    kept = [*(conv.kept if len(factors) == 1 else _not_kept_by(conv.source)), *_not_kept_by(result)]

    def block(replaced: tuple[fx.Node, ...], call: Call) -> Block:
        call = Call("contiguous", call) if leader is None else call  # as the result of PyTorch's convolution is
        call = Call("transpose", call, 1, 2) if closing.is_transposed else call
        other = None if leader in replaced else leader  # a part lies like the whole
        return Block(kind, replaced, {result: call}, kept, leader=other, reason=why_slow(conv))

    weight, bias = (_as(one, example_of(conv.node).dtype) for one in (conv.weight, conv.bias))
    weight = Call("squeeze", weight, 1)
    # The gradients of the three parts of one tensor are written side by side, and need no concatenation.
    if options.keys() == {"input_gate", "output_gate"}:
        parts = parts_of([*factors, options["output_gate"]])
        if parts is not None and parts.dim == 1 and parts.order[2] == 1:
            yield block(
                (*parts.nodes, *nodes), Call(gated_causal_conv, parts.whole, weight, bias, dilation=conv.dilation[0])
            )
    yield block(nodes, Call(causal_conv, factors[0], weight, bias, dilation=conv.dilation[0], **options))


def _as(node: fx.Node | None, dtype: Any) -> Any:
    """The copy that autocast makes. The backward pass keeps it, so an optimizer may step before that."""
    return node if node is None or example_of(node).dtype == dtype else Call("to", node, dtype)


def _not_kept_by(node: fx.Node) -> list[fx.Node]:
    """A product keeps each factor only if the other needs a gradient."""
    factors = node.all_input_nodes if is_product(node) else []
    return [one for one in factors if not example_of(other_operand(node, one)).requires_grad]
