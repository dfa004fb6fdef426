"""The CPU and a GPU behind one interface: a clock, and the rates that set the floor. No framework is needed."""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np

from chanwise import _core

# Puts the work of one call, given by its number, on a stream.
Enqueue = Callable[[int, int], None]


class Rates(NamedTuple):
    """What the hardware can do in a microsecond."""

    bytes: float  # that an elementwise kernel streams, those read and those written together
    multiply_adds: float  # of a large matrix product
    source: str = ""

    def floor_us(self, problem: _core.Problem, on_gpu: bool) -> float:
        size, multiply_adds = _core.least_work(problem)
        # On tensor cores, a product of wider types takes at least three 16-bit ones, and one of int8 half of one.
        products = {1: 0.5, 2: 1}.get(_core.operands(problem)[0][1].itemsize, 3) if on_gpu else 1
        return max(size / self.bytes, products * multiply_adds / self.multiply_adds)


class Machine(Protocol):
    name: str
    gpu: int | None

    def rotations(self, size: float) -> int:
        """How many sets of operands, of `size` bytes each, the timed calls should take turns with."""

    def time_us(self, rotations: int, enqueue: Enqueue) -> float: ...

    def rates(self) -> Rates: ...


class Cpu:
    name = "CPU"
    gpu: int | None = None

    def rotations(self, size: float) -> int:
        return 1

    def time_us(self, rotations: int, enqueue: Enqueue) -> float:
        return wall_us(lambda: enqueue(0, 0))

    def rates(self) -> Rates:
        cores, side = len(os.sched_getaffinity(0)), 1024
        source, target = np.ones((2, cores, (128 << 20) // cores), np.uint8)
        with ThreadPoolExecutor(cores) as pool:
            streamed = 2 * source.nbytes / wall_us(lambda: list(pool.map(np.copyto, target, source)))
        left, right = np.ones((2, side, side), np.float32)
        return Rates(streamed, side**3 / wall_us(lambda: left @ right), "float32, measured with NumPy")


class Gpu:
    # Several times the largest L2 cache, so that each call finds its operands in device memory.
    _ROTATED_BYTES = 400e6
    _MOST_ROTATIONS = 64

    # Dense 16-bit multiply-adds per multiprocessor and cycle, from each architecture on. An AMD GPU's is 0, and
    # gets the rate of ordinary arithmetic, which is all that chanwise uses there.
    _NOMINAL_RATES = ((120, 512), (100, 4096), (90, 2048), (86, 512), (80, 1024), (70, 512), (0, 128))

    def __init__(self, index: int) -> None:
        self._index = index
        self._card = _core.describe_gpu(index)
        self.gpu: int | None = index
        self.name = self._card.name

    def rotations(self, size: float) -> int:
        return min(math.ceil(self._ROTATED_BYTES / size), self._MOST_ROTATIONS)

    def time_us(self, rotations: int, enqueue: Enqueue) -> float:
        return _core.time_us(self._index, calls_per_graph(rotations), enqueue)

    def rates(self) -> Rates:
        per_cycle = next(rate for first, rate in self._NOMINAL_RATES if self._card.architecture >= first)
        multiply_adds = per_cycle * self._card.multiprocessors * self._card.cycles_per_us
        return Rates(self._card.bytes_per_us, multiply_adds, "16-bit, nominal")


def machine_for(gpu: int | None) -> Machine:
    return Cpu() if gpu is None else Gpu(gpu)


def calls_per_graph(rotations: int) -> int:
    """Whole turns, and enough calls to hide the launch of the graph."""
    return rotations * math.ceil(8 / rotations)


def wall_us(call: Callable[[], object]) -> float:
    """The shortest of at least three calls in 0.2 s, which outlasts the spinning of another library's threads."""
    times: list[float] = []
    end = time.perf_counter() + 0.2
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times) * 1e6
