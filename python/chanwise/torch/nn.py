"""The operators as layers."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from chanwise._activations import Activation
from chanwise._form import PaddingMode, scales_of
from chanwise._geometry import Padding, PerAxis, per_axis
from chanwise._mixing_options import mixing_steps
from chanwise.torch._functional import depthwise_conv
from chanwise.torch._jit_trace import is_exporting, is_tracing, shape_of
from chanwise.torch._layer import Layer, has_additions
from chanwise.torch._mixing import local_share
from chanwise.torch._norm_relu_conv import norm_relu_conv
from chanwise.torch._operators import check_tensors, has_kernels
from chanwise.torch._options import check_choices, window_of
from chanwise.torch._transforms import is_transformed

__all__ = ["DepthwiseConv1d", "DepthwiseConv2d", "DepthwiseConv3d", "LocalShare2d", "NormReluConv2d"]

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
        (self.channels,), (self.multiplier,) = _counts("channels", channels, 1), _counts("multiplier", multiplier, 1)
        self.kernel_size = _counts("kernel_size", kernel_size, self._rank)
        self.stride, self.dilation = _counts("stride", stride, self._rank), _counts("dilation", dilation, self._rank)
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
        _draw(self, math.prod(self.kernel_size))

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
        words = [str(self.channels), *(f"{name}={getattr(self, name)!r}" for name in ("kernel_size", *changed))]
        return ", ".join(words if self.bias is not None else [*words, "bias=False"])


class DepthwiseConv1d(_DepthwiseConv):
    """Has the parameters of `nn.Conv1d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 1


class DepthwiseConv2d(_DepthwiseConv):
    """Has the parameters of `nn.Conv2d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 2


class DepthwiseConv3d(_DepthwiseConv):
    """Has the parameters of `nn.Conv3d(channels, channels * multiplier, kernel_size, groups=channels)`."""

    _rank = 3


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
        (self.in_channels,), (self.groups,) = _counts("in_channels", in_channels, 1), _counts("groups", groups, 1)
        (self.out_channels,) = _counts("out_channels", out_channels, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups ({groups}) must divide in_channels and out_channels")
        self.kernel_size = _counts("kernel_size", kernel_size, 2)
        self.spatial_groups = _counts("spatial_groups", spatial_groups, 2)
        self.stride, self.padding = mixing_steps(stride, padding).stride, padding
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
        _draw(self, math.prod(self.weight.shape[-4:-1]))

    def forward(self, input: Tensor) -> Tensor:
        y = local_share(input, self.weight, self.stride, self.padding)
        return y if self.bias is None else y + self.bias.to(y.dtype)[:, None, None]

    def extra_repr(self) -> str:
        names = ("kernel_size", "spatial_groups", "stride", "padding", "groups")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"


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
        (inputs,), (outputs,) = _counts("in_channels", in_channels, 1), _counts("out_channels", out_channels, 1)
        steps = mixing_steps(stride, per_axis("padding", padding, 2), dilation)
        window: Any = _counts("kernel_size", kernel_size, 2), steps.stride, steps.before, steps.dilation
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


def _draw(layer: torch.nn.Module, terms: int) -> None:
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -1 / math.sqrt(terms), 1 / math.sqrt(terms))


def _counts(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    values = per_axis(name, value, rank)
    if min(values) < 1:
        raise ValueError(f"{name} must be at least 1, but is {value!r}")
    return tuple(values)
