"""Measuring which schedules are fastest on this machine's GPU."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from chanwise import _core
from chanwise._problem_list import ProblemList, read_list


class Tuned(NamedTuple):
    problem: str
    algorithm: str
    schedule: str
    time_us: float
    untuned_us: float  # of the schedule with the lowest estimate


def tune(problems: str | Iterable[str] | os.PathLike[str] | None = None, *, gpu: int | None = None) -> list[Tuned]:
    """Times the most promising schedules of each problem, and saves the winners for this process and later ones.

    Args:
        problems: Problem lines, or the `Path` of a file of them. None means those that this process has run on a GPU.
        gpu: The index of the GPU. None means the first, or for the problems that have run, the GPUs that ran them.
    """
    if problems is None:
        gpus = range(count_gpus()) if gpu is None else [gpu]
        return [tune_one(problem, index) for index in gpus for problem in _core.used_problems(index)]
    if isinstance(problems, os.PathLike):
        text = read_list(problems)
        try:
            lines = _core.problem_lines(text)
        except ValueError as error:
            raise ValueError(f"{problems}: {error}") from None
    else:
        lines = _core.problem_lines(problems if isinstance(problems, str) else "\n".join(problems))
    count_gpus()
    return [tune_one(problem, gpu or 0) for problem in ProblemList(lines)]


def count_gpus() -> int:
    if (count := _core.gpu_count()) == 0:
        raise RuntimeError("tuning needs a GPU, and none was found")
    return count


def tune_one(problem: _core.Problem, gpu: int) -> Tuned:
    return Tuned(_core.problem_line(problem), *_core.tune(problem, gpu))
