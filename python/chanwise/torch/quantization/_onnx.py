"""A quantised layer for the ONNX exporters: DequantizeLinear, Conv and QuantizeLinear, which run as one kernel.

Such a kernel rounds its input and its output, each with one scale and one zero point. Ours have those for each channel,
so the graph's scales are 1, and the channels' fold into the weight and the bias. A layer that gets another's result
takes its integers as they are, and nothing runs between the two.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils._python_dispatch import _disable_current_modes

from chanwise._options.activations import CLAMPS
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.decompositions import is_constant
from chanwise.torch._ops.depthwise_formula import STOCK, ends_of, is_symmetric, padded
from chanwise.torch._ops.jit_trace import is_tracing, sizes_of, untraced
from chanwise.torch.quantization._conv import Conv, finish
from chanwise.torch.quantization._rounding import LEAST, MOST, Grid, along_filters

State = Mapping[str, Tensor]

_MOST_BIAS = 2.0**30  # leaves an int32 room for the products
_LEAST_UNIT = 2.0**-60  # of a filter that is all zeros


class _Unsigned(NamedTuple):
    """A grid for uint8, which runtimes prefer for activations, in tensors that broadcast over a batch."""

    scale: Tensor
    inverse: Tensor
    zero_point: Tensor  # one for all channels
    shift: Tensor | None  # or else each channel's, and the other is 0
    one: Tensor

    @classmethod
    def of(cls, grid: Grid, rank: int) -> "_Unsigned":
        scale, zeros = (values.float().reshape(-1, *[1] * rank) for values in grid)
        zeros, is_shared = zeros - LEAST, bool((zeros == zeros[0]).all())
        shared = (zeros.flatten()[0] * is_shared).to(torch.uint8)
        return cls(scale.clone(), scale.reciprocal(), shared, None if is_shared else zeros, scale.new_ones(()))

    def quantize(self, x: Tensor) -> Tensor:
        steps = x.float() * self.inverse
        return self.round(steps if self.shift is None else steps + self.shift)

    def dequantize(self, integers: Tensor) -> Tensor:
        steps = self.steps(integers)
        return (steps if self.shift is None else steps - self.shift) * self.scale

    def round(self, steps: Tensor) -> Tensor:
        return _node("QuantizeLinear", torch.uint8, steps, self.one, self.zero_point)

    def steps(self, integers: Tensor) -> Tensor:
        return _node("DequantizeLinear", torch.float32, integers, self.one, self.zero_point)


class _Source(NamedTuple):
    """What a layer's result was dequantized from."""

    integers: Tensor
    grid: _Unsigned
    version: int


def in_onnx(layer: Any, x: Tensor, residual: Tensor | None) -> Tensor | None:
    """What `layer._run` gives. None if the layer lacks the ranges, or is transposed, which has no such kernel."""
    if layer.transposed:
        return None
    with _unseen(), _reparametrize_module(layer, _real_tensors_of(layer), tie_weights=True):
        state = {name: tensor.clone() for name, tensor in layer._int8_state().items()}
    # As in squeeze-and-excitation. Int8 would save no time, and a value an image is too few for a reliable range.
    if "x_zero_point" not in state and all(is_constant(size, 1) for size in sizes_of(x)[2:]):
        with _unseen():
            weight = layer._real_weight(state["weight"].float(), state["w_scale"], state["x_scale"]).to(x.dtype)
        y: Tensor = layer._convolve(x, weight, state["bias"].to(x.dtype), residual, layer.activation)
        return y
    has_ranges = all(f"{name}_range" in state or f"{name}_zero_point" in state for name in "xy")
    return _in_integers(layer, state, x, residual) if has_ranges else None


def _in_integers(layer: Conv, state: State, x: Tensor, residual: Tensor | None) -> Tensor:
    rank, dtype = x.ndim - 2, x.dtype
    window, taps = layer._flat_window(), layer._taps
    pads_itself = layer.padding_mode == "zeros" and is_symmetric(*(ends := ends_of(x, taps, window)))
    has_padding = not pads_itself or any(ends[0])
    source: _Source | None = getattr(x, "_quantized_source", None)

    def needs_floats(grid: _Unsigned) -> bool:
        """Whether the padding is to be added before the rounding."""
        return has_padding and not (pads_itself and grid.shift is None)

    if source is not None and (source.version != x._version or needs_floats(source.grid)):
        source = None
    with _unseen():
        inputs, outputs = (_grid_in(state, name) for name in "xy")
        reads = _Unsigned.of(inputs, rank) if source is None else source.grid
        writes = _Unsigned.of(_before_activation(outputs, layer.activation), rank) if residual is None else None
        weight, bias, units = _integers(layer, state, reads, writes)
        grids = {name: _Unsigned.of(one, rank) for name in ("residual", "y") if (one := _rounding(state, name))}

    x, padding = padded(x, taps, window, layer.padding_mode, fully=needs_floats(reads))
    integers = reads.quantize(x) if source is None else source.integers
    if writes is None:  # a float convolution, whose weight a runtime should compute only once
        weight, bias = (one.float() * along_filters(units, one) for one in (weight, bias))
    else:
        weight, bias = (_node("DequantizeLinear", torch.float32, one, units, axis=0) for one in (weight, bias))
    y = STOCK[rank](reads.steps(integers), weight, bias, layer.stride, padding, layer.dilation, layer.groups)
    if writes is None:
        return _with_residual(layer, y, residual, grids).to(dtype)
    y = writes.dequantize(integers := writes.round(y)).to(dtype)
    if layer.activation != "identity" and layer.activation not in CLAMPS:
        return activate(layer.activation, y)
    if not y.is_inference():  # or nothing would tell that it has been overwritten
        vars(y)["_quantized_source"] = _Source(integers, writes, y._version)
    return y


