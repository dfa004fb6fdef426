"""Prepares jobs side by side, each in a process of its own, and times them one at a time on a quiet machine."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from _tables.results import Result

# Forking imports PyTorch once for all jobs.
PROCESSES = multiprocessing.get_context("fork")

ROUND_SECONDS = 25.0  # how long a job that is ready may wait for others, so that they share one pause
LAST_SECONDS = 30.0  # this close to the deadline it does not wait at all
DRAIN_SECONDS = 0.7  # for the kernels that a paused job has queued
ATTEMPTS = 2  # a job may have run out of GPU memory beside the others


class Job(NamedTuple):
    name: str
    # Compiles and warms up. What it returns does the timing while it is iterated.
    prepare: Callable[[], Iterable[Result]]
    cost: float = 0  # roughly the seconds that this takes. The longest start first


class _Worker:
    def __init__(self, job: Job, attempt: int) -> None:
        self.job, self.attempt = job, attempt
        self.pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=self._work, args=(theirs,))
        self._process.start()
        os.setpgid(self._process.pid, 0)  # so that signals reach its compilers too
        theirs.close()

    def _work(self, pipe: Connection) -> None:
        self.pipe.close()
        timing = self.job.prepare()
        pipe.send("ready")
        pipe.recv()
        for result in timing:
            pipe.send(result)
        pipe.send("done")
        pipe.recv()  # ending would disturb the next job's timing

    def receive(self, deadline: float) -> Result | str:
        """A result, or "ready", "done", "failed" or "late"."""
        try:
            return self.pipe.recv() if _wait([self], deadline) else "late"
        except EOFError:
            return "failed"

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def _wait(workers: Sequence[_Worker], until: float) -> list[_Worker]:
    """Those that have something to say by then."""
    pipes = wait([worker.pipe for worker in workers], min(max(until - time.monotonic(), 0), 86400))
    return [worker for worker in workers if worker.pipe in pipes]


def run(jobs: Sequence[Job], save: Callable[[Result], None], at_once: int, seconds: float) -> list[Job]:
    """Returns the jobs that failed, or had not finished after so many seconds."""
    start = time.monotonic()
    deadline = start + seconds
    queue = deque((job, 1) for job in sorted(jobs, key=lambda job: -job.cost))
    preparing: list[_Worker] = []
    ready: list[_Worker] = []
    finished: set[str] = set()

    def note(worker: _Worker, state: str) -> None:
        print(f"{time.monotonic() - start:6.1f} s  {state:6} {worker.job.name}", file=sys.stderr, flush=True)
        if state == "done":
            finished.add(worker.job.name)
        elif state == "failed" and worker.attempt < ATTEMPTS:
            queue.append((worker.job, worker.attempt + 1))

    def prepare_until(end: float) -> None:
        while (queue or preparing) and len(ready) < at_once and time.monotonic() < (end if ready else deadline):
            while queue and len(preparing) < at_once:
                preparing.append(_Worker(*queue.popleft()))
            for worker in _wait(preparing, end if ready else deadline):
                note(worker, state := worker.receive(deadline))
                preparing.remove(worker)
                if state == "ready":
                    ready.append(worker)
                else:
                    worker.signal(signal.SIGKILL)

    def time_those_ready() -> None:
        for worker in preparing:
            worker.signal(signal.SIGSTOP)
        time.sleep(DRAIN_SECONDS if preparing else 0)
        for worker in ready:
            if time.monotonic() >= deadline:
                return
            with contextlib.suppress(BrokenPipeError):
                worker.pipe.send("go")
            while isinstance(message := worker.receive(deadline), Result):
                save(message)
            note(worker, message)
        while ready:
            ready.pop().signal(signal.SIGKILL)
        for worker in preparing:
            worker.signal(signal.SIGCONT)

    try:
        while (queue or preparing) and time.monotonic() < deadline:
            prepare_until(min(time.monotonic() + ROUND_SECONDS, deadline - LAST_SECONDS))
            time_those_ready()
    finally:
        for worker in (*preparing, *ready):
            worker.signal(signal.SIGKILL)
    return [job for job in jobs if job.name not in finished]
