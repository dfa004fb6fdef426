"""An int8 layer as calls of the `quantized_conv` kernels, with the weights and tables that they take.

Those are worked out from the layer's buffers, and kept for as long as the buffers stay the same.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chanwise._options.activations import Activation
from chanwise.torch._ops.depthwise import SAME, Window
from chanwise.torch._ops.jit_trace import is_tracing
from chanwise.torch._ops.operators import dispatch
from chanwise.torch._ops.quantized_conv import RESULTS, layer_operator, sums_over_channels
from chanwise.torch._ops.transforms import is_transformed
from chanwise.torch._rewrite.shortcut import versions_of
from chanwise.torch.quantization._rounding import Grid

_ONE_TAP: Window = [1, 1, 0, 0, 0]  # on one axis
_SOURCES = ("weight", "bias", "w_scale", "x_scale", "x_zero_point", "y_scale", "y_zero_point")


class Use(NamedTuple):
    """What a call of a layer gets, and what it is to give."""

    source: torch.dtype  # int8 if the input is on the layer's grid already
    dtype: torch.dtype  # of the floats that pass between layers
    has_own_residual: bool = False  # which is added before the output is rounded, and any other after
    activation: Activation = "identity"  # after the layer, and any residual
    reader: Any = None  # the layer on whose grid it gives its result, as int8


class Call(NamedTuple):
    weight: Tensor
    window: Window
    dtype: torch.dtype
    affine: Tensor
    activation: Activation = "identity"
    takes_residual: bool = False
    padding_mode: str = "zeros"
    padding_values: Tensor | None = None
    rounded_affine: Tensor | None = None
    output_affine: Tensor | None = None


class _Kept(NamedTuple):
    calls: list[Call]
    tensors: list[Tensor]  # held, so that no other takes the address of one
    state: tuple[Any, ...]


_KEPT: "weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], _Kept]]" = weakref.WeakKeyDictionary()


def forget_calls(layer: Any) -> None:
    """For changes that no tensor's version tells, and to let go of the memory of a layer that moves.

    The calls of unrelated layers stay, as a CUDA graph may hold the addresses of their tensors.
    """
    _KEPT.pop(layer, None)
    for uses in list(_KEPT.values()):
        for key in [key for key in uses if key[-1] == id(layer)]:
            del uses[key]


def run(calls: list[Call], x: Tensor, residual: Tensor | None, channels_last: bool) -> Tensor:
    """The tensors have two spatial axes, whatever the layer has."""
    for index, call in enumerate(calls, 1):
        tables = call.padding_values, call.affine, call.rounded_affine, call.output_affine
        options = call.window, call.padding_mode, call.activation, RESULTS[call.dtype]
        addend, is_last = residual if call.takes_residual else None, channels_last or index < len(calls)
        x = dispatch(layer_operator, x, call.weight, addend, *tables, *options, is_last)
    return x


def calls_for(layer: Any, x: Tensor, use: Use) -> list[Call]:
    is_recorded = torch.compiler.is_compiling() or is_tracing() or is_transformed()
    if is_recorded or type(x) is not Tensor or type(layer._buffers["weight"]) is not Tensor:
        return _calls_of(layer, use)
    tensors = [one for one in map(layer._buffers.get, _SOURCES) if one is not None]
    if use.reader is not None:
        tensors += use.reader._buffers["x_scale"], use.reader._buffers["x_zero_point"]
    state = versions_of(tensors), layer.stride, layer.padding, layer.dilation, layer.padding_mode, layer.activation
    key = *use[:-1], id(use.reader)
    if (kept := _KEPT.get(layer, {}).get(key)) is None or kept.state != state:
        kept = _Kept(_calls_of(layer, use), tensors, state)
        if not (x.is_cuda and torch.cuda.is_current_stream_capturing()):  # or they have no values yet
            _KEPT.setdefault(layer, {})[key] = kept
    return kept.calls


def _calls_of(layer: Any, use: Use) -> list[Call]:
    x_grid, y_grid = layer._grid("x"), layer._grid("y")
    calls = []
    if x_grid is not None and use.source != torch.int8:
        calls.append(_conversion(use.source, torch.int8, _to_steps(x_grid)))
    main = _convolution(layer, x_grid, use.dtype)
    before, after = layer._split_activation(rounds_output=y_grid is not None)
    if y_grid is None:
        last, after = main, before
    elif before == "identity" and not use.has_own_residual:
        inverse, zero_point = _to_steps(y_grid)
        affine = torch.stack([main.affine[0] * inverse, torch.addcmul(zero_point, main.affine[1], inverse)])
        last = main._replace(affine=affine, rounded_affine=_from_steps(y_grid))
    else:
        calls.append(main._replace(activation=before, output_affine=_to_steps(y_grid), dtype=torch.int8))
        last = _conversion(torch.int8, use.dtype, _from_steps(y_grid))
    last = last._replace(activation=after if use.activation == "identity" else use.activation)
    if use.reader is not None:
        last = last._replace(output_affine=_to_steps(use.reader._grid("x")), dtype=torch.int8)
    return [*calls, last]


def _convolution(layer: Any, grid: Grid | None, dtype: torch.dtype) -> Call:
    """It gives the real values before the residual, as floats."""
    weight, window, padding_values = layer.weight, layer._flat_window(), None
    if grid is None:
        weight = layer._real_weight(weight, layer.w_scale, layer.x_scale).to(dtype)
        affine = torch.stack([torch.ones_like(layer.bias), layer.bias])
    else:
        offsets = sums_over_channels(weight, grid.zero_point.long())
        affine = torch.stack([layer.w_scale, layer.bias - layer.w_scale * offsets])
        if layer.padding_mode == "zeros" and any(window[2::5] + window[3::5]):
            padding_values = grid.zero_point
    if weight.ndim == 3:
        weight, window = weight.unsqueeze(2), [1, 1, *[SAME if window[2] == SAME else 0] * 2, 0, *window]
    order, back = ((1, 2, 3, 0), (3, 0, 1, 2)) if layer.is_depthwise else ((0, 2, 3, 1), (0, 3, 1, 2))
    weight = weight.permute(order).contiguous().permute(back)
    return Call(weight, window, dtype, affine, "identity", True, layer.padding_mode, padding_values)


def _conversion(source: torch.dtype, dtype: torch.dtype, affine: Tensor) -> Call:
    """A depthwise convolution with one tap of 1."""
    return Call(torch.ones_like(affine[0], dtype=source).view(-1, 1, 1, 1), _ONE_TAP * 2, dtype, affine)


def _to_steps(grid: Grid) -> Tensor:
    return torch.stack([grid.scale.reciprocal(), grid.zero_point.float()])


def _from_steps(grid: Grid) -> Tensor:
    return torch.stack([grid.scale, -grid.zero_point.float() * grid.scale])
