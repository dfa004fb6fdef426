"""What `torch.utils.flop_counter.FlopCounterMode` counts for the operators that multiply.

As for PyTorch's convolutions, a multiply-add is two, a tap on the padding counts, and the bias and activation do not.
Each formula gets its operator's arguments, with shapes in place of the tensors, and returns the multiply-adds.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch.utils.flop_counter import register_flop_formula

from chanwise._options.correlation import Comparison

Shape: TypeAlias = Sequence[int]
Formula: TypeAlias = Callable[..., int]

_FORMULAS: dict[str, Formula] = {}


def register_flops(name: str) -> None:
    """For an operator that has just been defined. One that only moves, averages or normalises has no formula."""
    if formula := _FORMULAS.get(name):
        register = register_flop_formula(getattr(torch.ops.chanwise, name))
        register(lambda *arguments, out_shape: 2 * formula(*arguments, result=out_shape))


def _counts(*names: str) -> Callable[[Formula], Formula]:
    def note(formula: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(names, formula))
        return formula

    return note


def _depthwise_pass(x: Shape, w: Shape, y: Shape, form: str) -> int:
    return x[0] * prod(w) * prod((x if form == "transposed" else y)[2:])


@_counts("_depthwise_conv")
def _depthwise_forward(x: Shape, w: Shape, *others: Any, result: Shape) -> int:
    return _depthwise_pass(x, w, result, form=others[5])


@_counts("_quantized_depthwise")
def _depthwise_int8(x: Shape, w: Shape, *others: Any, result: Shape) -> int:
    return _depthwise_pass(x, w, result, form=others[4])


@_counts("_quantized_conv")
def _quantized_layer(x: Shape, w: Shape, *others: Any, result: Shape) -> int:
    """One weight for each channel only converts a tensor."""
    return 0 if prod(w) == w[0] == x[1] else prod(result) * prod(w[1:])


@_counts("_depthwise_conv_grad_input")
def _depthwise_grad_input(dy: Shape, w: Shape, x: Shape, *others: Any, result: Any) -> int:
    return _depthwise_pass(x, w, dy, form=others[3])


@_counts("_depthwise_conv_grad_weight")
def _depthwise_grad_weight(x: Shape, dy: Shape, w: Shape, *others: Any, result: Any) -> int:
    return _depthwise_pass(x, w, dy, form=others[3])


@_counts("_depthwise_conv_gradients")
def _depthwise_gradients(*arguments: Any, result: Any) -> int:
    return 2 * _depthwise_grad_weight(*arguments, result=result)


@_counts("_depthwise_block", "_depthwise_block_update")
def _block_forward(x: Shape, w: Shape, *_: Any, result: Any) -> int:
    return _depthwise_pass(x, w, result[0], form="zeros")


@_counts("_depthwise_block_grad")
def _block_gradients(dy: Shape, x: Shape, w: Shape, *_: Any, result: Any) -> int:
    return 2 * _depthwise_pass(x, w, dy, form="zeros")


@_counts("_depthwise_branches", "_depthwise_branches_update")
def _branches_forward(x: Shape, *others: Any, result: Any) -> int:
    return sum(_depthwise_pass(x, w, result[0], form="zeros") for w in others[8:19:10])


@_counts("_depthwise_branches_grad")
def _branches_gradients(dy: Shape, x: Shape, *others: Any, result: Any) -> int:
    to_source = others[-1] or others[2] is not None
    return sum((to_source + others[at + 2]) * _depthwise_pass(x, others[at], dy, form="zeros") for at in (5, 13))


@_counts("_causal_conv", "_causal_conv_into", "_causal_conv_update")
@_counts("_causal_conv1d", "_causal_conv1d_into", "_causal_conv1d_update")
def _causal_forward(x: Shape, w: Shape, *_: Any, result: Any) -> int:
    return prod(x[:2]) * prod(x[2:][-1:]) * w[-1]  # x may lack the steps, or hold its gates on an axis before them


@_counts("_causal_conv_grad", "_causal_conv_grad_into", "_causal_conv1d_grad", "_causal_conv1d_grad_into")
def _causal_gradients(x: Shape, w: Shape, *_: Any, result: Any) -> int:
    return 2 * _causal_forward(x, w, result=result)


@_counts("_correlation")
def _correlation_forward(a: Shape, b: Shape, *options: Any, result: Shape) -> int:
    comparison = Comparison(*options)
    return 0 if comparison.difference else prod(result) * a[1] // comparison.groups * prod(comparison.pairs[4:6])


@_counts("_correlation_grad")
def _correlation_gradients(a: Shape, b: Shape, dy: Shape, *options: Any, result: Any) -> int:
    wanted: int = sum(options[3:])
    return wanted * _correlation_forward(a, b, *options[:3], result=dy)


@_counts("_correlation_lookup")
def _lookup_forward(a: Shape, pyramid: Shape, coords: Shape, *options: Any, result: Any) -> int:
    _, levels, radius, _, stereo = options[:5]
    return int(prod(a) * levels * (2 * radius + 2) ** (1 if stereo else 2))


@_counts("_correlation_lookup_grad")
def _lookup_gradients(a: Shape, pyramid: Shape, coords: Shape, dy: Shape, *options: Any, result: Any) -> int:
    wanted: int = sum(options[-3:])
    return wanted * _lookup_forward(a, pyramid, coords, *options, result=dy)


@_counts("_local_share")
def _local_share(x: Shape, w: Shape, y: Shape | None, *_: Any, result: Shape) -> int:
    return prod(result if y is None else y) * prod(w[3:6])


@_counts("_fused_wgrad")
def _fused_wgrad(x: Shape, dy: Shape, *_: Any, result: Shape) -> int:
    return prod(dy) * prod(result[1:])
