"""The training form, which rounds as the int8 form will, and lets gradients through."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import CLAMPS
from chanwise.torch import _stored
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.jit_trace import is_exporting_to_onnx
from chanwise.torch._ops.operators import autocast
from chanwise.torch._rewrite.folding import fold_batch_norm
from chanwise.torch.quantization._conv import Conv, finish
from chanwise.torch.quantization._float import FloatConv
from chanwise.torch.quantization._observer import Observer, ObserverKind, Statistics
from chanwise.torch.quantization._onnx import in_onnx
from chanwise.torch.quantization._rounding import (
    TINY,
    Grid,
    along_filters,
    balancing_scale,
    in_whole_units,
    weight_steps,
)


class QatConv(Conv):
    """A `FloatConv` with fake quantisation of its weight, and of its input if it is depthwise.

    With `round_all`, any layer rounds its input, its residual and its output, and each value to its nearest integer.
    """

    _version = 2

    def __init__(
        self, layer: FloatConv, observer: ObserverKind = "recent", per_channel: bool = True, round_all: bool = False
    ) -> None:
        """Shares the parameters and the norm of `layer`."""
        super().__init__(layer)
        self.weight = layer.weight
        self.register_parameter("bias", layer._parameters["bias"])
        self.norm: Any = layer.norm
        self.input_observer, self.residual_observer, self.output_observer = (
            Observer(observer, layer.weight.device, channels).train(layer.training)
            for channels in (self._channels, len(layer.weight), len(layer.weight))
        )
        self.per_channel, self.round_all, self.training = per_channel, round_all, layer.training

    @torch.no_grad()
    def _int8_state(self) -> dict[str, Tensor]:
        """The state dict of the `Int8Conv` that computes what this layer does in evaluation mode."""
        inputs = self._stored("input")
        grids = {"x": self._input_grid(inputs)}
        if self.round_all:
            grids["y"] = self._stored("output").grid()
            if self.residual_observer.seen:
                grids["residual"] = self._stored("residual").grid()
        steps, w_scale, x_scale, _, bias = self._quantized(inputs, grids["x"])
        state = {"weight": steps.to(torch.int8), "w_scale": w_scale, "x_scale": x_scale, "bias": bias}
        if not self.round_all and self.output_observer.seen:
            state["y_range"] = self._stored("output").grid().ends()
            if not self.is_depthwise:
                state |= {"x_range": inputs.grid().ends(), "x_mean": inputs.mean}
        for name, grid in grids.items():
            if grid is not None:
                state |= {f"{name}_{field}": values for field, values in grid._asdict().items()}
        return super()._saved_numbers() | state

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        is_fixed = is_exporting_to_onnx() and not any(module.training for module in self.children())
        if is_fixed and (exported := in_onnx(self, x, residual)) is not None:
            return exported
        dtype = autocast(x.new_empty(0))[0].dtype
        # The int8 kernels do not round their sums, so a model should not be judged by 16-bit ones.
        working = torch.float32 if self.is_depthwise and not self.training else dtype
        trains_norm = self.norm is not None and self.norm.training
        observes_output = self.round_all or self.output_observer.training  # ONNX needs its range in any case
        before, after = self._split_activation(self.round_all or (observes_output and self.activation not in CLAMPS))
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            inputs = self._observe("input", x)
            grid = self._input_grid(inputs)
            # One bad batch must spoil neither the running statistics nor, once saturated, the later layers' ranges.
            if trains_norm if grid is None else self.input_observer.training:
                x = x.nan_to_num(0, 0, 0)
            if grid is not None:
                x = grid.fake_quantize(x)
            x = x.to(working)
            if residual is not None:
                if self.round_all:
                    residual = self._observe("residual", residual).grid().fake_quantize(residual)
                residual = residual.to(working)

            if trains_norm:
                weight, bias = self._unfolded()
                rounded = self._rounded_before_norm(weight, x, grid)
                bias = bias - self._drift(rounded, weight, inputs)
                y = finish(self.norm(self._convolve(x, rounded.to(working), bias.to(working))), residual, before)
            else:
                *_, weight, bias = self._quantized(inputs, grid)
                y = self._convolve(x, weight.to(working), bias.to(working), residual, before)
            if observes_output:
                outputs = self._observe("output", activate(after, y.detach()) if after in CLAMPS else y)
                y = outputs.grid().fake_quantize(y) if self.round_all else y
        return activate(after, y.to(dtype))

    def _in_floats(self) -> FloatConv:
        """What it was made from."""
        group = FloatConv.__new__(FloatConv)
        Conv.__init__(group, self)
        group.weight, group.norm, group.training = self.weight, self.norm, self.training
        group.register_parameter("bias", self._parameters["bias"])
        return group

    def _unfolded(self) -> tuple[Tensor, Tensor]:
        weight = self.weight.float()
        return weight, weight.new_zeros(weight.shape[0]) if self.bias is None else self.bias.float()

    def _quantized(self, inputs: Statistics, grid: Grid | None) -> tuple[Tensor, ...]:
        """With the norm folded in: the three results of `_steps`, the weight that they stand for, and its bias."""
        weight, bias = self._unfolded() if self.norm is None else fold_batch_norm(*self._unfolded(), self.norm)
        steps, w_scale, x_scale = self._steps(weight, grid)
        rounded = self._real_weight(steps, w_scale, x_scale)
        bias = bias - self._drift(rounded, weight, inputs)
        return steps, w_scale, x_scale, rounded, in_whole_units(bias, w_scale) if self.round_all else bias

    def _steps(self, weight: Tensor, grid: Grid | None) -> tuple[Tensor, Tensor, Tensor]:
        """The integers, and the scales of the filters and of the input channels.

        A rounded input's scales fold into the weight, so that a filter's products all have one unit. An input that
        stays in floating point can have any, and gets those that suit the weight.
        """
        x_scale = balancing_scale(weight, self.groups) if grid is None else grid.scale
        weight = weight * self._along_inputs(x_scale)
        return *weight_steps(weight, self.per_channel, keeps_sums=not self.round_all), x_scale

    def _rounded(self, weight: Tensor, grid: Grid | None) -> Tensor:
        return self._real_weight(*self._steps(weight, grid))

    def _rounded_before_norm(self, weight: Tensor, x: Tensor, grid: Grid | None) -> Tensor:
        """Rounds as if the norm were folded in. That changes nothing for a filter which has a scale of its own."""
        if self.per_channel:
            return self._rounded(weight, grid)
        with torch.no_grad():
            # The running variance would have moved by the time a checkpoint recomputes this.
            y = self._convolve(x, weight.to(x.dtype), None).float()
            factor = (y.var([0, *range(2, y.ndim)]) + self.norm.eps).rsqrt()
            factor = along_filters(factor if self.norm.weight is None else factor * self.norm.weight.float(), weight)
        # Where gamma is 0 nothing is left to divide. The float weight stands in, so that gamma can grow.
        is_lost = factor.abs() < TINY
        return weight.where(is_lost, self._rounded(weight * factor, grid) / factor.masked_fill(is_lost, 1))

    def _drift(self, rounded: Tensor, weight: Tensor, inputs: Statistics) -> Tensor:
        """What rounding the weight adds to each channel's mean output. The bias takes it back."""
        drift = ((rounded - weight).detach() * self._along_inputs(inputs.mean)).sum(list(range(1, weight.ndim)))
        return drift / math.prod(self.stride) if self.transposed else drift

    def _input_grid(self, inputs: Statistics) -> Grid | None:
        return inputs.grid() if self.is_depthwise or self.round_all else None

    def _observe(self, tensor: str, x: Tensor) -> Statistics:
        observer: Observer = getattr(self, f"{tensor}_observer")
        if not observer.training and not observer._has_data():
            raise self._no_data(tensor)
        statistics: Statistics = observer(x)
        return statistics

    def _stored(self, tensor: str) -> Statistics:
        observer: Observer = getattr(self, f"{tensor}_observer")
        if not observer.seen:
            raise self._no_data(tensor)
        return observer._stored()

    def _no_data(self, tensor: str) -> ValueError:
        return self._error(
            f"has seen no data for its {tensor}, or only NaN and Inf: train or calibrate the model first, "
            "or have prepare_qat skip the layer if it never runs"
        )

    def _saved_numbers(self) -> dict[str, Tensor]:
        return super()._saved_numbers() | {"round_all": torch.tensor(int(self.round_all), device="cpu")}

    def _checked(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        return super()._checked(saved) | {"round_all": bool(saved.get("round_all", self.round_all))}

    def _upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        return _stored.upgrade_qat_state(saved)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["_pickled_version"] == 1:
            _stored.upgrade_qat_layer(self)
