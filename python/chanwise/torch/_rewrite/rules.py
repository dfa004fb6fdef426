"""Which nodes of a graph make one convolution, or a sum of a few. It does not matter who made the graph."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise._options.activations import Activation
from chanwise.torch._rewrite.filter import Filter, axes_of
from chanwise.torch._rewrite.layers import ignores_autocast, is_depthwise
from chanwise.torch._rewrite.merging import Image, merge_where_faster
from chanwise.torch._rewrite.nodes import (
    Role,
    activation_of,
    input_of,
    is_addition,
    is_in_place,
    is_undisturbed,
    layer_of,
    overwrites_shared,
    role_of,
    sole_user,
)

_RANKS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}


@dataclass(frozen=True)
class Term:
    """Norms of a convolution of `source`, or of `source` itself."""

    source: fx.Node
    conv: fx.Node | None
    norms: tuple[tuple[fx.Node, bool], ...] = ()  # each with whether this term takes its shift
    norm_before: fx.Node | None = None


@dataclass(frozen=True)
class Join:
    """A value as activation(sum of the terms + sum of the addends)."""

    nodes: tuple[fx.Node, ...]  # that it replaces. The last gives the value, and no other is used outside.
    terms: tuple[Term, ...] = ()
    addends: tuple[Any, ...] = ()
    activation: Activation = "identity"
    leader: Any = None  # the first operand of the sum, which gives it its layout
    widening: tuple[Any, ...] = ()  # the operands that can give it their type, which autocast has not lowered

    @property
    def convs(self) -> list[fx.Node]:
        return [term.conv for term in self.terms if term.conv is not None]

    @property
    def norms(self) -> list[fx.Node]:
        return [node for node in self.nodes if "norm" in node.meta]

    @property
    def only_adds_zeros(self) -> bool:
        """Whether it is the result of a layer, such as a quantised one, and the branches that were merged into that."""
        if self.terms or len(self.addends) != 1 or layer_of(addend := self.addends[0]) is None:
            return False
        zeros = [node for node in self.nodes if role_of(node) is Role.ZEROS]
        return bool(zeros and sole_user(addend)) and all(node.args == addend.args for node in zeros)

    @property
    def reach(self) -> tuple[fx.Node, ...]:
        """The nodes that a shortcut must see to make it."""
        return (*self.nodes, *self.addends * self.only_adds_zeros)

    @property
    def has_branches(self) -> bool:
        return len({term.source for term in self.terms}) < len(self.terms)


@dataclass(frozen=True)
class Branch:
    """One filter for some of a join's terms."""

    filter: Filter
    terms: tuple[Term, ...]
    story: str

    @property
    def is_new(self) -> bool:
        """Whether it differs from the layer that it started from."""
        return len(self.terms) > 1 or bool(self.terms[0].norms or self.terms[0].norm_before)


