"""The passes without autograd, which Mamba calls from inside its own fused functions."""

import torch
from torch import Tensor

from chanwise.torch._ops import causal, causal_passes, causal_update
from chanwise.torch._ops.jit_trace import is_tracing


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Returns the output, and fills `final_states_out` if that is given."""
    wanted = final_states_out is not None
    operands = causal_passes.Operands(x, weight, bias, initial_states, seq_idx, None)
    y: Tensor
    if is_tracing():  # which cannot follow a kernel that writes to its arguments
        y, final_states = causal_passes.convolve(*operands, None, _name_of(silu_activation), wanted, 1, False, False)
    else:
        y, final_states = causal_passes.forward(operands, _name_of(silu_activation), wanted)
    if final_states is not None and final_states_out is not None:
        causal.store_states(final_states, final_states_out)
    return y


def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of x, weight, bias and initial_states. The first goes into `dx` if that is given."""
    operands, activation = (
        causal_passes.Operands(x, weight, bias, initial_states, seq_idx, None),
        _name_of(silu_activation),
    )
    return causal_passes.backward(
        operands, dout, dfinal_states, activation, return_dinitial_states, out=(None, None, dx)
    )[:4]


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """`causal_conv1d_update`, with a flag for the activation."""
    indices = cache_seqlens, conv_state_indices
    y: Tensor = causal_update.update(x, weight, bias, conv_state, *indices, _name_of(silu_activation))
    return y


def _name_of(silu: bool) -> str:
    return "silu" if silu else "identity"
