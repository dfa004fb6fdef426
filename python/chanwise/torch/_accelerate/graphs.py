"""The graphs that a module has, and when it may capture another."""

import collections
import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from chanwise.torch._accelerate.rules import Decision
from chanwise.torch._accelerate.snapshot import Snapshot

if TYPE_CHECKING:
    from chanwise.torch._accelerate.guards import Guards

# Training and evaluation each take one graph for the first size, and one or two for all others.
_MOST_GRAPHS = 8
# A capture takes as long as some hundred steps. So a long run may have more, as when layers thaw one by one.
_CALLS_FOR_ONE_MORE = 1000


@dataclasses.dataclass(eq=False)
class Graph:
    """A module's `forward`, rewritten. A scope holds the `module`, `args` and `kwargs` of a call."""

    guards: "Guards"
    run: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]
    decisions: list[Decision]


@dataclasses.dataclass(eq=False)
class Refusal:
    """Why a module runs its own code."""

    reason: str
    nothing_to_fuse: bool = False
    holds_for_children: bool = False
    uses: int = 0


class _Thread(threading.local):
    may_capture = True


_thread = _Thread()


@contextlib.contextmanager
def no_new_graphs() -> Iterator[None]:
    before, _thread.may_capture = _thread.may_capture, False
    try:
        yield
    finally:
        _thread.may_capture = before


class Graphs:
    def __init__(self) -> None:
        self._graphs: list[Graph] = []
        # A capture that fails leaves no guards, so its refusal holds for all calls of its kind.
        self._refusals: dict[tuple[Any, ...], Refusal] = {}
        self._sizes: dict[Any, Any] = {}  # what Dynamo has seen vary
        # The graph that last fitted, the layers as they then were, and how often in a row its guards had to tell.
        self._latest: tuple[Graph | None, Snapshot | None, int] = None, None, 0
        self._calls = self._captures = 0

    def for_copy(self) -> "Graphs":
        """A deep copy of the module shares the graphs, whose guards tell whether they fit it."""
        twin = Graphs()
        twin._graphs, twin._sizes, twin._refusals = self._graphs, self._sizes, dict(self._refusals)
        return twin

    def find(self, scope: dict[str, Any]) -> Graph | Refusal | None:
        self._calls += 1
        for graph in tuple(self._graphs):
            if graph.guards.pass_beyond_snapshot(scope) and self._fits_layers(graph, scope):
                return graph
        if refusal := self._refusals.get(_kind_of(scope)):
            refusal.uses += 1
        elif not _thread.may_capture or self._captures >= _MOST_GRAPHS + self._calls // _CALLS_FOR_ONE_MORE:
            return _TOO_MANY
        elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return _IN_CUDA_GRAPH  # Tracing collects garbage and starts threads, either of which can spoil the capture.
        return refusal

    def capture(self, scope: dict[str, Any]) -> Graph | Refusal:
        from chanwise.torch._accelerate import dynamo  # takes seconds

        with dynamo.compile_lock:
            if found := self.find(scope):  # by another thread
                return found
            self._captures += 1
            if number := self._changing_number(scope):
                return self.refuse(scope, Refusal(f"{number} keeps changing"))
            found = dynamo.capture(scope, self._sizes)
            if isinstance(found, Refusal):
                return self.refuse(scope, found)
            self._graphs[:] = [*self._graphs, found][-_MOST_GRAPHS:]
            return found

    def refuse(self, scope: dict[str, Any], refusal: Refusal) -> Refusal:
        self._refusals[_kind_of(scope)] = refusal
        return refusal

    def reconsider(self, refusal: Refusal) -> None:
        """The user's code has raised. If the refusal dates from that call, it may only have been the input's fault."""
        if refusal.uses == 0:
            self._refusals = {kind: other for kind, other in self._refusals.items() if other is not refusal}

    def _fits_layers(self, graph: Graph, scope: dict[str, Any]) -> bool:
        latest, snapshot, in_a_row = self._latest
        if latest is graph and snapshot is not None and snapshot.holds(scope["module"]):
            return True
        if not graph.guards.pass_on_layers(scope):
            if latest is graph:
                self._latest = None, None, 0
            return False
        # A snapshot costs more than the guards. So take ever fewer if they do not last, and none if graphs alternate.
        in_a_row = in_a_row + 1 if latest is graph else 1
        self._latest = (
            graph,
            Snapshot(scope["module"]) if in_a_row > 1 and in_a_row.bit_count() == 1 else None,
            in_a_row,
        )
        return True

    def _changing_number(self, scope: dict[str, Any]) -> str | None:
        """A Python number that now has its third value, such as a rate on a schedule."""
        values = collections.defaultdict(set)
        for graph in self._graphs:
            if found := re.match(r"(.*) == (-?\d\S*)", graph.guards.first_failure(scope)):
                values[found[1]].add(found[2])
        name = next((name for name, seen in values.items() if len(seen) > 1), None)
        return name and re.sub(r"\._modules\['(\w+)'\]", r".\1", re.sub(r"L\['(\w+)'\]", r"\1", name))


def _kind_of(scope: dict[str, Any]) -> tuple[Any, ...]:
    kinds = [one.device if type(one) is torch.Tensor else type(one) for one in scope["args"]]
    return scope["module"].training, torch.is_grad_enabled(), *kinds, *scope["kwargs"]


_TOO_MANY = Refusal("it has been called in too many different ways", holds_for_children=True)
_IN_CUDA_GRAPH = Refusal("its first call was captured in a CUDA graph", holds_for_children=True)
