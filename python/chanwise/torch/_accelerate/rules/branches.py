"""Two depthwise convolutions of one tensor whose norms are summed, with the norm and the activations around them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from chanwise import _core
from chanwise._arrays.libraries import PYTORCH
from chanwise._options.problem_line import Fields, line_of
from chanwise.torch._accelerate.rules.block import Block, Call
from chanwise.torch._accelerate.rules.convolutions import Conv, conv_of, has_channels_last, why_slow
from chanwise.torch._accelerate.rules.depthwise import Opening, laid_out_for, opening_before
from chanwise.torch._accelerate.rules.examples import traced_shape
from chanwise.torch._accelerate.rules.norms import endings_of, norm_of, sums_of
from chanwise.torch._ops.branches import depthwise_branches
from chanwise.torch._ops.depthwise import Window, fields_of
from chanwise.torch._ops.operators import FLOATING
from chanwise.torch._ops.options import window_of
from chanwise.torch._rewrite.nodes import example_of, readers_of, sole_user

# The estimates for the two layouts have errors of their own.
_CLEAR_GAIN = 0.97


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    if conv_of(node) is None or (norm := norm_of(sole_user(node))) is None:
        return
    # With a residual or a mean, the norms' own call saves more.
    total = sums_of(norm)[-1]
    if total.branch is None or total.residual is not None or (ending := next(endings_of(total.nodes[-1]))).mean:
        return
    norms = total.norm, total.branch
    convs = [conv for one in norms if (conv := conv_of(one.source)) is not None and _suits(conv)]
    if len(convs) < 2 or convs[0].source is not convs[1].source or (inductor and not norm.is_training):
        return
    source = convs[0].source
    windows = [window_of(len(one.taps), one.stride, one.padding, one.dilation, 0) for one in convs]
    openings = [Opening()]
    if len(readers_of(source)) == 2 and (opening := opening_before(convs[0])).norm is not None:
        openings.insert(0, opening)
    for opening in openings:
        options: dict[str, Any] = {"windows": windows, "norms": [one.arguments for one in norms], **ending.options}
        words, kept, x = ["depthwise branches", *ending.words], [], source
        if opening.norm is not None:
            if any(map(opening.norm.shares_statistics, norms)):
                continue
            # The choice depends on the batch size, which in evaluation mode must not change an image's bits.
            options |= opening.options | {"planar": norm.is_training and _gains_by_transposing(convs, windows)}
            words, kept, x = [*opening.words, *words], opening.norm.kept, opening.norm.source
        weights = itertools.chain.from_iterable((one.weight, one.bias) for one in convs)
        call = Call(depthwise_branches, laid_out_for(convs, x, inductor), *weights, **options)
        nodes = *opening.nodes, *(one.node for one in convs), *total.nodes, *ending.nodes
        yield Block(" + ".join(words), nodes, ending.results(call), kept)


def _suits(conv: Conv) -> bool:
    is_plain = set(conv.stride) == {1} and all(type(end) is int for ends in conv.padding for end in ends)
    keeps_channels = traced_shape(conv.node)[1] == traced_shape(conv.source)[1]
    # PyTorch's norm may turn a signal.
    is_last = has_channels_last(conv.node)
    keeps_layout = is_last == has_channels_last(conv.source) and not (is_last and len(conv.taps) == 1)
    return is_plain and keeps_channels and keeps_layout and sole_user(conv.node) is not None and not why_slow(conv)


def _gains_by_transposing(convs: Sequence[Conv], windows: Sequence[Window]) -> bool:
    """Whether the block is estimated to be faster with the channels first between the norms."""
    y = example_of(convs[0].node)
    if not (y.is_cuda and has_channels_last(convs[0].node)):
        return False
    card, dtype = _core.describe_gpu(y.device.index), _core.DType[FLOATING[y.dtype]]

    def dense(node: fx.Node, last: bool) -> _core.View:
        return _core.View.dense(dtype, traced_shape(node), last)

    def estimate(fields: Fields, **views: _core.View) -> float:
        problem = _core.make_problem(line_of(fields), dict(views))
        return _core.explain(problem, card, PYTORCH.allows_split())[0].estimate_us

    trains, source, result = y.requires_grad, convs[0].source, convs[0].node

    def total(last: bool) -> float:
        time, pair = 0.0, dict.fromkeys(("input", "branch_input"), dense(result, last))
        for name in ("apply", "backward")[: 1 + trains]:
            fields: Fields = {"": "norm", "pass": name}
            time += estimate(fields, input=dense(source, True), output=dense(source, last))
            time += estimate(fields | {"branch": True}, **pair, output=dense(result, True))
        for conv, window in zip(convs, windows, strict=True):
            views = {"input": dense(source, last), "weight": dense(conv.weight, False)}
            for name in ("forward", "grad_input", "grad_weight")[: 3 if trains else 1]:
                time += estimate(fields_of(window, "zeros") | {"pass": name}, **views)
        return time

    return total(False) < _CLEAR_GAIN * total(True)
