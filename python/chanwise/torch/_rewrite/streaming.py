"""Calls that make fewer passes over a large tensor than PyTorch's operations, where no gradient is needed.

Each gives None where it would gain nothing, or could not give the dtype and the strides of those operations.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chanwise import _core
from chanwise._options.activations import Activation
from chanwise._options.depthwise_block import Gate
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import batch_norm
from chanwise.torch._ops.decisions import remembered
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.gate import checked_gate, gate
from chanwise.torch._ops.layer_norm import checked_layer_norm
from chanwise.torch._ops.operators import FLOATING, MOST_AXES, convolved_dtype, has_kernels
from chanwise.torch._rewrite.layers import weights_of
from chanwise.torch._rewrite.stand_ins import has_channels_last
from chanwise.torch._rewrite.step import Step

# In elements. A GPU passes over fewer in less time than a call of ours takes the CPU.
LARGE = 1 << 20
# The same for `depthwise_block`, whose two norms cost a kernel launch each.
VERY_LARGE = 1 << 24

_Convolve = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of an input, a weight and a bias


class Dense:
    """activation(layer(x) + residual). On a GPU, PyTorch adds even a convolution's bias in a pass of its own."""

    def __init__(self, layer: Any, activation: Activation) -> None:
        self.layer, self.activation, self.step = layer, activation, Step(layer, activation)
        self.growth = layer.out_channels / layer.in_channels / math.prod(layer.stride)
        self.is_pointwise = layer.kernel_size == (1, 1) and self.step.sizings == [(1, 0)] * 2 and layer.groups == 1
        # With other counts, a matrix product's rows are not aligned for the tensor cores.
        self.is_aligned = layer.in_channels % 8 == layer.out_channels % 8 == 0
        self.way_of, self.way_into = remembered(self._way_of), remembered(self._way_into)

    def __call__(self, x: Any, residual: Any) -> Tensor | None:
        weight, bias = weights_of(self.layer)
        convolve, adds_bias = self.way_of(x, weight, residual)
        if convolve is None:
            return None
        if adds_bias:
            y = convolve(x, weight, bias)
            return activate(self.activation, y, True) if residual is None else y.add_(residual)
        y = convolve(x, weight, None)
        return batch_norm(y, *_adding(bias, y), activation=self.activation, residual=residual)  # type: ignore[no-any-return]

    def into_depthwise(self, conv: Any, activation: Activation, x: Any) -> Tensor | None:
        """activation(conv(self(x))), where the depthwise kernel adds the bias and activates as it loads."""
        (weight, bias), (filters, shift) = weights_of(self.layer), weights_of(conv)
        if (convolve := self.way_into(x, weight, filters)) is None:
            return None
        y = convolve(x, weight, None)
        # Two norms with the very same tensors would run apart.
        mean, variance, *others = _adding(None, y, filters.shape[0])
        return depthwise_block(  # type: ignore[no-any-return]
            *(y, filters, shift, conv.stride, conv.padding, conv.dilation),
            before=_adding(bias, y),
            activation_before=self.activation,
            after=(mean.detach(), variance.detach(), *others),
            activation=activation,
        )

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.layer._conv_forward(x, weight, bias)  # type: ignore[no-any-return]

    def _way_of(self, x: Any, weight: Tensor, residual: Any) -> tuple[_Convolve | None, bool]:
        """The convolution, and whether that should add the bias itself."""
        if type(x) is not Tensor or (residual is not None and not self.is_like_result(residual, x, weight)):
            return None, False
        has_both = residual is not None and self.activation != "identity"
        if not has_both and self.is_product(x, weight):
            return _as_product(x, weight), True
        return self.convolve if (x.is_cuda or has_both) and self.takes(x, weight, LARGE) else None, False

    def _way_into(self, x: Any, weight: Tensor, filters: Tensor) -> _Convolve | None:
        if not self.takes(x, weight, VERY_LARGE) or (x.stride(1) != 1 and has_channels_last(filters)):
            return None
        return _as_product(x, weight) if self.is_product(x, weight) else self.convolve

    def is_product(self, x: Tensor, weight: Tensor) -> bool:
        """Whether a matrix product should run, which adds the bias as it stores and takes the CPU less time to launch.

        In float32 it would lose the TF32 that a convolution may use.
        """
        is_image = self.is_pointwise and x.ndim == 4 and has_kernels(x)
        if not (is_image and x.is_contiguous(memory_format=torch.channels_last)):
            return False
        is_large = x.numel() * self.growth >= LARGE
        if x.is_cuda != (convolved_dtype(x).itemsize == 2) or not (self.is_aligned if is_large else x.is_cuda):
            return False
        is_last = 1 not in x.shape[1:] or (x.is_cuda and has_channels_last(weight))
        return is_last and tuple(weight.shape[1:]) == (x.shape[1], 1, 1)

    def takes(self, x: Any, weight: Tensor, least: int) -> bool:
        is_large = type(x) is Tensor and x.numel() * self.growth >= least and 1 not in x.shape[1:]
        return is_large and self.step.takes_one_pass(x, weight, None)

    def is_like_result(self, residual: Any, x: Tensor, weight: Tensor) -> bool:
        is_plain = type(residual) is Tensor and residual.dtype == convolved_dtype(x) and 1 not in x.shape[1:]
        return is_plain and self.step.takes_one_pass(x, weight, residual)


