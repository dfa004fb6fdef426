"""The check of an option that takes one of a few names."""

from collections.abc import Sequence


def check_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Returns the value."""
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, but is {value!r}")
    return value
