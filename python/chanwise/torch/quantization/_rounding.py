"""Between real values and integers. All of it computes in float32, and none of it waits for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor


class Limits(NamedTuple):
    least: int
    most: int


WEIGHTS, ACTIVATIONS, BIASES = Limits(-127, 127), Limits(-128, 127), Limits(-(2**31), 2**31 - 1)
_LEAST_SCALE = 1e-5


def scale_for(magnitude: Tensor, limits: Limits) -> Tensor:
    return (2 * magnitude / (limits.most - limits.least)).clamp(min=_LEAST_SCALE)


def steps_of(values: Tensor, scale: Tensor, limits: Limits) -> Tensor:
    """clamp(round(values / scale)) as floats, with the gradient of fake quantisation."""
    # PyTorch's per-channel operator reads its zero points back from the GPU.
    return torch.fake_quantize_per_tensor_affine(values / scale, 1.0, 0, *limits)


def fake_quantize(x: Tensor, scale: Tensor) -> Tensor:
    zero_point = scale.new_zeros((), dtype=torch.int32)
    return torch.fake_quantize_per_tensor_affine(x.float(), scale, zero_point, *ACTIVATIONS)


def quantize(x: Tensor, scale: float) -> Tensor:
    """The integers behind `fake_quantize`, which also multiplies by the inverse."""
    if x.dtype == torch.int8:
        return x
    steps = x * (1 / scale) if x.dtype == torch.float32 else x.float().mul_(1 / scale)
    return steps.round_().clamp_(*ACTIVATIONS).to(torch.int8)


def dequantize(steps: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    return (steps * scale).to(dtype)