class Gated:
    """The product of the halves of a depthwise layer's result, of which `gate` is activated."""

    def __init__(self, layer: Any, activation: Activation, gate: Gate) -> None:
        self.layer, self.activation, self.gate, self.step = layer, activation, gate, Step(layer, "identity")

    def __call__(self, x: Any) -> Tensor | None:
        layer = self.layer
        is_whole = layer.out_channels % 2 == 0 and layer.out_channels > 2  # a half of one channel has no layout
        if not (is_whole and _is_large(x) and 1 not in x.shape[1:] and self.step.takes_one_pass(x, layer.weight, None)):
            return None
        if x.is_cpu and convolved_dtype(x).itemsize == 2:  # where the gate is slower than PyTorch's product
            return None
        window = layer.stride, layer.padding, layer.dilation
        y: Tensor = depthwise_block(x, layer.weight, layer.bias, *window, activation=self.activation, gate=self.gate)
        return y


def _as_product(x: Tensor, weight: Tensor) -> _Convolve:
    """A pointwise convolution with the channels last, for tensors that lie like these."""
    (batch, inputs, height, width), outputs = x.shape, weight.shape[0]
    rows = (batch * height * width, inputs), (inputs, 1)
    columns = (inputs, outputs), (weight.stride(1), weight.stride(0))
    image = (batch, outputs, height, width), (height * width * outputs, 1, width * outputs, outputs)
    is_watched = _core.torch_signature((x, weight)) is None or torch._C._is_torch_function_mode_enabled()
    # Inductor's function skips the dispatcher.
    restride: Any = _restrided if is_watched else getattr(torch._C._dynamo.guards, "_reinterpret_tensor", _restrided)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = restride(x, *rows), restride(weight, *columns)
        return restride(torch.mm(x, weight) if bias is None else torch.addmm(bias, x, weight), *image)  # type: ignore[no-any-return]

    return convolve


def _restrided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """It is no view, which autograd would not let anyone overwrite."""
    return tensor.as_strided(shape, strides).detach()


class Product:
    """The product of two factors, of which one may be activated, plus a residual, which may be added in place."""

    def __init__(self, activations: Sequence[Activation] = ("identity", "identity"), is_in_place: bool = False) -> None:
        self.activations, self.is_in_place = activations, is_in_place
        self.way_of = remembered(self._way_of)

    def __call__(self, first: Any, second: Any, residual: Any = None) -> Tensor | None:
        multiply, is_second = self.way_of(first, second, residual)
        if multiply is None:
            return None
        a, b = (second, first) if is_second else (first, second)
        return multiply(a, b, residual, self.activations[is_second])

    def _way_of(self, first: Any, second: Any, residual: Any) -> tuple[Callable[..., Tensor] | None, bool]:
        """The function, and whether the second factor is the gate."""
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return None, False
        is_plain = [one == "identity" for one in self.activations]
        is_second = not is_plain[1] or (is_plain[0] and second.numel() < first.numel())
        a, b = (second, first) if is_second else (first, second)
        return self.multiplier(a, b, residual, is_plain[is_second]), is_second

    def multiplier(self, a: Tensor, b: Tensor, residual: Any, is_plain: bool) -> Callable[..., Tensor] | None:
        if not (_is_large(b) and _is_floating_beside(a, b) and _lies_along(a.shape, a.stride(), b.shape, b.stride())):
            return None
        if residual is None:
            # The CPU's gate is slower than PyTorch's product in 16 bits.
            if (is_plain and a.shape == b.shape) or (b.is_cpu and b.itemsize == 2):
                return None
        elif not (_is_floating_beside(residual, b) and residual.shape == b.shape and residual.stride() == b.stride()):
            return None
        if a.dtype == b.dtype and (residual is None or residual.dtype == b.dtype):
            return checked_gate
        if self.is_in_place and residual.dtype != torch.result_type(a, b):
            return None
        return _mixed_gate


