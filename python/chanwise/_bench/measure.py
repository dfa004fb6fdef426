"""Checks and times one problem at a time."""

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chanwise import _core
from chanwise._bench.check import is_right
from chanwise._bench.machines import Machine, Memory
from chanwise._bench.operands import Operand, operands_for, written_slots

if TYPE_CHECKING:
    from chanwise._bench.peer import Peer


@dataclass(frozen=True)
class Times:
    ours_us: float
    floor_us: float
    peer_us: float | None


@dataclass(frozen=True)
class Result:
    problem: _core.Depthwise
    algorithm: str
    times: Times | None  # a wrong result is not timed


class Bench:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.peer = _peer_for(machine)
        self.copy_rate = machine.copy_rate()
        rated = self.peer if self.peer is not None and machine.gpu is not None else machine
        self.matrix_rate, self.matrix_rate_source = rated.matrix_rate()

    def measure(self, problem: _core.Depthwise) -> Result:
        plan = _core.Plan(problem, self.machine.gpu, "")
        size, multiply_adds = _core.least_work(problem)
        rotations = self.machine.rotations(size)
        ours_us = self._check_and_time(problem, plan, rotations)
        if ours_us is None:
            return Result(problem, plan.algorithm, None)
        # On tensor cores, a product of wider types takes at least three 16-bit ones.
        products = 3 if self.machine.gpu is not None and problem.input.itemsize > 2 else 1
        floor_us = max(size / self.copy_rate, products * multiply_adds / self.matrix_rate)
        peer_us = None if self.peer is None else self.peer.time_us(problem, rotations)
        return Result(problem, plan.algorithm, Times(ours_us, floor_us, peer_us))

    def _check_and_time(self, problem: _core.Depthwise, plan: _core.Plan, rotations: int) -> float | None:
        operands = operands_for(problem)
        turns = [{slot: self._upload(operand) for slot, operand in operands.items()} for _ in range(rotations)]
        slots = range(max(operands) + 1)
        addresses = [
            [turn[slot].address + operands[slot].origin if slot in turn else 0 for slot in slots] for turn in turns
        ]
        workspace = self.machine.allocate(plan.workspace_bytes)

        def enqueue(call: int, stream: int) -> None:
            plan.run(addresses[call % rotations], workspace.address, stream)

        enqueue(0, 0)
        for slot in written_slots(problem):
            turns[0][slot].download(operands[slot].memory.ctypes.data)
        return self.machine.time_us(rotations, enqueue) if is_right(problem, operands) else None

    def _upload(self, operand: Operand) -> Memory:
        memory = self.machine.allocate(operand.memory.nbytes)
        memory.upload(operand.memory.ctypes.data)
        return memory


def _peer_for(machine: Machine) -> "Peer | None":
    if importlib.util.find_spec("torch") is None:
        return None
    from chanwise._bench.peer import Peer

    peer = Peer(machine.gpu)
    return peer if peer.is_usable() else None
