"""The operators of sliding windows and padding. The kernels are in python/bindings/torch/remap.cpp.

Each is linear, but for the constant of a padding, and has its transpose as its derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._sliding_options import UNFOLDED, Steps
from chanwise.torch._operators import define, empty_in_layout_of
from chanwise.torch._transforms import Rules, register

# `by_position` lays the windows out as `unfold` does. In the transpose it says so of the derivative.
_STEPS = "SymInt[] stride, SymInt[] dilation, SymInt[] padding, bool by_position"
_PADDING = "SymInt[] before, SymInt[] after, str mode, float value"


def _fake_windows(x: Tensor, window: Sequence[int], *options: Any) -> Tensor:
    shape = (*x.shape[:2], *Steps(*options[:3]).grid(x.shape[2:], window), *window)
    return (
        torch.empty_permuted(shape, UNFOLDED, dtype=x.dtype, device=x.device)
        if options[3]
        else empty_in_layout_of(x, shape)
    )


def _fake_images(y: Tensor, size: Sequence[int], *_: Any) -> Tensor:
    return empty_in_layout_of(y, (*y.shape[:2], *size))


def _fake_padded(sign: int) -> Any:
    def fake(x: Tensor, before: Sequence[int], after: Sequence[int], *_: Any) -> Tensor:
        shape = [size + sign * (front + back) for size, front, back in zip(x.shape, before, after, strict=True)]
        return empty_in_layout_of(x, shape) if x.ndim in (4, 5) else x.new_empty(shape)

    return fake


class _Linear(Rules):
    input_axes, output_axes = (0,), (0,)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Any:
        ctx.shape, ctx.options = arguments[0].shape, arguments[1:]
        return ()


class _Windows(_Linear):
    operator = define(f"_sliding_window(Tensor x, SymInt[] window, {_STEPS}) -> Tensor", _fake_windows)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (windows_transpose(*gradients, ctx.shape[2:], *ctx.options[1:]),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return windows(tangents[0], *ctx.options)


class _WindowsTranspose(_Linear):
    operator = define(f"_sliding_window_transpose(Tensor y, SymInt[] size, {_STEPS}) -> Tensor", _fake_images)

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (windows(*gradients, ctx.shape[4:], *ctx.options[1:]),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return windows_transpose(tangents[0], *ctx.options)


class _Padding(_Linear):
    @classmethod
    def vmap(cls, info: Any, mapped_axes: Sequence[Any], *arguments: Any) -> Any:
        x, before, after, *options = arguments
        if before[0] == after[0] == 0:
            return super().vmap(info, mapped_axes, *arguments)
        return cls.operator(x.movedim(mapped_axes[0], 0), [0, *before], [0, *after], *options), 0


class _Pad(_Padding):
    operator = define(f"_pad(Tensor x, {_PADDING}) -> Tensor", _fake_padded(1))

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (_pad_grad(*gradients, *ctx.options[:3], 0.0),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return pad(tangents[0], *ctx.options[:3], 0.0)


class _PadGrad(_Padding):
    operator = define(f"_pad_grad(Tensor dy, {_PADDING}) -> Tensor", _fake_padded(-1))

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (pad(*gradients, *ctx.options),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return _pad_grad(tangents[0], *ctx.options)


windows = register(_Windows)
windows_transpose = register(_WindowsTranspose)
pad = register(_Pad)
_pad_grad = register(_PadGrad)
_core.install_torch_remap_kernels()
