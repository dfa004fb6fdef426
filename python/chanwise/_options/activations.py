"""The activations, as the extension's table describes them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from chanwise import _core

Activation: TypeAlias = str
Function: TypeAlias = Callable[[Any], Any]


class _Row(NamedTuple):
    takes_int8: bool
    bounds: tuple[float, float] | None
    formulas: list[str | None]


_ROWS = {name: _Row(int8, bounds, formulas) for name, (int8, bounds, *formulas) in _core.activations().items()}

ACTIVATIONS = tuple(_ROWS)
INT8_ACTIVATIONS = tuple(name for name, row in _ROWS.items() if row.takes_int8)
# The least and the greatest result of those that only keep a value within bounds.
CLAMPS = {name: row.bounds for name, row in _ROWS.items() if row.bounds}


class Curve(NamedTuple):
    """An activation and its first two derivatives in a framework's own operations, which it can differentiate."""

    value: Function
    slope: Function
    curvature: Function
    slope_from_value: Function | None


def curves_in(**operations: Callable[..., Any]) -> dict[Activation, Curve]:
    """Each activation's, given the framework's `where`, `full_like`, `sigmoid`, `exp` and `erfc`."""

    def function_of(formula: str | None) -> Any:
        return formula and eval(f"lambda v: {formula}", {"__name__": __name__, **operations})

    return {name: Curve(*map(function_of, row.formulas)) for name, row in _ROWS.items()}
