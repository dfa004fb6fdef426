"""Measuring which schedules are fastest on this machine's GPU."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from chanwise import _core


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
            parsed = _core.parse_problems(text)
        except ValueError as error:
            raise ValueError(f"{problems}: {error}") from None
    else:
        parsed = _core.parse_problems(problems if isinstance(problems, str) else "\n".join(problems))
    count_gpus()
    return [tune_one(problem, gpu or 0) for problem in parsed]


def count_gpus() -> int:
    if (count := _core.gpu_count()) == 0:
        raise RuntimeError("tuning needs a GPU, and none was found")
    return count


def read_list(path: str | os.PathLike[str]) -> str:
    # A comment or another program's part of a log may be in any encoding.
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(_core.text_limit + 1)  # enough for the parser to refuse it
    if "\0" in text:
        raise ValueError(f"{path}: it is not UTF-8 text")
    return text


def tune_one(problem: "_core.Problem", gpu: int) -> Tuned:
    return Tuned(_core.problem_line(problem), *_core.tune(problem, gpu))