def _mixed_gate(a: Tensor, b: Tensor, residual: Tensor | None, activation: Activation) -> Tensor:
    return gate(a, b, activation, residual=residual)


class LayerNorm:
    """Takes the arguments of F.layer_norm."""

    def __init__(self) -> None:
        self.dtype_of = remembered(self._dtype_of)

    def __call__(self, x: Any, shape: Any, weight: Any, bias: Any, eps: Any) -> Tensor | None:
        if (dtype := self.dtype_of(x, shape, weight, bias)) is None:
            return None
        return checked_layer_norm(x, weight, bias, eps, x.ndim - 1, dtype)  # type: ignore[no-any-return]

    def of_layer(self, layer: nn.LayerNorm, x: Any) -> Tensor | None:
        return self(x, layer.normalized_shape, *weights_of(layer), layer.eps)

    @staticmethod
    def _dtype_of(x: Any, shape: Any, weight: Any, bias: Any) -> str | None:
        if not (_is_large(x) and isinstance(shape, tuple | list)) or tuple(shape) != x.shape[-1:] or x.stride(-1) != 1:
            return None
        is_cast = x.is_cuda and x.dtype != torch.float64 and torch.is_autocast_enabled("cuda")
        for one in (weight, bias):
            if one is not None and not (_is_floating_beside(one, x) and (is_cast or one.dtype == x.dtype)):
                return None
        if weight is not None and bias is not None and weight.dtype != bias.dtype:
            return None
        return FLOATING[torch.float32 if is_cast else x.dtype]


def _is_large(x: Any) -> bool:
    return type(x) is Tensor and has_kernels(x) and x.numel() >= LARGE and x.dtype in FLOATING and x.ndim <= MOST_AXES


def _is_floating_beside(one: Any, x: Tensor) -> bool:
    return type(one) in (Tensor, nn.Parameter) and one.dtype in FLOATING and one.device == x.device and has_kernels(one)


def _lies_along(a: Sequence[int], a_strides: Sequence[int], b: Sequence[int], b_strides: Sequence[int]) -> bool:
    """Whether the shape `a` broadcasts to `b`, and their product has the same strides whichever comes first."""
    if not 0 < len(a) <= len(b) or 1 in b[1:]:
        return False
    if a == b:
        return a_strides == b_strides
    axes = [
        (size, step, b[at], b_strides[at]) for at, (size, step) in enumerate(zip(a, a_strides, strict=True), -len(a))
    ]
    if any(size not in (1, whole) for size, _, whole, _ in axes):
        return False
    orders = zip(*((step, other) for size, step, _, other in axes if size > 1), strict=True)
    return all(list(steps) == sorted(steps, reverse=True) for steps in orders) and b_strides[0] == max(b_strides)


def _adding(bias: Tensor | None, x: Tensor, channels: int = 0) -> tuple[Any, ...]:
    """The arguments of a batch norm that only adds the bias."""
    if bias is not None and bias.dtype not in (x.dtype, torch.float32):  # as in a float16 model under bfloat16 autocast
        bias = bias.to(x.dtype)
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    make = _unit_statistics if is_captured else _kept_unit_statistics
    mean, variance = make(channels or x.shape[1], (x if bias is None else bias).dtype, x.device)
    return mean, variance, None, bias, False, 0.0, 1e-30


def _unit_statistics(channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.zeros(channels, dtype=dtype, device=device), torch.ones(channels, dtype=dtype, device=device)


@functools.cache
def _kept_unit_statistics(channels: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """A copy from the host is complete on return, so any stream may read them."""
    mean, variance = _unit_statistics(channels, dtype, torch.device("cpu"))
    return mean.to(device), variance.to(device)
