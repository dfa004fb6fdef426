"""A problem as the words of its line, which is how code for every operator reads, varies and writes one."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from chanwise import _core

# The operator's name is under the key "".
Words: TypeAlias = dict[str, Any]


def words_of(problem: "_core.Problem") -> dict[str, str]:
    return {key: value for key, _, value in (word.rpartition("=") for word in _core.problem_line(problem).split())}


def line_of(words: Mapping[str, object]) -> str:
    """A tuple or list gives one value per axis, and True yes. Words that are None or False are left out.

    Only numbers, and names that have been checked, may go into a line.
    """
    present = ((key, value) for key, value in words.items() if value is not None and value is not False)
    return " ".join(f"{key}={_text(key, value)}" if key else str(value) for key, value in present)


def _text(key: str, value: object) -> str:
    if isinstance(value, tuple | list):
        return ("," if key.endswith(".strides") else "x").join(map(str, value))
    return "yes" if value is True else str(value)


def pass_of(problem: "_core.Problem") -> str:
    return words_of(problem).get("pass", "forward")
