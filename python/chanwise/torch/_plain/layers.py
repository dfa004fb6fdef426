"""Each of our layers in those of `torch.nn`, and what they lack as a `torch.fx` trace of its decomposition."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from chanwise._options.dense_conv import conv_steps
from chanwise.torch._ops.activations import layer_of_activation
from chanwise.torch._ops.dense_conv import plain_local_share
from chanwise.torch._ops.depthwise_formula import depends_on_size, ends_of, is_symmetric, padded, scaled
from chanwise.torch._ops.gate import plain_gate
from chanwise.torch._ops.layer_norm import plain_layer_norm
from chanwise.torch._ops.options import window_of
from chanwise.torch._rewrite.stand_ins import Folded, Zeros
from chanwise.torch.nn import BatchNormAct, DepthwiseBlock, LayerNorm, LocalShare2d, NormReluConv2d
from chanwise.torch.nn._depthwise import _DepthwiseConv
from chanwise.torch.quantization import FloatConv, Int8Conv
from chanwise.torch.quantization._conv import Conv
from chanwise.torch.quantization._rounding import LEAST, MOST

Parts = dict[str, nn.Module | None]  # that run in turn

_PADS = {"zeros": "ZeroPad", "reflect": "ReflectionPad", "replicate": "ReplicationPad", "circular": "CircularPad"}


class Setting(NamedTuple):
    with_residual: bool  # whether a call may give the layer one
    dtype: torch.dtype  # of the model, which an int8 layer does not know


def takes_residual(layer: nn.Module) -> bool:
    return isinstance(layer, _DepthwiseConv | BatchNormAct | Conv)


@functools.singledispatch
def plain_layer(layer: Any, setting: Setting) -> nn.Module | None:
    """Of a layer whose children are plain already. A drop-in layer has a `_formula`, or extends one of PyTorch's."""
    if hasattr(layer, "_formula"):
        return _traced(type(layer).__name__, layer._formula)
    if isinstance(layer, nn.Conv2d):
        conv = nn.Conv2d.__new__(nn.Conv2d)
        vars(conv).update(vars(layer), _reversed_padding_repeated_twice=[e for e in layer.padding[::-1] for _ in "ab"])
        conv._parameters, conv._buffers, conv._modules = {}, {}, {}
        for name in ("weight", "bias"):
            vars(conv).pop(name, None)
            conv.register_parameter(name, _parameter(getattr(layer, name)))
        return conv
    return None


@plain_layer.register
def _(layer: _DepthwiseConv, setting: Setting) -> nn.Module:
    weight, bias = scaled(layer.weight, layer.alpha), scaled(layer.bias, layer.beta)
    parts = _convolution(layer, weight, bias, layer.channels)
    return _with_residual(setting, parts, {"activation": layer_of_activation(layer.activation)}, scale=layer.gamma)


@plain_layer.register
def _(layer: FloatConv, setting: Setting) -> nn.Module:
    parts = _convolution(layer, layer.weight, layer.bias, layer.groups) | {"norm": layer.norm}
    return _with_residual(setting, parts, {"activation": layer_of_activation(layer.activation)})


@plain_layer.register
def _(layer: Int8Conv, setting: Setting) -> nn.Module:
    def rounding(name: str) -> nn.Module | None:
        if (grid := layer._grid(name)) is None:
            return None
        scale, zero_point = (values.float().view(-1, *[1] * (layer.weight.ndim - 2)) for values in grid)
        return _traced("Round", _rounded, scale=scale, inverse=scale.reciprocal(), zero_point=zero_point)

    weight = layer._real_weight(layer.weight, layer.w_scale, layer.x_scale)
    parts = _convolution(layer, weight.to(setting.dtype), layer.bias.to(setting.dtype), layer.groups)
    before, after = map(layer_of_activation, layer._split_activation(rounds_output=layer._grid("y") is not None))
    tail = {"activation": before, "round_output": rounding("y"), "last_activation": after}
    return _with_residual(setting, {"round_input": rounding("x")} | parts, tail, rounding("residual"))


