"""To decide how a call should run takes longer than a small layer runs. So it is done once for each kind of call."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_compiling

from chanwise import _core

_Answer = TypeVar("_Answer")

_MOST_ANSWERS = 512  # of one function


def remembered(decide: Callable[..., _Answer]) -> Callable[..., _Answer]:
    """`decide` may go by autocast, chanwise's options and its own arguments, but not by a tensor's memory or autograd.

    It runs every time for an unusual argument, such as a subclass, and under a tracer, transform or dispatch mode.
    """
    answers: dict[bytes, _Answer] = {}

    def answer(*arguments: Any) -> _Answer:
        if is_compiling() or (signature := _core.torch_signature(arguments)) is None:
            return decide(*arguments)
        try:
            return answers[signature]
        except KeyError:
            if len(answers) >= _MOST_ANSWERS:
                answers.clear()
        found = answers[signature] = decide(*arguments)
        return found

    return answer
