"""Batch norms, with the sum that they are part of, their activation, and the mean of the result over its pixels."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from chanwise.torch._accelerate.rules.block import Block, Call, is_copied_by_norms
from chanwise.torch._accelerate.rules.examples import (
    HALVES,
    activation_after,
    arguments_of,
    calls,
    hints,
    if_first,
    is_like,
    is_tensor,
    other_operand,
    source_of,
    traced_shape,
)
from chanwise.torch._ops.batch_norm import batch_norm
from chanwise.torch._rewrite.nodes import example_of, is_addition, readers_of, sole_user, storages_of


class Norm(NamedTuple):
    node: fx.Node
    source: fx.Node
    arguments: tuple[Any, ...]  # of F.batch_norm, after the input

    @property
    def is_training(self) -> bool:
        return bool(self.arguments[4])

    @property
    def kept(self) -> list[fx.Node]:
        return [self.source] if is_copied_by_norms(self.source) else []

    def shares_statistics(self, other: "Norm") -> bool:
        return not storages_of(*self.arguments[:2]).isdisjoint(storages_of(*other.arguments[:2]))


def norm_of(node: Any) -> Norm | None:
    """If it is a batch norm that PyTorch runs on every device. With other arguments, its errors are its own."""
    if not (isinstance(node, fx.Node) and node.target is F.batch_norm and is_tensor(source := source_of(node))):
        return None
    defaults = dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    arguments = arguments_of(node, **defaults, training=False, momentum=0.1, eps=1e-5)
    x, vectors = example_of(source), [one for one in arguments[:4] if one is not None]
    dtypes = {example_of(one).dtype for one in vectors}
    is_valid = (
        2 <= x.ndim <= 5
        and all(traced_shape(one) == hints(x.shape[1:2]) for one in vectors)
        and (dtypes <= {x.dtype} or (dtypes == {torch.float32} and x.dtype in HALVES))
        and isinstance(arguments[4], bool)
        and (arguments[4] if arguments[0] is None else arguments[1] is not None)
        and (arguments[0] is not None or arguments[1] is None)
        and not any(example_of(one).requires_grad for one in arguments[:2] if one is not None)
        and not any(one is None or is_tensor(one) for one in arguments[5:])
    )
    return Norm(node, source, tuple(arguments)) if is_valid else None


class Ending(NamedTuple):
    """What follows a norm or a convolution in its block."""

    nodes: tuple[fx.Node, ...]
    result: fx.Node
    activation: str = "identity"
    mean: fx.Node | None = None
    gate: str | None = None  # the half that the activation takes, if it then multiplies the other

    @property
    def options(self) -> dict[str, Any]:
        options = {"activation": self.activation} if self.activation != "identity" else {}
        return options | ({"return_mean": True} if self.mean else {}) | ({"gate": self.gate} if self.gate else {})

    @property
    def words(self) -> list[str]:
        if self.gate is not None:
            return ["gated halves"]
        return [self.activation] * (self.activation != "identity") + ["mean"] * (self.mean is not None)

    def results(self, call: Call) -> dict[fx.Node, Call]:
        if self.mean is None:
            return {self.result: call}
        mean, example = Call(operator.getitem, call, 1), example_of(self.mean)
        if example.ndim == 2:
            mean = Call("flatten", mean, 1)
        elif (
            hints(example.stride())[-1] != 1
        ):  # pooling keeps the channels last, and the next convolution looks at that
            mean = Call("movedim", Call("view", mean, -1, *[1] * (example.ndim - 2), example.shape[1]), -1, 1)
        return {self.result: Call(operator.getitem, call, 0), self.mean: mean}


def endings_of(node: fx.Node) -> Iterator[Ending]:
    """The longest first."""
    activation, nodes = activation_after(node)
    result = nodes[-1] if nodes else node
    if mean := next(filter(_is_mean_over_pixels, sorted(readers_of(result))), None):
        yield Ending((*nodes, mean), result, activation, mean)
    if nodes:
        yield Ending(nodes, result, activation)
    yield Ending((), node)


def _is_mean_over_pixels(node: fx.Node) -> bool:
    if not (is_tensor(node) and is_tensor(source := source_of(node))):
        return False
    rank = example_of(source).ndim
    if rank < 3 or not isinstance(example_of(source).shape[1], int):
        return False
    if calls(node, f"adaptive_avg_pool{rank - 2}d"):
        return arguments_of(node, output_size=None)[0] in (1, (1,) * (rank - 2), [1] * (rank - 2))
    if not calls(node, "mean") or not set(node.kwargs) <= {"dim", "keepdim"}:
        return False
    dim = arguments_of(node, dim=None)[0]
    axes = dim if isinstance(dim, Sequence) else [dim]
    return all(isinstance(one, int) for one in axes) and sorted(one % rank for one in axes) == list(range(2, rank))


class Sum(NamedTuple):
    """A norm, plus perhaps a second one and a residual."""

    nodes: tuple[fx.Node, ...]
    norm: Norm  # the one that is written first
    branch: Norm | None = None
    residual: fx.Node | None = None
    leader: fx.Node | None = None  # the residual, if that is written before both


def sums_of(norm: Norm) -> list[Sum]:
    """From the norm alone to the most that one call can add to it."""
    sums = [Sum((norm.node,), norm)]
    while (user := sole_user((last := sums[-1]).nodes[-1])) is not None and is_addition(user):
        other, grown = other_operand(user, last.nodes[-1]), last._replace(nodes=(*last.nodes, user))
        if type(other) is int and other == 0:  # as sum() starts
            sums.append(grown)
        elif not is_like(other, norm.node):
            break
        elif (second := norm_of(other)) is not None and sole_user(other):
            if last.branch is not None or norm.shares_statistics(second):
                break  # that norm will take this sum as its residual
            grown = grown._replace(nodes=(other, *grown.nodes), branch=second)
            sums.append(grown._replace(norm=second, branch=norm, leader=None) if user.args[0] is other else grown)
        elif last.residual is None:
            sums.append(grown._replace(residual=other, leader=if_first(user, other)))
        else:
            break
    return sums


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    if (norm := norm_of(node)) is None:
        if node.target is F.batch_norm:
            yield Block("batch norm", (node,), {node: Call(None)}, reason="its arguments are unusual")
        return
    for one in reversed(sums_of(norm)):
        addends: dict[str, Any] = {"residual": one.residual} if one.residual else {}
        if one.branch:
            addends["branch"] = (one.branch.source, *one.branch.arguments)
        for ending in endings_of(one.nodes[-1]):
            call = Call(batch_norm, one.norm.source, *one.norm.arguments, **addends, **ending.options)
            kept = [one.residual] if one.residual and ending.activation != "identity" else []
            kept += one.norm.kept + (one.branch.kept if one.branch else [])
            kind = " + ".join(["batch norm", *addends, *ending.words])
            reason = None if norm.is_training else _advice(node, bool(addends or ending.nodes), inductor)
            yield Block(kind, (*one.nodes, *ending.nodes), ending.results(call), kept, leader=one.leader, reason=reason)


def _advice(node: fx.Node, has_neighbours: bool, inductor: bool) -> str | None:
    """In evaluation mode, a norm only scales and shifts."""
    if inductor:
        return "Inductor fuses a norm in evaluation mode itself"
    is_slower = example_of(node).is_cpu and not has_neighbours
    return "it has nothing to fuse with, and PyTorch's is as fast on the CPU" if is_slower else None
