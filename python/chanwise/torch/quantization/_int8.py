"""The inference form."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from chanwise.torch._operators import autocast
from chanwise.torch._quantized_depthwise import quantized_depthwise
from chanwise.torch.quantization._conv import ACTIVATE, Conv
from chanwise.torch.quantization._qat import QatConv
from chanwise.torch.quantization._rounding import dequantize, quantize

_SCALES = ("x_scale", "y_scale", "residual_scale")


class Int8Conv(Conv):
    """Has int8 weights and an int32 bias. A depthwise one runs on the int8 kernels, any other in floating point."""

    _float32 = ("w_scale",)
    w_scale: Tensor
    _floats: Tensor

    def __init__(self, layer: QatConv) -> None:
        """A layer of the same shape, which waits for its state dict."""
        super().__init__(layer)
        weight, has_bias = layer.weight.detach(), layer.bias is not None or layer.norm is not None
        self.register_buffer("weight", torch.zeros_like(weight, dtype=torch.int8))
        self.register_buffer("bias", weight.new_zeros(len(weight), dtype=torch.int32) if has_bias else None)
        self.register_buffer("w_scale", weight.new_full((len(weight),), math.nan, dtype=torch.float32))
        # It follows the model's type, which an int8 input does not tell.
        self.register_buffer("_floats", weight.new_empty(0), persistent=False)
        # Python numbers, because the kernels cannot read a scale from a GPU without waiting for it.
        self.x_scale, self.y_scale = math.nan, math.nan
        self.residual_scale: float | None = None
        self.hands_on_int8 = layer.hands_on_int8

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        dtype = autocast(self._floats)[0].dtype
        before, after = self._split_activation()
        x = quantize(x, self.x_scale)
        residual_scale: Any = None if residual is None else self.residual_scale
        if residual is not None:
            if residual_scale is None:
                raise self._error("got a residual, but saw none in training or calibration")
            residual = quantize(residual, residual_scale)

        if self.is_depthwise:
            scales = self.x_scale, self.w_scale, self.y_scale
            options = self._window()
            options.update(activation=before, residual=residual, residual_scale=residual_scale)
            y = quantized_depthwise(x, self.weight, *scales, self.bias, **options)
        else:
            weight = (self.weight * self.w_scale.view(-1, *[1] * (x.ndim - 1))).to(dtype)
            bias = None if self.bias is None else (self.bias * (self.x_scale * self.w_scale)).to(dtype)
            residual = None if residual is None else dequantize(residual, residual_scale, dtype)
            y = self._convolve(dequantize(x, self.x_scale, dtype), weight, bias, residual, before)
            y = quantize(y, self.y_scale)
        return y if self.hands_on_int8 else ACTIVATE[after](dequantize(y, self.y_scale, dtype))

    def _saved_numbers(self) -> dict[str, Tensor]:
        scales = {name: scale for name in _SCALES if (scale := getattr(self, name)) is not None}
        tensors = {name: torch.tensor(scale, dtype=torch.float32, device="cpu") for name, scale in scales.items()}
        return super()._saved_numbers() | tensors

    def _checked(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        attributes = super()._checked(saved)
        for name in ("w_scale", *_SCALES):
            scales = torch.as_tensor(saved.get(name, 1.0), dtype=torch.float32)
            if len(bad := scales[~(scales.isfinite() & (scales > 0))]):
                raise self._error(f"needs a finite and positive {name}, but has {bad[0].item()}")
        return attributes | {name: float(saved[name]) if name in saved else None for name in _SCALES}
