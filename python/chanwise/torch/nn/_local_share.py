"""Local-share convolution as a layer."""

import math

import torch
from torch import Tensor

from chanwise._options.dense_conv import conv_steps
from chanwise._options.geometry import Padding, PerAxis
from chanwise.torch._ops.dense_conv import local_share
from chanwise.torch.nn._layer import Layer, counts, draw_parameters


class LocalShare2d(Layer):
    """A convolution with a filter for each of `spatial_groups` equal tiles of its output. See `local_share`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        spatial_groups: PerAxis = 1,
        stride: PerAxis = 1,
        padding: Padding = 0,
        *,
        groups: int = 1,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """All tiles share the bias, which has a value for each output channel."""
        super().__init__()
        (self.in_channels,), (self.groups,) = counts("in_channels", in_channels, 1), counts("groups", groups, 1)
        (self.out_channels,) = counts("out_channels", out_channels, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups ({groups}) must divide in_channels and out_channels")
        self.kernel_size = counts("kernel_size", kernel_size, 2)
        self.spatial_groups = counts("spatial_groups", spatial_groups, 2)
        self.stride, self.padding = conv_steps(stride, padding).stride, padding
        shape = (
            *self.spatial_groups,
            self.in_channels // self.groups,
            *self.kernel_size,
            self.out_channels // self.groups,
        )
        self.weight = torch.nn.Parameter(
            torch.empty(shape if self.groups == 1 else (self.groups, *shape), device=device, dtype=dtype)
        )
        self.bias: Tensor | None
        self.register_parameter("bias", torch.nn.Parameter(self.weight.new_empty(self.out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution that nn.Conv2d draws from."""
        draw_parameters(self, math.prod(self.weight.shape[-4:-1]))

    def forward(self, input: Tensor) -> Tensor:
        y = local_share(input, self.weight, self.stride, self.padding)
        return y if self.bias is None else y + self.bias.to(y.dtype)[:, None, None]

    def extra_repr(self) -> str:
        names = ("kernel_size", "spatial_groups", "stride", "padding", "groups")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"
