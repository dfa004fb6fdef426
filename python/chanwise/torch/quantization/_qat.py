"""The training form, which rounds as the int8 form will, and lets gradients through."""

from typing import Any

import torch
from torch import Tensor

from chanwise.torch._folding import fold_batch_norm, scale_and_shift
from chanwise.torch._operators import autocast
from chanwise.torch.quantization._conv import ACTIVATE, Conv, finish
from chanwise.torch.quantization._float import FloatConv
from chanwise.torch.quantization._observer import Observer, ObserverKind
from chanwise.torch.quantization._rounding import BIASES, WEIGHTS, fake_quantize, scale_for, steps_of


class QatConv(Conv):
    """A `FloatConv` with fake quantisation of its input, residual, weight, bias and output."""

    def __init__(self, layer: FloatConv, observer: ObserverKind = "moving_average", per_channel: bool = True) -> None:
        """Shares the parameters and the norm of `layer`."""
        super().__init__(layer)
        self.weight = layer.weight
        self.register_parameter("bias", layer._parameters["bias"])
        self.norm: Any = layer.norm
        self.input_observer, self.residual_observer, self.output_observer = (
            Observer(observer, layer.weight.device).train(layer.training) for _ in range(3)
        )
        self.per_channel, self.training = per_channel, layer.training
        self.observes_input, self.hands_on_int8 = True, False

    def _feed(self, successor: "QatConv") -> None:
        """Gives the two one scale between them. Each must be called for this one hand-over only."""
        successor.input_observer, successor.observes_input = self.output_observer, False
        self.hands_on_int8 = True

    def _int8_state(self) -> dict[str, Tensor]:
        """The state dict of the `Int8Conv` that computes what this layer does in evaluation mode."""
        scales = {"x_scale": self._scale("input"), "y_scale": self._scale("output")}
        if self.residual_observer._has_data():
            scales["residual_scale"] = self._scale("residual")
        with torch.no_grad():
            weight, bias = self._folded()
            w_scale = self._scale_of(weight)
            state = {"weight": steps_of(weight, w_scale, WEIGHTS).to(torch.int8), "w_scale": w_scale.flatten()}
            if bias is not None:
                if not bias.isfinite().all():
                    raise self._error("has a bias that is not finite")
                # Float32 rounds the upper limit past int32.
                steps = steps_of(bias, scales["x_scale"] * w_scale.flatten(), BIASES).double().clamp(*BIASES)
                state["bias"] = steps.to(torch.int32)
        return self._saved_numbers() | scales | state

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        dtype = autocast(x.new_empty(0))[0].dtype
        # The int8 kernels do not round their sums, so a model should not be judged by 16-bit ones.
        working = torch.float32 if self.is_depthwise and not self.training else dtype
        before, after = self._split_activation()
        if self.observes_input:
            self.input_observer(x)
        x_scale = self._scale("input")
        x = fake_quantize(x, x_scale).to(working)
        if residual is not None:
            self.residual_observer(residual)
            residual = fake_quantize(residual, self._scale("residual")).to(working)

        weight, bias = self._folded()
        w_scale = self._scale_of(weight)
        weight = steps_of(weight, w_scale, WEIGHTS) * w_scale
        with torch.autocast(x.device.type, enabled=False):
            if self.norm is not None and self.norm.training:
                bias = None if self.bias is None else self.bias.to(working)
                y = finish(self.norm(self._convolve(x, self._unfolded(weight).to(working), bias)), residual, before)
            else:
                if bias is not None:
                    bias_scale = x_scale * w_scale.flatten()
                    bias = (steps_of(bias, bias_scale, BIASES) * bias_scale).to(working)
                y = self._convolve(x, weight.to(working), bias, residual, before)
        self.output_observer(y)
        return ACTIVATE[after](fake_quantize(y, self._scale("output")).to(dtype))

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = self.weight.float(), None if self.bias is None else self.bias.float()
        return (weight, bias) if self.norm is None else fold_batch_norm(weight, bias, self.norm)

    def _unfolded(self, weight: Tensor) -> Tensor:
        """Where gamma is 0 nothing is left to divide. The float weight stands in, so that gamma can grow."""
        factor = scale_and_shift(self.norm)[0].view(-1, *[1] * (weight.ndim - 1)).float()
        is_lost = factor.abs() < torch.finfo(torch.float32).tiny
        return torch.where(is_lost, self.weight, weight / factor.masked_fill(is_lost, 1))

    def _scale_of(self, weight: Tensor) -> Tensor:
        """One for each filter, in a shape that broadcasts."""
        magnitudes = weight.detach().abs().amax(list(range(1, weight.ndim)), keepdim=True)
        return scale_for(magnitudes if self.per_channel else magnitudes.amax().expand_as(magnitudes), WEIGHTS)

    def _scale(self, tensor: str) -> Tensor:
        observer: Observer = getattr(self, f"{tensor}_observer")
        if not observer._has_data():
            raise self._error(
                f"has seen no data for its {tensor}: train or calibrate the model first, "
                "or have prepare_qat skip the layer if it never runs"
            )
        return observer.scale()
