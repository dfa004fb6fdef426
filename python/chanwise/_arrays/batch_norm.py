"""Batch norm and its gradients, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any

from chanwise import _core
from chanwise._arrays.call import Array, Call, Result, check_gradient
from chanwise._options.activations import Activation
from chanwise._options.batch_norm import apply_fields, by_prefix, prefixed, statistics_fields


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
    branch: Sequence[Any] | None = None,
    return_mean: bool = False,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, ...]:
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
        branch: The first eight arguments of a second norm, whose result is added like the residual.
        return_mean: Whether to also return the output's mean over the pixels.
        out: A tuple of arrays to write the results to. They must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        The output, shaped and laid out as `x`, and the moments that `batch_norm_grad` takes. Those are (4, C): the
        means, the inverse standard deviations, and the scales and shifts that make the norm x * scale + shift. Then
        come the moments of the branch, if there is one, and the (N, C) mean, if it is asked for.
    """
    call, fields = Call("x", x), apply_fields(activation) | {"mean": bool(return_mean)}
    operands, results = {"residual": call.read_optional("residual", residual)}, [Result("output", call.channels_last)]
    main = x, running_mean, running_var, weight, bias, training, momentum, eps
    for prefix, norm in by_prefix(main, branch).items():
        fields |= prefixed(prefix, statistics_fields(*norm[1:3], *norm[5:]))
        operands[f"{prefix}input"] = call.read(f"{prefix}x", norm[0])
        operands |= borrow_vectors(call, prefix, norm[1:5], norm[5])
        results.append(Result(f"{prefix}moments"))
    return tuple(call.run(fields, operands, results + [Result("mean")] * bool(return_mean), out, algorithm))


def borrow_vectors(call: Call, prefix: str, vectors: Sequence[Any], training: bool) -> dict[str, _core.Array | None]:
    """A norm's running mean and variance, which training writes, and its weight and bias."""
    operands = {}
    for name, array in zip(("running_mean", "running_var", "weight", "bias"), vectors, strict=True):
        is_written = training and name.startswith("running") and array is not None
        operands[prefix + name] = (call.write if is_written else call.read_optional)(prefix + name, array)
    return operands


def batch_norm_grad(
    dy: Array,
    x: Array,
    moments: Array,
    training: bool = False,
    *,
    activation: Activation = "identity",
    residual: Array | None = None,
    branch: Sequence[Any] | None = None,
    dmean: Array | None = None,
    out: Sequence[Array | None] | None = None,
    algorithm: str | None = None,
) -> tuple[Any, ...]:
    """The gradients of `batch_norm`, given that of its output, `dy`, and the moments that it returned.

    `branch` is `(x, moments, training)` of the second norm, and `dmean` the gradient of the output's mean.

    Returns:
        The gradients of `x`, of the weight and the bias in the dtype of the moments, and of `residual` or else None.
        Those of the branch's input, weight and bias follow.
    """
    call, fields = Call("x", x), apply_fields(activation) | {"pass": "backward", "grad_residual": residual is not None}
    output = call.read("dy", dy)
    check_gradient(output, call.first.view.shape)
    operands = {"output": output, "residual": call.read_optional("residual", residual)}
    operands["mean"] = call.read_optional("dmean", dmean)
    results: list[Result | None] = []
    scratch = {}  # keeps the memory
    for prefix, (image, table, trains) in by_prefix((x, moments, training), branch).items():
        fields |= prefixed(prefix, {"frozen": not trains, "grad_weight": True, "grad_bias": True})
        operands[f"{prefix}input"] = call.read(f"{prefix}x", image)
        operands[f"{prefix}moments"] = read = call.read(f"{prefix}moments", table)
        if trains:
            name = f"{prefix}correction"
            scratch[name], operands[name] = call.result(name, None, (2, *read.view.shape[1:]), read.view.dtype)
        results.append(Result(f"{prefix}grad_input", call.channels_last))
        results += [Result(f"{prefix}grad_weight"), Result(f"{prefix}grad_bias")]
    results.insert(3, None if residual is None else Result("grad_residual", call.channels_last))
    return tuple(call.run(fields, operands, results, out, algorithm))
