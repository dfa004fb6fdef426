"""One call of a shortcut."""

from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import Activation
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.decisions import remembered
from chanwise.torch._ops.jit_trace import is_tracing
from chanwise.torch._ops.operators import autocast, convolved_dtype, has_kernels
from chanwise.torch._ops.options import window_of
from chanwise.torch._rewrite.filter import axes_of
from chanwise.torch._rewrite.layers import is_depthwise, weights_of
from chanwise.torch._rewrite.stand_ins import has_channels_last
from chanwise.torch.nn._depthwise import _DepthwiseConv


def like_input(x: Tensor, y: Tensor, *, leads: bool, widens: bool) -> Tensor:
    """`y` with the layout and type that it had while `x`, or a norm of it, was an operand of its sum."""
    if widens and y.dtype != x.dtype:
        y = y.to(torch.promote_types(y.dtype, x.dtype))
    return torch.empty_like(x, dtype=y.dtype).copy_(y) if leads and y.stride() != x.stride() else y


class Step:
    """activation(layer(x) + residual), with the type and strides that the separate operations gave it."""

    def __init__(
        self,
        layer: Any,
        activation: Activation,
        *,
        input_leads: bool = False,
        residual_leads: bool = False,
        input_widens: bool = False,
        residual_widens: bool = False,
    ) -> None:
        """An operand leads if it gives the sum its layout, and widens if the sum is promoted to its type."""
        self.layer, self.activation = layer, activation
        self.input_leads, self.residual_leads = input_leads, residual_leads
        self.input_widens, self.residual_widens = input_widens, residual_widens
        self.is_depthwise = is_depthwise(layer)
        scales = (layer.alpha, layer.beta) if isinstance(layer, _DepthwiseConv) else (1.0, 1.0)
        self.channels = layer.channels if isinstance(layer, _DepthwiseConv) else layer.in_channels
        axes = axes_of(layer)
        self.sizings = [axis.sizing for axis in axes]
        padding: Any = [axis.padding for axis in axes] if axes[0].padding is not None else "same"
        window = window_of(len(axes), layer.stride, padding, layer.dilation, 0)
        self.options = None, None, window, layer.padding_mode, activation, *scales, 1.0, False
        self.is_one_call = remembered(self._is_one_call)

    def __call__(self, x: Any, residual: Any = None) -> Tensor:
        layer = self.layer
        if self.is_depthwise:
            weight, bias = weights_of(layer)
            if self.is_one_call(x, weight, residual):
                return depthwise.forward(*autocast(x, weight, bias, residual), *self.options)  # type: ignore[no-any-return]
        y = like_input(x, layer(x), leads=self.input_leads, widens=self.input_widens)
        if residual is not None:
            total = residual + y if self.residual_leads else y + residual
            y = total if self.residual_widens else total.to(y.dtype)
        return activate(self.activation, y)

    def _is_one_call(self, x: Any, weight: Tensor, residual: Any) -> bool:
        if not self.takes_one_pass(x, weight, residual):
            return False
        dtype = convolved_dtype(x)
        others = [one.dtype for one in (residual, x if self.input_widens else None) if one is not None]
        return all(one == dtype for one in (convolved_dtype(weight), *others))

    def takes_one_pass(self, x: Any, weight: Tensor, residual: Any) -> bool:
        """Whether the kernel's result has the layout of PyTorch's, and the residual its shape."""
        if not isinstance(x, Tensor) or is_tracing() or not has_kernels(x):
            return False
        if x.ndim != weight.ndim or x.shape[1] != self.channels or not x.is_floating_point():
            return False
        is_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
        if not (is_last or (x.is_contiguous() and not has_channels_last(weight))):
            return False
        if residual is None:
            return True
        sizes = [
            (size + growth + step - 1) // step for size, (step, growth) in zip(x.shape[2:], self.sizings, strict=True)
        ]
        return (
            isinstance(residual, Tensor)
            and residual.shape == (x.shape[0], weight.shape[0], *sizes)
            and residual.device == x.device
            and residual.is_contiguous(memory_format=torch.channels_last if is_last else torch.contiguous_format)
        )
