"""The float form: a convolution with the layers that are quantised together with it."""

from typing import Any

from torch import Tensor, nn

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise.torch._rewrite.layers import CONVS, OWN_FORWARD, is_plain_norm, pads_by_size, why_not_plain
from chanwise.torch.nn._depthwise import _DepthwiseConv
from chanwise.torch.quantization._conv import Conv, Options, finish


class FloatConv(Conv):
    """activation(norm(conv(input)) + residual), in one or two dimensions."""

    def __init__(self, conv: nn.Module, norm: nn.Module | None = None, activation: Activation = "identity") -> None:
        """Shares the parameters of `conv`, which is a convolution of torch.nn or cw.nn, and adopts `norm`."""
        if not isinstance(conv, CONVS):
            raise TypeError(f"conv must be a convolution, but is a {type(conv).__name__}")
        if reason := why_not_quantizable(conv):
            raise ValueError(f"conv {reason}")
        if norm is not None and not fits(norm, conv):
            raise ValueError(
                f"norm must be a batch norm of {_filters_of(conv)} channels, with running statistics and without hooks"
            )
        if (own := own_activation(conv)) != "identity" and (norm is not None or activation != "identity"):
            raise ValueError(f"conv ends in {own}, so neither a norm nor an activation can join it")
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__(_options_of(conv, activation if own == "identity" else own))
        self.weight = weight = conv.weight
        if self.transposed and weight.shape[1] > 1:
            self.weight = nn.Parameter(weight.detach().flatten(0, 1).unsqueeze(1), weight.requires_grad)
        self.register_parameter("bias", conv._parameters["bias"])
        self.norm = norm
        self.training = conv.training

    def _run(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.norm is None:
            return self._convolve(x, self.weight, self.bias, residual, self.activation)
        return finish(self.norm(self._convolve(x, self.weight, self.bias)), residual, self.activation)


def why_not_quantizable(conv: Any) -> str:
    """Empty if it is."""
    if (reason := why_not_plain(conv, may_be_transposed=True)) and not (reason == OWN_FORWARD and pads_by_size(conv)):
        return reason
    if conv.weight.ndim > 4:
        return "is three-dimensional"
    if getattr(conv, "transposed", False) and conv.groups != conv.in_channels:
        return "is transposed, and not depthwise"
    is_scaled = isinstance(conv, _DepthwiseConv) and (conv.alpha, conv.beta, conv.gamma) != (1, 1, 1)
    return "has an alpha, beta or gamma other than 1" if is_scaled else ""


def fits(norm: Any, conv: Any) -> bool:
    return is_plain_norm(norm) and bool(norm.num_features == _filters_of(conv))


def _filters_of(conv: Any) -> int:
    return int(conv.out_channels) if getattr(conv, "transposed", False) else len(conv.weight)


def own_activation(conv: Any) -> Activation:
    return conv.activation if isinstance(conv, _DepthwiseConv) else "identity"


def _options_of(conv: Any, activation: Activation) -> Options:
    if isinstance(conv, _DepthwiseConv):
        padding, groups = conv.padding, conv.channels
    elif pads_by_size(conv):
        return Options(
            "", conv.stride, "same", conv.dilation, conv.groups, "zeros", activation, False, conv.output_padding
        )
    elif isinstance(conv.padding, str) or conv.padding_mode != "zeros":
        ends = conv._reversed_padding_repeated_twice
        padding, groups = tuple(zip(ends[-2::-2], ends[::-2], strict=True)), conv.groups
    else:
        padding, groups = tuple((end, end) for end in conv.padding), conv.groups
    form = getattr(conv, "transposed", False), getattr(conv, "output_padding", 0)
    return Options("", conv.stride, padding, conv.dilation, groups, conv.padding_mode, activation, *form)
