"""Writing problem lines. Only numbers, and names that have been checked, may go into one."""

from collections.abc import Mapping, Sequence


def line_of(operator: str, words: Mapping[str, object]) -> str:
    """A tuple gives one value per axis, and a bool yes or no. Words that are None or False are left out."""
    present = ((key, value) for key, value in words.items() if value is not None and value is not False)
    return " ".join([operator, *(f"{key}={_text(key, value)}" for key, value in present)])


def channels_first(shape: Sequence[int]) -> tuple[int, ...]:
    """The order in which a line gives the sizes of an array that has its channels last."""
    return (shape[0], shape[-1], *shape[1:-1])


def _text(key: str, value: object) -> str:
    if isinstance(value, tuple):
        return ("," if key.endswith(".strides") else "x").join(map(str, value))
    return "yes" if value is True else str(value)
