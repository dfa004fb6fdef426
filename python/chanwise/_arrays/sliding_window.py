"""Sliding windows and their transpose, on the arrays of any library."""

from chanwise._arrays.call import Array, Call, Regrouped, Result
from chanwise._options.geometry import PerAxis, pair_of
from chanwise._options.sliding_window import sliding_steps

_UNFOLDED = ((0,), (1, 4, 5), (2, 3))


def sliding_window(
    x: Array,
    window: PerAxis,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Every window of `x`, which is (N, C, H, W) and of any floating-point or integer dtype.

    Each option is an integer or a (height, width) pair. The padding holds zeros. The result is (N, C, OH, OW, WH, WW),
    in the layout of `x`.
    """
    call, steps, size = Call("x", x), sliding_steps(stride, padding, dilation), pair_of("window", window, 1)
    (y,) = call.run(steps.fields(size), {"input": call.first}, [Result("output", call.channels_last)], out, algorithm)
    return y  # type: ignore[no-any-return]


def sliding_window_transpose(
    y: Array,
    output_size: PerAxis,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    dilation: PerAxis = 1,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """Adds each window in `y` to its place in images of `output_size`. That is the gradient of `sliding_window`."""
    call, steps, size = Call("y", y), sliding_steps(stride, padding, dilation), pair_of("output_size", output_size, 0)
    steps.check_windows(shape := call.first.view.shape, size)
    result = Result("input", call.channels_last, (*shape[:2], *size))
    (x,) = call.run(steps.fields() | {"pass": "backward"}, {"output": call.first}, [result], out, algorithm)
    return x  # type: ignore[no-any-return]


def unfold(
    x: Array,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The windows of `sliding_window` in PyTorch's arrangement, (N, C*WH*WW, OH*OW)."""
    call, steps, size = Call("x", x), sliding_steps(stride, padding, dilation), pair_of("kernel_size", kernel_size, 1)
    (y,) = call.run(steps.fields(size), {"input": call.first}, [Result("output", groups=_UNFOLDED)], out, algorithm)
    return y  # type: ignore[no-any-return]


def fold(
    y: Array,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The transpose of `unfold`, and so its gradient."""
    call, steps, size = Call("y", y), sliding_steps(stride, padding, dilation), pair_of("kernel_size", kernel_size, 1)
    image = pair_of("output_size", output_size, 0)
    steps.check_unfolded(shape := call.first.view.shape, image, size)
    planes = shape[0], shape[1] // (size[0] * size[1])
    operands = {"output": Regrouped.of(call.first, _UNFOLDED, (*planes, *steps.grid(image, size), *size))}
    result = Result("input", shape=(*planes, *image))
    (x,) = call.run(steps.fields() | {"pass": "backward"}, operands, [result], out, algorithm)
    return x  # type: ignore[no-any-return]
