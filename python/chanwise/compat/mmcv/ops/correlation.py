"""mmcv's correlation layer."""

import torch
from torch import Tensor

from chanwise._options.correlation import sampler
from chanwise._options.geometry import PerAxis
from chanwise.torch import correlation_sample
from chanwise.torch._ops.correlation import plain_correlation

__all__ = ["Correlation", "CorrelationFunction"]

_OPTIONS = ("kernel_size", "max_displacement", "stride", "padding", "dilation", "dilation_patch")


class CorrelationFunction:
    @staticmethod
    def apply(
        input1: Tensor,
        input2: Tensor,
        kernel_size: PerAxis = 1,
        max_displacement: int = 1,
        stride: PerAxis = 1,
        padding: PerAxis = 1,
        dilation: PerAxis = 1,
        dilation_patch: PerAxis = 1,
    ) -> Tensor:
        """As in the original, `padding` defaults to 1 here, and to 0 in the layer."""
        options = kernel_size, 2 * max_displacement + 1, stride, padding, dilation, dilation_patch
        return correlation_sample(input1, input2, *options).contiguous()


class Correlation(torch.nn.Module):
    """`chanwise.torch.correlation_sample`, with a patch of 2 * max_displacement + 1."""

    def __init__(
        self,
        kernel_size: PerAxis = 1,
        max_displacement: int = 1,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        dilation_patch: PerAxis = 1,
    ) -> None:
        super().__init__()
        if max_displacement < 0:
            raise ValueError(f"max_displacement must be at least 0, but is {max_displacement!r}")
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return CorrelationFunction.apply(input1, input2, *(getattr(self, name) for name in _OPTIONS))

    def _formula(self, input1: Tensor, input2: Tensor) -> Tensor:
        """For `chanwise.torch.plain`."""
        window, reach, *steps = (getattr(self, name) for name in _OPTIONS)
        return plain_correlation(input1, input2, *sampler(window, 2 * reach + 1, *steps)).contiguous()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _OPTIONS)
