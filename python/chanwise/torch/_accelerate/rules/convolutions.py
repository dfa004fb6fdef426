"""A depthwise convolution in a graph, with the nodes around it that only cast, pad and slice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._options.problem_line import line_of, padding_field
from chanwise.torch._accelerate.rules.examples import (
    CONVOLUTIONS,
    always_equal,
    arguments_of,
    calls,
    hints,
    is_cast,
    is_tensor,
    source_of,
    traced_shape,
)
from chanwise.torch._accelerate.rules.tidying import autocast_at
from chanwise.torch._ops.operators import FLOATING
from chanwise.torch._rewrite.nodes import example_of, sole_user


class Conv(NamedTuple):
    node: fx.Node
    nodes: tuple[fx.Node, ...]  # in their order, with any padding and cast before it, and any slices after it
    source: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    stride: tuple[Any, ...]
    padding: tuple[tuple[Any, Any], ...]  # before and after, for each axis
    dilation: tuple[Any, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return traced_shape(self.weight)[2:]

    @property
    def kept(self) -> list[fx.Node]:
        """PyTorch's convolution keeps the padded copy instead."""
        return [self.source] if self.nodes[0] is not self.node else []


def conv_of(node: Any) -> Conv | None:
    """If it is a depthwise convolution of a batch, with operands that PyTorch accepts."""
    if isinstance(node, fx.Node) and node.target is torch.ops.chanwise._depthwise_conv.default:
        return _own(node)
    if not (calls(node, *CONVOLUTIONS) and is_tensor(node) and is_tensor(source := source_of(node))):
        return None
    weight, bias, stride, padding, dilation = arguments_of(
        node, weight=None, bias=None, stride=1, padding=0, dilation=1
    )
    shape, rank = traced_shape(weight), example_of(weight).ndim - 2
    if example_of(source).ndim != rank + 2 or shape[1] != 1 or traced_shape(source)[1] < 2:
        return None
    dtypes = {example_of(one).dtype for one in (source, weight, bias) if one is not None}
    if len(dtypes) > 1 and (autocast_at(node) is None or torch.float64 in dtypes):
        return None
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    is_static = all(isinstance(one, int) for one in (*stride, *dilation, *example_of(weight).shape))
    if not is_static or (bias is not None and traced_shape(bias) != shape[:1]):
        return None
    if padding == "same":
        spans = [gap * (taps - 1) for gap, taps in zip(dilation, shape[2:], strict=True)]
        ends = tuple((span // 2, span - span // 2) for span in spans)
    else:
        ends = tuple((one, one) for one in _per_axis(0 if padding == "valid" else padding, rank))
    return Conv(node, (node,), source, weight, bias, stride, ends, dilation)


def _own(node: fx.Node) -> Conv | None:
    """One of chanwise's layers or functions, without an epilogue."""
    arguments: Any = node.args
    x, weight, bias, *others, window = arguments[:7]
    is_plain = others == [None] * 3 and arguments[7:] == ("zeros", "identity", 1, 1, 1, False)
    if not is_plain or not all(isinstance(one, int) and one >= 0 for one in window):
        return None
    if bias is not None and example_of(bias).ndim != 1:
        return None
    padding = tuple(zip(window[2::5], window[3::5], strict=True))
    return Conv(node, (node,), x, weight, bias, tuple(window[::5]), padding, tuple(window[1::5]))


def _per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    return values * rank if len(values) == 1 else values


def forms_of(conv: Conv) -> list[Conv]:
    """With and without the nodes around it that only cast, pad and slice."""
    wide = _with_padding(_with_cast(_with_padding(conv)))
    return list({form.nodes: form for form in (_with_slices(wide), wide, _with_slices(conv), conv)}.values())


def _with_cast(conv: Conv) -> Conv:
    """A cast to float32 that autocast undoes."""
    if not (is_cast(cast := conv.source) and sole_user(cast) and example_of(cast).dtype == torch.float32):
        return conv
    if example_of(source := source_of(cast)).dtype != example_of(conv.node).dtype:
        return conv
    return conv._replace(nodes=(cast, *conv.nodes), source=source)


def _with_padding(conv: Conv) -> Conv:
    if not (calls(pad := conv.source, "pad") and sole_user(pad) and set(conv.padding) == {(0, 0)}):
        return conv
    amounts, mode, value = arguments_of(pad, pad=(), mode="constant", value=None)
    if not isinstance(amounts, Sequence) or mode != "constant" or value not in (None, 0):
        return conv
    sizes = [example_of(one) if isinstance(one, fx.Node) else one for one in amounts]
    if not all(isinstance(one, int | torch.SymInt) and statically_known_true(one >= 0) for one in sizes):
        return conv
    ends = list(zip(amounts[::2], amounts[1::2], strict=True))
    ends += [(0, 0)] * (len(conv.padding) - len(ends))
    if len(ends) > len(conv.padding):
        return conv
    return conv._replace(nodes=(pad, *conv.nodes), source=source_of(pad), padding=tuple(reversed(ends)))


def _with_slices(conv: Conv) -> Conv:
    """To cut off the last steps is to pad less at the end."""
    if conv.stride != (1,) or not isinstance(conv.padding[0][1], int):
        return conv
    while (user := sole_user(last := conv.nodes[-1])) is not None and calls(user, "getitem") and is_tensor(user):
        index: Any = user.args[1] if isinstance(user.args[1], tuple) else (user.args[1],)
        if not all(one is Ellipsis or (isinstance(one, slice) and one.step in (None, 1)) for one in index):
            break
        (*others, steps), shape, (before, after) = example_of(last).shape, example_of(user).shape, conv.padding[0]
        starts_at_zero = all(one is Ellipsis or one.start in (None, 0) for one in index)
        cuts = (cut for cut in range(after + 1 if starts_at_zero else 1) if always_equal((*others, steps - cut), shape))
        if (cut := next(cuts, None)) is None:
            break
        conv = conv._replace(nodes=(*conv.nodes, user), padding=((before, after - cut),))
    return conv


def has_channels_last(node: fx.Node) -> bool:
    return is_channels_last(traced_shape(node), hints(example_of(node).stride()))


def why_slow(conv: Conv) -> str | None:
    """At the sizes that were traced. enable() leaves the same convolutions to PyTorch."""
    y, shape = example_of(conv.node), traced_shape(conv.source)
    if not (y.is_cpu or y.is_cuda) or y.dtype not in FLOATING or not all(shape):
        return None  # and every rule leaves those
    dtype = _core.DType[FLOATING[y.dtype]]
    x, w = (
        _core.View.dense(dtype, shape, has_channels_last(conv.node)),
        _core.View.dense(dtype, traced_shape(conv.weight)),
    )
    ends = map(hints, zip(*fx.map_arg(conv.padding, example_of), strict=True))
    fields = {"": "depthwise", "stride": conv.stride, "dilation": conv.dilation, "padding": padding_field(*ends)}
    try:
        problem = _core.make_problem(line_of(fields), {"input": x, "weight": w})
    except ValueError as error:
        return f"chanwise does not take its convolution: {error}"
    is_fast = _core.torch_is_fast(problem, y.device.index if y.is_cuda else None)
    return None if is_fast else "chanwise has no fast kernel for its convolution"


def is_depthwise(node: Any) -> bool:
    return conv_of(node) is not None or (isinstance(node, fx.Node) and "depthwise" in node.meta.get("fused", ""))