def _with_residual(layer: Conv, y: Tensor, residual: Any, grids: Mapping[str, _Unsigned]) -> Tensor:
    """The sums before the residual have no known range, so they stay floats."""

    def rounded(name: str, values: Tensor) -> Tensor:
        return grids[name].dequantize(grids[name].quantize(values)) if name in grids else values.float()

    before, after = layer._split_activation(rounds_output="y" in grids)
    return activate(after, rounded("y", finish(y, rounded("residual", residual), before)))


def _rounding(state: State, name: str) -> Grid | None:
    return Grid(state[f"{name}_scale"], state[f"{name}_zero_point"]) if f"{name}_zero_point" in state else None


def _grid_in(state: State, name: str) -> Grid:
    return _rounding(state, name) or Grid.over(*state[f"{name}_range"])


def _before_activation(grid: Grid, activation: str) -> Grid:
    """The grid of the convolution's own result. It lies within a clamp's bounds, so rounding to it also clamps."""
    low, high = grid.ends()
    if activation == "hswish":  # which was observed after it
        roots = [((9 + 24 * end).clamp(min=0).sqrt() - 3) / 2 for end in (low, high)]
        return Grid.over(roots[0].where((low > -0.3) & (low < 0), -3), high.maximum(roots[1].clamp(max=3)))
    least, most = CLAMPS.get(activation, (-math.inf, math.inf))
    return Grid.over(low.clamp(min=least), high.clamp(max=most)) if activation in CLAMPS else grid


def _integers(layer: Conv, state: State, reads: _Unsigned, writes: _Unsigned | None) -> tuple[Tensor, ...]:
    """The weight and the bias from steps of the input to those of the output, and the scale of each filter.

    A depthwise filter keeps its integers. A dense one is rounded again, as its input channels now have other scales.
    """
    steps, axes = state["weight"].double(), list(range(1, state["weight"].ndim))
    scale = reads.scale.flatten().double()
    weight = layer._real_weight(steps, state["w_scale"].double(), state["x_scale"].double() / scale)
    bias = state["bias"].double()
    if writes is not None:
        weight, bias = weight / along_filters(writes.scale.flatten(), weight), bias / writes.scale.flatten()
        bias = bias if writes.shift is None else bias + writes.shift.flatten()
    shift = torch.zeros_like(scale) if reads.shift is None else reads.shift.flatten().double()
    mean = state["x_mean"] / scale if "x_mean" in state else torch.zeros_like(scale)

    units = weight.abs().amax(axes) / steps.abs().amax(axes).clamp(min=1)
    reach = bias.abs() + (weight * layer._along_inputs(shift)).abs().sum(axes)
    units = units.maximum(reach / _MOST_BIAS).clamp(min=_LEAST_UNIT).float()
    integers = (weight / along_filters(units, weight)).round()
    rounded = integers * along_filters(units, weight)
    bias = bias - (rounded * layer._along_inputs(shift) + (rounded - weight) * layer._along_inputs(mean)).sum(axes)
    return integers.to(torch.int8), (bias / units).round().int(), units


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """To the exporter, what this block computes is a constant."""
    with untraced(), _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        yield


def _real_tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Those that `torch.export` has replaced by fake ones."""
    tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
    fakes = {id(tensor): name for name, tensor in tensors.items() if isinstance(tensor, FakeTensor)}
    if not fakes:
        return {}
    fake: Any = tensors[next(iter(fakes.values()))]
    converter = fake.fake_mode.fake_tensor_converter.meta_converter
    made = ((id(converter.tensor_memo.get(key)), real) for real, key in converter.describer.lookup_tensor.items())
    return {fakes[key]: real for key, real in made if key in fakes}


def _node(name: str, dtype: torch.dtype, *inputs: Tensor, axis: int | None = None) -> Tensor:
    """An elementwise ONNX operator."""
    if is_tracing():
        return _LegacyNode.apply((name, dtype, axis), *inputs)  # type: ignore[no-any-return, no-untyped-call]
    attributes: Any = {} if axis is None else {"axis": axis}
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


class _LegacyNode(torch.autograd.Function):
    """That exporter runs the model, so this computes real values."""

    @staticmethod
    def forward(ctx: Any, node: tuple[str, torch.dtype, int | None], x: Tensor, *grid: Tensor) -> Tensor:
        with untraced():
            scale, *zero_point = (along_filters(values, x) for values in grid)
            if node[1] == torch.uint8:
                return ((x / scale).round() + sum(zero_point)).clamp(0, MOST - LEAST).to(torch.uint8)
            return (x.float() - sum(zero_point)) * scale

    @staticmethod
    def symbolic(graph: Any, node: tuple[str, torch.dtype, int | None], *inputs: Any) -> Any:
        name, _, axis = node
        return graph.op(name, *inputs, **({} if axis is None else {"axis_i": axis}))
