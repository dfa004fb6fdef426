"""Depthwise convolution as layers."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from chanwise._options.activations import Activation
from chanwise._options.depthwise import PaddingMode, scales_of
from chanwise._options.geometry import Padding, PerAxis
from chanwise.torch._ops.depthwise_functional import depthwise_conv
from chanwise.torch._ops.jit_trace import shape_of
from chanwise.torch._ops.operators import check_tensors
from chanwise.torch._ops.options import check_choices, window_of
from chanwise.torch.nn._layer import Layer, counts, draw_parameters

_OPTIONS = ("stride", "padding", "dilation", "padding_mode", "activation", "alpha", "beta", "gamma")


# No subclass of nn.Conv*d: tools that fold a batch norm into those would fold it past the activation.
class _DepthwiseConv(Layer):
    _rank: ClassVar[int]

    def __init__(
        self,
        channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        *,
        multiplier: int = 1,
        bias: bool = True,
        padding_mode: PaddingMode = "zeros",
        activation: Activation = "identity",
        alpha: float = 1.0,
        beta: float = 1.0,
        gamma: float = 1.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Gives each of `channels` inputs `multiplier` filters. The other options are those of `depthwise_conv`."""
        super().__init__()
        (self.channels,), (self.multiplier,) = counts("channels", channels, 1), counts("multiplier", multiplier, 1)
        self.kernel_size = counts("kernel_size", kernel_size, self._rank)
        self.stride, self.dilation = counts("stride", stride, self._rank), counts("dilation", dilation, self._rank)
        self.padding, self.padding_mode, self.activation = padding, padding_mode, activation
        self.alpha, self.beta, self.gamma = scales_of(alpha, beta, gamma)
        # A mistake should show here, and not at the first call.
        check_choices(padding_mode, activation)
        window_of(self._rank, stride, padding, dilation, 0)

        filters = self.channels * self.multiplier
        self.weight = torch.nn.Parameter(torch.empty((filters, 1, *self.kernel_size), device=device, dtype=dtype))
        self.bias: Tensor | None
        self.register_parameter(
            "bias", torch.nn.Parameter(torch.empty(filters, device=device, dtype=dtype)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution that nn.Conv*d draws from."""
        draw_parameters(self, math.prod(self.kernel_size))

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """activation(alpha * conv(input) + beta * bias + gamma * residual). The batch axis is optional."""
        check_tensors({"input": input}, residual=residual)
        if input.ndim - self._rank not in (1, 2) or shape_of(input)[-self._rank - 1] != self.channels:
            raise ValueError(
                f"input must have {self.channels} channels, then {self._rank} spatial axes, "
                f"but has shape {tuple(input.shape)}"
            )
        options = {name: getattr(self, name) for name in _OPTIONS}
        if input.ndim == self._rank + 2:
            return depthwise_conv(input, self.weight, self.bias, residual=residual, **options)
        residual = None if residual is None else residual[None]
        return depthwise_conv(input[None], self.weight, self.bias, residual=residual, **options).squeeze(0)

    def extra_repr(self) -> str:
        defaults = {"multiplier": 1, "dilation": (1,) * self._rank, "padding_mode": "zeros", "activation": "identity"}
        defaults |= {"stride": (1,) * self._rank, "padding": 0, "alpha": 1, "beta": 1, "gamma": 1}
        changed = [name for name in ("multiplier", *_OPTIONS) if getattr(self, name) != defaults[name]]
        parts = [str(self.channels), *(f"{name}={getattr(self, name)!r}" for name in ("kernel_size", *changed))]
        return ", ".join(parts if self.bias is not None else [*parts, "bias=False"])


class DepthwiseConv1d(_DepthwiseConv):
    """Has the parameters of `nn.Conv1d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 1


class DepthwiseConv2d(_DepthwiseConv):
    """Has the parameters of `nn.Conv2d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 2


class DepthwiseConv3d(_DepthwiseConv):
    """Has the parameters of `nn.Conv3d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 3
