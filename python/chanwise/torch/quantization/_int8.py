"""The inference form."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from chanwise._arrays.call import is_channels_last
from chanwise.torch import _stored
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.depthwise import output_shape
from chanwise.torch._ops.jit_trace import is_exporting_to_onnx, is_tracing, shape_of
from chanwise.torch._ops.operators import autocast, has_kernels
from chanwise.torch._ops.quantized_conv import RESULTS
from chanwise.torch._ops.quantized_depthwise import quantized_depthwise
from chanwise.torch._rewrite.stand_ins import has_channels_last
from chanwise.torch.quantization._calls import Use, calls_for, forget_calls, run
from chanwise.torch.quantization._chain import FEW_CHANNELS, run_chain
from chanwise.torch.quantization._conv import Conv, finish
from chanwise.torch.quantization._onnx import in_onnx
from chanwise.torch.quantization._qat import QatConv
from chanwise.torch.quantization._rounding import Grid, along_channels

_GRIDS = ("x", "residual", "y")
_SCALES = ("w_scale", *(f"{name}_scale" for name in _GRIDS))
_OBSERVED = ("x_range", "x_mean", "y_range")  # of the tensors that only ONNX rounds
_MOST_DEPTHWISE_TAPS = 49  # A larger filter is left to the depthwise operator, which has it on tensor cores.
_MOST_TERMS = 2**17 - 1  # whose sum fits in int32


class Int8Conv(Conv):
    """Has int8 weights. It rounds those of its input, residual and output for which its state dict has zero points.

    If it rounds its input, it sums integers.
    """

    _version = 2
    _float32 = ("bias", *_SCALES, *_OBSERVED)
    bias: Tensor
    w_scale: Tensor
    x_scale: Tensor
    _run_chain = staticmethod(run_chain)  # for the shortcuts, which this package imports

    def __init__(self, layer: QatConv) -> None:
        """A layer of the same shape, which waits for its state dict."""
        super().__init__(layer)
        weight = layer.weight.detach()
        self.register_buffer("weight", torch.zeros_like(weight, dtype=torch.int8))
        for name in ("bias", "w_scale"):
            self.register_buffer(name, weight.new_full((len(weight),), math.nan, dtype=torch.float32))
        self._buffers.update(self._grid_buffers({}))

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if is_exporting_to_onnx() and (exported := in_onnx(self, x, residual)) is not None:
            return exported
        dtype = autocast(x.new_empty(0))[0].dtype
        x_grid, residual_grid, y_grid = map(self._grid, _GRIDS)
        before, after = self._split_activation(rounds_output=y_grid is not None)
        x, residual = x.detach(), None if residual is None else residual.detach()
        if residual is not None and y_grid is not None:
            if residual_grid is None:
                raise self._error("got a residual, but saw none in training or calibration")
            residual = residual_grid.rounded(residual)

        if self._takes_one_call(x, residual):
            return self._in_one_call(x, residual, dtype)
        if x_grid is not None and self.is_depthwise:
            y = self._convolve_integers(x, x_grid)
        else:
            weight = self._real_weight(self.weight, self.w_scale, self.x_scale)
            x = x if x_grid is None else x_grid.rounded(x)
            y = self._convolve(x.to(dtype), weight.to(dtype), self.bias.to(dtype))
        y = finish(y, residual, before, inplace=True)
        return activate(after, (y if y_grid is None else y_grid.rounded(y)).to(dtype))

    @property
    def _rounds_input(self) -> bool:
        return self._buffers["x_zero_point"] is not None

    @property
    def _has_kernel(self) -> bool:
        """Whether `quantized_conv` runs it."""
        filters, *others = shape_of(self.weight)
        if self.is_depthwise and self.groups > 1:
            return not self.transposed and filters == self.groups and math.prod(others) <= _MOST_DEPTHWISE_TAPS
        if self._rounds_input:
            return not self.transposed and math.prod(others) <= _MOST_TERMS
        return self._is_pointwise or self._channels <= FEW_CHANNELS  # PyTorch is as fast on other layers of floats.

    @property
    def _is_pointwise(self) -> bool:
        return self.groups == 1 and math.prod(self._taps) == 1

    @property
    def _puts_channels_last(self) -> bool:
        """As PyTorch's convolution does for such a weight, whatever its input."""
        return not self.is_depthwise and has_channels_last(self._buffers["weight"])  # type: ignore[arg-type]

    def _can_feed(self, reader: "Int8Conv") -> bool:
        return reader.weight.ndim == self.weight.ndim and reader._channels == len(self.weight)

    def _gains_alone(self, channels_last: bool) -> bool:
        """Whether it does so even with floats on both sides."""
        return self._rounds_input or (channels_last and self._is_pointwise)

    def _takes_one_call(self, x: Tensor, residual: Tensor | None) -> bool:
        if not (has_kernels(x) and self._has_kernel and self._gains_alone(is_channels_last(shape_of(x), x.stride()))):
            return False
        if residual is None or self.is_depthwise:
            return True
        # Any other's residual may broadcast.
        return not is_tracing() and list(residual.shape) == output_shape(x, self.weight, self._flat_window(), "zeros")

    def _in_one_call(self, x: Tensor, residual: Tensor | None, dtype: torch.dtype) -> Tensor:
        def operand(values: Tensor) -> Tensor:
            values = values if values.dtype in RESULTS and values.is_floating_point() else values.float()
            return values if values.ndim == 4 else values.unsqueeze(2)

        channels_last = is_channels_last(shape_of(x), x.stride()) or self._puts_channels_last
        source = operand(x if self._rounds_input else x.to(dtype))
        addend = None if residual is None else operand(residual)
        use = Use(source.dtype, dtype if dtype in RESULTS else torch.float32, residual is not None)
        y = run(calls_for(self, source, use), source, addend, channels_last).to(dtype)
        return y if x.ndim == 4 else y.squeeze(2).detach()

    def _convolve_integers(self, x: Tensor, grid: Grid) -> Tensor:
        """The depthwise operator knows no zero point, and pads with the integer 0.

        So an image of zero points joins the batch, and its sums are taken from the others'. That holds at the
        borders too.
        """
        steps = grid.quantize(x)
        zeros = torch.empty_like(steps[:1]).copy_(along_channels(grid.zero_point, x))
        sums = quantized_depthwise(torch.cat([steps, zeros]), self.weight, None, None, None, **self._window())
        unit = along_channels(self.w_scale, x)
        offset = torch.addcmul(along_channels(self.bias, x), sums[-1:], unit, value=-1)
        return torch.addcmul(offset, sums[:-1], unit)

    def _int8_state(self) -> dict[str, Tensor]:
        return {name: buffer for name, buffer in self._buffers.items() if buffer is not None}

    def _grid(self, name: str) -> Grid | None:
        zero_point = getattr(self, f"{name}_zero_point")
        return None if zero_point is None else Grid(getattr(self, f"{name}_scale"), zero_point)

    def _grid_buffers(self, saved: Mapping[str, Any]) -> dict[str, Tensor | None]:
        """Blank ones for those that a state dict must have, to judge by its keys, and None for the others."""
        has = {name: f"{name}_scale" in saved or f"{name}_zero_point" in saved for name in ("residual", "y")}
        has["x"] = self.is_depthwise or has["y"]
        buffers: dict[str, Tensor | None] = {}
        for name in _GRIDS:
            size = self._channels if name == "x" else len(self.weight)
            scale, zero_point = (self.weight.new_zeros(size, dtype=dtype) for dtype in (torch.float32, torch.int8))
            buffers[f"{name}_scale"] = scale if has[name] or name == "x" else None
            buffers[f"{name}_zero_point"] = zero_point if has[name] else None
        shapes = (2, self._channels), (self._channels,), (2, len(self.weight))
        for name, shape in zip(_OBSERVED, shapes, strict=True):
            buffers[name] = self.weight.new_zeros(shape, dtype=torch.float32) if name in saved else None
        return buffers

    def _wanted(self, saved: Mapping[str, Any]) -> dict[str, Tensor | None]:
        return super()._wanted(saved) | self._grid_buffers(saved)

    def _checked(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        attributes = super()._checked(saved)
        for name in filter(saved.__contains__, _SCALES):
            scales = saved[name].float()
            if len(bad := scales[~(scales.isfinite() & (scales > 0))]):
                raise self._error(f"needs a finite and positive {name}, but has {bad[0].item()}")
        for name in filter(saved.__contains__, ("bias", *_OBSERVED)):
            if not saved[name].isfinite().all():
                raise self._error(f"has a {name} that is not finite")
        return attributes

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self.weight
        super()._apply(fn, recurse)
        if self.weight is not weight:
            forget_calls(self)
        return self

    def _adapt_to(self, saved: Mapping[str, Any]) -> None:
        forget_calls(self)
        for name, blank in self._grid_buffers(saved).items():
            if blank is None or self._buffers[name] is None:
                self._buffers[name] = blank

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        return _stored.upgrade_int8_state(saved, self._channels)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_pickled_version"] == 1:
            _stored.upgrade_int8_layer(self)
