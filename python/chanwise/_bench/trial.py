"""A plan with its operands in a machine's memory."""

import copy

from chanwise import _core
from chanwise._bench.machines import Machine, Memory
from chanwise._bench.operands import Operand, Operands


class Trial:
    """Calls take turns with `rotations` copies of the operands."""

    def __init__(self, machine: Machine, plan: _core.Plan, operands: Operands, rotations: int = 1) -> None:
        def upload(operand: Operand) -> Memory:
            memory = machine.allocate(operand.memory.nbytes)
            memory.upload(operand.memory.ctypes.data)
            return memory

        self._plan, self._operands = plan, operands
        self._turns = [{slot: upload(operand) for slot, operand in operands.items()} for _ in range(rotations)]
        self._addresses = [
            [turn[slot].address + operands[slot].origin if slot in turn else 0 for slot in range(max(operands) + 1)]
            for turn in self._turns
        ]
        self._workspace = machine.allocate(plan.workspace_bytes)

    def enqueue(self, call: int, stream: int) -> None:
        self._plan.run(self._addresses[call % len(self._turns)], self._workspace.address, stream)

    def results(self) -> Operands:
        """What a first call writes."""
        self.enqueue(0, 0)
        results = {slot: copy.copy(operand) for slot, operand in self._operands.items() if operand.written}
        for slot, result in results.items():
            result.memory = result.memory.copy()
            self._turns[0][slot].download(result.memory.ctypes.data)
        return results
