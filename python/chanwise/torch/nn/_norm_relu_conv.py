"""Batch norm, ReLU and a convolution as one layer."""

from typing import Any

import torch
from torch import Tensor

from chanwise._options.dense_conv import conv_steps
from chanwise._options.geometry import PerAxis, per_axis
from chanwise.torch._ops.jit_trace import is_exporting, is_tracing
from chanwise.torch._ops.norm_relu_conv import norm_relu_conv
from chanwise.torch._ops.operators import check_tensors, has_kernels
from chanwise.torch._ops.transforms import is_transformed
from chanwise.torch.nn._layer import Layer, counts, has_additions


class NormReluConv2d(Layer):
    """Batch norm, ReLU and a convolution, which keep only their input for the backward pass.

    It has the children of `nn.Sequential(nn.BatchNorm2d(...), nn.ReLU(), nn.Conv2d(...))`, and so its state dict.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        *,
        bias: bool = True,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        (inputs,), (outputs,) = counts("in_channels", in_channels, 1), counts("out_channels", out_channels, 1)
        steps = conv_steps(stride, per_axis("padding", padding, 2), dilation)
        window: Any = counts("kernel_size", kernel_size, 2), steps.stride, steps.before, steps.dilation
        self._adopt(
            torch.nn.BatchNorm2d(inputs, eps, momentum, affine, track_running_stats, device, dtype),
            torch.nn.Conv2d(
                inputs, outputs, window[0], window[1], window[2], window[3], bias=bias, device=device, dtype=dtype
            ),
        )

    @classmethod
    def from_modules(cls, norm: torch.nn.BatchNorm2d, conv: torch.nn.Conv2d) -> "NormReluConv2d":
        """A block around these very modules, and so with their parameters and statistics."""
        if not _can_fuse(norm, conv):
            raise ValueError(
                "norm must be an nn.BatchNorm2d, and conv an nn.Conv2d with groups=1 and zero padding given in "
                "numbers, both without hooks"
            )
        if norm.num_features != conv.in_channels:
            raise ValueError(f"norm has {norm.num_features} channels, but conv takes {conv.in_channels}")
        block = cls.__new__(cls)
        Layer.__init__(block)
        block._adopt(norm, conv)
        return block

    def _adopt(self, norm: torch.nn.Module, conv: torch.nn.Module) -> None:
        for index, module in enumerate((norm, torch.nn.ReLU(), conv)):
            self.add_module(str(index), module)
        self.training = norm.training

    @property
    def norm(self) -> Any:
        return self._modules["0"]

    @property
    def conv(self) -> Any:
        return self._modules["2"]

    def forward(self, input: Tensor) -> Tensor:
        check_tensors({"input": input})
        norm, relu, conv = self.norm, self._modules["1"], self.conv
        is_recorded = is_tracing() or is_transformed() or is_exporting()
        keeps = torch.is_grad_enabled() and not is_recorded and input.numel() > 0
        # A tool may have replaced a child, as with a synchronised norm.
        if keeps and has_kernels(input) and _can_fuse(norm, conv) and _is_plain(relu, torch.nn.ReLU):
            return norm_relu_conv(input, norm, conv)
        y: Tensor = conv(relu(norm(input)))  # type: ignore[misc]
        return y


def _is_plain(module: Any, kind: type[torch.nn.Module]) -> bool:
    # Pruning and the older weight norm compute a weight in a hook, which only a call of the module runs.
    return type(module) is kind and not has_additions(module)


def _can_fuse(norm: Any, conv: Any) -> bool:
    if not (_is_plain(norm, torch.nn.BatchNorm2d) and _is_plain(conv, torch.nn.Conv2d)):
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
