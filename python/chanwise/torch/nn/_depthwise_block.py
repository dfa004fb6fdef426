"""A depthwise convolution and the norms or the gate around it as one layer."""

from typing import Any

from torch import Tensor, nn

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.depthwise_block import Gate, check_gates
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import arguments_of
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.gate import glu
from chanwise.torch.nn._layer import Layer, has_additions

# The norm that takes each convolution's tensors.
_NORMS: dict[Any, Any] = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}


class DepthwiseBlock(Layer):
    """activation(after(conv(activation_before(before(input))))), made of PyTorch's own layers.

    They are called in turn if one is of another class, such as `nn.SyncBatchNorm`, or has a hook. In place of a norm,
    `gate_before` or `gate` may be "first" or "second": that half of the channels, activated, multiplies the other.
    """

    # A pickle may lack these.
    gate_before: Gate | None = None
    gate: Gate | None = None

    def __init__(
        self,
        conv: nn.Module,
        *,
        before: nn.Module | None = None,
        activation_before: Activation = "identity",
        gate_before: Gate | None = None,
        after: nn.Module | None = None,
        activation: Activation = "identity",
        gate: Gate | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(conv, nn.Conv1d | nn.Conv2d | nn.Conv3d) or conv.groups != conv.in_channels:
            raise ValueError("conv must be an nn.Conv1d, nn.Conv2d or nn.Conv3d with one group for each input channel")
        check_choice("activation_before", activation_before, ACTIVATIONS)
        check_choice("activation", activation, ACTIVATIONS)
        check_gates(gate_before, before, gate, after)
        if gate is not None and conv.out_channels % 2 != 0:
            raise ValueError("gate needs a conv with an even number of output channels")
        self.before, self.conv, self.after = before, conv, after
        self.activation_before, self.activation = activation_before, activation
        self.gate_before, self.gate = gate_before, gate

    def forward(self, input: Tensor) -> Tensor:
        conv, norms = self.conv, (self.before, self.after)
        kind = _NORMS.get(type(conv))
        is_plain = kind and conv.padding_mode == "zeros" and input.ndim == conv.weight.ndim and not has_additions(conv)
        if not is_plain or any(norm is not None and (type(norm) is not kind or has_additions(norm)) for norm in norms):
            y = conv(self._beside(input, self.before, self.activation_before, self.gate_before))
            return self._beside(y, self.after, self.activation, self.gate)
        before, after = (None if norm is None else arguments_of(norm) for norm in norms)
        options: Any = {"activation_before": self.activation_before, "activation": self.activation}
        options |= {"gate_before": self.gate_before, "gate": self.gate}
        window: Any = conv.stride, conv.padding, conv.dilation
        result: Tensor = depthwise_block(input, conv.weight, conv.bias, *window, before=before, after=after, **options)
        return result

    def _beside(self, x: Tensor, norm: nn.Module | None, activation: Activation, gate: Gate | None) -> Tensor:
        if gate is not None:
            return glu(x, activation, 1 - self.conv.weight.ndim, gate == "first")
        return activate(activation, x if norm is None else norm(x))

    def extra_repr(self) -> str:
        gates = "".join(f", {name}={half!r}" for name in ("gate_before", "gate") if (half := getattr(self, name)))
        return f"activation_before={self.activation_before!r}, activation={self.activation!r}{gates}"
