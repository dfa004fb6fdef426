"""What all our layers have in common."""

import math
from typing import Any

import torch

from chanwise._options.geometry import PerAxis, per_axis


class Layer(torch.nn.Module):
    _version = 1  # of what a pickle holds. PyTorch also notes it in a state dict's metadata.

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_pickled_version": self._version}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("_pickled_version")) > self._version:
            raise ValueError(
                f"this {type(self).__name__} was saved in version {version} of its format, "
                f"and this chanwise reads up to version {self._version}: upgrade chanwise"
            )
        super().__setstate__(state)  # type: ignore[no-untyped-call]


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it may do more than run its `forward`."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks) or type(module).__call__ is not torch.nn.Module.__call__


def has_additions(module: torch.nn.Module) -> bool:
    """Whether calling it may do more than run the `forward` of its class."""
    return has_hooks(module) or "forward" in vars(module)


def draw_parameters(layer: torch.nn.Module, terms: int) -> None:
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, -1 / math.sqrt(terms), 1 / math.sqrt(terms))


def counts(name: str, value: PerAxis, rank: int) -> tuple[int, ...]:
    values = per_axis(name, value, rank)
    if min(values) < 1:
        raise ValueError(f"{name} must be at least 1, but is {value!r}")
    return tuple(values)
