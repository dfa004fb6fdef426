"""The gates and their gradients, on the arrays of any library."""

from chanwise._arrays.call import Array, Call, Result, check_gradient
from chanwise._options.activations import Activation
from chanwise._options.gate import gate_fields, glu_fields


def gate(
    a: Array,
    b: Array,
    activation: Activation = "identity",
    *,
    residual: Array | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """`activation(a) * b + residual`. On each axis `a` has the size of `b`, or 1.

    If the arrays have several dtypes, the result is float32, unless `out` has another.
    """
    call = Call("b", b)
    operands = {"input": call.first, "gate": call.read("a", a), "residual": call.read_optional("residual", residual)}
    fields = gate_fields(activation) | {"output.dtype": call.dtype_name_of("out", out)}
    y: Array = call.run(fields, operands, [Result("output", call.channels_last)], out, algorithm)[0]
    return y


def gate_grad(
    dy: Array,
    a: Array,
    b: Array,
    activation: Activation = "identity",
    *,
    out: tuple[Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """The gradients of `gate` for `a` and `b`, given the gradient `dy` of its result, which is the residual's too."""
    call = Call("b", b)
    operands = {"input": call.first, "gate": call.read("a", a), "output": call.read("dy", dy)}
    check_gradient(operands["output"], call.first.view.shape)
    results = [Result("grad_gate", operands["gate"].view.has_channels_last), Result("grad_input", call.channels_last)]
    da, db = call.run(gate_fields(activation) | {"pass": "backward"}, operands, results, out, algorithm)
    return da, db


def glu(
    x: Array,
    activation: Activation = "sigmoid",
    gate_first: bool = False,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The first half of the channels of `x`, of shape (N, 2 * C, ...), times the activation of the second.

    With `gate_first`, the first half is the one that is activated.
    """
    call = Call("x", x)
    results = [Result("output", call.channels_last)]
    y: Array = call.run(glu_fields(activation, gate_first), {"input": call.first}, results, out, algorithm)[0]
    return y


def glu_grad(
    dy: Array,
    x: Array,
    activation: Activation = "sigmoid",
    gate_first: bool = False,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `glu` for `x`, given the gradient `dy` of its result."""
    call = Call("x", x)
    fields = glu_fields(activation, gate_first) | {"pass": "backward"}
    operands = {"input": call.first, "output": call.read("dy", dy)}
    dx: Array = call.run(fields, operands, [Result("grad_input", call.channels_last)], out, algorithm)[0]
    return dx
