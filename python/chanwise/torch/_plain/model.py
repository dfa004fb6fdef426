"""Replaces our layers in a model, and removes all else that we have put on it."""

import inspect
import operator
import sys
import warnings
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from chanwise.torch._accelerate.model import accelerate
from chanwise.torch._plain.layers import Setting, plain_layer, takes_residual
from chanwise.torch._rewrite.every_path import Uses
from chanwise.torch._rewrite.layers import copy_of
from chanwise.torch._rewrite.shortcut import remove_shortcuts
from chanwise.torch._rewrite.stand_ins import keep_options
from chanwise.torch._stored import forget_layout
from chanwise.torch.quantization import QatConv, convert

_CALL_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks", "_forward_hooks_with_kwargs"),
    *("_forward_hooks_always_called", "_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook"),
)
_IN_PLACE: dict[Any, str] = {
    operator.iadd: "add_",
    operator.isub: "sub_",
    operator.imul: "mul_",
    operator.itruediv: "div_",
}


def plain(model: nn.Module) -> nn.Module:
    """A copy of the model in PyTorch's own layers, which scripts, pickles and loads where chanwise is not installed.

    Norms stay folded and branches merged, and the model keeps its class and its code. A layer that `torch.nn` lacks
    becomes a `torch.fx.GraphModule`. A prepared or int8 model gives float layers that round as its int8 form does.
    """
    with torch.inference_mode(False), torch.no_grad():
        model = accelerate(copy_of(model), False)
        if any(isinstance(module, QatConv) for module in model.modules()):
            model = convert(model)
        remove_shortcuts(model)
        return _Conversion(model).of(model)


class _Conversion:
    def __init__(self, model: nn.Module) -> None:
        self.names = {module: name or "the model" for name, module in model.named_modules()}
        self.done: dict[nn.Module, nn.Module] = {}
        floats = (parameter.dtype for parameter in model.parameters() if parameter.is_floating_point())
        self.dtype = next(floats, torch.float32)
        self.with_residual = _given_a_residual(model)

    def of(self, module: nn.Module) -> nn.Module:
        if module not in self.done:
            self.done[module] = module  # a child may refer to it
            self._remove_ours(module)
            for holder in (module._modules, vars(module)):
                holder.update({name: self._within(value) for name, value in holder.items() if name != "_modules"})
            self.done[module] = self._replaced(module) if any(map(_is_ours, type(module).__mro__)) else module
        return self.done[module]

    def _within(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            return self.of(value)
        if type(value) is list:
            value[:] = map(self._within, value)
        elif type(value) is dict:
            value.update({key: self._within(one) for key, one in value.items()})
        return tuple(map(self._within, value)) if type(value) is tuple else value

    def _remove_ours(self, module: nn.Module) -> None:
        name = self.names.get(module, type(module).__name__)
        forget_layout(module)
        vars(module).pop("_activations", None)
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if _is_ours(getattr(hook, "hook", hook))]:
            del hooks[key]
        if isinstance(module, fx.GraphModule):
            _release_graph(module, name)
        elif _calls_us(type(module).forward, module, set()):
            message = f"the forward of {name} calls chanwise itself, and still does: export the model instead"
            warnings.warn(message, stacklevel=2)

    def _replaced(self, layer: nn.Module) -> nn.Module:
        for key, hook in list(layer._forward_pre_hooks.items()):
            if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):  # the weight that it computes stays
                hook(layer, ())
                del layer._forward_pre_hooks[key]
        is_known = _is_ours(type(layer).forward) and "forward" not in vars(layer)
        new = plain_layer(layer, Setting(layer in self.with_residual, self.dtype)) if is_known else None
        if new is None:
            raise ValueError(
                f"{self.names.get(layer, 'a layer')} is a {type(layer).__name__}, which builds on a class of chanwise "
                "and has no plain form: export the model instead"
            )
        old = set(layer.modules())
        for module in new.modules():
            module.training = module.training if module in old else layer.training
        if (own := list(layer.parameters())) and not any(one.requires_grad for one in own):
            new.requires_grad_(False)
        keep_options(layer, new)
        for name in ("weight", "bias"):  # which the model's code may read
            if name in layer._parameters and not hasattr(new, name):
                vars(new)[name] = layer._parameters[name]
        vars(new).update({name: vars(layer)[name] for name in _CALL_HOOKS})
        return new


def _given_a_residual(model: nn.Module) -> set[nn.Module]:
    """The layers that may be. One that took the place of PyTorch's convolution is called as that was."""
    layers = {one for one in model.modules() if takes_residual(one) and "in_channels" not in vars(one)}
    uses = Uses(model if layers else nn.Module())
    graphs = [one for one in model.modules() if isinstance(one, fx.GraphModule)]

    def gets_only_input(layer: nn.Module) -> bool:
        calls = [node for one in graphs for node in one.graph.nodes if _calls(one, node, layer)]
        calls += [] if layer in uses.obstacles else uses.calls[layer]
        return bool(calls) and all(len(node.args) == 1 and not node.kwargs for node in calls)

    return {layer for layer in layers if not gets_only_input(layer)}


def _package_of(thing: Any) -> str | None:
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return name.partition(".")[0] if isinstance(name, str) else None


def _is_ours(thing: Any) -> bool:
    return _package_of(thing) == "chanwise"


def _calls_us(function: Any, module: nn.Module, seen: set[Any]) -> bool:
    """Whether it is the user's, and names something of ours, itself or in the methods and functions that it names."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    if not inspect.isfunction(function) or function in seen or _package_of(function) in ("chanwise", "torch"):
        return False
    seen.add(function)
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
    named += [inspect.getattr_static(module, name, None) for name in names]
    return any((_is_ours(one) and not isinstance(one, nn.Module)) or _calls_us(one, module, seen) for one in named)


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(one) for one in code.co_consts if isinstance(one, CodeType)))


def _calls(module: fx.GraphModule, node: fx.Node, layer: nn.Module) -> bool:
    return node.op == "call_module" and module.get_submodule(str(node.target)) is layer


def _release_graph(module: fx.GraphModule, name: str) -> None:
    """Version 0.1 made these. Its pickles name a tracer of ours, since PyTorch's reads `a += b` as `a + b`."""
    for node in module.graph.nodes:
        if _is_ours(node.target) or getattr(node.target, "namespace", None) == "chanwise":
            raise ValueError(f"{name} is a graph that calls {node.target}: give plain the model before it is traced")
    if _is_ours(module._tracer_cls):
        module._tracer_cls = module.graph._tracer_cls = None
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target in _IN_PLACE and not _is_size(node.args[0]):
                node.op, node.target = "call_method", _IN_PLACE[node.target]
        module.recompile()


def _is_size(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return True
    if value.target is getattr:
        return value.args[1] in ("shape", "ndim")
    if getattr(value.target, "__module__", None) == "_operator":
        return all(map(_is_size, value.all_input_nodes))
    return value.op == "call_method" and value.target in ("size", "dim", "numel")
