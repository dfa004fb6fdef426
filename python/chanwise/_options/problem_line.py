"""A problem as the fields of its line, which is how code for every operator makes, reads and varies one."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from chanwise import _core

# The operator's name is under the key "".
Fields: TypeAlias = dict[str, Any]


@functools.cache
def roles_of(operator: str) -> dict[str, tuple[int, bool, bool]]:
    """In order, each operand's slot, and whether it has a batch axis and a channel axis."""
    return dict(sorted(_core.roles(operator).items(), key=lambda entry: entry[1]))


def fields_of(problem: _core.Problem) -> dict[str, str]:
    return {key: value for key, _, value in (field.rpartition("=") for field in _core.problem_line(problem).split())}


def line_of(fields: Mapping[str, object]) -> str:
    """A tuple or list gives one value per axis, and True yes. Fields that are None, False or () are left out.

    Only numbers, and names that have been checked, may go into a line.
    """
    present = [
        (key, value) for key, value in fields.items() if value is not None and value is not False and value != ()
    ]
    return " ".join([f"{key}={_text(key, value)}" if key else str(value) for key, value in present])


def _text(key: str, value: object) -> str:
    if isinstance(value, tuple | list):
        return ("," if key.endswith(".strides") else "x").join(map(str, value))
    return "yes" if value is True else str(value)


def pass_of(problem: _core.Problem) -> str:
    return fields_of(problem).get("pass", "forward")


def views_of(problem: _core.Problem) -> dict[str, _core.View]:
    return {name: view for name, view, _ in _core.operands(problem).values()}


def output_shape(fields: Fields, **views: _core.View | None) -> tuple[int, ...]:
    """Raises if the call is invalid."""
    return views_of(_core.make_problem(line_of(fields), views))["output"].shape


def padding_field(before: Sequence[int], after: Sequence[int]) -> tuple[str, ...]:
    return tuple(f"{front}:{back}" for front, back in zip(before, after, strict=True))


def axis_values(fields: Fields, key: str, rank: int) -> list[int]:
    """The value of a field such as stride for each axis."""
    values = [int(value) for value in fields.get(key, "0" if key.endswith("padding") else "1").split("x")]
    return values * rank if len(values) == 1 else values


def padding_pairs(fields: Fields, rank: int) -> list[tuple[int, int]]:
    ends = [
        (int(pair[0]), int(pair[-1])) for pair in (item.split(":") for item in fields.get("padding", "0").split("x"))
    ]
    return ends * rank if len(ends) == 1 else ends
