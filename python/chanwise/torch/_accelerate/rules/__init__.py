"""Replaces blocks of a Dynamo graph by chanwise's fused functions."""

from typing import NamedTuple

from torch import fx


class Decision(NamedTuple):
    """What became of one block."""

    kind: str
    layers: tuple[str, ...]  # the paths of its modules
    reason: str | None = None  # why it is not fused


def rewrite(graph: fx.GraphModule, *, inductor: bool) -> list[Decision]:
    """Changes the graph in place. `inductor` says whether Inductor will compile what is left."""
    return []
