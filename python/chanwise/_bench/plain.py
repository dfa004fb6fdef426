"""The operators that are no convolution to PyTorch, as its users write them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise._options.correlation import KEYS
from chanwise._options.problem_line import Fields, axis_values, padding_pairs
from chanwise.torch._ops.correlation import plain_correlation
from chanwise.torch._ops.gate import plain_gate, plain_glu

Expression = Callable[..., Tensor]


def expression_of(fields: Fields, rank: int) -> Expression | None:
    """The forward pass, as a function of the operands that it reads."""
    if fields[""] == "correlation":
        return _correlation(fields)
    if fields[""] in ("norm", "depthwise_block", "quantized_conv"):
        return None
    if fields[""] == "layer_norm":
        return _layer_norm(fields)
    if fields[""] in ("gate", "glu"):
        return _gate(fields)
    if fields[""] == "pad":
        return _pad(fields, rank)
    ends = padding_pairs(fields, 2)
    if any(before != after for before, after in ends):
        return None
    steps = axis_values(fields, "dilation", 2), [before for before, _ in ends], axis_values(fields, "stride", 2)
    if fields[""] == "local_share":
        return _local_share(fields, steps)
    if fields[""] == "fused_wgrad":
        return _fused_wgrad(fields, steps)
    return _windows(fields, steps) if fields[""] == "sliding_window" else _regions(fields, steps)


def _correlation(fields: Fields) -> Expression:
    pairs = [value for key in KEYS for value in axis_values(fields, key, 2)]
    pairs += [*axis_values(fields, "groups", 1), "one_sided" in fields]
    return lambda a, b: plain_correlation(a, b, pairs, "measure" in fields, "mean" in fields)


def _layer_norm(fields: Fields) -> Expression:
    """With parameters of another dtype it runs in float32, as under autocast."""
    names, result = (
        [name for name in ("weight", "bias") if name in fields],
        fields.get("output.dtype") or fields["dtype"],
    )

    def forward(x: Tensor, *given: Tensor) -> Tensor:
        x, parameters = x.to(given[0].dtype) if given else x, dict(zip(names, given, strict=True))
        y = F.layer_norm(x.movedim(1, -1), x.shape[1:2], parameters.get("weight"), parameters.get("bias"))
        return y.to(getattr(torch, result))

    return forward


def _gate(fields: Fields) -> Expression:
    if fields[""] == "glu":
        return lambda x: plain_glu(x, fields.get("activation", "sigmoid"), 1, "gate_first" in fields)
    return lambda b, a, residual=None: plain_gate(a, b, residual, fields.get("activation", "identity"))


def _pad(fields: Fields, rank: int) -> Expression | None:
    ends = padding_pairs(fields, rank)
    while len(ends) > 1 and ends[0] == (0, 0):
        del ends[0]
    if "mode" in fields and not (len(ends) <= 3 and 1 <= rank - len(ends) <= 2):
        return None
    amounts = [amount for pair in reversed(ends) for amount in pair]
    return lambda x: F.pad(x, amounts, fields.get("mode", "constant"), float(fields.get("value", 0)))


def _windows(fields: Fields, steps: Any) -> Expression:
    window: Any = axis_values(fields, "window", 2)
    if "innermost" in fields:
        return lambda x: F.unfold(x, window, *steps)
    return lambda x: F.unfold(x, window, *steps).unflatten(1, (x.shape[1], -1)).mT.contiguous()


def regrouped_filters(w: Tensor, channels_last: bool) -> Tensor:
    """Local-share filters in the order in memory that a grouped convolution takes, so that it need not move them."""
    grouped = w if w.ndim == 7 else w[None]
    order = (1, 2, 0, 6, 4, 5, 3) if channels_last else (1, 2, 0, 6, 3, 4, 5)
    return torch.empty_permuted(grouped.shape, order, dtype=w.dtype, device=w.device).copy_(grouped)


def _local_share(fields: Fields, steps: Any) -> Expression:
    """The tiles, with their borders, become groups of an ordinary convolution."""
    _, (top, left), stride = steps
    layout = torch.channels_last if fields.get("layout") == "last" else torch.contiguous_format

    def convolve(x: Tensor, w: Tensor) -> Tensor:
        groups, *tiles, _, rows, columns, _ = w.shape
        x = F.pad(x, (left, left, top, top)) if top or left else x
        for axis, count, taps, step in zip((2, 3), tiles, (rows, columns), stride, strict=True):
            length = ((x.shape[axis] - taps) // step + 1) // count
            x = x.unfold(axis, (length - 1) * step + taps, length * step)
        x = _merged(x.permute(0, 2, 3, 1, 4, 5), [(1, 3)], layout)
        y = F.conv2d(x, w.permute(1, 2, 0, 6, 3, 4, 5).flatten(0, 3), None, stride, groups=groups * tiles[0] * tiles[1])
        return _merged(y.unflatten(1, (*tiles, -1)).permute(0, 3, 1, 4, 2, 5), [(4, 5), (2, 3)], layout)

    return convolve


def _merged(tensor: Tensor, runs: list[tuple[int, int]], layout: torch.memory_format) -> Tensor:
    """Makes an image of six axes, in one copy."""
    channel_axes = 3 if len(runs) == 1 else 1
    if layout is torch.channels_last:
        pixels = list(range(1 + channel_axes, 6))
        places = list(range(1, 6 - channel_axes))
        tensor = tensor.movedim(pixels, places).contiguous().movedim(places, pixels)
    else:
        tensor = tensor.contiguous()
    for first, last in runs:
        tensor = tensor.flatten(first, last)
    return tensor


def _fused_wgrad(fields: Fields, steps: Any) -> Expression | None:
    if fields.keys() & {"alpha", "beta", "previous", "weight.dtype", "scale.dtype"}:
        return None
    dilation, padding, stride = steps
    form = None, stride, padding, dilation, False, (0, 0), 1, (False, True, False)

    def gradient(x: Tensor, w: Tensor, dy: Tensor, scale: Tensor, bias: Tensor) -> Any:
        t = torch.addcmul(bias[:, None, None], x, scale[:, None, None]).relu_()
        return torch.ops.aten.convolution_backward(dy, t, w, *form)[1]

    return gradient


def _regions(fields: Fields, steps: Any) -> Expression | None:
    if fields.keys() & {"multiplier", "bias", "residual", "activation", "alpha"}:
        return None
    window: Any = axis_values(fields, "filter", 2)

    def convolve(x: Tensor, w: Tensor, input_labels: Tensor, output_labels: Tensor) -> Tensor:
        same = F.unfold(input_labels[:, None].float(), window, *steps) == output_labels.flatten(1)[:, None]
        taps = F.unfold(x, window, *steps).unflatten(1, (x.shape[1], -1))
        return (w.flatten(2) @ (taps * same[:, None])).squeeze(2)  # type: ignore[no-any-return]

    return convolve
