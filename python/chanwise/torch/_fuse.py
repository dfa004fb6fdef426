"""Turns a trained model into one for inference, with fewer passes over its activations."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from chanwise._activations import Activation
from chanwise.torch._dataflow import is_undisturbed, overwrites_shared, shapes_in
from chanwise.torch._filter import Filter, why_not_foldable
from chanwise.torch._graph import (
    CONVS,
    activation_of,
    copy_of,
    input_of,
    install,
    is_addition,
    is_stock,
    module_of,
    rewrite,
    sole_user,
)
from chanwise.torch._merging import Image, images_in, merge_where_faster


def fuse(model: nn.Module, example: Any = None, *, verbose: bool = False) -> nn.Module:
    """A copy of the model for inference, with batch norms folded, parallel depthwise filters merged where that is
    faster, and residuals and activations moved into the depthwise convolutions before them.

    Args:
        model: On the device and in the type that it will run with. It is left as it was.
        example: Its input, or a tuple of its arguments. The model then runs once, under the caller's autocast, so that
            merges are judged on the real shapes and not on typical ones.
        verbose: Prints what was done, and what was left and why.
    """
    lines: list[str] = []
    with torch.inference_mode(False), torch.no_grad():
        model = copy_of(model)
        if model.training:  # otherwise, a layer that is still in training mode is so on purpose
            model.eval()
        images = {} if example is None else images_in(model, example)

        def change(graph: fx.GraphModule, prefix: str) -> bool:
            return _Pass(graph.graph, prefix, images, lines).run()

        model, failures = rewrite(model, change, keep_modes=False)
    if verbose:
        lines[:0] = (f"{name or 'The model'}: not traced, since {reason}" for name, reason in failures.items())
        print("\n".join(lines or ["Nothing to fuse."]))
    return model


class _Term(NamedTuple):
    call: fx.Node
    source: fx.Node
    filter: Filter


@dataclass
class _Fusion:
    """A value as activation(sum of the terms + residual)."""

    terms: list[_Term]
    nodes: list[fx.Node]  # that it replaces. The last gives the value, and no other is used outside.
    place: fx.Node  # where it reads its inputs
    residual: fx.Node | None = None
    activation: Activation = "identity"
    absorbed: list[str] = field(default_factory=list)

    @property
    def is_depthwise(self) -> bool:
        return self.terms[0].filter.is_depthwise


class _Pass:
    """Grows a fusion from each convolution, in the order of the graph, and only then edits the graph."""

    def __init__(self, graph: fx.Graph, prefix: str, images: dict[Tensor, Image], lines: list[str]) -> None:
        self.graph, self.prefix, self.images, self.lines = graph, prefix, images, lines
        _drop_idle_layers(graph)
        self.shapes = shapes_in(graph)
        self.fusions: dict[fx.Node, _Fusion] = {}  # by the node that gives the value
        self.notes: dict[fx.Node, str] = {}

    def run(self) -> bool:
        nodes = list(self.graph.nodes)
        names = {node: f"{self.prefix}{node.target if module_of(node) is not None else node.name}" for node in nodes}
        for node in nodes:
            if reason := self.absorb(node):
                self.notes[node] = f"left, since {reason}"
        # Backwards, so that the nodes that a fusion reads are still there.
        grown = [fusion for fusion in reversed(self.fusions.values()) if len(fusion.nodes) > 1]
        for fusion in grown:
            self.emit(fusion)
        self.lines += (f"{names[node]}: {self.notes[node]}" for node in nodes if node in self.notes)
        return bool(grown)

    def absorb(self, node: fx.Node) -> str:
        """Returns the reason if the node looks as if it could be part of a fusion, but cannot."""
        layer, source = module_of(node), input_of(node)
        if isinstance(layer, (*CONVS, _BatchNorm)) and source is not None:
            if reason := _why_not_usable(layer):
                return f"it {reason}"
            return self.absorb_conv(node, source) if isinstance(layer, CONVS) else self.absorb_norm(node, source)
        if is_addition(node):
            return self.absorb_addition(node)
        if (activation := activation_of(node)) and (fusion := self.open(source)) and fusion.is_depthwise:
            if sole_user(fusion.nodes[-1]) is None:
                return "its input has other users"
            self.grow(fusion, node, activation).activation = activation
        return ""

    def absorb_conv(self, node: fx.Node, source: fx.Node) -> str:
        one = Filter.of(module_of(node))
        fusion = self.fusions[node] = _Fusion([_Term(node, source, one)], [node], node)
        takes_norm = not one.is_depthwise and one.layer.groups == 1 and not one.is_padded
        if takes_norm and (before := self.before_free_norm(source, one.channels)) and is_undisturbed(source, node):
            fusion.terms = [_Term(node, before, one.after(module_of(source)))]
            fusion.nodes.insert(0, source)
            fusion.absorbed.append("the norm before it")
            self.notes.pop(source, None)
        return ""

    def absorb_norm(self, node: fx.Node, source: fx.Node) -> str:
        norm, fusion = module_of(node), self.open(source)
        if fusion is None or len(fusion.terms[0].filter.weight) != norm.num_features:
            return "it follows no convolution that can take it"
        if sole_user(source) is None:
            return "its input has other users"
        if fusion.residual is not None:
            return "it would also scale a residual"
        fusion.terms = [
            term._replace(filter=term.filter.before(norm, shifts=index == 0)) for index, term in enumerate(fusion.terms)
        ]
        self.grow(fusion, node, "norm")
        return ""

    def absorb_addition(self, node: fx.Node) -> str:
        operands: list[Any] = list(node.args)
        candidates = [fusion for fusion in map(self.open, operands) if fusion and fusion.is_depthwise]
        if not candidates:
            return ""
        parts = [fusion for fusion in candidates if sole_user(fusion.nodes[-1])]
        if not parts or operands[0] is operands[1]:
            return "its input has other users"
        fusion = parts[0]
        operands.remove(fusion.nodes[-1])
        (other,) = operands
        if type(other) is int and other == 0:  # as sum() starts
            self.grow(fusion, node)
            return ""
        if not isinstance(other, fx.Node) or self.shapes[other] != self.shapes[fusion.nodes[-1]]:
            return "its operands are not known to have one shape"
        if overwrites_shared(node):
            return "it overwrites a value that is used elsewhere"

        if len(parts) == 2:
            addend = parts[1]
        elif not (addend := self.as_identity(other, fusion)):
            addend = _Fusion([], [], node, other, absorbed=["residual"])
        if fusion.residual is not None and addend.residual is not None:
            return "the convolution has a residual already"
        if not (is_undisturbed(fusion.place, node) and is_undisturbed(addend.place, node)):
            return "code between it and the convolution may change their inputs"

        if len(parts) == 2:
            del self.fusions[other]
        elif addend.terms:
            self.notes.pop(other, None)
        for term in addend.terms:
            if twin := next((one for one in fusion.terms if one.call is term.call), None):
                fusion.terms[fusion.terms.index(twin)] = twin._replace(filter=twin.filter.beside(term.filter))
            else:
                fusion.terms.append(term)
        fusion.nodes += addend.nodes
        fusion.absorbed += addend.absorbed
        fusion.residual, fusion.place = fusion.residual or addend.residual, node
        self.grow(fusion, node)
        return ""

    def as_identity(self, node: fx.Node, fusion: _Fusion) -> Any:
        """The input of one of the fusion's convolutions, or a norm of it, as one more tap for that convolution."""
        for term in fusion.terms:
            identity = term.filter.identity()
            if term.filter.why_not_beside(identity):
                continue
            if node is term.source:
                return _Fusion([term._replace(filter=identity)], [], fusion.place, absorbed=["identity"])
            if self.before_free_norm(node, identity.channels) is term.source:
                term = term._replace(filter=identity.before(module_of(node)))
                return _Fusion([term], [node], node, absorbed=["norm of the input"])
        return None

    def before_free_norm(self, node: fx.Node, channels: int) -> fx.Node | None:
        """The input of a node that is a norm with one user, and not yet part of a fusion."""
        norm = module_of(node)
        is_usable = isinstance(norm, _BatchNorm) and not _why_not_usable(norm) and norm.num_features == channels
        return input_of(node) if is_usable and sole_user(node) and node not in self.fusions else None

    def open(self, value: Any) -> _Fusion | None:
        fusion = self.fusions.get(value) if isinstance(value, fx.Node) else None
        return fusion if fusion is not None and fusion.activation == "identity" else None

    def grow(self, fusion: _Fusion, node: fx.Node, *words: str) -> _Fusion:
        (last,) = (one for one in node.all_input_nodes if self.fusions.get(one) is fusion)
        self.fusions[node] = self.fusions.pop(last)
        fusion.nodes.append(node)
        fusion.absorbed += words
        return fusion

    def emit(self, fusion: _Fusion) -> None:
        """A call for each filter that remains, which takes the one before as its residual."""
        terms, value = list(self.merged(fusion.terms)), fusion.residual
        for term, story in terms:
            is_last = term is terms[-1][0]
            activation = fusion.activation if is_last else "identity"
            install(term.call, term.filter.to_layer(activation, with_residual=value is not None))
            if term.call is not fusion.place:
                fusion.place.prepend(term.call)
            term.call.args, term.call.kwargs = (term.source,) if value is None else (term.source, value), {}
            value = term.call
            self.notes[value] = story
        assert value is not None
        if fusion.absorbed:
            words = (word if count == 1 else f"{word} ({count})" for word, count in Counter(fusion.absorbed).items())
            self.notes[value] += f", with {', '.join(words)}"
        if value is not fusion.nodes[-1]:
            fusion.nodes[-1].replace_all_uses_with(value)
        for node in reversed(fusion.nodes):
            if all(node is not term.call for term, _ in terms):
                self.graph.erase_node(node)

    def merged(self, terms: list[_Term]) -> Iterator[tuple[_Term, str]]:
        """The terms that remain, each with its words for the report."""
        for source in dict.fromkeys(term.source for term in terms):
            siblings = [term for term in terms if term.source is source]
            filters = [term.filter for term in siblings]
            groups = merge_where_faster(filters, self.images.get(filters[0].layer.weight))
            for indices, one in groups:
                story = one.size
                if len(indices) > 1:
                    story += f" from {' + '.join(filters[index].size for index in indices)}"
                if one is not (first := groups[0][1]):
                    story += f" (apart from {first.size}, since {first.why_not_beside(one) or 'that is faster'})"
                yield siblings[indices[0]]._replace(filter=one), story


def _why_not_usable(layer: nn.Module) -> str:
    is_training = isinstance(layer, _BatchNorm) and layer.training
    return why_not_foldable(layer) or ("is in training mode" if is_training else "")


def _drop_idle_layers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        layer, source = module_of(node), input_of(node)
        is_idle = isinstance(layer, nn.Identity) or (isinstance(layer, _DropoutNd) and not layer.training)
        if is_idle and is_stock(layer) and source is not None:
            node.replace_all_uses_with(source)
            graph.erase_node(node)
