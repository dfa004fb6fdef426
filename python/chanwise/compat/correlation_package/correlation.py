"""FlowNet2's correlation layer. As in the original, `corr_multiply` is ignored."""

import torch
from torch import Tensor

from chanwise._options.correlation import flownet
from chanwise.torch import correlation
from chanwise.torch._ops.correlation import plain_correlation

__all__ = ["Correlation", "CorrelationFunction"]


class CorrelationFunction:
    @staticmethod
    def apply(
        input1: Tensor,
        input2: Tensor,
        pad_size: int = 3,
        kernel_size: int = 3,
        max_displacement: int = 20,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> Tensor:
        return correlation(input1, input2, kernel_size, max_displacement, stride1, stride2, pad_size).contiguous()


class Correlation(torch.nn.Module):
    """`kernel_size` must be given: the original's default of 0 divides by zero."""

    def __init__(
        self,
        pad_size: int = 0,
        kernel_size: int = 0,
        max_displacement: int = 0,
        stride1: int = 1,
        stride2: int = 2,
        corr_multiply: int = 1,
    ) -> None:
        super().__init__()
        flownet(kernel_size, max_displacement, stride1, stride2, pad_size, True)  # raises if they are invalid
        self.pad_size = pad_size
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride1 = stride1
        self.stride2 = stride2
        self.corr_multiply = corr_multiply

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return CorrelationFunction.apply(
            input1, input2, self.pad_size, self.kernel_size, self.max_displacement, self.stride1, self.stride2
        )

    def _formula(self, input1: Tensor, input2: Tensor) -> Tensor:
        """For `chanwise.torch.plain`."""
        comparison = flownet(self.kernel_size, self.max_displacement, self.stride1, self.stride2, self.pad_size, True)
        return plain_correlation(input1, input2, *comparison).flatten(1, 2).contiguous()
