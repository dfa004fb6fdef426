"""Finds a model's convolutions, with the norms and activations that are quantised together with them."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from chanwise._activations import Activation
from chanwise.torch._fx_tracer import has_additions
from chanwise.torch._graph import CONVS, activation_of, input_of, install, module_of, rewrite, sole_user
from chanwise.torch.quantization._conv import INT8_ACTIVATIONS
from chanwise.torch.quantization._float import FloatConv, fits, own_activation, why_not_quantizable
from chanwise.torch.quantization._qat import QatConv


def with_qat_layers(model: nn.Module, make: Callable[[FloatConv], QatConv], skip: list[str]) -> nn.Module:
    """Consumes `model`."""
    used: set[str] = set()
    left: dict[str, str] = {}

    def is_wanted(layer: nn.Module, name: str) -> bool:
        used.update(matches := [one for one in skip if f"{name}.".startswith(f"{one}.")])
        if not matches and not isinstance(layer, FloatConv) and (reason := why_not_quantizable(layer)):
            left[name] = reason
        return not matches and name not in left

    def named(layer: FloatConv, name: str) -> QatConv:
        layer.name = name
        return make(layer)

    def change(graph: fx.GraphModule, prefix: str) -> bool:
        layers = {}
        for node in [node for node in graph.graph.nodes if isinstance(module_of(node), CONVS)]:
            if is_wanted(module_of(node), name := f"{prefix}{node.target}"):
                layers[node] = named(_group(node), name)
        graph.delete_all_unused_submodules()  # later, fx would take a norm's old name for its new one
        for node, layer in layers.items():
            install(node, layer)
            user = sole_user(node)
            if user in layers and layer.activation in INT8_ACTIVATIONS and _reads_only_as_input(user, node):
                layer._feed(layers[user])
        return bool(layers)

    model, failures = (FloatConv(model), {}) if isinstance(model, CONVS) else rewrite(model, change, keep_modes=True)
    # Code that does not trace may read a convolution's attributes, so that stays, and calls the new layer.
    for name, conv in [one for part in failures for one in _own_convs(model.get_submodule(part), part)]:
        if "quantized" not in conv._modules and is_wanted(conv, name):
            conv.quantized = vars(conv)["forward"] = named(FloatConv(conv), name)
    model = replace(model, FloatConv, lambda layer, name: named(layer, name) if is_wanted(layer, name) else layer)

    if unused := [name for name in skip if name not in used]:
        raise ValueError(f"skip names {unused}, where the model runs no convolution")
    if left:
        reasons = "; ".join(f"{name} {reason}" for name, reason in left.items())
        warnings.warn(f"these layers stay in floating point: {reasons}", stacklevel=3)
    return model


def replace(model: nn.Module, kind: type, make: Callable[[Any, str], nn.Module]) -> nn.Module:
    """Has `make` give a layer for each one of a kind, wherever it is held. `make` also gets its name."""
    new = {layer: make(layer, name) for name, layer in model.named_modules() if isinstance(layer, kind)}
    for parent in list(model.modules()):
        for holder in (parent._modules, vars(parent)):
            holder.update({name: new[one] for name, one in holder.items() if isinstance(one, kind) and one in new})
    return new.get(model, model)


def _group(node: fx.Node) -> FloatConv:
    """Takes the nodes that can join a convolution out of the graph."""
    conv, norm = module_of(node), None
    activation: Activation = "identity"
    while (user := sole_user(node)) is not None and input_of(user) is node:
        module = module_of(user)
        is_open = own_activation(conv) == activation == "identity"
        if is_open and norm is None and input_of(node) is not None and fits(module, conv):
            norm = module
        elif is_open and (found := activation_of(user)) is not None and found in INT8_ACTIVATIONS:
            activation = found
        elif type(module) is not nn.Identity or has_additions(module):
            break
        user.replace_all_uses_with(node)
        node.graph.erase_node(user)
    return FloatConv(conv, norm, activation)


def _reads_only_as_input(user: Any, node: fx.Node) -> bool:
    return user.args[:1] == (node,) and node not in (*user.args[1:], *user.kwargs.values())


def _own_convs(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """Those that only the module's own code can call."""
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if isinstance(child, CONVS):
            yield path, child
        elif type(child).forward is nn.Module.forward:
            yield from _own_convs(child, path)
