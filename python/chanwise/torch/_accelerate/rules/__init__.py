"""Replaces blocks of a Dynamo graph by chanwise's fused functions.

    examples, convolutions    what a node's fake result and arguments tell
    tidying                   takes out of the way what would keep layers apart
    block                     proves that a fused call does what its nodes did, and puts it in their place
    casts                     gives the weights of many layers autocast's dtype at once

Each of the other modules is a rule, whose `blocks_at` proposes the blocks around a node, the largest first.
A rule only matches. Every condition on memory, order and results is checked in `block`, for all rules alike.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import fx

from chanwise.torch._accelerate.rules import branches, causal, depthwise, gates, layer_norms, norms
from chanwise.torch._accelerate.rules.block import Block, Replacer
from chanwise.torch._accelerate.rules.casts import batch_casts
from chanwise.torch._accelerate.rules.tidying import Autocast, current_autocast, note_autocast, tidy
from chanwise.torch._rewrite.nodes import name_of

# A convolution takes the norms and gates next to it, before those are fused by themselves.
_RULES = tuple(rule.blocks_at for rule in (layer_norms, causal, branches, depthwise, norms, gates))
# The higher-order operators that run their subgraph as it stands.
_WRAPPERS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")


class Decision(NamedTuple):
    """What became of one block."""

    kind: str
    layers: tuple[str, ...]  # the paths of its modules
    reason: str | None = None  # why it is not fused


def rewrite(graph: fx.GraphModule, *, inductor: bool) -> list[Decision]:
    """Changes the graph in place. `inductor` says whether Inductor will compile what is left.

    Autocast must be as it will be when the graph starts to run.
    """
    return _rewrite(graph, inductor, current_autocast())


def _rewrite(module: fx.GraphModule, inductor: bool, autocast: Autocast) -> list[Decision]:
    graph, decisions = module.graph, []
    note_autocast(graph, autocast)
    tidy(graph)
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator) and name_of(node) in _WRAPPERS:
            body = module.get_submodule(node.args[0].target)
            if isinstance(body, fx.GraphModule) and len(node.args[0].users) == 1:
                decisions += [(node, one) for one in _rewrite(body, inductor, node.meta["autocast"])]
    replacer = Replacer(graph, inductor)
    for rule in _RULES:
        for node in list(graph.nodes):
            if not node._erased and (decision := _decide(node, rule(node, inductor), replacer)):
                decisions.append((node, decision))
    if not inductor:
        batch_casts(graph)
    module.recompile()
    # A layer that one rule had to leave may have been taken by a later one.
    kept = [(node, one) for node, one in decisions if one.reason is None or not node._erased]
    return [one for _, one in sorted(kept, key=lambda pair: pair[0])]


def _decide(node: fx.Node, blocks: Iterable[Block], replacer: Replacer) -> Decision | None:
    """Fuses the first block that can be."""
    decision = None
    try:
        for block in blocks:
            proof = replacer.prove(block)
            decision = Decision(block.kind, _layers_of(block.nodes), proof if isinstance(proof, str) else None)
            if not isinstance(proof, str):
                break
        else:
            return decision
    except Exception as error:  # Nothing has changed yet, and a graph that we misread must still run.
        return Decision("unknown", _layers_of([node]), f"the rules could not read it: {error!r}")
    replacer.insert(block, proof)
    return decision


def _layers_of(nodes: Iterable[fx.Node]) -> tuple[str, ...]:
    stacks = (list(node.meta.get("nn_module_stack", {}).values()) for node in sorted(nodes))
    paths = (re.sub(r"^[LG]\['\w+'\](\[\d+\])*\.?", "", stack[-1][0]) for stack in stacks if stack)
    return tuple(dict.fromkeys(paths))
