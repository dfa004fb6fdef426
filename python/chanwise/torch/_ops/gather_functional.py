"""Sliding windows and padding, with stand-ins for those of torch.nn.functional."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise import _core
from chanwise._arrays.pad import mode_of, value_of
from chanwise._options.geometry import PerAxis, integers, pair_of
from chanwise._options.sliding_window import UNFOLDED, Steps, sliding_steps
from chanwise.torch._ops import gather
from chanwise.torch._ops.jit_trace import constant_of, is_exporting, is_tracing, require_same, shape_of, traced
from chanwise.torch._ops.operators import check_tensors, has_kernels, refuse_quantized

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_PACKED = (torch.quint4x2, torch.quint2x4, torch.float4_e2m1fn_x2, torch.bits4x2, torch.bits2x4, torch.bits1x8)
_MOST_AXES = 8


def sliding_window(
    x: Tensor, window: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> Tensor:
    """Every window of `x`, as (N, C, OH, OW, WH, WW). The options are those of `chanwise.sliding_window`."""
    check_tensors({"x": x})
    _refuse_packed(x)
    refuse_quantized("x", x)
    return _windows(x, pair_of("window", window, 1), sliding_steps(stride, padding, dilation), False)


def sliding_window_transpose(
    y: Tensor, output_size: PerAxis, padding: PerAxis = 0, stride: PerAxis = 1, dilation: PerAxis = 1
) -> Tensor:
    """Adds each window in `y` to its place in images of `output_size`."""
    check_tensors({"y": y})
    _refuse_packed(y)
    refuse_quantized("y", y)
    steps, size = sliding_steps(stride, padding, dilation), _image_size(output_size)
    steps.check_windows(shape_of(y), size)
    x: Tensor = gather.windows_transpose(y, size, *steps, False)
    return x


def unfold(
    input: Tensor, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    """`torch.nn.functional.unfold`, for integers too."""
    _refuse_packed(input)
    if not _is_ours(input, torch.bool):
        return _hand_back(F.unfold, input, kernel_size, dilation, padding, stride)
    if input.ndim == 3:
        return unfold(input.unsqueeze(0), kernel_size, dilation, padding, stride).squeeze(0)
    windows = _windows(input, pair_of("kernel_size", kernel_size, 1), sliding_steps(stride, padding, dilation), True)
    return windows.permute(UNFOLDED).flatten(4).flatten(1, 3)


def fold(
    input: Tensor,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """`torch.nn.functional.fold`, for integers too."""
    _refuse_packed(input)
    if not _is_ours(input):
        return _hand_back(F.fold, input, output_size, kernel_size, dilation, padding, stride)
    if input.ndim == 2:
        return fold(input.unsqueeze(0), output_size, kernel_size, dilation, padding, stride).squeeze(0)
    steps, size, window = (
        sliding_steps(stride, padding, dilation),
        _image_size(output_size),
        pair_of("kernel_size", kernel_size, 1),
    )
    shape = shape_of(input)
    steps.check_unfolded(shape, size, window)
    sizes = shape[0], shape[1] // (window[0] * window[1]), *window, *steps.grid(size, window)
    windows = input.view([traced(length) for length in sizes])
    x: Tensor = gather.windows_transpose(windows.permute(UNFOLDED), size, *steps, True)
    return x


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`torch.nn.functional.pad`: `pad` is a (before, after) pair for each padded axis, from the last.

    Every mode takes any axes. For a quantised tensor `value` is the stored integer, and the zero point if it is None.
    """
    _refuse_packed(input)
    if isinstance(input, Tensor) and input.is_quantized:
        return _pad_quantised(input, pad, mode, value)
    if not _is_ours(input, torch.bool) or not 0 < input.ndim < _MOST_AXES:
        return _hand_back(F.pad, input, pad, mode, value)
    if input.dtype == torch.bool:
        return _as(torch.bool, _pad(_as(torch.uint8, input), pad, mode, bool(value)))
    if isinstance(value, Tensor):
        value = constant_of(value)
    if isinstance(value, float) and not input.is_floating_point() and abs(value) < 2**63:
        value = int(value)  # as PyTorch does
    return _pad(input, pad, mode, 0 if value is None else value)


def _pad(x: Tensor, pad: Sequence[int], mode: str, value: float) -> Tensor:
    amounts = _sizes("pad", pad)
    spare = x.ndim - len(amounts) // 2
    if len(amounts) % 2 != 0 or spare < 0:
        raise ValueError(f"pad must be a pair of amounts for each of up to {x.ndim} axes, but is {pad!r}")
    before, after = ([0] * spare + amounts[end::2][::-1] for end in (0, 1))
    y: Tensor = gather.pad(x, before, after, mode_of(mode), value_of(value, str(x.dtype).removeprefix("torch.")))
    return y


def _pad_quantised(x: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    if x.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        if is_tracing():
            require_same(x, "q_scale")
            require_same(x, "q_zero_point")
        stored = x.q_zero_point() if value is None and mode == "constant" else value or 0
        return torch._make_per_tensor_quantized_tensor(
            _pad(x.int_repr(), pad, mode, stored), x.q_scale(), x.q_zero_point()
        )
    axis, zeros = x.q_per_channel_axis(), x.q_per_channel_zero_points()
    if any(pad[2 * (x.ndim - 1 - axis) :][:2]):
        raise ValueError(f"axis {axis} has a scale for each element, so it cannot be padded")
    if value is None and mode == "constant" and zeros.any():
        raise ValueError("value must be given, as the channels have zero points of their own")
    return torch._make_per_channel_quantized_tensor(
        _pad(x.int_repr(), pad, mode, value or 0), x.q_per_channel_scales(), zeros, axis
    )


def _windows(x: Tensor, window: list[int], steps: Steps, by_position: bool) -> Tensor:
    if len(shape := shape_of(x)) != 4:
        raise ValueError(f"the input must be a batch of images, with 4 axes, but has shape {tuple(shape)}")
    steps.checked_grid(shape[2:], window)
    if x.dtype == torch.bool:
        return _as(torch.bool, _windows(_as(torch.uint8, x), window, steps, by_position))
    y: Tensor = gather.windows(x, window, *steps, by_position)
    return y


def _as(dtype: torch.dtype, truths: Tensor) -> Tensor:
    """Neither the tracer nor ONNX has a view of another dtype."""
    return truths.to(dtype) if is_tracing() or is_exporting() else truths.view(dtype)


def _sizes(name: str, values: Any) -> list[int]:
    """Like `integers`, but sizes that a compiler follows stay symbols."""
    if not isinstance(values, tuple | list):
        return integers(name, values)
    symbol: Any = torch.SymInt
    return [value if isinstance(value, symbol) else integers(name, value)[0] for value in values]


def _image_size(output_size: PerAxis) -> list[int]:
    sizes = _sizes("output_size", output_size)
    return sizes if len(sizes) == 2 and min(sizes) >= 0 else pair_of("output_size", output_size, 0)


def _refuse_packed(x: Any) -> None:
    if isinstance(x, Tensor) and x.dtype in _PACKED:
        raise ValueError(f"{x.dtype} packs several values into a byte, which cannot be moved singly: unpack them first")


def _is_ours(x: Any, *others: torch.dtype) -> bool:
    return (
        isinstance(x, Tensor) and has_kernels(x) and (x.dtype in _FLOATS or x.dtype in _INTEGERS or x.dtype in others)
    )


def _hand_back(stock: Callable[..., Tensor], *arguments: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        _core.count_hand_back()
    return stock(*arguments)
