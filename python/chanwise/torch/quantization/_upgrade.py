"""Version 1 of the quantised layers rounded every activation, with one scale for a tensor and no zero point."""

from collections.abc import MutableMapping
from typing import Any

import torch

_OBSERVERS = ("input_observer", "residual_observer", "output_observer")


def observer_state(state: MutableMapping[str, Any], prefix: str, channels: int) -> None:
    """In place. The extremes become those that, with the observer's headroom, give each channel the old scale."""
    keys = [prefix + name for name in ("min", "max", "batches")]
    if not all(_is_scalar(state.get(key)) for key in keys):
        return
    low, high, batches = (state[key] for key in keys)
    magnitude = low.abs().maximum(high.abs()).float()
    seen = ((batches > 0) | (magnitude > 0)).float()
    step = (seen * (magnitude / 127.5).clamp(min=1e-5) / 1.5).expand(channels)
    window = torch.stack([128 * step, 127 * step])
    new = {"min": -128 * step, "max": 127 * step, "mean": 0 * step, "window": window, "seen": seen}
    state.update({prefix + name: values for name, values in new.items()})


def qat_state(saved: dict[str, Any]) -> dict[str, Any]:
    return saved | {"round_all": torch.tensor(1)} if _is_scalar(saved.get("input_observer.max")) else saved


def qat_layer(layer: Any) -> None:
    """Neighbours shared an observer, and now get one each."""
    for name, channels in zip(_OBSERVERS, (layer._channels, len(layer.weight), len(layer.weight)), strict=True):
        old = getattr(layer, name)
        new = type(old)(old.kind, old.min.device, channels).train(old.training)
        for key, values in old._buffers.items():
            getattr(new, key).copy_(values)
        setattr(layer, name, new)
    del layer.observes_input, layer.hands_on_int8
    layer.round_all = True


def int8_state(saved: dict[str, Any], channels: int) -> dict[str, Any]:
    """The input's scale folds into the weight's, and the int32 bias becomes a real one."""
    if int(saved.get("version", 1)) != 1 or not _is_scalar(saved.get("x_scale")) or "w_scale" not in saved:
        return saved
    unit = saved["w_scale"].float() * saved["x_scale"].item()
    bias = saved.get("bias", torch.zeros_like(unit))
    new = {"w_scale": unit, "bias": unit * bias if bias.shape == unit.shape else bias}
    for name, size in {"x": channels, "residual": len(unit), "y": len(unit)}.items():
        if _is_scalar(saved.get(f"{name}_scale")):
            new[f"{name}_scale"] = unit.new_full((size,), saved[f"{name}_scale"].item())
        if f"{name}_scale" in saved or name == "y":  # so that a state without its y_scale is refused
            new[f"{name}_zero_point"] = unit.new_zeros(size, dtype=torch.int8)
    return saved | new


def int8_layer(layer: Any) -> None:
    """The scales were Python numbers. A layer that handed int8 on now hands on the same values as floats."""
    scales = {name: vars(layer).pop(name) for name in ("x_scale", "residual_scale", "y_scale")}
    saved = {name: torch.tensor(scale, dtype=torch.float32) for name, scale in scales.items() if scale is not None}
    saved |= {name: values for name, values in layer._buffers.items() if values is not None}
    del layer._floats, layer.hands_on_int8, saved["_floats"]
    layer._buffers.update(layer._grid_buffers({}) | int8_state(saved, layer._channels))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 0
