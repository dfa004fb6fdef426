"""A depthwise convolution between two batch norms or gates. The backward pass needs only its input and its output."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import ACTIVATIONS, Activation
from chanwise._options.choices import check_choice
from chanwise._options.depthwise_block import MOST_TAPS_BEFORE_GATE, Gate, check_gates, check_norm
from chanwise._options.geometry import Padding, PerAxis
from chanwise.torch._ops import depthwise
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.batch_norm import (
    batch_norm,
    differentiable_gradients,
    is_recorded,
    kernels_take,
    plain_norm,
)
from chanwise.torch._ops.depthwise_block_operators import ABSENT, BACKWARD, FORWARD, NO_NORM
from chanwise.torch._ops.gate import glu, glu_gradient
from chanwise.torch._ops.operators import (
    AUTOCAST,
    FLOATING,
    autocast,
    call_unrecorded,
    check_tensors,
    convolved_dtype,
    dispatch,
    has_kernels,
    library,
    reraise,
)
from chanwise.torch._ops.options import forward_options
from chanwise.torch._ops.transforms import is_transformed

_NO_GATE = ABSENT, ABSENT, False
# The limits of the kernels that gate a signal as they load it.
_MOST_TAPS_AFTER_GATE = 33
_FEWEST_STEPS_AFTER_GATE = 32
# Where the results of the backward operator belong among the arguments of `_DepthwiseBlock`.
_PLACES = 2, 3, 4, 7, 8, 15, 16


def depthwise_block(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    *,
    before: Sequence[Any] | None = None,
    activation_before: Activation = "identity",
    gate_before: Gate | None = None,
    after: Sequence[Any] | None = None,
    activation: Activation = "identity",
    gate: Gate | None = None,
    return_mean: bool = False,
) -> Any:
    """activation(F.batch_norm(conv(activation_before(F.batch_norm(x, *before))), *after)), with a depthwise `conv`.

    `before` and `after` hold the seven arguments of F.batch_norm after its input, or are None for no norm. In
    place of a norm, `gate_before` or `gate` may be "first" or "second": that half of the channels is activated, and
    multiplies the other. With `return_mean`, the result comes with its mean over the pixels, as (N, C, 1, ...).
    """
    if not (isinstance(x, Tensor) and isinstance(w, Tensor) and (bias is None or isinstance(bias, Tensor))):
        check_tensors({"x": x, "w": w}, bias=bias)
    check_norm("before", before)
    check_norm("after", after)
    if gate_before is not None or gate is not None:
        check_gates(gate_before, before, gate, after)
    if activation_before not in ACTIVATIONS:
        check_choice("activation_before", activation_before, ACTIVATIONS)
    geometry = x.ndim, w.ndim, stride, padding, dilation, "zeros", False, 0
    window = forward_options("correlation", activation, 1.0, 1.0, 1.0, *geometry)[0]

    gating: Any = _NO_GATE
    if gate is not None and gate_before is None and before is None and _gate_gains(x, w, bias, window):
        gating, activation, gate = ("gate", activation, gate == "first"), "identity", None
    if gate is not None:
        opening: Any = {"before": before, "activation_before": activation_before, "gate_before": gate_before}
        y = depthwise_block(x, w, bias, stride, padding, dilation, **opening)
        return _finished(glu(y, activation, 1, gate == "first"), "identity", return_mean)
    if gate_before is not None and _gate_before_gains(x, w, bias, window, after):
        gating = "gate_before", activation_before, gate_before == "first"
    elif gate_before is not None:
        x = glu(x, activation_before, 1, gate_before == "first")
    elif before is None:
        x = activate(activation_before, x)
    source, w, bias = autocast(x, w, bias)
    is_taken = gating is not _NO_GATE or _kernels_take(source, w, bias, before, after)
    if not is_taken or (before is not None and source.dtype != x.dtype):
        if before is not None:
            (source,) = autocast(batch_norm(x, *before, activation=activation_before))
        y = depthwise.convolve(source, w, bias, None, None, window, "zeros")
        if after is not None:
            return batch_norm(y, *after, activation=activation, return_mean=return_mean)
        return _finished(y, activation, return_mean)

    first: Any = NO_NORM if before is None else (*before, activation_before)
    second: Any = NO_NORM if after is None else (*after, activation)
    operator = FORWARD[(first[4] and first[0] is not None) or (second[4] and second[0] is not None)]
    records, gives_mean = torch.is_grad_enabled(), return_mean and after is not None
    arguments = source, w, bias, *first, *second, window, gives_mean, records and after is not None, *gating
    if torch.compiler.is_compiling():
        results = operator(*arguments)
    else:
        try:
            results = _record(operator, False, *arguments) if records else call_unrecorded(operator, arguments)
        except RuntimeError as error:
            reraise(error)
    if after is None:
        return _finished(results[0], activation, return_mean)
    return (results[0], results[1]) if return_mean else results[0]


def _kernels_take(x: Tensor, w: Tensor, bias: Tensor | None, before: Any, after: Any) -> bool:
    if is_recorded() or w.shape[0] != x.shape[1] or (bias is not None and bias.ndim != 1):
        return False
    if before is None or after is None:
        return (before or after) is not None and kernels_take(x, *(before or after))
    # One norm on both sides updates its statistics twice, in order.
    shares = before[0] is not None and (before[0] is after[0] or before[1] is after[1])
    return not shares and kernels_take(x, *before) and kernels_take(x, *after)


def _kernels_gate(x: Tensor, w: Tensor, bias: Tensor | None) -> bool:
    is_plain = x.ndim == w.ndim > 2 and x.dtype in FLOATING and (bias is None or bias.ndim == 1) and not is_recorded()
    return is_plain and has_kernels(x) and _has_stages(x) and x.shape[1] % 2 == 0


def _has_stages(x: Tensor) -> bool:
    """Whether its kernels can take a gate on the way."""
    return x.is_cuda and x.dtype != torch.float64


def _is_short(w: Tensor, window: depthwise.Window, most_taps: int) -> bool:
    axes = zip(w.shape[2:], *(window[field::5] for field in range(4)), strict=True)
    return all(stride == gap == 1 and before + after < taps <= most_taps for taps, stride, gap, before, after in axes)


def _gate_gains(x: Tensor, w: Tensor, bias: Tensor | None, window: depthwise.Window) -> bool:
    """Where no kernel gives all gradients, it is faster to keep what the gate reads than to compute it again."""
    if not (_kernels_gate(x, w, bias) and w.shape[0] == x.shape[1]):
        return False
    is_trained = torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in (x, w, bias))
    return not is_trained or (x.ndim == 4 and _is_short(w, window, MOST_TAPS_BEFORE_GATE))


def _gate_before_gains(x: Tensor, w: Tensor, bias: Tensor | None, window: depthwise.Window, after: Any) -> bool:
    if not (_kernels_gate(x, w, bias) and x.ndim == 3 and 2 * w.shape[0] == x.shape[1] and x.stride(2) == 1):
        return False
    is_cast = convolved_dtype(x) != x.dtype
    is_taken = x.shape[2] >= _FEWEST_STEPS_AFTER_GATE and _is_short(w, window, _MOST_TAPS_AFTER_GATE) and not is_cast
    return is_taken and (after is None or kernels_take(x.detach()[:, : w.shape[0]], *after))


def _finished(y: Tensor, activation: Activation, return_mean: bool) -> Any:
    y = activate(activation, y)
    return (y, y.mean(tuple(range(2, y.ndim)), keepdim=True)) if return_mean else y


class _DepthwiseBlock(torch.autograd.function._SingleLevelFunction):
    """Its arguments are the operator, whether to return all of that one's results, and that one's arguments."""

    @staticmethod
    def forward(ctx: Any, operator: Any, returns_all: bool, *arguments: Any) -> Any:
        results = call_unrecorded(operator, arguments)
        _, _, convolved, first_moments, second_moments = results
        norms = *arguments[5:7], first_moments, *arguments[13:15], second_moments
        ctx.save_for_backward(*arguments[:3], convolved, *norms)
        window, gives_mean = arguments[19:21]
        ctx.options = window, gives_mean, arguments[7:11], arguments[15:19], arguments[22:]
        if returns_all:
            ctx.mark_non_differentiable(*results[2 if gives_mean else 1 :])
            return results
        return results[:2] if gives_mean else results[:1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *others: Tensor) -> Any:
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad
        window, gives_mean, first, second, gating = ctx.options
        dmean = others[0] if gives_mean else None
        if torch.is_grad_enabled() or is_transformed():
            with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):  # the forward pass has settled the types
                found = _differentiable_gradients(dy, dmean, saved, window, first, second, gating)
        else:
            x, w, bias, convolved, *norms = saved
            arguments = [dy, x, w, dmean, bias if gating[0] == "gate" else None if second[3] == ABSENT else convolved]
            for (weight, bias, moments), at, options in ((norms[:3], 7, first), (norms[3:], 15, second)):
                arguments += moments, weight if needs[at] else bias if needs[at + 1] else None, options[0], options[3]
            found = dispatch(BACKWARD, *arguments, window, needs[4], *gating)
        gradients: list[Tensor | None] = [None] * len(needs)
        for place, gradient in zip(_PLACES, found, strict=True):
            if needs[place]:
                gradients[place] = gradient
        return tuple(gradients)


_record = _DepthwiseBlock.apply  # type: ignore[attr-defined]

for _operator in FORWARD.values():
    library.impl(_operator, lambda *arguments, operator=_operator: _record(operator, True, *arguments), "Autograd")


def _differentiable_gradients(
    dy: Tensor,
    dmean: Tensor | None,
    saved: Sequence[Any],
    window: depthwise.Window,
    first: Any,
    second: Any,
    gating: Any,
) -> Sequence[Any]:
    """The backward operator's results, in operations that have derivatives."""
    x, w, bias, _, *norms = saved
    form = None, None, window, "zeros"
    gate, cut = gating[0], (gating[1], 1, gating[2])

    def back_through(change: Tensor, mean_change: Any, image: Tensor, norm: Sequence[Any], options: Any) -> Any:
        training, _, eps, activation = options
        if activation == ABSENT:
            return change, None, None
        return differentiable_gradients(change, mean_change, None, (image, *norm), activation, [training], [eps])[:3]

    source = x
    if first[3] != ABSENT:
        source = activate(first[3], plain_norm((x, *norms[:3]), first[0], first[2])[0]).to(x.dtype)
    elif gate == "gate_before":
        source = glu(x, *cut)
    convolved = depthwise.convolve(source, w, bias, *form)
    change, *of_second = back_through(dy, dmean, convolved, norms[3:], second)
    if gate == "gate":
        change = glu_gradient(convolved, dy, *cut)
    dx, *of_first = back_through(depthwise.grad_input(change, w, source, *form), None, x, norms[:3], first)
    if gate == "gate_before":
        dx = glu_gradient(x, dx, *cut)
    return dx, *depthwise.grad_weight(source, change, w, *form, bias is not None), *of_first, *of_second
