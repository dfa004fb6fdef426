"""Correlation and its gradients, on the arrays of any library."""

from typing import Any

from chanwise._arrays.call import Array, Call, Regrouped, Result, check_gradient
from chanwise._options.correlation import Comparison, flownet, sampler, stereo
from chanwise._options.geometry import PerAxis

_FLAT = ((0,), (1, 2), (3,), (4,))  # FlowNet's volume has one axis for all displacements


def correlation(
    a: Array,
    b: Array,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """FlowNet's cost volume: for each displacement of `b`, the mean over the channels and a window of a * b.

    Args:
        a: The first image, of shape (N, C, H, W), with any strides.
        b: The second, of the same shape and dtype.
        kernel_size: The side of the window, an odd number.
        max_displacement: How far `b` is moved each way.
        stride1: The step between outputs.
        stride2: The step between displacements. With R = max_displacement // stride2, there are 2*R + 1 on each axis.
        pad_size: The zeros around both images. With max_displacement + kernel_size // 2, each pixel has an output.
        is_multiply: If false, |a - b| takes the place of a * b.
        out: An array to write the result to. It must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, (2*R + 1)**2, OH, OW) in the layout of `a`. The vertical shift varies slower.
    """
    comparison = flownet(kernel_size, max_displacement, stride1, stride2, pad_size, is_multiply)
    return _forward(a, b, comparison, True, out, algorithm)  # type: ignore[no-any-return]


def correlation_grad(
    dy: Array,
    a: Array,
    b: Array,
    kernel_size: int = 1,
    max_displacement: int = 1,
    stride1: int = 1,
    stride2: int = 1,
    pad_size: int = 0,
    is_multiply: bool = True,
    *,
    out: tuple[Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """The gradients of `correlation` for `a` and `b`, given the gradient `dy` of its result."""
    comparison = flownet(kernel_size, max_displacement, stride1, stride2, pad_size, is_multiply)
    return _backward(dy, a, b, comparison, True, out, algorithm)


def correlation_sample(
    a: Array,
    b: Array,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
    *,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """The cost volume of spatial_correlation_sampler: a plain sum of products, of shape (N, PH, PW, OH, OW).

    Each option is an integer or a (height, width) pair. `kernel_size`, `stride`, `padding` and `dilation` are those of
    a convolution. `b` is moved to `patch_size` places, which lie `dilation_patch` apart.
    """
    comparison = sampler(kernel_size, patch_size, stride, padding, dilation, dilation_patch)
    return _forward(a, b, comparison, False, out, algorithm)  # type: ignore[no-any-return]


def correlation_sample_grad(
    dy: Array,
    a: Array,
    b: Array,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
    *,
    out: tuple[Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """The gradients of `correlation_sample` for `a` and `b`, given the gradient `dy` of its result."""
    comparison = sampler(kernel_size, patch_size, stride, padding, dilation, dilation_patch)
    return _backward(dy, a, b, comparison, False, out, algorithm)


def group_correlation(
    left: Array,
    right: Array,
    disparities: int,
    groups: int = 1,
    *,
    mean: bool = True,
    out: Array | None = None,
    algorithm: str | None = None,
) -> Array:
    """A stereo pair's cost volume: for each group of channels, the mean of left[c, y, x] * right[c, y, x - d].

    Args:
        left: Features of shape (N, C, H, W), with any strides.
        right: Features of the same shape and dtype.
        disparities: How many values d takes, from 0 on.
        groups: How many groups of consecutive channels there are. It must divide C.
        mean: If false, a group's products are summed.
        out: An array to write the result to. It must share no memory with the other arrays.
        algorithm: The name of an algorithm to use in place of the one that chanwise would choose.

    Returns:
        `out`, or a new array of shape (N, groups, disparities, H, W), which is 0 where x < d.
    """
    return _forward(left, right, stereo(disparities, groups, mean), False, out, algorithm)  # type: ignore[no-any-return]


def group_correlation_grad(
    dy: Array,
    left: Array,
    right: Array,
    disparities: int,
    groups: int = 1,
    *,
    mean: bool = True,
    out: tuple[Array, Array] | None = None,
    algorithm: str | None = None,
) -> tuple[Array, Array]:
    """The gradients of `group_correlation` for `left` and `right`, given the gradient `dy` of its result."""
    return _backward(dy, left, right, stereo(disparities, groups, mean), False, out, algorithm)


def _forward(a: Any, b: Any, comparison: Comparison, flat: bool, out: Any, algorithm: str | None) -> Any:
    call = Call(comparison.names[0], a)
    operands = {"first": call.first, "second": call.read(comparison.names[1], b)}
    comparison.checked_output_shape(*(image.view.shape for image in operands.values()))
    result = Result("output", call.channels_last, groups=_FLAT) if flat else Result("output")
    (y,) = call.run(comparison.fields(), operands, [result], out, algorithm)
    return y


def _backward(
    dy: Any, a: Any, b: Any, comparison: Comparison, flat: bool, out: Any, algorithm: str | None
) -> tuple[Any, Any]:
    call = Call(comparison.names[0], a)
    first, second, output = call.first, call.read(comparison.names[1], b), call.read("dy", dy)
    shape = comparison.checked_output_shape(first.view.shape, second.view.shape)
    check_gradient(output, (shape[0], shape[1] * shape[2], *shape[3:]) if flat else shape)
    operands: Any = {"first": first, "second": second, "output": Regrouped.of(output, _FLAT if flat else None, shape)}
    results = [Result(name, call.channels_last) for name in ("grad_first", "grad_second")]
    da, db = call.run(comparison.fields() | {"pass": "backward"}, operands, results, out, algorithm)
    return da, db
