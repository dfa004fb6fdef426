"""What takes the place of a layer whose work another one does now. The code around it calls it as before."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from chanwise._arrays.call import is_channels_last
from chanwise._arrays.libraries import PYTORCH
from chanwise.torch._ops.operators import autocast
from chanwise.torch._rewrite.layers import tail_of
from chanwise.torch.nn._layer import Layer, has_hooks

Sizings = tuple[tuple[int, int], ...]  # for each axis, as in: output size = ceil((input size + growth) / stride)

_VALUES = ("weight", "bias", "running_mean", "running_var")


class _StandIn(Layer):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.was, self.training = type(layer).__name__, layer.training
        keep_options(layer, self)
        for name, child in tail_of(layer).items():
            is_idle = type(child) is nn.Identity and not has_hooks(child)
            (vars(self) if is_idle else self._modules)[name] = child

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """To pass over them, as `strict=False` would, leaves the convolution with weights that lack this layer."""
        if keys := [prefix + name for name in _VALUES if prefix + name in state_dict]:
            others[-1].append(
                f"{keys[0]} belongs to a {self.was} that is now part of a convolution: load these weights first"
            )
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _VALUES or (name == "eps" and value != getattr(self, name, value)):
            raise AttributeError(f"this {self.was} is now part of a convolution: set its {name} before that is done")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return self.was


class Folded(_StandIn):
    """A norm or an activation that a convolution has taken over. It still runs the norm's own activation, if any."""

    def __init__(self, layer: nn.Module, *, promotes: bool = False) -> None:
        super().__init__(layer)
        # It follows the model's type, to which a norm that multiplies and adds has promoted its input under autocast.
        self._floats: Tensor | None
        self.register_buffer("_floats", layer._buffers["running_mean"].new_empty(0) if promotes else None, False)  # type: ignore[union-attr]

    def forward(self, input: Tensor) -> Tensor:
        input = _promoted(input, self._floats)
        for child in self.children():
            input = child(input)
        return input


class Adopted(Folded):
    """A norm that a layer in training holds and runs. What the model's code does to this, it does to that norm."""

    def __init__(self, layer: nn.Module, norm: nn.Module) -> None:
        """`norm` is `layer` without its tail."""
        super().__init__(layer)
        for name in [name for name in vars(norm) if name[0] != "_" and name != "training"]:
            del vars(self)[name]
        vars(self).update(norm=norm, _kind=type(layer))

    def restored(self) -> nn.Module:
        """The layer that it stands for."""
        self.norm.__class__ = vars(self)["_kind"]
        self.norm._modules.update({name: getattr(self, name) for name in ("drop", "act") if hasattr(self, name)})
        return self.norm  # type: ignore[no-any-return]

    def let_go(self) -> None:
        """Becomes the stand-in of a norm that is folded for good."""
        del vars(self)["_kind"]
        keep_options(vars(self).pop("norm"), self)
        self.__class__ = Folded  # type: ignore[assignment]

    def train(self, mode: bool = True) -> "Adopted":
        self.norm.train(mode)
        return super().train(mode)

    def named_parameters(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.norm.named_parameters(*arguments, **options)
        yield from super().named_parameters(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.norm, name) if self._passes_on(name) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if is_passed := self._passes_on(name):
            setattr(self.norm, name, value)
        if not is_passed or name == "training":
            super().__setattr__(name, value)

    def _passes_on(self, name: str) -> bool:
        return name[0] != "_" and "norm" in vars(self) and name not in self._modules and hasattr(self.norm, name)


class Zeros(_StandIn):
    """A branch that was merged into another. It gives zeros of the shape, type and layout that its result had."""

    def __init__(self, layer: nn.Module, channels: int, sizings: Sizings, *, keeps_type: bool) -> None:
        """With `keeps_type`, the result has the input's type under autocast too."""
        super().__init__(layer)
        self.outputs, self.sizings, self.keeps_type = channels, sizings, keeps_type
        # It follows the weight's layout, which PyTorch's convolution gives to its result.
        self._layout: Tensor | None
        self.register_buffer("_layout", None, persistent=False)
        if isinstance(layer, nn.modules.conv._ConvNd):
            weight = layer.weight.detach()
            self._layout = PYTORCH.empty(weight, (2,) * weight.ndim, has_channels_last(weight)).zero_()

    def forward(self, input: Tensor) -> Tensor:
        zeros: Tensor = _zeros(input, self.outputs, self.sizings, self.keeps_type, self._layout)
        for child in self.children():
            zeros = child(zeros)
        return zeros


def keep_options(old: nn.Module, new: nn.Module, names: Iterable[str] | None = None) -> list[str]:
    """Gives `new` the plain attributes that it lacks, such as `num_features`, which the model's code may read."""
    names = [name for name in (vars(old) if names is None else names) if name[0] != "_" and not hasattr(new, name)]
    vars(new).update({name: vars(old)[name] for name in names})
    return names


def has_channels_last(tensor: Tensor) -> bool:
    """As PyTorch's convolution judges it, which is by the strides even of axes of size 1."""
    return (
        tensor.ndim > 3
        and tensor.stride(1) == 1
        and tensor.stride(-1) == tensor.shape[1]
        and (tensor.shape[1] > 1 or tensor.stride(0) > 1)
    )


# Each is one node for torch.fx, so that a stand-in can be found by its name there.


@torch.fx.wrap
def _promoted(x: Tensor, like: Tensor | None) -> Tensor:
    if like is None:
        return x
    return x if x.dtype == like.dtype else x.to(torch.promote_types(x.dtype, like.dtype))


@torch.fx.wrap
def _zeros(x: Tensor, channels: int, sizings: Sizings, keeps_type: bool, layout: Tensor | None) -> Tensor:
    rank = len(sizings)
    sizes = [(size + growth + step - 1) // step for size, (step, growth) in zip(x.shape[-rank:], sizings, strict=True)]
    like = x.new_empty(0) if keeps_type else autocast(x.new_empty(0))[0]
    is_last = x.ndim == rank + 2 > 3 and (
        is_channels_last(x.shape, x.stride()) or (layout is not None and has_channels_last(layout))
    )
    zeros: Tensor = PYTORCH.empty(like, (*x.shape[: -rank - 1], channels, *sizes), is_last).zero_()
    return zeros
