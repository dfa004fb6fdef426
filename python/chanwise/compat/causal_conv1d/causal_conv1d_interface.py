"""The convolution and the decoding update, with autograd.

transformers puts these in the place of its own PyTorch code, so they also take what that code takes.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise.torch._ops import causal, causal_formula, causal_update
from chanwise.torch._ops.jit_trace import is_tracing, sizes_of

_FUSED = {None: "identity", "relu": "relu", "silu": "silu", "swish": "silu"}
_TRANSFORMERS = "transformers.activations"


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
    # The activation was the fourth argument in release 1.0, and the fifth in 1.1.
    if isinstance(seq_idx, str):
        seq_idx, activation = None, seq_idx
    elif isinstance(initial_states, str):
        initial_states, activation = None, initial_states
    if activation not in _FUSED:
        finish, wide = _from_transformers(activation, x.dtype), x.to(torch.promote_types(x.dtype, weight.dtype))
        results = causal_conv1d_fn(wide, weight, bias, seq_idx, initial_states, return_final_states, final_states_out)
        return (finish(results[0]), results[1]) if return_final_states else finish(results)
    if seq_idx is not None:
        seq_idx = _ids_for(x, weight, seq_idx)
    if return_final_states and final_states_out is not None and isinstance(initial_states, Tensor):
        initial_states = initial_states.clone()  # the backward pass needs them, and the final states may replace them

    if _needs_formula(x, weight, bias, initial_states):
        results = causal_conv1d_ref(x, weight, bias, initial_states, return_final_states, None, activation, seq_idx)
    else:
        results = causal.causal_conv(
            x,
            weight,
            bias,
            activation=_FUSED[activation],
            initial_states=initial_states,
            return_final_states=return_final_states,
            seq_idx=seq_idx,
        )
    if not return_final_states or final_states_out is None:
        return results
    y, final_states = results
    # Only the result carries the gradient, so that a buffer does not keep one training step's graph for the next.
    return y, causal.store_states(final_states, final_states_out.detach() if y.requires_grad else final_states_out)


class CausalConv1dFn:
    apply = staticmethod(causal_conv1d_fn)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Any:
    """`chanwise.torch.causal_conv_update`, under the original's names."""
    if activation not in _FUSED:
        finish, wide = _from_transformers(activation, x.dtype), x.to(torch.promote_types(x.dtype, weight.dtype))
        return finish(causal_conv1d_update(wide, conv_state, weight, bias, None, cache_seqlens, conv_state_indices))
    if torch.is_grad_enabled() and _is_closed_to_autograd(conv_state):
        conv_state = conv_state.detach()
    arguments = x, weight, bias, conv_state, cache_seqlens, conv_state_indices, _FUSED[activation]
    if _needs_formula(x, weight, bias, conv_state):
        return causal_update.update_through(causal_formula.causal_conv, *arguments)
    return causal_update.update(*arguments)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` in PyTorch's own operations."""
    if return_final_states and seq_idx is not None:
        raise ValueError("seq_idx does not go with final states")
    name = _fused_name(activation)
    y = causal_formula.causal_conv(x, weight, bias, activation=name, initial_states=initial_states, seq_idx=seq_idx)
    if not return_final_states:
        return y
    final_states = causal_formula.final_states_of(x, weight, initial_states)
    return y, final_states if final_states_out is None else causal.store_states(final_states, final_states_out)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` in PyTorch's own operations."""
    name = _fused_name(activation)
    return causal_update.update_through(
        causal_formula.causal_conv, x, weight, bias, conv_state, cache_seqlens, None, name
    )


def _needs_formula(x: Tensor, w: Tensor, bias: Tensor | None, states: Tensor | None) -> bool:
    """Whether this is a call that only the plain PyTorch code of a library such as transformers would take."""
    if not (x.is_cuda or x.is_cpu) or is_tracing():  # a trace is for ONNX, or for a runtime without chanwise
        return True
    dtype = w.dtype
    if bias is not None and bias.dtype is not dtype:
        return torch.is_autocast_enabled(x.device.type)
    if x.dtype is dtype and (states is None or states.dtype is dtype):
        return False
    return torch.float64 in (x.dtype, dtype, dtype if states is None else states.dtype)


def _fused_name(activation: str | None) -> str:
    if activation not in _FUSED:
        raise NotImplementedError(f'activation is {activation!r}, but must be None, "relu", "silu" or "swish"')
    return _FUSED[activation]


def _from_transformers(activation: str | None, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The function that transformers knows by this name, with a result of this type."""
    try:  # torch.compile can follow the look-up, but not the import
        function = (sys.modules.get(_TRANSFORMERS) or importlib.import_module(_TRANSFORMERS)).ACT2FN[activation]
    except (ImportError, KeyError):
        raise NotImplementedError(
            f'activation is {activation!r}, but must be None, "relu", "silu", "swish" or one that transformers has'
        ) from None
    return lambda y: function(y).to(dtype)


def _ids_for(x: Tensor, weight: Tensor, seq_idx: Any) -> Any:
    """transformers hands on the ids as its caller gave them, even where its cache has put more steps before x."""
    if not isinstance(seq_idx, Tensor) or seq_idx.is_floating_point() or seq_idx.ndim not in (1, 2) or x.ndim != 3:
        return seq_idx
    ids = seq_idx.to(x.device, seq_idx.dtype if seq_idx.dtype in causal.INDEX_DTYPES else torch.int64)
    if ids.ndim == 1 or sizes_of(ids)[0] == 1:
        ids = ids.expand(x.shape[0], -1)
    steps, given, taps = (sizes_of(tensor)[-1] for tensor in (x, ids, weight))
    if 0 < given < steps and steps in (taps, taps + given):  # padded to the cache's length, or behind all of the cache
        ids = torch.cat([ids[:, :1].expand(-1, steps - given), ids], 1)
    return ids


def _is_closed_to_autograd(state: Tensor) -> bool:
    """Whether it is a view that PyTorch lets nothing with a gradient be written to, such as a result of `unbind`."""
    if torch.compiler.is_compiling() or state.requires_grad or not state._is_view():
        return False
    return torch._C._autograd._get_creation_meta(state) != torch._C._autograd.CreationMeta.DEFAULT
