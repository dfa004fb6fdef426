"""Depthwise convolutions, with the norms, activations and gates on both sides."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._prims_common import are_strides_like_channels_last_or_false

from chanwise import _core
from chanwise._arrays.call import is_channels_last
from chanwise._options.activations import CLAMPS
from chanwise.torch._accelerate.rules.block import Block, Call
from chanwise.torch._accelerate.rules.convolutions import Conv, conv_of, forms_of, has_channels_last, why_slow
from chanwise.torch._accelerate.rules.examples import CONVOLUTIONS, activation_after, calls, hints, traced_shape
from chanwise.torch._accelerate.rules.gates import Halves, halves_at, halves_of
from chanwise.torch._accelerate.rules.norms import Ending, Norm, endings_of, norm_of, sums_of
from chanwise.torch._ops.batch_norm import is_recorded
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.depthwise_functional import depthwise_conv
from chanwise.torch._ops.gather import pad
from chanwise.torch._rewrite.nodes import example_of, sole_user

# The kernels for wider filters cannot norm what they load, so the backward pass would have to run that norm again.
_WIDEST_WITH_NORM_BEFORE = 7
# In elements. PyTorch transposes fewer in less time than a call of ours takes the CPU.
_LEAST_TURNED = 1 << 21


class Opening(NamedTuple):
    """What comes before a convolution in its block."""

    nodes: tuple[fx.Node, ...] = ()
    norm: Norm | None = None
    activation: str = "identity"
    halves: Halves | None = None

    @property
    def source(self) -> fx.Node | None:
        return self.halves.whole if self.halves else self.norm.source if self.norm else None

    @property
    def kept(self) -> Sequence[fx.Node]:
        if self.halves is not None:  # PyTorch keeps those only for their own gradient
            return [] if example_of(self.halves.whole).requires_grad else [self.halves.whole]
        return self.norm.kept if self.norm else []

    @property
    def options(self) -> dict[str, Any]:
        if self.halves is not None:
            return {"gate_before": self.halves.gate, "activation_before": self.activation}
        return {"before": self.norm.arguments, "activation_before": self.activation} if self.norm else {}

    @property
    def words(self) -> list[str]:
        return ["gated halves"] if self.halves else ["batch norm", self.activation][: len(self.nodes)]


def opening_before(conv: Conv) -> Opening:
    """Whoever else may read its result."""
    value = conv.source
    if example_of(value).dtype == example_of(conv.node).dtype:
        for norm in filter(None, map(norm_of, (value, *value.all_input_nodes))):
            activation, nodes = activation_after(norm.node)
            if (norm.node, *nodes)[-1] is value and not _is_turned_by_norms(norm.source):
                return Opening((norm.node, *nodes), norm, activation)
    return Opening()


def _is_turned_by_norms(image: fx.Node) -> bool:
    """PyTorch's norm makes some slices of a channels-last image contiguous, though its fake result keeps the layout."""
    shape, strides = [size or 1 for size in traced_shape(image)], hints(example_of(image).stride())
    return len(shape) > 3 and has_channels_last(image) and not are_strides_like_channels_last_or_false(shape, strides)


def _openings_of(conv: Conv) -> Iterator[Opening]:
    gains = max(conv.taps) <= _WIDEST_WITH_NORM_BEFORE or not example_of(conv.node).requires_grad
    if gains and sole_user(conv.source) is not None and (opening := opening_before(conv)).norm is not None:
        yield opening
    # Only the kernels for signals with contiguous steps take a gate on their loads.
    halves = halves_at(conv.source) if len(conv.taps) == 1 and sole_user(conv.source) is not None else None
    fits = halves and halves.dim == 1 and example_of(halves.whole).dtype == example_of(conv.node).dtype
    if halves and fits and not has_channels_last(halves.whole):
        yield Opening(halves.nodes, None, halves.activation, halves)
    yield Opening()


