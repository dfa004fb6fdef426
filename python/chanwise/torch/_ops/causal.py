"""Causal convolution in PyTorch."""

from typing import Any

import torch
from torch import Tensor

from chanwise._options.activations import ACTIVATIONS
from chanwise._options.causal import check_dilation
from chanwise._options.choices import check_choice
from chanwise.torch._ops.activations import activate
from chanwise.torch._ops.causal_passes import Operands, convolve
from chanwise.torch._ops.jit_trace import is_tracing, sizes_of
from chanwise.torch._ops.operators import check_tensors

INDEX_DTYPES = (torch.int32, torch.int64)
_MOST_FUSED_TAPS = 256  # whose backward pass fits in the shared memory of every GPU
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def has_channels_last(x: Tensor) -> bool:
    return x.ndim == 3 and x.stride(1) < x.stride(2)


def in_layout_of(x: Tensor, y: Tensor) -> Tensor:
    return y.transpose(1, 2).contiguous().transpose(1, 2) if has_channels_last(x) else y.contiguous()


def store_states(states: Tensor, out: Tensor) -> Tensor:
    """A copy after the convolution, so that `out` may be the very tensor that held the initial states."""
    if (sizes_of(out), out.device) != (sizes_of(states), states.device) or not out.is_floating_point():
        raise ValueError(f"final_states_out must be {tuple(states.shape)}, of a floating type and on {states.device}")
    return (out[:] if is_tracing() else out).copy_(states)  # the legacy ONNX exporter can write only to a view


def causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "identity",
    dilation: int = 1,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    residual: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """Filters each channel along its steps, so that the filter's last tap meets the current step.

    Args:
        x: (batch, channels, steps) or, with `cu_seqlens`, (channels, steps).
        w: (channels, taps). It and the bias may have another dtype than `x`.
        bias: (channels,).
        activation: Any that `depthwise_conv` takes, such as "silu".
        dilation: The distance between taps. The filter's history is (taps - 1) * dilation steps long.
        input_gate: Multiplies `x` before the filter. States hold that product. It has the shape and dtype of `x`, and
            so have the next two.
        output_gate: Multiplies the activation's result.
        residual: Is added last. If it is `x` itself, that is read only once.
        initial_states: (sequences, channels, history), the steps before each sequence, oldest first. None means zeros.
            They may have another dtype than `x`, which the final states then have too.
        return_final_states: Whether to return the history that follows each sequence too.
        seq_idx: (batch, steps), integers. A tap counts only where the id is the output's. A negative id gives zero.
            The initial states have the first step's id.
        cu_seqlens: (sequences + 1,), integers: where each packed sequence starts, then where the last ends.

    Returns:
        The output, shaped as `x`; with `return_final_states`, a pair of it and the final states.
    """
    optional = {"bias": bias, "initial_states": initial_states, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
    check_tensors({"x": x, "w": w}, **optional, input_gate=input_gate, output_gate=output_gate, residual=residual)
    adds_input = residual is x
    signals: list[Any] = [x, input_gate, output_gate, None if adds_input else residual]
    if packed := cu_seqlens is not None and x.ndim == 2:
        signals = [None if signal is None else signal[None] for signal in signals]
    options = _options(activation, return_final_states, dilation)
    operands = Operands(signals[0], w, bias, initial_states, seq_idx, cu_seqlens, signals[1], signals[2])
    if x.is_cuda and _needs_float32(operands, residual, activation, options[2]):
        y, final_states = _in_float32(operands, residual, *options)
    else:
        y, final_states = convolve(*operands, signals[3], *options, adds_input, False)
    y = y.squeeze(0) if packed else y
    return (y, final_states) if return_final_states else y


def gated_causal_conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "identity",
    dilation: int = 1,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`c * causal_conv(b * v, ...)` for `b, c, v = x.chunk(3, -2)`, as in LFM2. One pass gives all of the gradient.

    Args:
        x: (batch, 3 * channels, steps) or, with `cu_seqlens`, (3 * channels, steps).
        w: (channels, taps). The other arguments and the results are those of `causal_conv`.
    """
    optional = {"bias": bias, "initial_states": initial_states, "seq_idx": seq_idx, "cu_seqlens": cu_seqlens}
    check_tensors({"x": x, "w": w}, **optional)
    packed = cu_seqlens is not None and x.ndim == 2
    if (x.ndim != 3 and not packed) or w.ndim != 2 or sizes_of(x)[-2] != 3 * sizes_of(w)[0]:
        raise ValueError(f"x {sizes_of(x)} must be (batch, 3 * channels, steps), and w {sizes_of(w)} (channels, taps)")
    options = _options(activation, return_final_states, dilation)
    joined = x.view(1 if packed else x.shape[0], 3, w.shape[0], x.shape[-1]).transpose(1, 2)
    if x.is_cuda and sizes_of(w)[1] > _MOST_FUSED_TAPS:
        b, c, v = x.chunk(3, -2)
        others = {"activation": activation, "dilation": dilation, "return_final_states": return_final_states}
        return causal_conv(v, w, input_gate=b, output_gate=c, **optional, **others)  # type: ignore[arg-type]
    y, final_states = convolve(joined, w, *optional.values(), None, None, None, *options, False, True)
    y = y.squeeze(0) if packed else y
    return (y, final_states) if return_final_states else y


def _options(activation: str, return_final_states: bool, dilation: int) -> tuple[str, bool, int]:
    return check_choice("activation", activation, ACTIVATIONS), bool(return_final_states), check_dilation(dilation)


def _needs_float32(operands: Operands, residual: Tensor | None, activation: str, dilation: int) -> bool:
    """Whether the call is valid, and asks more of a long filter than the depthwise kernels do."""
    x, w, bias, states, seq_idx, cu_seqlens, *gates = operands
    if (
        w.ndim != 2
        or sizes_of(w)[1] <= _MOST_FUSED_TAPS
        or x.ndim != 3
        or seq_idx is not None
        or cu_seqlens is not None
    ):
        return False
    signals = [signal for signal in (*gates, residual) if signal is not None]
    forward_only = activation != "identity" or states is not None
    if not (signals or w.dtype != x.dtype or (forward_only and torch.is_grad_enabled())):
        return False
    history = (*sizes_of(x)[:2], (sizes_of(w)[1] - 1) * dilation)
    return (
        all(tensor is None or tensor.dtype in _NARROW for tensor in (x, w, states))
        and all(
            (sizes_of(signal), signal.dtype, signal.device) == (sizes_of(x), x.dtype, x.device) for signal in signals
        )
        and (bias is None or bias.dtype == w.dtype)
        and (states is None or (sizes_of(states), states.device) == (history, x.device))
    )


def _in_float32(
    operands: Operands, residual: Tensor | None, activation: Any, with_final_states: bool, dilation: int
) -> tuple[Tensor, Tensor]:
    """Only the filter is ours. The steps around it are PyTorch's, and the results are still rounded once."""
    x, w, bias, states, _, _, input_gate, output_gate = operands
    wide = x.float()
    signal = wide if input_gate is None else wide * input_gate
    signal = signal if states is None else torch.cat([states.float(), signal], 2)
    filters = w.float(), None if bias is None else bias.float()
    y, final_states = convolve(signal, *filters, *[None] * 6, "identity", with_final_states, dilation, False, False)
    y = activate(activation, y if states is None else y[..., states.shape[2] :])
    y = y if output_gate is None else y * output_gate
    y = y if residual is None else y + (wide if residual is x else residual)
    return in_layout_of(x, y.to(x.dtype)), final_states.to((x if states is None else states).dtype)
