"""The options of a batch norm, as the fields of its problems."""

from collections.abc import Sequence
from typing import Any

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.geometry import real
from chanwise._options.problem_line import Fields


def by_prefix(main: Sequence[Any], branch: Sequence[Any] | None) -> dict[str, Sequence[Any]]:
    """The arguments of each norm, by the prefix of its operands and fields."""
    if branch is None:
        return {"": main}
    if not isinstance(branch, tuple | list) or len(branch) != len(main):
        raise TypeError(f"branch must be a tuple of {len(main)} arguments, like those of the first norm")
    return {"": main, "branch_": branch}


def prefixed(prefix: str, named: dict[str, Any]) -> dict[str, Any]:
    """Without the operator's name."""
    return {prefix + name: value for name, value in named.items() if name}


def statistics_fields(running_mean: object, running_var: object, training: bool, momentum: float, eps: float) -> Fields:
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError("running_mean and running_var must both be given or, in training, both be None")
    return {"": "norm", "frozen": not training, "momentum": real("momentum", momentum), "epsilon": real("eps", eps)}


def apply_fields(activation: Activation) -> Fields:
    return {"": "norm", "activation": check_choice("activation", activation, ACTIVATIONS)}
