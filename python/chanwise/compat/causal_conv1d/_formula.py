"""Causal convolution in PyTorch's own operations: the reference functions, and whatever the kernels cannot take."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise.torch._ops.jit_trace import is_tracing


def needs_formula(x: Tensor, w: Tensor, bias: Tensor | None, states: Tensor | None) -> bool:
    """Whether this is a call that only the plain PyTorch code of a library such as transformers would take."""
    if not (x.is_cuda or x.is_cpu) or is_tracing():  # a trace is for ONNX, or for a runtime without chanwise
        return True
    dtype = w.dtype
    if bias is not None and bias.dtype is not dtype:
        return torch.is_autocast_enabled(x.device.type)
    if x.dtype is dtype and (states is None or states.dtype is dtype):
        return False
    return torch.float64 in (x.dtype, dtype, dtype if states is None else states.dtype)


def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    *,
    activation: str,
    initial_states: Tensor | None,
    seq_idx: Tensor | None,
) -> Tensor:
    dtype, history = torch.promote_types(x.dtype, w.dtype), w.shape[1] - 1
    signal, w = _behind_history(x, w, initial_states).to(dtype), w.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    if seq_idx is None:
        y = F.conv1d(signal, w[:, None], bias, groups=x.shape[1])
    else:
        ids = torch.cat([seq_idx[:, :1].expand(-1, history), seq_idx], 1)
        counts = (ids.unfold(1, history + 1, 1) == seq_idx[..., None]) & (seq_idx[..., None] >= 0)
        y = torch.einsum("bctk,ck->bct", signal.unfold(2, history + 1, 1).where(counts[:, None], 0), w)
        y = (y if bias is None else y + bias[:, None]).where(seq_idx[:, None] >= 0, 0)
    return (y if activation == "identity" else getattr(F, activation)(y)).to(x.dtype)


def final_states_of(x: Tensor, w: Tensor, initial_states: Tensor | None) -> Tensor:
    states = _behind_history(x, w, initial_states)[..., x.shape[2] :]
    return states.to(x.dtype if initial_states is None else initial_states.dtype, copy=True)


def _behind_history(x: Tensor, w: Tensor, initial_states: Tensor | None) -> Tensor:
    if initial_states is None:
        return F.pad(x, (w.shape[1] - 1, 0))
    if not is_tracing() and initial_states.shape != (*x.shape[:2], w.shape[1] - 1):
        raise ValueError(f"initial_states {tuple(initial_states.shape)} must be (batch, channels, taps - 1)")
    return torch.cat([initial_states, x], 2)
