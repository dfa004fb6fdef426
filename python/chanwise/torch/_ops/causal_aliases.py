"""The operators for causal convolution without a dilation, gates or a residual, which saved programs name."""

from collections.abc import Callable
from typing import Any

from chanwise.torch._ops.causal_passes import convolve, differentiate, write_gradients, write_output
from chanwise.torch._ops.causal_update import update_operator
from chanwise.torch._ops.flops import register_flops
from chanwise.torch._ops.operators import library

_OPERANDS = "Tensor x, Tensor w, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens"


def _define(schema: str, kernel: Callable[..., Any]) -> None:
    name = library.define(schema)
    library.impl(name, kernel, "CompositeImplicitAutograd")
    library.impl(name, kernel, "FuncTorchBatchedDecomposition")
    register_flops(name)


_define(
    f"_causal_conv({_OPERANDS}, str activation, bool with_final_states) -> (Tensor, Tensor)",
    lambda *given: convolve(*given[:6], None, None, None, *given[6:], 1, False, False),
)
_define(
    f"_causal_conv_grad({_OPERANDS}, Tensor dy, Tensor? dfinal_states, str activation) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    lambda *given: differentiate(*given[:6], None, None, *given[6:], 1, False, False)[:4],
)
_define(
    "_causal_conv_into(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, "
    "Tensor(b!)? final_states, Tensor? seq_idx, Tensor? cu_seqlens, str activation) -> ()",
    lambda *given: write_output(*given[:8], None, None, None, given[8], 1, False),
)
_define(
    "_causal_conv_grad_into(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, "
    "Tensor? dfinal_states, Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, Tensor(c!)? dbias, "
    "Tensor(d!)? dinitial_states, str activation) -> ()",
    lambda *given: write_gradients(*given[:12], None, None, None, None, given[12], 1, False),
)
_define(
    "_causal_conv_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
    "Tensor? state_indices, str activation) -> Tensor",
    update_operator,
)
