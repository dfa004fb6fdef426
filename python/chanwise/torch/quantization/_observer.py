"""Finds the scale of an activation from the data that passes."""

from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from chanwise._choices import check_choice
from chanwise.torch.quantization._float32 import KeepsFloat32
from chanwise.torch.quantization._rounding import ACTIVATIONS, scale_for

ObserverKind: TypeAlias = Literal["moving_average", "min_max"]
_WEIGHT_OF_A_BATCH = 0.1


class Observer(KeepsFloat32):
    """Follows the extremes of what it is called with, in training mode only."""

    _float32 = ("min", "max")
    min: Tensor
    max: Tensor
    batches: Tensor

    def __init__(self, kind: ObserverKind, device: torch.device) -> None:
        super().__init__()
        self.kind = check_choice("observer", kind, get_args(ObserverKind))
        for name in self._float32:
            self.register_buffer(name, torch.zeros((), dtype=torch.float32, device=device))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64, device=device))
        self._is_known_to_have_data = False  # spares each call a wait for the GPU

    def forward(self, x: Tensor) -> None:
        if not self.training or x.numel() == 0:
            return
        low, high = (extreme.float() for extreme in x.detach().aminmax())
        if self.kind == "min_max":
            moved = self.min.minimum(low), self.max.maximum(high)
        else:
            moved = self.min.lerp(low, _WEIGHT_OF_A_BATCH), self.max.lerp(high, _WEIGHT_OF_A_BATCH)
        is_first = self.batches == 0
        self.min.copy_(low.where(is_first, moved[0]))
        self.max.copy_(high.where(is_first, moved[1]))
        self.batches.add_(1)
        self._is_known_to_have_data = True

    def _has_data(self) -> bool:
        if not self._is_known_to_have_data:
            self._is_known_to_have_data = bool(self.batches)
        return self._is_known_to_have_data

    def scale(self) -> Tensor:
        return scale_for(self.min.abs().maximum(self.max.abs()), ACTIVATIONS)

    def extra_repr(self) -> str:
        return repr(self.kind)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._is_known_to_have_data = False
