"""Checks and times one problem at a time."""

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from chanwise import _core
from chanwise._bench.cases import Case
from chanwise._bench.machines import Machine

if TYPE_CHECKING:
    from chanwise._bench.peer import Peer


@dataclass(frozen=True)
class Times:
    ours_us: float
    floor_us: float
    peer_us: float | None


@dataclass(frozen=True)
class Result:
    problem: _core.Problem
    algorithm: str
    times: Times | None  # a wrong result is not timed


Rows: TypeAlias = list[tuple[Case, list[Result]]]


class Bench:
    def __init__(self, machine: Machine, allow_split: bool) -> None:
        self.machine = machine
        self._allow_split = allow_split
        self.peer = _peer_for(machine)
        self.rates = (self.peer if self.peer is not None and machine.gpu is not None else machine).rates()

    def measure_all(self, case: Case) -> list[Result]:
        return [self._measure(problem) for problem in case.problems]

    def _measure(self, problem: _core.Problem) -> Result:
        plan = _core.Plan(problem, self.machine.gpu, "", self._allow_split)
        rotations = self.machine.rotations(_core.least_work(problem)[0])
        ours_us = self._check_and_time(problem, plan, rotations)
        if ours_us is None:
            return Result(problem, plan.algorithm, None)
        floor_us = self.rates.floor_us(problem, self.machine.gpu is not None)
        peer_us = None if self.peer is None else self.peer.time_us(problem, rotations)
        return Result(problem, plan.algorithm, Times(ours_us, floor_us, peer_us))

    def _check_and_time(self, problem: _core.Problem, plan: _core.Plan, rotations: int) -> float | None:
        calls = _core.Calls(_core.Trial(problem, is_timed=True), plan, self.machine.gpu, rotations)
        return None if calls.check().fault else self.machine.time_us(rotations, calls.enqueue)


def _peer_for(machine: Machine) -> "Peer | None":
    if importlib.util.find_spec("torch") is None:
        return None
    from chanwise._bench.peer import Peer

    peer = Peer(machine.gpu)
    return peer if peer.is_usable() else None
