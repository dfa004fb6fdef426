"""Batch norm and its gradients, on the arrays of any library."""

from collections.abc import Sequence

from chanwise._arrays.call import Array, Call, Result, check_gradient
from chanwise._options.activations import Activation
from chanwise._options.batch_norm import apply_fields, statistics_fields


def batch_norm(
    x: Array,
    running_mean: Array | None,
    running_var: Array | None,
    weight: Array | None = None,
    bias: Array | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: Activation = "identity",
    residual: Array | None = None,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """activation((x - mean) / sqrt(variance + eps) * weight + bias + residual), with the statistics of each channel.

    Args:
        x: (N, C), with up to three more axes.
        running_mean: (C,), like the next three. They all have the dtype of `x`, or all float32 if that has 16 bits.
        running_var: In training the two may be None, and otherwise move towards the batch's, in place.
        weight: None means ones.
        bias: None means zeros.
        training: Whether to use the batch's statistics, rather than the running ones.
        momentum: How far those move.
        eps: What is added to the variance.
        activation: Any that `depthwise_conv` takes, such as "relu".
        residual: Of the shape and dtype of `x`.
        out: A pair of arrays to write the results to. They must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        The output, shaped and laid out as `x`, and the moments that `batch_norm_grad` takes. Those are (4, C): the
        means, the inverse standard deviations, and the scales and shifts that make the norm x * scale + shift.
    """
    fields = statistics_fields(running_mean, running_var, training, momentum, eps) | apply_fields(activation)
    call = Call("x", x)
    read = {"weight": weight, "bias": bias, "residual": residual}
    operands = {"input": call.first} | {name: call.read_optional(name, array) for name, array in read.items()}
    for name, array in (("running_mean", running_mean), ("running_var", running_var)):
        operands[name] = call.write(name, array) if training and array is not None else call.read_optional(name, array)
    y, moments = call.run(fields, operands, [Result("output", call.channels_last), Result("moments")], out, algorithm)
    return y, moments


def batch_norm_grad(
    dy: Array,
    x: Array,
    moments: Array,
    training: bool = False,
    *,
    activation: Activation = "identity",
    residual: Array | None = None,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array, Array, Array | None]:
    """The gradients of `batch_norm`, given that of its output, `dy`, and the moments that it returned.

    Returns:
        The gradients of `x`, of the weight and the bias in the dtype of the moments, and of `residual` or else None.
    """
    call = Call("x", x)
    output, table = call.read("dy", dy), call.read("moments", moments)
    check_gradient(output, call.first.view.shape)
    operands = {"input": call.first, "output": output, "moments": table}
    if residual is not None:
        operands["residual"] = call.read("residual", residual)
    if training:  # `_scratch` keeps the memory
        _scratch, operands["correction"] = call.result("correction", None, (2, *table.view.shape[1:]), table.view.dtype)
    fields = apply_fields(activation) | {"pass": "backward", "frozen": not training}
    fields |= {"grad_weight": True, "grad_bias": True, "grad_residual": residual is not None}
    results: list[Result | None] = [
        Result("grad_input", call.channels_last),
        Result("grad_weight"),
        Result("grad_bias"),
    ]
    results.append(None if residual is None else Result("grad_residual", call.channels_last))
    dx, dweight, dbias, dresidual = call.run(fields, operands, results, out, algorithm)
    return dx, dweight, dbias, dresidual