def _rounded(input: Any, *, scale: Any, inverse: Any, zero_point: Any) -> Any:
    steps = torch.fake_quantize_per_tensor_affine(torch.addcmul(zero_point, input, inverse), 1.0, 0, LEAST, MOST)
    return ((steps - zero_point) * scale).to(input.dtype)


@plain_layer.register
def _(layer: BatchNormAct, setting: Setting) -> nn.Module:
    norm = nn.BatchNorm1d(layer.num_features, layer.eps, layer.momentum, layer.affine, layer.track_running_stats)
    norm._parameters.update({name: _parameter(getattr(layer, name)) for name in norm._parameters})
    norm._buffers.update(layer._buffers)

    def of_any_rank(input: Any, *, norm: Any) -> Any:
        return norm(input.unsqueeze(-1).flatten(2)).reshape_as(input)

    parts: Parts = {"norm": _traced("BatchNorm", of_any_rank, norm=norm)}
    return _with_residual(setting, parts, {"activation": layer_of_activation(layer.activation)})


@plain_layer.register
def _(layer: DepthwiseBlock, setting: Setting) -> nn.Module:
    def activation(name: Any, gate: str | None) -> Any:
        def gated(input: Any) -> Any:
            halves = input.chunk(2, 1 - layer.conv.weight.ndim)
            return plain_gate(halves[int(gate != "first")], halves[int(gate == "first")], None, name)

        return layer_of_activation(name) if gate is None else _traced("Gate", gated)

    first, second = activation(layer.activation_before, layer.gate_before), activation(layer.activation, layer.gate)
    parts = {"before": layer.before, "activation_before": first, "conv": layer.conv, "after": layer.after}
    return _sequence(parts | {"activation": second})


@plain_layer.register
def _(layer: NormReluConv2d, setting: Setting) -> nn.Module:
    return _sequence(layer._modules)


@plain_layer.register
def _(layer: LayerNorm, setting: Setting) -> nn.Module:
    weight, bias = _parameter(layer.weight), _parameter(layer.bias)
    if layer.dim == -1 and layer.output_dtype is None:
        norm = nn.LayerNorm(layer.channels, layer.eps, weight is not None, bias is not None)
        norm._parameters.update(weight=weight, bias=bias)
        return norm

    def normalized(input: Any, *, weight: Any, bias: Any) -> Any:
        return plain_layer_norm(input, weight, bias, layer.eps, layer.dim).to(layer.output_dtype or input.dtype)

    return _traced("LayerNorm", normalized, weight=weight, bias=bias)


@plain_layer.register
def _(layer: LocalShare2d, setting: Setting) -> nn.Module:
    def convolved(input: Any, *, weight: Any, bias: Any) -> Any:
        shape = layer.groups, *layer.weight.shape[-6:]
        y = plain_local_share(input, weight, shape, conv_steps(layer.stride, layer.padding))
        return y if bias is None else y + bias.to(y.dtype).view(-1, 1, 1)

    return _traced("LocalShare2d", convolved, weight=_parameter(layer.weight), bias=_parameter(layer.bias))


@plain_layer.register
def _(layer: Folded, setting: Setting) -> nn.Module:
    return _sequence(layer._modules) if layer._modules else nn.Identity()


