"""The layer and its function."""

import torch
from torch import Tensor

from chanwise._options.correlation import sampler
from chanwise._options.geometry import PerAxis
from chanwise.torch import correlation_sample
from chanwise.torch._ops.correlation import plain_correlation

__all__ = ["SpatialCorrelationSampler", "SpatialCorrelationSamplerFunction", "spatial_correlation_sample"]


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: PerAxis = 1,
    patch_size: PerAxis = 1,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    dilation_patch: PerAxis = 1,
) -> Tensor:
    """`chanwise.torch.correlation_sample`, under the original's names and with its contiguous result."""
    options = kernel_size, patch_size, stride, padding, dilation, dilation_patch
    return correlation_sample(input1, input2, *options).contiguous()


class SpatialCorrelationSamplerFunction:
    apply = staticmethod(spatial_correlation_sample)


class SpatialCorrelationSampler(torch.nn.Module):
    def __init__(
        self,
        kernel_size: PerAxis = 1,
        patch_size: PerAxis = 1,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        dilation_patch: PerAxis = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return spatial_correlation_sample(input1, input2, *self._options())

    def _formula(self, input1: Tensor, input2: Tensor) -> Tensor:
        """For `chanwise.torch.plain`."""
        return plain_correlation(input1, input2, *sampler(*self._options())).contiguous()

    def _options(self) -> tuple[PerAxis, ...]:
        return self.kernel_size, self.patch_size, self.stride, self.padding, self.dilation, self.dilation_patch
