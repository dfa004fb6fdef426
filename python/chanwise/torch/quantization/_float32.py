"""Scales need float32, whatever the type of the model around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chanwise.torch.nn._layer import Layer


class KeepsFloat32(Layer):
    """The buffers named in `_float32` follow the module from device to device, but not from type to type."""

    _float32: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: buffer for name in self._float32 if (buffer := getattr(self, name)) is not None}
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, buffer in before.items():
            if (after := getattr(self, name)).dtype != torch.float32:
                setattr(self, name, buffer.to(after.device))
        return self