@plain_layer.register
def _(layer: Zeros, setting: Setting) -> nn.Module:
    def zeros(input: Any) -> Any:
        rank = len(layer.sizings)
        channels = vars(layer).get("in_channels", vars(layer).get("channels", layer.outputs))
        if channels == layer.outputs and set(layer.sizings) == {(1, 0)}:
            return torch.zeros_like(input)
        sizes = [(input.shape[at - rank] + more + step - 1) // step for at, (step, more) in enumerate(layer.sizings)]
        return torch.zeros_like(input[(..., *[slice(0, 1)] * (rank + 1))]).tile([layer.outputs, *sizes])

    return _joined({"zeros": _traced("Zeros", zeros), **layer._modules})


def _convolution(layer: Any, weight: Tensor, bias: Tensor | None, groups: int) -> Parts:
    """With a layer for the padding, if PyTorch's convolution does not take that."""
    (filters, depth, *taps), mode = weight.shape, layer.padding_mode
    window = window_of(len(taps), layer.stride, layer.padding, layer.dilation, 0)
    pad, options = None, dict[str, Any](stride=layer.stride, dilation=layer.dilation, groups=groups, device="meta")
    kind = "ConvTranspose" if getattr(layer, "transposed", False) else "Conv"
    if kind == "ConvTranspose":
        options |= {"padding": tuple(window[2::5]), "output_padding": layer.output_padding}
        weight = weight if filters == groups else weight.detach().reshape(groups, -1, *taps)
    elif depends_on_size(window):
        pad = _traced("SamePad", lambda input: padded(input, taps, window, mode, fully=True)[0])
    elif is_symmetric(*(ends := ends_of(None, taps, window))):
        options |= {"padding": tuple(ends[0]), "padding_mode": mode}
    else:
        amounts = tuple(amount for pair in zip(*(end[::-1] for end in ends), strict=True) for amount in pair)
        pad = getattr(nn, f"{_PADS[mode]}{len(taps)}d")(amounts)
    conv = getattr(nn, f"{kind}{len(taps)}d")(depth * groups, filters, tuple(taps), **options)
    conv.weight, conv.bias = _parameter(weight), _parameter(bias)
    return {"pad": pad, "conv": conv}


def _with_residual(
    setting: Setting, parts: Parts, tail: Parts, rounding: nn.Module | None = None, scale: float = 1.0
) -> nn.Module:
    """tail(parts(input) + scale * rounding(residual))"""
    if not setting.with_residual:
        return _joined(parts | tail)

    def forward(input: Any, residual: Any = None, **layers: Any) -> Any:
        y = functools.reduce(lambda x, name: layers[name](x), filter(parts.get, parts), input)
        # A graph cannot ask whether there is a residual. As the bias of an empty product, None gives zeros.
        residual = F.linear(y.narrow(-1, 0, 0), y.new_zeros([y.shape[-1], 0]), residual)
        residual = residual if rounding is None else layers["round_residual"](residual)
        y = y + (residual if scale == 1 else residual * scale)
        return functools.reduce(lambda x, name: layers[name](x), filter(tail.get, tail), y)

    return _traced("WithResidual", forward, **parts, **tail, round_residual=rounding)


def _joined(parts: Parts) -> nn.Module:
    layers = _sequence(parts)
    return layers[0] if len(layers) == 1 else layers


def _sequence(parts: Parts) -> nn.Sequential:
    return nn.Sequential(OrderedDict((name, layer) for name, layer in parts.items() if layer is not None))


def _parameter(tensor: Tensor | None) -> Any:
    """One that is a parameter already stays the same, and so tied to others."""
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.clone())


def _traced(name: str, function: Callable[..., Any], **members: Any) -> fx.GraphModule:
    """A layer that takes the positional arguments of `function`, and gives it these layers and tensors by name."""
    root, graph = nn.Module(), fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs = [
        graph.placeholder(key, Tensor if one.default is one.empty else Optional[Tensor], one.default)  # noqa: UP045
        for key, one in inspect.signature(function).parameters.items()
        if one.kind is one.POSITIONAL_OR_KEYWORD
    ]
    handles: dict[str, Any] = dict.fromkeys(members)
    for key, member in members.items():
        if isinstance(member, nn.Module):
            root.add_module(key, member)
            handles[key] = lambda x, key=key: tracer.create_proxy("call_module", key, (x,), {})
        elif member is not None:
            (root.register_parameter if isinstance(member, nn.Parameter) else root.register_buffer)(key, member)
            handles[key] = tracer.create_proxy("get_attr", key, (), {})
    graph.output(function(*map(tracer.proxy, inputs), **handles).node)
    return fx.GraphModule(root, graph, name)
