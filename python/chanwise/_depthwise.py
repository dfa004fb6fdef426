"""Depthwise convolution and its gradients, on the arrays of any library."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeVar, overload

from chanwise import _core
from chanwise._call import Call
from chanwise._window import Padding, PerAxis, integers, window_of

Array = TypeVar("Array")
Mode: TypeAlias = Literal["correlation", "convolution"]


def depthwise_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mode: Mode = "correlation",
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Filters each channel of `x` with its own M filters, over one to three spatial axes.

    Args:
        x: The input, of shape (N, C, *size), with any strides.
        w: The filters, of shape (C*M, 1, *taps).
        bias: None, or one value per output channel.
        stride: One integer for all axes, or one per axis.
        padding: Zeros at both ends of every axis; or per axis an integer or a (before, after) pair; or "valid" for
            none; or "same" for an output of size ceil(size / stride), with an odd leftover at the end.
        dilation: One integer for all axes, or one per axis.
        mode: "correlation", as in deep learning, or "convolution", which mirrors the filter.
        out: An array to write the result to. It must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, C*M, *output size) with the library, dtype, device and layout of `x`.
    """
    call = Call("x", x)
    input, weight = call.first, call.read("w", w)
    offset = None if bias is None else call.read("bias", bias)
    window = window_of(input.view.shape, weight.view.shape, stride, padding, dilation)
    shape = _core.depthwise_output_shape(input.view.shape, weight.view.shape, window)
    y, output = call.result("out", out, shape, image=True)
    operands = input, weight, output, offset
    call.run(problem_of(_core.Pass.forward, *operands, window, _mode_of(mode)), operands, algorithm)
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
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The gradient of `depthwise_conv` for an `x` of shape `input_shape`, given the gradient `dy` of its result.

    The options are those of the forward call. A new result takes the layout of `dy`.
    """
    call = Call("dy", dy)
    output, weight = call.first, call.read("w", w)
    shape = integers("input_shape", input_shape)
    window = window_of(shape, weight.view.shape, stride, padding, dilation)
    _check_gradient(output, shape, weight.view.shape, window)
    dx, input = call.result("out", out, shape, image=True)
    operands = input, weight, output, None
    call.run(problem_of(_core.Pass.grad_input, *operands, window, _mode_of(mode)), operands, algorithm)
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
    out: Any = None,
    algorithm: str | None = None,
) -> Any:
    """The gradient of `depthwise_conv` for a `w` of shape `weight_shape`, given the gradient `dy` of its result.

    The options are those of the forward call. `with_bias` adds the bias's gradient: the result is then the pair
    (dw, dbias), and so is `out`.
    """
    call = Call("x", x)
    input, output = call.first, call.read("dy", dy)
    shape = integers("weight_shape", weight_shape)
    window = window_of(input.view.shape, shape, stride, padding, dilation)
    _check_gradient(output, input.view.shape, shape, window)
    if with_bias:
        if out is not None and not (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("out must be a pair of arrays when with_bias is set")
        dw, weight = call.result("out[0]", out and out[0], shape)
        dbias, bias = call.result("out[1]", out and out[1], shape[:1])
    else:
        dw, weight = call.result("out", out, shape)
        dbias, bias = None, None
    operands = input, weight, output, bias
    call.run(problem_of(_core.Pass.grad_weight, *operands, window, _mode_of(mode)), operands, algorithm)
    return (dw, dbias) if with_bias else dw


def problem_of(
    which: _core.Pass,
    input: _core.Array,
    weight: _core.Array,
    output: _core.Array,
    bias: _core.Array | None,
    window: _core.Window,
    mode: _core.Mode,
) -> _core.Depthwise:
    return _core.Depthwise(
        which, input.view, weight.view, output.view, None if bias is None else bias.view, window, mode
    )


def _mode_of(mode: str) -> _core.Mode:
    if mode not in ("correlation", "convolution"):
        raise ValueError(f'mode must be "correlation" or "convolution", but is {mode!r}')
    return _core.Mode[mode]


def _check_gradient(
    dy: _core.Array, input_shape: Sequence[int], weight_shape: Sequence[int], window: _core.Window
) -> None:
    """Runs before anything of the caller's shape is allocated."""
    shape = _core.depthwise_output_shape(input_shape, weight_shape, window)
    if dy.view.shape != shape:
        raise ValueError(f"dy must have the shape of the forward result, {shape}, but has {dy.view.shape}")
