"""The options of a depthwise block, as the fields of its problems."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.batch_norm import prefixed, statistics_fields
from chanwise._options.choices import check_choice
from chanwise._options.depthwise import form_of
from chanwise._options.geometry import Padding, PerAxis
from chanwise._options.problem_line import Fields

SIDES = "before", "after"
Gate: TypeAlias = Literal["first", "second"]  # the half of the channels that is activated
_GATES = get_args(Gate)
# On each axis. The kernel that gives all gradients of a gated plane holds the filter and its gradient in registers.
MOST_TAPS_BEFORE_GATE = 3


class Norm(NamedTuple):
    """The arguments of a batch norm after its input."""

    running_mean: Any
    running_var: Any
    weight: Any
    bias: Any
    training: bool
    momentum: float
    eps: float


def check_norm(side: str, norm: Any) -> None:
    if norm is not None and (not isinstance(norm, tuple | list) or len(norm) != len(Norm._fields)):
        raise TypeError(f"{side} must be None or a tuple ({', '.join(Norm._fields)})")


def norms_of(before: Sequence[Any] | None, after: Sequence[Any] | None) -> dict[str, Norm]:
    """Those that are present, by their side."""
    given = dict(zip(SIDES, (before, after), strict=True))
    for side, norm in given.items():
        check_norm(side, norm)
    return {side: Norm(*norm) for side, norm in given.items() if norm is not None}


def check_gates(gate_before: Gate | None, before: Any, gate: Gate | None, after: Any) -> None:
    for name, half, side, norm in (("gate_before", gate_before, "before", before), ("gate", gate, "after", after)):
        if half is not None:
            check_choice(name, half, _GATES)
            if norm is not None:
                raise ValueError(f"a gate takes the place of a norm, so {side} must be None with {name}")


def gate_fields(key: str, activation: Activation, gate_first: bool) -> Fields:
    return {key: activation, f"{key}_first": gate_first}


def block_fields(
    norms: dict[str, Norm],
    activations: Sequence[Activation],
    gates: Sequence[Gate | None],
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
) -> Fields:
    check_gates(gates[0], norms.get("before"), gates[1], norms.get("after"))
    form = form_of(stride, padding, dilation, "correlation", "zeros", False, 0)
    fields: Fields = {"": "depthwise_block"} | {key: form[key] for key in ("stride", "dilation", "padding")}
    for side, suffix, activation, gate in zip(SIDES, ("_before", ""), activations, gates, strict=True):
        check_choice(name := f"activation{suffix}", activation, ACTIVATIONS)
        if (norm := norms.get(side)) is not None:
            own = statistics_fields(*norm[:2], norm.training, norm.momentum, norm.eps)
            fields |= {side: activation} | prefixed(f"{side}_", own)
        elif gate is not None:
            fields |= gate_fields(f"gate{suffix}", activation, gate == "first")
        elif activation != "identity":
            raise ValueError(f"{name} needs a norm {side} the convolution")
    return fields
