"""A depthwise convolution between two batch norms or gates, and its gradients, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any

from chanwise._arrays.batch_norm import borrow_vectors
from chanwise._arrays.call import Array, Call, Result
from chanwise._options.activations import Activation
from chanwise._options.depthwise_block import SIDES, Gate, block_fields, norms_of
from chanwise._options.geometry import Padding, PerAxis


def depthwise_block(
    x: Array,
    w: Array,
    bias: Array | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    gate_before: Gate | None = None,
    after: Sequence[Any] | None = None,
    activation: Activation = "identity",
    gate: Gate | None = None,
    algorithm: str | None = None,
) -> tuple[Array, tuple[Array | None, ...]]:
    """activation(batch_norm(depthwise_conv(activation_before(batch_norm(x, *before)), w, bias), *after)).

    Args:
        x: The input, of shape (N, C, *size), with any strides.
        w: The filters, of shape (C, 1, *taps).
        bias: None, or one value per channel.
        stride: As in `depthwise_conv`, like the next two.
        padding: It is zero after the first norm.
        dilation: One integer for all axes, or one per axis.
        before: None, or the seven arguments of `batch_norm` after its input. In training its running statistics move.
        activation_before: That of the first norm, or of the gate in its place.
        gate_before: In place of `before`, "first" or "second": that half of the channels of `x` is activated, and
            multiplies the other. `w` then has a filter for each two channels.
        after: The same for the second norm.
        activation: That of the second norm, or of the gate.
        gate: The same in place of `after`, for the halves of the convolution's output.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        The output, and what `depthwise_block_grad` needs: the convolution's output, or with a gate `bias` itself, and
        each norm's moments. Each may be None.
    """
    norms = norms_of(before, after)
    fields = block_fields(norms, (activation_before, activation), (gate_before, gate), stride, padding, dilation)
    call = Call("x", x)
    operands = {"input": call.first, "weight": call.read("w", w), "bias": call.read_optional("bias", bias)}
    for side, norm in norms.items():
        operands |= borrow_vectors(call, f"{side}_", norm[:4], norm.training)
    results = [Result("output", call.channels_last), Result("convolved", call.channels_last) if after else None]
    results += [Result(f"{side}_moments") if side in norms else None for side in SIDES]
    y, *saved = call.run(fields | {"convolved": "after" in norms}, operands, results, None, algorithm)
    if gate is not None:
        saved[0] = bias
    return y, tuple(saved)


def depthwise_block_grad(
    dy: Array,
    x: Array,
    w: Array,
    saved: Sequence[Array | None],
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    gate_before: Gate | None = None,
    after: Sequence[Any] | None = None,
    activation: Activation = "identity",
    gate: Gate | None = None,
    algorithm: str | None = None,
) -> tuple[Array | None, ...]:
    """The gradients of `depthwise_block`, given that of its output, what it saved, and the options that it had.

    Returns:
        The gradients of `x`, `w` and the bias. Then those of the weight and the bias of each norm, in the dtype of its
        moments, or None twice.
    """
    norms = norms_of(before, after)
    fields = block_fields(norms, (activation_before, activation), (gate_before, gate), stride, padding, dilation)
    present = [one is not None for one in saved] if isinstance(saved, tuple | list) else []
    if present[1:] != [bool(before), bool(after)] or (gate is None and present[0] != bool(after)):
        raise ValueError("saved must be what depthwise_block returned for the same norms")
    call = Call("x", x)
    operands: Any = {"input": call.first, "weight": call.read("w", w), "output": call.read("dy", dy)}
    for name, array in zip(
        ("gate_bias" if gate else "convolved", "before_moments", "after_moments"), saved, strict=True
    ):
        operands[name] = call.read_optional(name, array)
    parameters = [f"{side}_{vector}" if side in norms else None for side in SIDES for vector in ("weight", "bias")]
    fields |= {"pass": "backward", "bias": True} | {name: True for name in parameters if name}
    results: list[Result | None] = [Result("grad_input", call.channels_last), Result("grad_weight"), Result("bias")]
    results += [Result(name) if name else None for name in parameters]
    return tuple(call.run(fields, operands, results, None, algorithm))
