"""The activations in PyTorch's own operations, and which of them a call or a layer of PyTorch's is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chanwise._options.activations import ACTIVATIONS, CLAMPS, Activation, Function, curves_in
from chanwise.torch._ops.operators import widened

CURVES = curves_in(where=torch.where, full_like=torch.full_like, sigmoid=torch.sigmoid, exp=torch.exp, erfc=torch.erfc)

# Every other activation has the name of its function in torch.nn.functional, and that function's default options.
_OTHER_NAMES = {"hswish": ("hardswish", {}), "gelu_tanh": ("gelu", {"approximate": "tanh"})}
_LAYERS = {name.lower(): getattr(nn, name) for name in nn.modules.activation.__all__}
_CLAMPING = (F.hardtanh, F.hardtanh_, torch.clamp, torch.clamp_, torch.clip, "clamp", "clamp_", "clip")


class _Stock(NamedTuple):
    function: Callable[..., Tensor]
    defaults: dict[str, Any]  # of the function's options, in their order, without `inplace`
    options: dict[str, Any]  # those that differ from them
    can_overwrite: bool
    spellings: tuple[Any, ...]  # the layer's class, functions, and the names of methods


def _stock(name: str, options: dict[str, Any]) -> _Stock:
    layer, names = _LAYERS[name.replace("_", "")], (name, f"{name}_")
    settings = getattr(layer, "__constants__", ())
    defaults = {key: one.default for key, one in inspect.signature(layer).parameters.items() if key in settings}
    functions = [getattr(home, one) for home in (F, torch) for one in names if hasattr(home, one)]
    methods = [one for one in names if hasattr(Tensor, one)]
    can_overwrite = defaults.pop("inplace", None) is not None
    return _Stock(getattr(F, name), defaults, options, can_overwrite, (layer, *functions, *methods))


_STOCK = {name: _stock(*_OTHER_NAMES.get(name, (name, {}))) for name in ACTIVATIONS if name != "identity"}


def activate(activation: Activation, x: Tensor, inplace: bool = False) -> Tensor:
    """`inplace` allows it to overwrite `x`."""
    if activation == "identity":
        return x
    function, _, options, can_overwrite, _ = _STOCK[activation]
    return function(x, **options, inplace=True) if inplace and can_overwrite else function(x, **options)


def layer_of_activation(activation: Activation) -> nn.Module | None:
    """PyTorch's, or None for the identity."""
    return None if activation == "identity" else _STOCK[activation].spellings[0](**_STOCK[activation].options)


def activation_of_layer(layer: nn.Module) -> Activation | None:
    if type(layer) in (nn.Hardtanh, nn.ReLU6):
        return _clamp_within((layer.min_val, layer.max_val))
    return activation_of_call(type(layer), (), vars(layer))


def activation_of_call(target: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Activation | None:
    """The target is a function or a method's name, and the arguments are those after the input."""
    if target in _CLAMPING:
        defaults = {"min_val": -1, "max_val": 1} if target in _CLAMPING[:2] else {"min": None, "max": None}
        return _clamp_within(tuple(_options_of(defaults, arguments, keywords).values()))
    target = torch.sigmoid if target is torch.special.expit else target
    for name, stock in _STOCK.items():
        wanted = stock.defaults | stock.options
        if target in stock.spellings and _options_of(stock.defaults, arguments, keywords) == wanted:
            return name
    return None


def _options_of(defaults: Mapping[str, Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {**dict(zip(defaults, arguments, strict=False)), **keywords}
    return {key: given.get(key, default) for key, default in defaults.items()}


def _clamp_within(bounds: tuple[Any, ...]) -> Activation | None:
    are_numbers = all(isinstance(bound, int | float) for bound in bounds)
    return next((name for name, own in CLAMPS.items() if are_numbers and own == bounds), None)


def times(change: Tensor, derivative: Function, v: Tensor) -> Any:
    """change * derivative(v). Powers of `v` may be beyond the range of float16."""
    return (change * derivative(widened(v))).to(change.dtype)
