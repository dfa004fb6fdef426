"""What the jobs share: the device, the compiler's settings, and the clocks."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import chanwise
import torch
import torch._functorch.config
import torch._inductor.compile_fx  # here, rather than once in each job
import torch._inductor.config

from _tables.results import Result
from _tables.scheduler import Job

Cell = tuple[str, str, dict[str, float]]  # a row, a column and the figures


class Setup(NamedTuple):
    device: str
    small: bool

    @classmethod
    def here(cls, small: bool) -> "Setup":
        return cls("cuda" if torch.cuda.is_available() else "cpu", small)

    def job(self, table: str, name: str, cost: float, prepare: Callable[..., Iterable[Cell]], *arguments: Any) -> Job:
        """Its process calls `prepare(self, *arguments)`, and holds no spare GPU memory while other jobs run."""

        def in_process() -> Iterator[Result]:
            torch.set_num_threads(1)
            torch.manual_seed(0)
            cells, setup = prepare(self, *arguments), self._description()
            torch.cuda.empty_cache()
            return timed(cells, setup)

        def timed(cells: Iterable[Cell], setup: str) -> Iterator[Result]:
            for cell in cells:
                yield Result(table, *cell, setup)
            torch.cuda.empty_cache()

        return Job(f"{table} {name}", in_process, cost)

    def _description(self) -> str:
        parts = [torch.cuda.get_device_name() if self.device == "cuda" else "CPU"]
        parts.append(f"PyTorch {torch.__version__.partition('+')[0].removesuffix('.0')}")
        if self.device == "cuda":
            version = torch.backends.cudnn.version()
            parts.append(f"cuDNN {version // 10000}.{version // 100 % 100}")
        return ", ".join(parts + ["tiny inputs"] * self.small)


def compiled(function: Any, threads: int) -> Any:
    """Default `torch.compile`, but that it compiles the backward pass before the forward pass has filled the GPU."""
    torch._functorch.config.force_non_lazy_backward_lowering = True
    torch._inductor.config.compile_threads = threads
    return torch.compile(function)


def require_chanwise() -> None:
    """A fallback to PyTorch must not pass for chanwise's time."""
    if not chanwise.counters().keys() - {"torch"}:
        raise RuntimeError("no kernel of chanwise has run")


def wall_us(call: Callable[[], object], seconds: float) -> float:
    """With the CPU overhead: the median of three timings, each of as many calls in a row as take about so long."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None

    def in_a_row(calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        return (time.perf_counter() - start) / calls

    call()  # it refills the allocator's pool
    timing = functools.partial(in_a_row, math.ceil(seconds / in_a_row(1)))
    return 1e6 * statistics.median(timing() for _ in range(3))
