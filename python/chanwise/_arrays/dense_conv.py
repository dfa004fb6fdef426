"""Local-share convolution and the fused weight gradient, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any

from chanwise import _core
from chanwise._arrays.call import Array, Call, Regrouped, Result, check_gradient
from chanwise._options.choices import check_choice
from chanwise._options.dense_conv import blend_of, conv_steps, fused_weight_shape
from chanwise._options.depthwise import MODES, Mode
from chanwise._options.geometry import Padding, PerAxis, integers
from chanwise._options.problem_line import Fields, output_shape

_CHANNELS_LAST = ((0,), (2,), (3,), (1,))


def local_share(
    x: Array,
    w: Array,
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    mode: Mode = "correlation",
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """A convolution whose output is cut into SH x SW equal tiles, each with a filter of its own.

    Args:
        x: The input, of shape (N, C, H, W), with any strides. Channels last in memory is the fastest.
        w: The filters, of shape (SH, SW, C, KH, KW, O) or, for G groups of channels, (G, SH, SW, C/G, KH, KW, O/G).
        stride: An integer or a (height, width) pair.
        padding: The zeros around the image: an integer, or for each axis an integer or a (before, after) pair.
        mode: "convolution" mirrors the filters.
        out: An array to write the result to. It must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, O, OH, OW) in the layout of `x`.
    """
    call, fields = Call("x", x), local_share_fields(stride, padding, mode)
    operands = {"input": call.first, "weight": call.read("w", w)}
    (y,) = call.run(fields, operands, [Result("output", call.channels_last)], out, algorithm)
    return y  # type: ignore[no-any-return]


def local_share_grad_input(
    dy: Array,
    w: Array,
    input_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    mode: Mode = "correlation",
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `local_share` for an `x` of shape `input_shape`, given the gradient `dy` of its result."""
    call, fields, shape = (
        Call("dy", dy),
        local_share_fields(stride, padding, mode),
        integers("input_shape", input_shape),
    )
    weight = call.read("w", w)
    check_gradient(
        call.first, output_shape(fields, input=_core.View.dense(weight.view.dtype, shape), weight=weight.view)
    )
    operands, result = {"weight": weight, "output": call.first}, Result("input", call.channels_last, shape)
    (dx,) = call.run(fields | {"pass": "grad_input"}, operands, [result], out, algorithm)
    return dx  # type: ignore[no-any-return]


def local_share_grad_weight(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    stride: PerAxis = 1,
    padding: Padding = 0,
    *,
    mode: Mode = "correlation",
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `local_share` for a `w` of shape `weight_shape`, given the gradient `dy` of its result."""
    call, fields, shape = (
        Call("x", x),
        local_share_fields(stride, padding, mode),
        integers("weight_shape", weight_shape),
    )
    input, output = call.first.view, call.read("dy", dy)
    check_gradient(output, output_shape(fields, input=input, weight=_core.View.dense(input.dtype, shape)))
    operands, result = {"input": call.first, "output": output}, Result("weight", shape=shape)
    (dw,) = call.run(fields | {"pass": "grad_weight"}, operands, [result], out, algorithm)
    return dw  # type: ignore[no-any-return]


def local_share_fields(stride: PerAxis, padding: Padding, mode: str) -> Fields:
    return {"": "local_share", **conv_steps(stride, padding).fields(), "mode": check_choice("mode", mode, MODES)}


def fused_wgrad(
    x: Array,
    dy: Array,
    scale: Array,
    bias: Array,
    kernel: PerAxis,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    dw0: Array | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The weight gradient of an ordinary convolution of relu(scale * x + bias), which is never stored.

    Args:
        x: The input, of shape (N, H, W, C).
        dy: The gradient of the convolution's result, of shape (N, OH, OW, K).
        scale: Of shape (C,), and of the dtype of `x` or, if that has 16 bits, float32.
        bias: Like `scale`.
        kernel: The filter's size. It, `stride` and `dilation` are each an integer or a (height, width) pair.
        padding: As in `local_share`. It is zero after the ReLU.
        alpha: The result is alpha * gradient + beta * dw0.
        beta: If it is 0, `dw0` is not read.
        dw0: Of the result's shape. It may be `out` itself.
        out: An array to write the result to. With 16-bit inputs it may be float32, as may `dw0`.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (K, KH, KW, C), with the dtype of `dw0` or else of `x`.
    """
    call, steps, blend = Call("x", x), conv_steps(stride, padding, dilation), blend_of(alpha, beta, dw0)
    source, output = call.first, call.read("dy", dy)
    operands: dict[str, Any] = {"scale": call.read("scale", scale), "bias": call.read("bias", bias)}
    shape = fused_weight_shape(source.view.shape, output.view.shape, kernel, steps)
    previous = None if dw0 is out else call.read_optional("dw0", dw0)
    if previous is not None and previous.view.shape != shape:
        raise ValueError(f"dw0 must have the result's shape, {shape}, but has {previous.view.shape}")
    for name, array in (("input", source), ("output", output), ("previous", previous)):
        operands[name] = array and Regrouped.of(array, _CHANNELS_LAST, shape)
    fields = {"": "fused_wgrad", "filter": shape[1:3], **steps.fields(), "alpha": blend[0], "beta": blend[1]}
    fields["weight.dtype"] = previous and previous.view.dtype.name
    (dw,) = call.run(fields, operands, [Result("weight", groups=_CHANNELS_LAST)], out, algorithm)
    return dw  # type: ignore[no-any-return]
