"""From the options of the gates to the fields of their problems."""

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.problem_line import Fields


def gate_fields(activation: Activation) -> Fields:
    return {"": "gate", "activation": check_choice("activation", activation, ACTIVATIONS)}


def glu_fields(activation: Activation, gate_first: bool) -> Fields:
    return gate_fields(activation) | {"": "glu", "gate_first": bool(gate_first)}
