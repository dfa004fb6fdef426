"""The activations in PyTorch's own operations."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chanwise._activations import ACTIVATIONS, Activation, Function, curves_in

CURVES = curves_in(where=torch.where, full_like=torch.full_like, sigmoid=torch.sigmoid, exp=torch.exp, erfc=torch.erfc)

# Every other activation has the name of its function in torch.nn.functional, and that function's default options.
_OTHER_NAMES: dict[Activation, Callable[..., Tensor]] = {
    "identity": lambda x: x,
    "hswish": F.hardswish,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
STOCK = {name: _OTHER_NAMES.get(name) or getattr(F, name) for name in ACTIVATIONS}


def times(change: Tensor, derivative: Function, v: Tensor) -> Any:
    """change * derivative(v). Powers of `v` may be beyond the range of float16."""
    return (change * derivative(v.to(torch.promote_types(v.dtype, torch.float32)))).to(change.dtype)
