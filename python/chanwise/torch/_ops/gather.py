"""The operators of sliding windows and padding.

Each is linear, but for the constant of a padding, and has its transpose as its derivative.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._arrays.pad import pad_fields
from chanwise._options.sliding_window import UNFOLDED, Steps
from chanwise.torch._ops.operators import define, empty_in_layout_of
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import Rules, register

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


def _translate_windows(recipe: Recipe, x: Buffer, window: Sequence[int], *options: Any) -> list[Buffer]:
    unfolded = {"innermost": "positions", "layout": "first"} if options[3] else {}
    return [recipe.run(Steps(*options[:3]).fields(window) | unfolded, input=x)["output"]]


def _translate_images(recipe: Recipe, y: Buffer, size: Sequence[int], *options: Any) -> list[Buffer]:
    fields = Steps(*options[:3]).fields() | {"pass": "backward", "input": (*y.view.shape[:2], *size)}
    return [recipe.run(fields, output=y)["input"]]


def _translate_padded(direction: str, given: str, made: str) -> Any:
    def translate(recipe: Recipe, x: Buffer, before: list[int], after: list[int], mode: str, value: float) -> Any:
        # As in PyTorch, only images and volumes can have their channels last.
        fields = {"pass": direction, "value": value, "layout": None if len(x.view.shape) in (4, 5) else "first"}
        return [recipe.run(pad_fields(before, after, mode) | fields, **{given: x})[made]]

    return translate


class _Linear(Rules):
    input_axes, output_axes = (0,), (0,)

    @classmethod
    def keep(cls, ctx: Any, arguments: Sequence[Any], results: Any) -> Any:
        ctx.shape, ctx.options = arguments[0].shape, arguments[1:]
        return ()


class _Windows(_Linear):
    operator = define(
        f"_sliding_window(Tensor x, SymInt[] window, {_STEPS}) -> Tensor", _fake_windows, _translate_windows
    )

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (windows_transpose(*gradients, ctx.shape[2:], *ctx.options[1:]),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return windows(tangents[0], *ctx.options)


class _WindowsTranspose(_Linear):
    operator = define(
        f"_sliding_window_transpose(Tensor y, SymInt[] size, {_STEPS}) -> Tensor", _fake_images, _translate_images
    )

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
    operator = define(
        f"_pad(Tensor x, {_PADDING}) -> Tensor", _fake_padded(1), _translate_padded("forward", "input", "output")
    )

    @staticmethod
    def backward(ctx: Any, kept: Sequence[Any], gradients: Sequence[Any]) -> Any:
        return (_pad_grad(*gradients, *ctx.options[:3], 0.0),)

    @staticmethod
    def jvp(ctx: Any, kept: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return pad(tangents[0], *ctx.options[:3], 0.0)


class _PadGrad(_Padding):
    operator = define(
        f"_pad_grad(Tensor dy, {_PADDING}) -> Tensor",
        _fake_padded(-1),
        _translate_padded("backward", "output", "input"),
    )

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
