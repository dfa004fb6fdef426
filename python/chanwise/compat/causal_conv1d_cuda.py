"""Stands in for causal-conv1d's compiled module, which Vision Mamba and older releases of Mamba call.

Each release added arguments, all of them positional, so their number tells which release a caller was written for.
In the newest form the caller makes the results, and the functions return None.
"""

from typing import Any

import torch
from torch import Tensor

from chanwise.compat.causal_conv1d.cpp_functions import (
    causal_conv1d_bwd_function,
    causal_conv1d_fwd_function,
    causal_conv1d_update_function,
)

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]


@torch.no_grad()
def causal_conv1d_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, /, *others: Any) -> Tensor | None:
    match others:
        case (silu,):
            return causal_conv1d_fwd_function(x, weight, bias, None, None, None, silu)
        case (seq_idx, silu):
            return causal_conv1d_fwd_function(x, weight, bias, seq_idx, None, None, silu)
        case (seq_idx, initial_states, final_states_out, silu):
            return causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu)
        case (seq_idx, initial_states, out, final_states_out, silu):
            _check_result("out", out, x)
            out.copy_(causal_conv1d_fwd_function(x, weight, bias, seq_idx, initial_states, final_states_out, silu))
            return None
    raise TypeError(f"causal_conv1d_fwd takes 4, 5, 7 or 8 arguments, but was given {3 + len(others)}")


@torch.no_grad()
def causal_conv1d_bwd(x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, /, *others: Any) -> Any:
    match others:
        case (dx, silu):
            return causal_conv1d_bwd(x, weight, bias, dout, None, dx, silu)
        case (seq_idx, dx, silu):
            return causal_conv1d_bwd(x, weight, bias, dout, seq_idx, None, None, dx, False, silu)[:3]
        case (_, _, _, _, _, _):
            return list(causal_conv1d_bwd_function(x, weight, bias, dout, *others))
        case (seq_idx, initial_states, dfinal_states, dx, dweight, dbias, dinitial_states, silu):
            _check_result("dweight", dweight, weight)
            _check_result("dbias", dbias, bias)
            # The sums are added to what the caller gave, in its type.
            filters = weight.to(dweight.dtype), None if bias is None else bias.to(dweight.dtype)
            states = initial_states, dfinal_states
            found = causal_conv1d_bwd_function(
                x, *filters, dout, seq_idx, *states, dx, dinitial_states is not None, silu
            )
            dweight.add_(found[1])
            if dbias is not None:
                dbias.add_(found[2])
            if dinitial_states is not None:
                dinitial_states.copy_(found[3])
            return None
    raise TypeError(f"causal_conv1d_bwd takes 6, 7, 10 or 12 arguments, but was given {4 + len(others)}")


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, /, *others: Any
) -> Tensor | None:
    match others:
        case (_,) | (_, _):
            return causal_conv1d_update(x, conv_state, weight, bias, *others, None)
        case (silu, cache_seqlens, indices):
            return causal_conv1d_update_function(x, conv_state, weight, bias, silu, cache_seqlens, indices)
        case (out, silu, cache_seqlens, indices):
            _check_result("out", out, x)
            out.copy_(causal_conv1d_update_function(x, conv_state, weight, bias, silu, cache_seqlens, indices))
            return None
    raise TypeError(f"causal_conv1d_update takes 5 to 8 arguments, but was given {4 + len(others)}")


def _check_result(name: str, result: Tensor | None, like: Tensor | None) -> None:
    found, wanted = (None if tensor is None else tuple(tensor.shape) for tensor in (result, like))
    if found != wanted:
        raise ValueError(f"{name} must be {wanted}, but is {found}")
