"""Lists of problems, in files and in memory."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from chanwise import _core


class ProblemList(Sequence[_core.Problem]):
    """Keeps only the lines, and parses one when it is asked for, since a problem takes kilobytes."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = list(lines)

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: Any) -> Any:
        return ProblemList(self.lines[index]) if isinstance(index, slice) else _core.parse_problem(self.lines[index])


def read_list(path: str | os.PathLike[str]) -> str:
    # A comment or another program's part of a log may be in any encoding.
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(_core.text_limit + 1)  # enough for the parser to refuse it
    if "\0" in text:
        raise ValueError(f"{path}: it is not UTF-8 text, as it has NUL bytes. Save it as UTF-8, without them")
    return text
