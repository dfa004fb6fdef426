"""The states of packed sequences, from which decoding goes on."""

import torch
from torch import Tensor


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last `state_len` steps of each sequence in x (tokens, channels), with zeros before a shorter one.

    Returns (sequences, channels, state_len), with channels last.
    """
    if x.ndim != 2 or cu_seqlens.ndim != 1:
        raise ValueError(f"x {tuple(x.shape)} must be (tokens, channels), and cu_seqlens {tuple(cu_seqlens.shape)} 1-D")
    bounds = cu_seqlens.clamp(0, x.shape[0])[:, None]
    tokens = bounds[1:] + torch.arange(-state_len, 0, device=x.device)
    if x.shape[0] == 0:
        return x.new_zeros((*tokens.shape, x.shape[1])).mT
    return torch.where((tokens >= bounds[:-1])[..., None], x[tokens.clamp(min=0)], 0).transpose(1, 2)


causal_conv1d_varlen_states_ref = causal_conv1d_varlen_states  # which is in PyTorch's own operations already