class Rules:
    """Grows a join at each node from those at its inputs."""

    def __init__(self, graph: fx.Graph, *, weights: bool = True, sums: bool = True, epilogues: bool = True) -> None:
        """The options say whether a join may need new weights, span additions, and take a residual or activation."""
        self.weights, self.epilogues = weights, epilogues
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.grown: dict[fx.Node, Join] = {}
        self.reasons: dict[fx.Node, str] = {}  # why a node that looks as if it could be joined is not
        for node in graph.nodes:
            role = role_of(node)
            result: Join | str = ""
            if "reason" in node.meta:
                result = f"it {node.meta['reason']}"
            elif role is not None and input_of(node) is not None:
                grow = (
                    self.conv if role in (Role.CONV, Role.OWN_CONV) else self.zeros if role is Role.ZEROS else self.norm
                )
                result = grow(node, node.args[0])
            elif sums and is_addition(node):
                result = self.addition(node)
            elif epilogues and activation_of(node):
                result = self.activation(node, node.args[0])
            if isinstance(result, Join):
                self.grown[node] = result
            elif result:
                self.reasons[node] = result

    def largest(self, is_wanted: Callable[[Join], bool]) -> Iterator[Join]:
        """Those that are wanted and not part of another, from the last to the first."""
        taken: set[fx.Node] = set()
        for join in map(_settled, reversed(self.grown.values())):
            if (join.convs or join.only_adds_zeros) and taken.isdisjoint(join.nodes) and is_wanted(join):
                taken.update(join.nodes)
                yield join

    def conv(self, node: fx.Node, source: Any) -> Join:
        conv, before = layer_of(node), self.open(source)
        alone = Join((node,), (Term(source, node),), leader=node, widening=(source,) * ignores_autocast(conv))
        if before is None or before.convs or role_of(source) is not Role.NORM or role_of(node) is not Role.CONV:
            return alone
        # Padding would miss the norm's shift.
        takes_norm = getattr(conv, "groups", 0) == 1 and all(axis.padding == (0, 0) for axis in axes_of(conv))
        if not (takes_norm and _fits(source, conv.in_channels, conv)):
            return alone
        if not is_undisturbed(source, node):
            return alone
        return replace(alone, nodes=(source, node), terms=(Term(source.args[0], node, norm_before=source),))

    def zeros(self, node: fx.Node, source: Any) -> Join:
        zeros = layer_of(node)
        return Join((node,), leader=source if zeros._layout is None else node, widening=(source,) * zeros.keeps_type)

    def norm(self, node: fx.Node, source: Any) -> Join | str:
        if layer_of(node).training and role_of(node) is Role.NORM:
            return "it is in training mode"
        if not self.weights:
            return ""
        join = self.norm_of_sum(node, source)
        if isinstance(join, Join):
            return join
        self.reasons[node] = join
        return Join((node,), (Term(source, None, ((node, True),)),), leader=source, widening=(source,))

    def norm_of_sum(self, node: fx.Node, source: Any) -> Join | str:
        join = self.grown.get(source)
        if join is None or not join.convs or join.activation != "identity":
            if "reason" in source.meta:
                return f"the layer before it {source.meta['reason']}"
            if "is_merge" in source.meta and any(one in self.grown for one in source.all_input_nodes):
                return "its input depends on a condition"
            return "it follows no convolution that can take it"
        if sole_user(source) is None:
            return _other_users(source, node)
        join = _settled(join)
        taps = [Term(one, None) for one in join.addends if self.epilogues and _partner(join, one)]
        if len(taps) < len(join.addends):
            return "it would also scale a residual"
        if not all(_fits(node, len(layer_of(one).weight), layer_of(one)) for one in join.convs):
            return "it does not normalise the convolution's channels"
        terms = [replace(one, norms=(*one.norms, (node, not i))) for i, one in enumerate((*join.terms, *taps))]
        return self.moved(replace(join, nodes=(*join.nodes, node), terms=tuple(terms), addends=()))

    def addition(self, node: fx.Node) -> Join | str:
        left, right = parts = [self.open(one) or _addend(one) for one in node.args]
        if not (left.nodes or right.nodes):
            shared = [one for one in node.all_input_nodes if one in self.grown and self.is_depthwise(self.grown[one])]
            return _other_users(shared[0], node) if shared and self.epilogues else ""
        first = next(one for one in parts if one.nodes or one.addends)
        join = Join(
            (*left.nodes, *right.nodes, node),
            left.terms + right.terms,
            left.addends + right.addends,
            leader=first.leader,
            widening=first.widening if is_in_place(node) and first is left else left.widening + right.widening,
        )
        if overwrites_shared(node):
            reason = "it overwrites a value that is used elsewhere"
        elif not is_undisturbed(min(join.nodes, key=self.order.__getitem__), node):
            reason = "code between it and the convolution may change their inputs"
        else:
            return join
        return reason if join.has_branches or self.is_depthwise(join) else ""

    def activation(self, node: fx.Node, source: Any) -> Join | str:
        join = self.grown.get(source)
        if join is None or join.activation != "identity" or not self.is_depthwise(join):
            return ""
        if sole_user(source) is None:
            return _other_users(source, node)
        return self.moved(replace(join, nodes=(*join.nodes, node), activation=activation_of(node)))

    def moved(self, join: Join) -> Join | str:
        """A join with an epilogue runs where its last node was, and one without where its convolutions are."""
        if self.epilogues and not is_undisturbed(min(join.nodes, key=self.order.__getitem__), join.nodes[-1]):
            return "code between it and the convolution may change its input"
        return join

    def open(self, value: Any) -> Join | None:
        join = self.grown.get(value) if isinstance(value, fx.Node) and sole_user(value) else None
        return join if join is not None and join.activation == "identity" else None

    @staticmethod
    def is_depthwise(join: Join) -> bool:
        return bool(join.convs) and all(is_depthwise(layer_of(one)) for one in join.convs)

    @staticmethod
    def takes_input(join: Join, source: fx.Node) -> bool:
        return _partner(join, source) is not None


