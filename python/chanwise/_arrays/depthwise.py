"""Depthwise convolution and its gradients, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from chanwise import _core
from chanwise._arrays.call import Array, Call, Result, check_gradient
from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.depthwise import Mode, PaddingMode, form_of, labels_of, refuse_int8, scales_of
from chanwise._options.geometry import Padding, PerAxis, integers
from chanwise._options.problem_line import output_shape


def depthwise_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    regions: tuple[Array, Array] | None = None,
    residual: Array | None = None,
    activation: Activation = "identity",
    alpha: float = 1.0,
    beta: float = 1.0,
    gamma: float = 1.0,
    derivative: bool = False,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Filters each channel of `x` with its own M filters, over one to three spatial axes.

    The result is activation(alpha * filtered + beta * bias + gamma * residual), rounded once.

    Args:
        x: The input, of shape (N, C, *size), with any strides.
        w: The filters, of shape (C*M, 1, *taps).
        bias: None, one value per output channel, or an array of the result's shape.
        stride: One integer for all axes, or one per axis.
        padding: A count for both ends of each axis; or per axis an integer or a (before, after) pair; or "valid" for
            none; or "same" for an output of size ceil(size / stride), with an odd leftover at the end.
        dilation: One integer for all axes, or one per axis.
        mode: "correlation", as in deep learning, or "convolution", which mirrors the filter.
        padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".
        transposed: Whether to scatter each input over the output instead. The padding then crops the output.
        output_padding: What a transposed convolution adds to the end of each output axis.
        regions: None, or labels of shapes (N, *size) and (N, *output size), both int32 or both uint8. A tap then counts
            only where its input has the label of its output. It needs two spatial axes and stride 1.
        residual: None, or an array of the result's shape.
        activation: A name such as "relu", "relu6", "silu" or "gelu". docs/operators/depthwise.md lists them all.
        alpha: The scale of the filtered input.
        beta: The scale of the bias.
        gamma: The scale of the residual.
        derivative: Whether to return the activation's derivative in place of its value, for a backward pass.
        out: An array to write the result to. It must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, C*M, *output size) with the library, dtype, device and layout of `x`.
    """
    call = Call("x", x)
    refuse_int8(call.first.view)
    operands = {
        "input": call.first,
        "weight": call.read("w", w),
        "bias": call.read_optional("bias", bias),
        "residual": call.read_optional("residual", residual),
    }
    fields = form_of(stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    fields["alpha"], fields["beta"], fields["gamma"] = scales_of(alpha, beta, gamma)
    fields |= {"activation": check_choice("activation", activation, ACTIVATIONS), "derivative": bool(derivative)}
    (y,) = call.run(fields, operands | _labels(call, regions), [Result("output", call.channels_last)], out, algorithm)
    return y  # type: ignore[no-any-return]


def depthwise_conv_grad_input(
    dy: Array,
    w: Array,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    regions: tuple[Array, Array] | None = None,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `depthwise_conv` for an `x` of shape `input_shape`, given the gradient `dy` of its result.

    The options are those of the forward call, up to `regions`. A new result takes the layout of `dy`.
    """
    call = Call("dy", dy)
    refuse_int8(call.first.view)
    weight, shape = call.read("w", w), integers("input_shape", input_shape)
    fields = form_of(stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    check_gradient(
        call.first, output_shape(fields, input=_core.View.dense(weight.view.dtype, shape), weight=weight.view)
    )
    operands = {"weight": weight, "output": call.first, **_labels(call, regions)}
    (dx,) = call.run(
        fields | {"pass": "grad_input"}, operands, [Result("input", call.channels_last, shape)], out, algorithm
    )
    return dx  # type: ignore[no-any-return]


@overload
def depthwise_conv_grad_weight(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    *,
    with_bias: Literal[False] = ...,
    stride: PerAxis = ...,
    padding: Padding = ...,
    dilation: PerAxis = ...,
    mode: Mode = ...,
    padding_mode: PaddingMode = ...,
    transposed: bool = ...,
    output_padding: PerAxis = ...,
    regions: tuple[Array, Array] | None = ...,
    out: Array | None = ...,
    algorithm: str | None = ...,
) -> Array: ...


@overload
def depthwise_conv_grad_weight(
    x: Array,
    dy: Array,
    weight_shape: Sequence[int],
    *,
    with_bias: Literal[True],
    stride: PerAxis = ...,
    padding: Padding = ...,
    dilation: PerAxis = ...,
    mode: Mode = ...,
    padding_mode: PaddingMode = ...,
    transposed: bool = ...,
    output_padding: PerAxis = ...,
    regions: tuple[Array, Array] | None = ...,
    out: tuple[Array, Array] | None = ...,
    algorithm: str | None = ...,
) -> tuple[Array, Array]: ...


def depthwise_conv_grad_weight(
    x: Any,
    dy: Any,
    weight_shape: Sequence[int],
    *,
    with_bias: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    padding_mode: PaddingMode = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
    regions: tuple[Array, Array] | None = None,
    out: Any = None,
    algorithm: str | None = None,
) -> Any:
    """The gradient of `depthwise_conv` for a `w` of shape `weight_shape`, given the gradient `dy` of its result.

    The options are those of the forward call, up to `regions`. `with_bias` adds the bias's gradient: the
    result is then the pair (dw, dbias), and so is `out`.
    """
    call = Call("x", x)
    refuse_int8(input := call.first.view)
    output, shape = call.read("dy", dy), integers("weight_shape", weight_shape)
    fields = form_of(stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    check_gradient(output, output_shape(fields, input=input, weight=_core.View.dense(input.dtype, shape)))
    fields |= {"pass": "grad_weight", "bias": bool(with_bias)}
    results = [Result("weight", shape=shape), *([Result("bias")] if with_bias else [])]
    dw, *dbias = call.run(
        fields, {"input": call.first, "output": output, **_labels(call, regions)}, results, out, algorithm
    )
    return (dw, *dbias) if with_bias else dw


def _labels(call: Call, regions: Any) -> dict[str, _core.Array | None]:
    return {name: call.read_optional(name, labels) for name, labels in labels_of(regions).items()}
