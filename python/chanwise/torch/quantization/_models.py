"""The steps that a whole model takes."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from chanwise.torch._rewrite.layers import copy_of
from chanwise.torch._rewrite.shortcut import add_shortcuts, remove_shortcuts
from chanwise.torch._stored import keep_layout, layout_of, upgrade_state
from chanwise.torch.quantization._conv import Conv
from chanwise.torch.quantization._grouping import replace, with_qat_layers
from chanwise.torch.quantization._int8 import Int8Conv
from chanwise.torch.quantization._observer import Observer, ObserverKind, mark_steps, unmark_steps
from chanwise.torch.quantization._qat import QatConv


def prepare_qat(
    model: nn.Module,
    *,
    observer: ObserverKind = "recent",
    per_channel: bool = True,
    round_all: bool = False,
    skip: Iterable[str] = (),
) -> nn.Module:
    """A copy of `model`, of the same class and in the same mode, whose convolutions round as they will in int8.

    Train or calibrate it. Weights and the inputs of depthwise layers are rounded, and `round_all` adds all other
    inputs, residuals and outputs. The convolutions in the submodules that `skip` names stay in floating point.
    """
    names, model = [skip] if isinstance(skip, str) else list(skip), copy_of(model)
    remove_shortcuts(model)
    with _modes_of(model, lambda _: False):
        layout = layout_of(model)
    prepared = with_qat_layers(model, lambda layer: QatConv(layer, observer, per_channel, round_all), names)
    if not _has_qat_layers(prepared):
        raise ValueError("the model has no convolution that can be quantised")
    keep_layout(prepared, layout)
    prepared.register_load_state_dict_pre_hook(_check_layers)
    mark_steps(prepared)
    return prepared


@contextlib.contextmanager
def calibrating(model: nn.Module) -> Iterator[None]:
    """In this block, running a prepared model updates its quantisation ranges and nothing else."""
    _check_prepared(model)
    with _modes_of(model, lambda module: isinstance(module, Observer)), torch.no_grad():
        yield


@contextlib.contextmanager
def _modes_of(model: nn.Module, is_training: Callable[[nn.Module], bool]) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = is_training(module)
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def convert(model: nn.Module) -> nn.Module:
    """The int8 copy of a prepared model that was trained or calibrated. It takes and returns floats.

    Layers that never ran, such as an auxiliary head's, stay in floating point, with a warning.
    """

    def converted(layer: QatConv, _: str) -> Conv:
        if layer.name in idle and len(idle) < len(layers):
            return layer._in_floats()
        int8 = Int8Conv(layer)
        int8.load_state_dict(layer._int8_state())
        return int8

    _check_prepared(model)
    layers = [module for module in model.modules() if isinstance(module, QatConv)]
    idle = [layer.name for layer in layers if not layer.input_observer._has_data()]
    result = _finished(copy_of(model), converted)
    if idle:
        warnings.warn(f"these layers have seen no data, and stay in floating point: {', '.join(idle)}", stacklevel=2)
    return result


def load(model: nn.Module, state_dict: Mapping[str, Tensor], *, skip: Iterable[str] = ()) -> nn.Module:
    """A converted model from its state dict. `model` and `skip` are as `prepare_qat` got them, but for the weights."""

    def empty(layer: QatConv, name: str) -> Conv:
        prefix = f"{name}." * bool(name)
        is_float = f"{prefix}weight" in state and not any(f"{prefix}{one}_scale" in state for one in "wx")
        return layer._in_floats() if is_float else Int8Conv(layer)

    prepared, state = prepare_qat(model, skip=skip), dict(state_dict)
    upgrade_state(prepared, state, "")
    converted = _finished(prepared, empty)
    converted.load_state_dict(state)
    return converted


def _finished(prepared: nn.Module, make: Callable[[QatConv, str], Conv]) -> nn.Module:
    unmark_steps(prepared)
    model = replace(prepared, make).eval()
    add_shortcuts(model, {})
    return model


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