def branches_of(join: Join, images: Mapping[nn.Module, Image]) -> Iterator[Branch]:
    """The join's filters, with those on one input merged where that is faster."""
    for source in dict.fromkeys(term.source for term in join.terms):
        groups = {term: [term] for term in join.terms if term.source is source and term.conv is not None}
        filters = [_filter_of(term, Filter.of(layer_of(term.conv))) for term in groups]
        for term in join.terms:
            if term.source is source and term.conv is None:
                groups[partner := _partner(join, source)].append(term)
                index = list(groups).index(partner)
                filters[index] = filters[index].beside(_filter_of(term, filters[index].identity()))
        lists, merged = list(groups.values()), merge_where_faster(filters, images.get(filters[0].layer))
        for indices, one in merged:
            terms, story = tuple(term for index in indices for term in lists[index]), one.size
            if len(terms) > 1:
                sizes = ("x".join(map(str, layer_of(t.conv).kernel_size)) if t.conv else "the input" for t in terms)
                story += f" from {' + '.join(sizes)}"
            if one is not (first := merged[0][1]):
                story += f" (apart from {first.size}, since {first.why_not_beside(one) or 'that is faster'})"
            yield Branch(one, terms, story)


def _filter_of(term: Term, one: Filter) -> Filter:
    if term.norm_before is not None:
        one = one.after(term.norm_before.meta["norm"])
    for norm, shifts in term.norms:
        one = one.before(norm.meta["norm"], shifts=shifts)
    return one


def _addend(value: Any) -> Join:
    is_nothing = type(value) is int and value == 0  # as sum() starts
    return Join(()) if is_nothing else Join((), addends=(value,), leader=value, widening=(value,))


def _partner(join: Join, source: Any) -> Any:
    """The term whose filter can take `source` itself, or a norm of it, as one more tap."""
    for term in join.terms:
        if term.source is source and role_of(term.conv) is Role.CONV:
            conv = layer_of(term.conv)
            channels = getattr(conv, "in_channels", None) or conv.channels
            keeps_size = all(axis.padding is not None and axis.sizing == (1, 0) for axis in axes_of(conv))
            if keeps_size and len(conv.weight) == channels:
                return term
    return None


def _settled(join: Join) -> Join:
    """A norm of a value that no convolution of the sum can take is a mere addend."""
    strays = [
        term.norms[0][0]
        for term in join.terms
        if term.conv is None and term.norms and not _takes(_partner(join, term.source), term.norms[0][0])
    ]
    if not strays:
        return join
    terms = tuple(term for term in join.terms if not (term.norms and term.norms[0][0] in strays))
    renamed = {one.args[0]: one for one in strays}
    return replace(
        join,
        nodes=tuple(node for node in join.nodes if node not in strays),
        terms=terms,
        addends=(*join.addends, *strays),
        leader=renamed.get(join.leader, join.leader),
        widening=(*join.widening, *(norm for source, norm in renamed.items() if source in join.widening)),
    )


def _takes(partner: Term | None, norm: fx.Node) -> bool:
    conv = None if partner is None else layer_of(partner.conv)
    return conv is not None and _fits(norm, len(conv.weight), conv)


def _fits(node: fx.Node, channels: int, conv: Any) -> bool:
    norm: _BatchNorm = node.meta["norm"]
    rank = next((rank for kind, rank in _RANKS.items() if isinstance(norm, kind)), conv.weight.ndim - 2)
    return (norm.num_features, rank) == (channels, conv.weight.ndim - 2)


def _other_users(value: fx.Node, user: fx.Node) -> str:
    other = next((one for one in value.users if one is not user), user)
    if "is_merge" in other.meta:
        return "it runs only under a condition"
    place = other.meta.get("place")
    return "its input has other users" + (f" ({place})" if place and place != user.meta.get("place") else "")
