"""A problem as the words of its line, which is how code for every operator reads and varies one."""

from typing import TypeAlias

from chanwise import _core

# The operator's name is under the key "".
Words: TypeAlias = dict[str, str]


def words_of(problem: "_core.Problem") -> Words:
    return {key: value for key, _, value in (word.rpartition("=") for word in _core.problem_line(problem).split())}


def line_of(words: Words) -> str:
    return " ".join(f"{key}={value}" if key else value for key, value in words.items())


def pass_of(problem: "_core.Problem") -> str:
    return words_of(problem).get("pass", "forward")
