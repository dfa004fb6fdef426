"""Int8 layers in a row. Each rounds its result for the next, and takes over the sum and the activation between them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chanwise._arrays.call import is_channels_last
from chanwise._options.activations import Activation
from chanwise.torch._ops.depthwise import output_shape
from chanwise.torch._ops.operators import convolved_dtype, has_kernels
from chanwise.torch.quantization._calls import Call, Use, calls_for, run

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FEW_CHANNELS = 4  # as an image has. The kernels gather them from any layout.


def run_chain(layers: Sequence[Any], activations: Sequence[Activation], x: Any, *residuals: Any) -> Tensor | None:
    """Each layer has an activation, and a residual or None. It gives None where a kernel could not stand in."""
    if type(x) is not Tensor or x.dtype not in _FLOATS or not has_kernels(x):
        return None
    first, rank, dtype = layers[0], x.ndim - 2, convolved_dtype(x)
    if first.weight.ndim != x.ndim or x.shape[1] != first._channels:
        return None
    channels_last = is_channels_last(x.shape, x.stride())
    if len(layers) == 1 and not first._gains_alone(channels_last):
        return None
    if not first._rounds_input:
        x = x if x.dtype == dtype else x.to(dtype)
        if not channels_last and x.shape[1] > FEW_CHANNELS:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    x = x if rank == 2 else x.unsqueeze(2)
    for layer, reader, activation, residual in zip(layers, [*layers[1:], None], activations, residuals, strict=True):
        channels_last = channels_last or layer._puts_channels_last
        use = Use(x.dtype, dtype, False, activation, reader if reader is not None and reader._rounds_input else None)
        calls = calls_for(layer, x, use)
        if residual is not None:
            if type(residual) is not Tensor or residual.ndim != rank + 2 or residual.dtype != dtype:
                return None
            residual = residual if rank == 2 else residual.unsqueeze(2)
            if not _is_like_result(residual, calls, x, channels_last):
                return None
        x = run(calls, x, residual, channels_last or reader is not None)
    return x if rank == 2 else x.squeeze(2).detach()  # type: ignore[no-any-return]


def _is_like_result(residual: Tensor, calls: list[Call], x: Tensor, channels_last: bool) -> bool:
    main = next(call for call in calls if call.takes_residual)
    if residual.device != x.device or list(residual.shape) != output_shape(x, main.weight, main.window, "zeros"):
        return False
    return residual.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
