"""Compiles the kernels of many problems on all cores."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from chanwise import _core

_Result = TypeVar("_Result")

_BATCH = 1024  # a pool holds all the problems that it is given


def side_by_side(
    compile: Callable[[_core.Problem], _Result], problems: Sequence[_core.Problem]
) -> Generator[_Result, None, None]:
    """The results, in the problems' order."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for start in range(0, len(problems), _BATCH):
            yield from pool.map(compile, problems[start : start + _BATCH])
    finally:
        pool.shutdown(cancel_futures=True)
