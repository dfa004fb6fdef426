"""The decoding step in PyTorch.

Where a derivative is wanted, the step is a causal convolution and a copy into the state, which autograd follows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.activations import ACTIVATIONS
from chanwise._options.causal import check_dilation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.causal import INDEX_DTYPES, causal_conv, has_channels_last, in_layout_of
from chanwise.torch._ops.jit_trace import sizes_of
from chanwise.torch._ops.operators import check_tensors, define, dispatch, library
from chanwise.torch._ops.recipe import Buffer, Recipe
from chanwise.torch._ops.transforms import is_transformed


def causal_conv_update(
    x: Tensor,
    state: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "identity",
    dilation: int = 1,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    residual: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Decoding: filters new steps whose history is in `state`, and records them there.

    It is one kernel launch unless a gradient is wanted. Gradients also flow through the state, to earlier steps.

    Args:
        x: (batch, channels), or (batch, channels, steps). The result has its shape and dtype.
        state: (batch, channels, slots) with at least the filter's history, oldest first. It is changed in place, and
            may have another dtype than `x`.
        w: (channels, taps). It and the bias may have another dtype than `x`.
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter, and the state records that product. It has the shape and dtype of
            `x`, and so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last.
        cache_seqlens: (batch,), integers. Makes the state a ring, whose next slot is this value modulo its length.
        state_indices: (batch,), distinct integers. Each row's place in a larger state. One outside it gives zero.
    """
    check_choice("activation", activation, ACTIVATIONS)
    check_tensors({"x": x, "state": state, "w": w}, bias=bias, cache_seqlens=cache_seqlens, state_indices=state_indices)
    check_tensors({}, input_gate=input_gate, output_gate=output_gate, residual=residual)
    others = activation, check_dilation(dilation), input_gate, output_gate, residual
    y: Tensor = update(x, w, bias, state, cache_seqlens, state_indices, *others)
    return y


def update(*arguments: Any) -> Any:
    """Takes the operator's arguments, and does what it does with less work on the host."""
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()) and _wants_derivatives(arguments):
        return update_through(causal_conv, *arguments)
    return dispatch(update_operator, *arguments)


def update_through(
    convolve: Callable[..., Tensor],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
    activation: str,
    dilation: int = 1,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The update in PyTorch's own operations, around a function with the arguments of `causal_conv`."""
    _check(x, w, state, cache_seqlens, state_indices, dilation)
    steps = x
    for name, other in (("input_gate", input_gate), ("output_gate", output_gate), ("residual", residual)):
        if other is not None:
            if (sizes_of(other), other.dtype) != (sizes_of(x), x.dtype):
                raise ValueError(f"{name} must have the shape and dtype of x, {sizes_of(x)} and {x.dtype}")
            steps = steps.to(torch.promote_types(x.dtype, torch.float32))  # so that the result is rounded once
    steps = steps if input_gate is None else steps * input_gate
    steps = steps[..., None] if x.ndim == 2 else steps
    count, slots, history = steps.shape[2], state.shape[2], (w.shape[1] - 1) * dilation
    is_ring = cache_seqlens is not None and sizes_of(state)[2] > 0

    old, seq_idx = state, None
    if state_indices is not None:  # an index outside the state leads to a spare row, and marks its steps as padding
        inside = (state_indices >= 0) & (state_indices < state.shape[0])
        rows = torch.where(inside, state_indices.long(), state.shape[0])
        seq_idx = (inside.int() - 1)[:, None].expand(-1, count)
        all_rows = torch.cat([state, state.new_zeros((1, *state.shape[1:]))])
        old = all_rows[rows]
    if cache_seqlens is not None and is_ring:
        oldest_first = (cache_seqlens[:, None, None] % slots + torch.arange(slots, device=x.device)) % slots
        old = old.clone().gather(2, oldest_first.expand_as(old))  # the backward pass of gather keeps its input

    signal = torch.cat([old, steps], 2)  # a copy, so the backward pass needs nothing that is overwritten
    initial_states = signal[..., slots - history : slots]
    options = {"activation": activation, **({} if dilation == 1 else {"dilation": dilation})}
    y = convolve(signal[..., slots:], w, bias, initial_states=initial_states, seq_idx=seq_idx, **options)

    new = signal[..., count:].to(state.dtype)
    if is_ring:
        new = new.scatter(2, ((oldest_first + count) % slots).expand_as(new), new)
    state.copy_(new if state_indices is None else all_rows.index_put((rows,), new)[:-1])

    y = y.squeeze(2) if x.ndim == 2 else y
    y = y if output_gate is None else y * output_gate
    return in_layout_of(x, (y if residual is None else y + residual).to(x.dtype))


def _check(
    x: Tensor, w: Tensor, state: Tensor, cache_seqlens: Tensor | None, state_indices: Tensor | None, dilation: int
) -> None:
    """What the kernel checks and the convolution would not."""
    steps, filters, states = map(sizes_of, (x, w, state))
    if len(steps) not in (2, 3) or len(filters) != 2:
        raise ValueError(f"x {steps} must be (batch, channels) or (batch, channels, steps), and w {filters} 2-D")
    rows = steps[:1] if state_indices is None else states[:1]
    history = (filters[1] - 1) * dilation
    if len(states) != 3 or states[:2] != (*rows, steps[1]) or states[2] < history:
        raise ValueError(f"state {states} must have the rows and channels of x, and at least {history} slots")
    if not x.is_floating_point() or not state.is_floating_point():
        raise ValueError(f"x and the state must have floating-point types, but have {x.dtype} and {state.dtype}")
    for name, indices in (("cache_seqlens", cache_seqlens), ("state_indices", state_indices)):
        if indices is not None and (indices.dtype not in INDEX_DTYPES or sizes_of(indices) != steps[:1]):
            raise ValueError(f"{name} must have shape {steps[:1]}, and dtype int32 or int64")


def _wants_derivatives(arguments: tuple[Any, ...]) -> bool:
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)) or is_transformed()


def _autograd_kernel(*arguments: Any) -> Any:
    """So that compiled, exported and traced programs have the derivatives too."""
    if _wants_derivatives(arguments):
        return update_through(causal_conv, *arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return update_operator(*arguments)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.mT.shape).mT if has_channels_last(x) else x.new_empty(x.shape)


def _as_one_step(signal: Buffer) -> Buffer:
    return Buffer(signal.number, signal.view.with_axis(2), (0, 1, -1))


def _translate(recipe: Recipe, x: Buffer, w: Buffer, bias: Any, state: Buffer, *others: Any) -> list[Buffer]:
    (cache_seqlens, state_indices, activation, dilation, *gates), shape, strides = others, x.view.shape, x.view.strides
    y = recipe.new(_core.View.dense(x.view.dtype, shape, len(shape) == 3 and strides[1] < strides[2]))
    signals = {
        name: _as_one_step(one) if len(shape) == len(one.view.shape) == 2 else one
        for name, one in zip(("input", "output", "input_gate", "output_gate", "residual"), (x, y, *gates), strict=True)
        if one is not None
    }
    fields = {"": "causal_update", "activation": activation, "dilation": dilation}
    indices = {"cache_seqlens": cache_seqlens, "state_indices": state_indices}
    recipe.run(fields, weight=w, bias=bias, state=state, **signals, **indices)
    return [y]


update_operator = define(
    "_causal_conv1d_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
    "Tensor? state_indices, str activation, int dilation=1, Tensor? input_gate=None, Tensor? output_gate=None, "
    "Tensor? residual=None) -> Tensor",
    _fake,
    _translate,
)
library.impl(update_operator, _autograd_kernel, "Autograd")
