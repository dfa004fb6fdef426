"""The decoding step in PyTorch.

Where a derivative is wanted, the step is a causal convolution and a copy into the state, which autograd follows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise._options.activations import ACTIVATIONS
from chanwise._options.choices import check_choice
from chanwise.torch._ops.causal import INDEX_DTYPES, causal_conv, sizes_of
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
    cache_seqlens: Tensor | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Decoding: filters new steps whose history is in `state`, and records them there.

    It is one kernel launch unless a gradient is wanted. Gradients also flow through the state, to earlier steps.

    Args:
        x: (batch, channels), or (batch, channels, steps). The result has its shape and dtype.
        state: (batch, channels, slots) with at least taps - 1 slots, oldest first. It is changed in place, and may have
            another dtype than `x`.
        w: (channels, taps). It and the bias may have another dtype than `x`.
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        cache_seqlens: (batch,), integers. Makes the state a ring, whose next slot is this value modulo its length.
        state_indices: (batch,), distinct integers. Each row's place in a larger state. One outside it gives zero.
    """
    check_choice("activation", activation, ACTIVATIONS)
    check_tensors({"x": x, "state": state, "w": w}, bias=bias, cache_seqlens=cache_seqlens, state_indices=state_indices)
    y: Tensor = update(x, w, bias, state, cache_seqlens, state_indices, activation)
    return y


def update(*arguments: Any) -> Any:
    """Takes the operator's arguments, and does what it does with less work on the host."""
    if not (torch.compiler.is_compiling() or torch._C._is_tracing()) and _wants_derivatives(arguments):
        return update_through(causal_conv, *arguments)
    return dispatch(_operator, *arguments)


def update_through(
    convolve: Callable[..., Tensor],
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
    activation: str,
) -> Tensor:
    """The update in PyTorch's own operations, around a function with the arguments of `causal_conv`."""
    _check(x, w, state, cache_seqlens, state_indices)
    steps = x[..., None] if x.ndim == 2 else x
    count, slots, history = steps.shape[2], state.shape[2], w.shape[1] - 1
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
    y = convolve(signal[..., slots:], w, bias, activation=activation, initial_states=initial_states, seq_idx=seq_idx)

    new = signal[..., count:].to(state.dtype)
    if is_ring:
        new = new.scatter(2, ((oldest_first + count) % slots).expand_as(new), new)
    state.copy_(new if state_indices is None else all_rows.index_put((rows,), new)[:-1])

    y = y.to(x.dtype)
    if x.ndim == 2:
        return y.squeeze(2)
    return y.mT.contiguous().mT if _has_channels_last(x) else y.contiguous()


def _check(x: Tensor, w: Tensor, state: Tensor, cache_seqlens: Tensor | None, state_indices: Tensor | None) -> None:
    """What the kernel checks and the convolution would not."""
    steps, filters, states = map(sizes_of, (x, w, state))
    if len(steps) not in (2, 3) or len(filters) != 2:
        raise ValueError(f"x {steps} must be (batch, channels) or (batch, channels, steps), and w {filters} 2-D")
    rows = steps[:1] if state_indices is None else states[:1]
    if len(states) != 3 or states[:2] != (*rows, steps[1]) or states[2] < filters[1] - 1:
        raise ValueError(f"state {states} must have the rows and channels of x, and at least {filters[1] - 1} slots")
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
        return _operator(*arguments)


def _has_channels_last(x: Tensor) -> bool:
    return x.ndim == 3 and x.stride(1) < x.stride(2)


def _fake(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.mT.shape).mT if _has_channels_last(x) else x.new_empty(x.shape)


def _translate(recipe: Recipe, x: Buffer, w: Buffer, bias: Any, state: Buffer, *others: Any) -> list[Buffer]:
    (cache_seqlens, state_indices, activation), shape, strides = others, x.view.shape, x.view.strides
    y = recipe.new(_core.View.dense(x.view.dtype, shape, len(shape) == 3 and strides[1] < strides[2]))
    # A tensor without a step axis holds one step.
    input, output = (one._replace(view=one.view.with_axis(2)) if len(shape) == 2 else one for one in (x, y))
    fields, indices = (
        {"": "causal_update", "activation": activation},
        {"cache_seqlens": cache_seqlens, "state_indices": state_indices},
    )
    recipe.run(fields, input=input, weight=w, output=output, bias=bias, state=state, **indices)
    return [y]


_operator = define(
    "_causal_conv_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
    "Tensor? state_indices, str activation) -> Tensor",
    _fake,
    _translate,
)
library.impl(_operator, _autograd_kernel, "Autograd")