def _closings_of(conv: Conv, opening: Opening) -> Iterator[tuple[Norm | None, Ending]]:
    last = conv.nodes[-1]
    keeps_layout = len(conv.taps) > 1 or not has_channels_last(conv.node)  # PyTorch's norm may turn a signal
    if keeps_layout and (norm := norm_of(sole_user(last))) is not None and norm.source is last:
        # A norm that is part of a sum adds the rest in its own pass.
        is_in_sum = any(one.branch or one.residual for one in sums_of(norm))
        if not is_in_sum and not (opening.norm and opening.norm.shares_statistics(norm)):
            yield from ((norm, one._replace(nodes=(norm.node, *one.nodes))) for one in endings_of(norm.node))
    if not opening.nodes and (halves := halves_of(last)) is not None and halves.dim == 1:
        yield None, Ending(halves.nodes, halves.nodes[-1], halves.activation, gate=halves.gate)
    activation, nodes = activation_after(last)
    # For the slope of any other activation, the backward pass would convolve again. That loses what was gained, unless
    # the activation also lets the convolution take a slice.
    gains = activation in CLAMPS or not example_of(last).requires_grad or last is not conv.node
    if nodes and gains and not opening.nodes:
        yield None, Ending(nodes, nodes[-1], activation)
    yield None, Ending((), last)


def blocks_at(node: fx.Node, inductor: bool) -> Iterator[Block]:
    if (plain := conv_of(node)) is None:
        return
    reason = why_slow(plain)
    for conv in forms_of(plain):
        for opening in _openings_of(conv):
            for norm, ending in _closings_of(conv, opening):
                if calls(node, *CONVOLUTIONS) or len(opening.nodes + conv.nodes + ending.nodes) > 1:  # or it is ours
                    yield _block_of(opening, conv, norm, ending, inductor, reason)


def _block_of(opening: Opening, conv: Conv, norm: Norm | None, ending: Ending, inductor: bool, reason: Any) -> Block:
    nodes, options = (*opening.nodes, *conv.nodes, *ending.nodes), ending.options
    is_even = all(before == after for before, after in conv.padding)
    padding = tuple(before for before, _ in conv.padding) if is_even else conv.padding
    options |= {"stride": conv.stride, "padding": padding, "dilation": conv.dilation}
    source = laid_out_for([conv], opening.source or conv.source, inductor)
    words = [*opening.words, "depthwise", *["batch norm"] * (norm is not None), *ending.words]
    options, kept = options | opening.options, opening.kept if opening.nodes else conv.kept
    if norm is not None:
        options["after"] = norm.arguments
    elif ending.gate is None and ending.activation in CLAMPS and ending.activation != "relu":
        kept = [*kept, ending.result]  # PyTorch keeps the argument of those
    if len(nodes) == 1 and _core.has_torch_override() and not inductor:  # Inductor would choose another layout for it
        reason = reason or "it has nothing to fuse with, and enable() runs it with less CPU overhead"
    function = depthwise_block if opening.nodes or norm or ending.gate else depthwise_conv
    call = Call(function, source, conv.weight, conv.bias, **options)
    return Block(" + ".join(words), nodes, ending.results(call), kept, reason=reason)


def laid_out_for(convs: Sequence[Conv], source: fx.Node, inductor: bool) -> fx.Node | Call:
    """Our result lies like the input. PyTorch's may not: it also looks at the weight, and makes a signal contiguous."""
    is_last = has_channels_last(convs[0].node)
    may_differ = any(len(one.taps) == 1 or has_channels_last(one.weight) for one in convs)
    if has_channels_last(source) != is_last or (may_differ and not inductor):
        return Call(_with_channels, source, is_last)
    return source


def _with_channels(x: Tensor, last: bool) -> Tensor:
    """Runs in the graph. It copies only what has its channels at the other end."""
    if is_channels_last(x.shape, x.stride()) == last:
        return x
    if x.ndim == 3 and not last and _turns_faster(x):
        turned: Tensor = _Contiguous.apply(x)  # type: ignore[no-untyped-call]
        return turned
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x.contiguous()


def _turns_faster(x: Tensor) -> bool:
    """PyTorch's eager copy transposes at a fifth of the memory's rate."""
    is_eager = type(x) is Tensor and not (torch.compiler.is_compiling() or is_recorded())
    return is_eager and x.is_cuda and x.numel() >= _LEAST_TURNED


class _Contiguous(torch.autograd.Function):
    """A contiguous copy of a signal."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        return pad(x, [0] * 3, [0] * 3, "constant", 0.0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]
