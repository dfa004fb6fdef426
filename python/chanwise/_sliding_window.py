"""Sliding windows and their transpose, on the arrays of any library."""

from chanwise import _core
from chanwise._call import Array, Call, Result
from chanwise._geometry import PerAxis, pair_of
from chanwise._sliding_options import UNFOLDED, Steps, check_image, sliding_steps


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
    check_image(shape := call.first.view.shape)
    (y,), (output,) = call.results(out, [Result((*shape[:2], *steps.checked_grid(shape[2:], size), *size), image=True)])
    call.run(_problem(False, call.first.view, output.view, steps), (call.first, output), algorithm)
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
    (x,), (input,) = call.results(out, [Result((*shape[:2], *size), image=True)])
    call.run(_problem(True, input.view, call.first.view, steps), (input, call.first), algorithm)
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
    check_image(shape := call.first.view.shape)
    grid = steps.checked_grid(shape[2:], size)
    (y,), (output,) = call.results(out, [Result((shape[0], shape[1] * size[0] * size[1], grid[0] * grid[1]))])
    call.run(
        _problem(False, call.first.view, _as_windows(output.view, size, grid), steps), (call.first, output), algorithm
    )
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
    steps.check_unfolded(call.first.view.shape, image, size)
    windows = _as_windows(call.first.view, size, steps.grid(image, size))
    (x,), (input,) = call.results(out, [Result((*windows.shape[:2], *image))])
    call.run(_problem(True, input.view, windows, steps), (input, call.first), algorithm)
    return x  # type: ignore[no-any-return]


def _as_windows(unfolded: _core.View, size: list[int], grid: tuple[int, int]) -> _core.View:
    channels = unfolded.shape[1] // (size[0] * size[1])
    return unfolded.split_axis(2, grid).split_axis(1, (channels, *size)).transposed(UNFOLDED)


def _problem(backward: bool, image: _core.View, windows: _core.View, steps: Steps) -> _core.SlidingWindow:
    return _core.SlidingWindow(backward, image, windows, _core.Window(*steps, steps.padding))
