"""Depthwise convolution and its gradients, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any, Literal, overload

from chanwise import _core
from chanwise._activations import ACTIVATIONS, Activation
from chanwise._call import Array, Call, Result, check_gradient
from chanwise._choices import check_choice
from chanwise._form import Mode, PaddingMode, form_of, labels_of, scales_of
from chanwise._geometry import Padding, PerAxis, integers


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
        activation: A name such as "relu", "relu6", "silu" or "gelu". docs/depthwise.md lists them all.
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
    input, weight = call.first, call.read("w", w)
    offset, added = call.read_optional("bias", bias), call.read_optional("residual", residual)
    shapes = input.view.shape, weight.view.shape
    form = form_of(*shapes, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    scales = scales_of(alpha, beta, gamma)
    epilogue = _core.Epilogue(
        _core.Activation[check_choice("activation", activation, ACTIVATIONS)], *scales, bool(derivative)
    )
    (y,), (output,) = call.results(out, [Result(form.output_shape(*shapes), image=True)])
    operands = input, weight, output, offset, added, None, None, *_labels(call, regions)
    call.run(form.problem(_core.Pass.forward, operands, epilogue), operands, algorithm)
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
    output, weight = call.first, call.read("w", w)
    shape = integers("input_shape", input_shape)
    form = form_of(shape, weight.view.shape, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    check_gradient(output, form.output_shape(shape, weight.view.shape))
    (dx,), (input,) = call.results(out, [Result(shape, image=True)])
    operands = input, weight, output, None, None, None, None, *_labels(call, regions)
    call.run(form.problem(_core.Pass.grad_input, operands), operands, algorithm)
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
    input, output = call.first, call.read("dy", dy)
    shape = integers("weight_shape", weight_shape)
    form = form_of(input.view.shape, shape, stride, padding, dilation, mode, padding_mode, transposed, output_padding)
    check_gradient(output, form.output_shape(input.view.shape, shape))
    if with_bias:
        (dw, dbias), (weight, bias) = call.results(out, [Result(shape), Result(shape[:1])])
    else:
        (dw,), (weight,) = call.results(out, [Result(shape)])
        dbias, bias = None, None
    operands = input, weight, output, bias, None, None, None, *_labels(call, regions)
    call.run(form.problem(_core.Pass.grad_weight, operands), operands, algorithm)
    return (dw, dbias) if with_bias else dw


def _labels(call: Call, regions: Any) -> list[_core.Array | None]:
    return [call.read_optional(name, labels) for name, labels in labels_of(regions).items()]
