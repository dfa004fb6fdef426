"""Stands in for the large-filter layer of RepLKNet and SLaK, in any floating-point type and on the CPU too."""

from typing import Any

import torch
from torch import Tensor

from chanwise.torch import conv2d

__all__ = ["DepthWiseConv2dImplicitGEMM"]


class DepthWiseConv2dImplicitGEMM(torch.nn.Conv2d):
    """A depthwise layer that keeps the image's size. `kernel` is an odd number, or a pair of them."""

    def __init__(self, channels: int, kernel: int | tuple[int, int], bias: bool = False) -> None:
        super().__init__(channels, channels, kernel, groups=channels, bias=bias)
        if len(self.kernel_size) != 2 or any(taps % 2 == 0 for taps in self.kernel_size):
            raise ValueError(f"kernel must be an odd number or a pair of them, but is {kernel!r}")
        self.padding = tuple(taps // 2 for taps in self.kernel_size)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer that the original pickled says that it has no padding."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.padding = tuple(taps // 2 for taps in self.kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        """Under autocast too, it computes in the type of `x`."""
        if x.is_meta or not torch.is_autocast_enabled(x.device.type):
            return conv2d(x, self.weight, self.bias, padding=self.padding, groups=self.groups)
        weight, bias = self.weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return conv2d(x, weight, bias, padding=self.padding, groups=self.groups)
