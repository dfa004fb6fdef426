"""Swaps layers for good, where every one of their calls, on every path, allows the same join."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import fx, nn

from chanwise.torch._rewrite.every_path import Uses, at
from chanwise.torch._rewrite.filter import axes_of
from chanwise.torch._rewrite.layers import ignores_autocast
from chanwise.torch._rewrite.merging import Image
from chanwise.torch._rewrite.nodes import Role, layer_of, role_of
from chanwise.torch._rewrite.rules import Branch, Join, Rules, branches_of
from chanwise.torch._rewrite.stand_ins import Folded, Zeros


class Swaps:
    """The new layers for a model: convolutions that have taken norms and branches, and stand-ins for those."""

    def __init__(self, model: nn.Module, images: Mapping[nn.Module, Image]) -> None:
        self.images, self.uses = images, Uses(model)
        self.new: dict[nn.Module, nn.Module] = {}
        self.branches: list[Branch] = []
        self.reasons: dict[nn.Module, tuple[str, str]] = {}  # why a layer stays, and where it is called
        # Blocks with branches have a slot for each branch that they could have, and for the merged one.
        filled = Uses(model, self.uses) if self.uses.has_empty_slots else self.uses
        self.take(filled, True, lambda join: join.has_branches)
        self.take(self.uses, True, lambda join: len(join.terms) > 1 and "norm" in join.nodes[-1].meta)
        # Where a whole sum is refused, its branches may still take their norms.
        self.take(self.uses, False, lambda join: bool(join.norms))

    def take(self, uses: Uses, sums: bool, is_wanted: Callable[[Join], bool]) -> None:
        def is_possible(join: Join) -> bool:
            members = _members(join)
            is_known = len(join.terms) == 1 or all(role_of(node) is Role.CONV for node in join.convs)
            return (
                is_wanted(join)
                and is_known
                and self.new.keys().isdisjoint(map(layer_of, members))
                and is_local(members)
            )

        rules = [Rules(graph, sums=sums, epilogues=False) for graph in uses.graphs]
        joins = {node: join for one in rules for join in one.largest(is_possible) for node in join.nodes}
        self.reasons = {
            layer_of(node): (reason, node.meta["place"])
            for one in reversed(rules)
            for node, reason in one.reasons.items()
            if layer_of(node) is not None and node not in joins
        }
        for join in {_essence(join): join for join in joins.values()}.values():
            if reason := self.swap(uses, join, joins):
                for node in join.norms:
                    self.reasons.setdefault(layer_of(node), (reason, node.meta["place"]))

    def swap(self, uses: Uses, join: Join, joins: Mapping[fx.Node, Join]) -> str:
        """Returns the reason if it cannot."""
        essence = _essence(join)
        if reason := why_not_only(uses, _members(join), lambda one: one in joins and _essence(joins[one]) == essence):
            return reason
        branches = list(branches_of(join, self.images))
        new = dict(_new_layers(join, branches))
        if reason := next(filter(None, (uses.why_not_swap(*pair) for pair in new.items())), ""):
            return reason
        self.new |= new
        self.branches += branches
        return ""


def why_not_only(uses: Uses, nodes: list[fx.Node], is_alike: Callable[[fx.Node], bool]) -> str:
    """Why the layers of these nodes may also be used in another way. Empty if all their calls are alike."""
    layers = list(map(layer_of, nodes))
    for layer in layers:
        if (name := uses.names.get(layer)) is None:
            return "a layer that it needs is no part of the model"
        if layer in uses.obstacles:
            return f"{name} {uses.obstacles[layer]}"
        if layers.count(layer) > 1:
            return f"{name} is called twice"
        if other := next((call for call in uses.calls[layer] if not is_alike(call)), None):
            return f"{name} is also called in another way{at(other.meta['place'])}"
    return ""


def _members(join: Join) -> list[fx.Node]:
    return [node for node in join.nodes if layer_of(node) is not None and role_of(node) is not Role.ZEROS]


def _essence(join: Join) -> Any:
    """Equal for joins that need the same new layers."""
    sources = [term.source for term in join.terms]
    return tuple(
        (
            sources.index(one.source),
            layer_of(one.conv),
            layer_of(one.norm_before),
            *((layer_of(n), s) for n, s in one.norms),
        )
        for one in join.terms
    )


def is_local(nodes: Iterable[fx.Node]) -> bool:
    """Whether each module that runs some of these layers runs them all or no others. The rest keep their results."""
    members = set(nodes)
    for call in {
        call
        for node in members
        for call in node.meta["calls"]
        if call.module is not layer_of(node) or call.module is None
    }:
        runs_all = all(call in node.meta["calls"] for node in members)
        runs_others = any(node not in members and role_of(node) is not Role.ZEROS for node in call.layers)
        if not runs_all and (runs_others or call.module is None):
            return False
    return True


def _new_layers(join: Join, branches: list[Branch]) -> Iterator[tuple[nn.Module, nn.Module]]:
    for node in join.norms:
        yield layer_of(node), Folded(layer_of(node), promotes=role_of(node) is Role.FROZEN_NORM)
    for branch in branches:
        host = branch.filter.layer
        channels, sizings = len(host.weight), tuple(axis.sizing for axis in axes_of(host))
        for term in branch.terms:
            if (layer := layer_of(term.conv or term.norms[0][0])) is not host:
                yield layer, Zeros(layer, channels, sizings, keeps_type=term.conv is None or ignores_autocast(layer))
        if branch.is_new:
            yield host, branch.filter.to_layer()
