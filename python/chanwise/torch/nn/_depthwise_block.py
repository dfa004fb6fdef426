"""A depthwise convolution and the norms around it as one layer."""

from typing import Any

from torch import Tensor, nn

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import arguments_of
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch.nn._layer import Layer, has_additions

# The norm that takes each convolution's tensors.
_NORMS: dict[Any, Any] = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


class DepthwiseBlock(Layer):
    """activation(after(conv(activation_before(before(input))))), made of PyTorch's own layers.

    They are called in turn if one is of another class, such as `nn.SyncBatchNorm`, or has a hook.
    """

    def __init__(
        self,
        conv: nn.Module,
        *,
        before: nn.Module | None = None,
        activation_before: Activation = "identity",
        after: nn.Module | None = None,
        activation: Activation = "identity",
    ) -> None:
        super().__init__()
        if not isinstance(conv, nn.Conv1d | nn.Conv2d | nn.Conv3d) or conv.groups != conv.in_channels:
            raise ValueError("conv must be an nn.Conv1d, nn.Conv2d or nn.Conv3d with one group for each input channel")
        check_choice("activation_before", activation_before, ACTIVATIONS)
        check_choice("activation", activation, ACTIVATIONS)
        self.before, self.conv, self.after = before, conv, after
        self.activation_before, self.activation = activation_before, activation

    def forward(self, input: Tensor) -> Tensor:
        conv, norms = self.conv, (self.before, self.after)
        kind = _NORMS.get(type(conv))
        is_plain = kind and conv.padding_mode == "zeros" and input.ndim == conv.weight.ndim and not has_additions(conv)
        if not is_plain or any(norm is not None and (type(norm) is not kind or has_additions(norm)) for norm in norms):
            y = conv(activate(self.activation_before, input if self.before is None else self.before(input)))
            return activate(self.activation, y if self.after is None else self.after(y))
        before, after = (None if norm is None else arguments_of(norm) for norm in norms)
        options: Any = {"activation_before": self.activation_before, "activation": self.activation}
        window: Any = conv.stride, conv.padding, conv.dilation
        result: Tensor = depthwise_block(input, conv.weight, conv.bias, *window, before=before, after=after, **options)
        return result

    def extra_repr(self) -> str:
        return f"activation_before={self.activation_before!r}, activation={self.activation!r}"
