"""Causal convolution in PyTorch's own operations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.causal_passes import operands_of
from chanwise.torch._ops.causal_update import update_through
from chanwise.torch._ops.decompositions import decomposition
from chanwise.torch._ops.jit_trace import is_tracing, sizes_of


def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    *,
    activation: str,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
) -> Tensor:
    dtype, (channels, taps) = torch.promote_types(x.dtype, w.dtype), sizes_of(w)
    history, w, bias = (taps - 1) * dilation, w.to(dtype), None if bias is None else bias.to(dtype)
    if cu_seqlens is not None:
        bounds, steps = cu_seqlens.long(), torch.arange(x.shape[2], device=x.device)
        belongs = ((steps >= bounds[0]) & (steps < bounds[-1]))[None]
        sequences = (steps[:, None] >= bounds[1:-1]).long().sum(1)
        places = steps[:, None] + torch.arange(-history, 1, dilation, device=x.device)
        windows = _packed_steps(x, initial_states, bounds, sequences, places, history).to(dtype)[None]
    elif seq_idx is not None:
        signal, belongs = _behind_history(x, initial_states, history).to(dtype), seq_idx >= 0
        ids = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], 1)
        spans = [slice(start, start - history or None) for start in range(0, history + 1, dilation)]
        windows = torch.stack([signal[..., at].masked_fill((ids[:, at] != seq_idx)[:, None], 0) for at in spans], 3)
    else:
        signal = _behind_history(x, initial_states, history).to(dtype)
        return activate(activation, F.conv1d(signal, w[:, None], bias, dilation=dilation, groups=channels)).to(x.dtype)
    y = torch.einsum("bctk,ck->bct", windows, w)
    return activate(activation, y if bias is None else y + bias[:, None]).masked_fill(~belongs[:, None], 0).to(x.dtype)


def final_states_of(
    x: Tensor, w: Tensor, initial_states: Tensor | None, cu_seqlens: Tensor | None = None, dilation: int = 1
) -> Tensor:
    history = (sizes_of(w)[1] - 1) * dilation
    if cu_seqlens is None:
        states = _behind_history(x, initial_states, history)[..., x.shape[2] :]
    else:
        bounds, sequences = cu_seqlens.long(), torch.arange(cu_seqlens.shape[0] - 1, device=x.device)
        places = bounds[1:, None] + torch.arange(-history, 0, device=x.device)
        states = _packed_steps(x, initial_states, bounds, sequences, places, history).transpose(0, 1)
    return states.to(x.dtype if initial_states is None else initial_states.dtype, copy=True)


def _behind_history(x: Tensor, initial_states: Tensor | None, history: int) -> Tensor:
    if initial_states is None:
        return F.pad(x, (history, 0))
    if not is_tracing() and initial_states.shape != (*x.shape[:2], history):
        raise ValueError(f"initial_states {tuple(initial_states.shape)} must be (batch, channels, taps - 1)")
    return _joined(initial_states, x)


def _joined(first: Tensor, second: Tensor) -> Tensor:
    dtype = torch.promote_types(first.dtype, second.dtype)
    return torch.cat([first.to(dtype), second.to(dtype)], first.ndim - 1)


def _packed_steps(x: Tensor, states: Any, bounds: Tensor, sequences: Tensor, places: Tensor, history: int) -> Tensor:
    """(channels, *places.shape). Each row of `places` has a sequence, whose states lie before its first step."""
    tokens, offsets = x.shape[2], places - bounds[sequences][:, None]
    if states is None:
        return F.pad(x[0], (0, 1))[:, places.where(offsets >= 0, tokens + torch.zeros_like(places))]
    earlier = tokens + sequences[:, None] * history + (history + offsets).clamp(min=0)
    pool = F.pad(_joined(x[0], states.transpose(0, 1).flatten(1)), (0, 1))
    return pool[:, places.where(offsets >= 0, earlier)]


@decomposition("_causal_conv1d")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    residual, activation, with_final_states, dilation, adds_input, joined = arguments[8:]
    x, w, bias, states, seq_idx, cu_seqlens, input_gate, output_gate = operands_of(arguments, joined)
    signal = x if input_gate is None else x * input_gate
    shared = {"initial_states": states, "cu_seqlens": cu_seqlens, "dilation": dilation}
    y = causal_conv(signal, w, bias, activation=activation, seq_idx=seq_idx, **shared)
    y = y if output_gate is None else y * output_gate
    y = y if residual is None else y + residual
    return y + x if adds_input else y, final_states_of(signal, w, **shared) if with_final_states else x.new_zeros(0)


@decomposition("_causal_conv1d_into")
def _forward_into(x: Tensor, w: Tensor, y: Tensor, bias: Any, states: Any, final_states: Any, *others: Any) -> None:
    *others_before, activation, dilation, adds_input = others
    options = activation, final_states is not None, dilation, adds_input, False
    results = _forward(x, w, bias, states, *others_before, *options)
    y.copy_(results[0])
    if final_states is not None:
        final_states.copy_(results[1])


@decomposition("_causal_conv1d_update")
def _update(*arguments: Any) -> Tensor:
    return update_through(causal_conv, *arguments)
