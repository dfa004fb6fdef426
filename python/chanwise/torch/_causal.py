"""Causal convolution in PyTorch. The operators' kernels are in python/bindings/torch/causal.cpp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise import _core
from chanwise.torch._operators import check_tensors, library


def _declare(schema: str, fake: Callable[..., Any]) -> Any:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"chanwise::{name}", fake, lib=library)
    return getattr(torch.ops.chanwise, name).default


def _fake_update(x: Tensor, *_: Any) -> Tensor:
    channels_last = x.ndim == 3 and x.stride(1) < x.stride(2)
    return x.new_empty(x.mT.shape).mT if channels_last else x.new_empty(x.shape)


_forward = _declare(
    "_causal_conv(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, Tensor(b!)? final_states, "
    "Tensor? seq_idx, Tensor? cu_seqlens, bool silu) -> ()",
    lambda *_: None,
)
_backward = _declare(
    "_causal_conv_backward(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, Tensor? dfinal_states, "
    "Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, Tensor(c!)? dbias, "
    "Tensor(d!)? dinitial_states, bool silu) -> ()",
    lambda *_: None,
)
_update = _declare(
    "_causal_conv_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
    "Tensor? state_indices, bool silu) -> Tensor",
    _fake_update,
)
_core.install_torch_causal_kernels()


def _overwritten(tensor: Tensor) -> Tensor:
    """Tells autograd of the change, so that it refuses a backward pass that needs the old values."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(tensor)
    return tensor


def update(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    state: Tensor,
    cache_seqlens: Tensor | None,
    state_indices: Tensor | None,
    silu: bool,
) -> Tensor:
    y: Tensor = _update(x, w, bias, state, cache_seqlens, state_indices, silu)
    _overwritten(state)
    return y


def _empty_states(x: Tensor, w: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """With channels last."""
    if x.ndim != 3 or w.ndim != 2 or w.shape[1] < 1:
        raise ValueError(
            f"input {tuple(x.shape)} must be (batch, channels, steps), weight {tuple(w.shape)} (channels, taps)"
        )
    sequences = x.shape[0] if cu_seqlens is None else max(cu_seqlens.numel() - 1, 0)
    return x.new_empty((sequences, w.shape[1] - 1, x.shape[1])).mT


def store_states(states: Tensor, out: Tensor) -> Tensor:
    """A copy after the convolution, so that `out` may be the very tensor that held the initial states."""
    if (out.shape, out.dtype, out.device) != (states.shape, states.dtype, states.device):
        raise ValueError(f"final_states_out must be {tuple(states.shape)}, {states.dtype} and on {states.device}")
    return out.copy_(states)


def forward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    with_final_states: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output and the final states, unknown to autograd."""
    y = torch.empty_like(x)
    final_states = _empty_states(x, w, cu_seqlens) if with_final_states else None
    _forward(x, w, y, bias, initial_states, final_states, seq_idx, cu_seqlens, silu)
    return y, final_states


def backward(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    dy: Tensor,
    dfinal_states: Tensor | None,
    with_dinitial_states: bool,
    dx: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, w, the bias and the initial states, unknown to autograd."""
    dinitial_states = _empty_states(x, w, cu_seqlens) if with_dinitial_states else None
    if dy.ndim == 3 and dy.shape == x.shape and not any(dy.stride(axis) == x.stride(axis) == 1 for axis in (1, 2)):
        dy = torch.empty_like(x, dtype=dy.dtype).copy_(dy)  # far cheaper than reading two layouts at once
    dx = torch.empty_like(x) if dx is None else _overwritten(dx)
    dw, dbias = torch.empty_like(w), None if bias is None else torch.empty_like(bias)
    _backward(x, w, dy, bias, initial_states, dfinal_states, seq_idx, cu_seqlens, dx, dw, dbias, dinitial_states, silu)
    return dx, dw, dbias, dinitial_states


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.save_for_backward(*arguments[:6])
        ctx.silu = arguments[6]
        y, final_states = forward(*arguments)
        return y if final_states is None else (y, final_states)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor, dfinal_states: Tensor | None = None) -> Any:
        x, w, bias, initial_states, seq_idx, cu_seqlens = ctx.saved_tensors
        wanted = ctx.needs_input_grad[3]
        gradients = backward(x, w, bias, initial_states, seq_idx, cu_seqlens, ctx.silu, dy, dfinal_states, wanted)
        return *gradients, None, None, None, None


def causal_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "identity",
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Filters each channel along its steps, so that the filter's last tap meets the current step.

    Args:
        input: (batch, channels, steps) or, with `cu_seqlens`, (channels, steps).
        weight: (channels, taps). It and the bias may have another dtype than the input.
        bias: (channels,).
        activation: "identity" or "silu".
        initial_states: (sequences, channels, taps - 1), the steps before each sequence, oldest first. None means zeros.
        return_final_states: Whether to return the last taps - 1 steps of each sequence too.
        seq_idx: (batch, steps), int32. A tap counts only where the id is the output's. A negative id gives zero.
        cu_seqlens: (sequences + 1,), int32: where each packed sequence starts, then where the last ends.

    Returns:
        The output, shaped as the input; with `return_final_states`, a pair of it and the final states.
    """
    if activation not in ("identity", "silu"):
        raise ValueError(f'activation must be "identity" or "silu", but is {activation!r}')
    check_tensors(
        {"input": input, "weight": weight},
        bias=bias,
        initial_states=initial_states,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
    )
    packed = cu_seqlens is not None and input.ndim == 2
    options = (seq_idx, cu_seqlens, activation == "silu", return_final_states)
    results = _Convolution.apply(input[None] if packed else input, weight, bias, initial_states, *options)  # type: ignore[no-untyped-call]
    if not packed:
        return results
    return (results[0].squeeze(0), results[1]) if return_final_states else results.squeeze(0)
