"""The convolution, with autograd, and the decoding update."""

from typing import Any

from torch import Tensor

from chanwise.torch import _causal


def _name_of(activation: str | None) -> str:
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(f'activation is {activation!r}, but only None, "silu" and "swish" are supported')
    return "identity" if activation is None else "silu"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`chanwise.torch.causal_conv`. If final states are asked for, they go into `final_states_out` if that is given."""
    if return_final_states and final_states_out is not None and isinstance(initial_states, Tensor):
        initial_states = initial_states.clone()  # the backward pass needs them, and the final states may replace them
    results = _causal.causal_conv(
        x,
        weight,
        bias,
        activation=_name_of(activation),
        initial_states=initial_states,
        return_final_states=return_final_states,
        seq_idx=seq_idx,
    )
    if not return_final_states or final_states_out is None:
        return results
    return results[0], _causal.store_states(results[1], final_states_out)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Filters new steps whose history is in `conv_state`, and records them there. It has no gradient.

    Args:
        x: (batch, channels), or (batch, channels, steps). The result has its shape.
        conv_state: (batch, channels, slots) with at least taps - 1 slots, oldest first. It is changed in place.
        weight: (channels, taps).
        bias: (channels,).
        activation: None, or "silu" or "swish", which are the same.
        cache_seqlens: (batch,), int32. Makes the state a ring, whose next slot is this value modulo its length.
        conv_state_indices: (batch,), int32. Each row's place in a larger state. One outside it gives zero.
    """
    return _causal.update(x, weight, bias, conv_state, cache_seqlens, conv_state_indices, _name_of(activation))
