"""The steps that a whole model takes."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from chanwise.torch._graph import copy_of
from chanwise.torch.quantization._conv import Conv
from chanwise.torch.quantization._grouping import replace, with_qat_layers
from chanwise.torch.quantization._int8 import Int8Conv
from chanwise.torch.quantization._observer import Observer, ObserverKind
from chanwise.torch.quantization._qat import QatConv


def prepare_qat(
    model: nn.Module, *, observer: ObserverKind = "moving_average", per_channel: bool = True, skip: Iterable[str] = ()
) -> nn.Module:
    """A copy of `model`, in the same mode, whose convolutions round as they will in int8. Train or calibrate it.

    The convolutions in the submodules that `skip` names stay in floating point.
    """
    names = [skip] if isinstance(skip, str) else list(skip)
    prepared = with_qat_layers(copy_of(model), lambda layer: QatConv(layer, observer, per_channel), names)
    if not _has_qat_layers(prepared):
        raise ValueError("the model has no convolution that can be quantised")
    prepared.register_load_state_dict_pre_hook(_check_layers)
    return prepared


@contextlib.contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """In this block, running a prepared model moves its scales and nothing else."""
    _check_prepared(model)
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = isinstance(module, Observer)
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def convert(model: nn.Module) -> nn.Module:
    """The int8 copy of a prepared model that was trained or calibrated. It takes and returns floats."""

    def converted(layer: QatConv, _: str) -> Int8Conv:
        int8 = Int8Conv(layer)
        int8.load_state_dict(layer._int8_state())
        return int8

    _check_prepared(model)
    return replace(copy_of(model), QatConv, converted).eval()


def load(model: nn.Module, state_dict: Mapping[str, Tensor], *, skip: Iterable[str] = ()) -> nn.Module:
    """A converted model from its state dict. `model` and `skip` are as `prepare_qat` got them, but for the weights."""
    converted = replace(prepare_qat(model, skip=skip), QatConv, lambda layer, _: Int8Conv(layer))
    converted.load_state_dict(state_dict)
    return converted.eval()


def _has_qat_layers(model: nn.Module) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(module, QatConv) for module in model.modules())


def _check_prepared(model: nn.Module) -> None:
    if not _has_qat_layers(model):
        raise ValueError("model must be what prepare_qat returned, but has no QatConv")


# A pickled model holds this hook by its module and name, so both must stay.
def _check_layers(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """PyTorch loads one module after the other, so a layer's own refusal would come too late for those before it."""
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Conv):
            layer._read_state(state, f"{prefix}{name}." if name else prefix)
