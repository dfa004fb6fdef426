"""Finds a model's convolutions, with the norms and activations that are quantised together with them."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx, nn

from chanwise._options.activations import CLAMPS, INT8_ACTIVATIONS
from chanwise.torch._rewrite.every_path import Uses
from chanwise.torch._rewrite.layers import CONVS, swap
from chanwise.torch._rewrite.nodes import Role, activation_of, input_of, is_addition, layer_of, role_of, sole_user
from chanwise.torch._rewrite.stand_ins import Adopted, Folded, keep_options
from chanwise.torch._rewrite.swapping import is_local, why_not_only
from chanwise.torch.quantization._float import FloatConv, fits, own_activation, why_not_quantizable
from chanwise.torch.quantization._qat import QatConv


class _Chain(NamedTuple):
    """One call of a convolution, and what alone reads its result."""

    conv: fx.Node
    norm: fx.Node | None = None
    activation: fx.Node | None = None


def with_qat_layers(model: nn.Module, make: Callable[[FloatConv], QatConv], skip: list[str]) -> nn.Module:
    """Consumes `model`."""
    uses, new = Uses(model), dict[nn.Module, nn.Module]()
    beside: dict[nn.Module, QatConv] = {}  # the convolutions that stay, and call their new layers
    used: set[str] = set()
    left: dict[str, str] = {}
    for layer, name in uses.names.items():
        if not isinstance(layer, (*CONVS, FloatConv)):
            continue
        used.update(matches := [one for one in skip if f"{name}.".startswith(f"{one}.")])
        if matches:
            continue
        if isinstance(layer, FloatConv):
            layer.name = name
            new[layer] = make(layer)
        elif reason := why_not_quantizable(layer) or "gets its weights from functional_call" * (layer in uses.lent):
            left[name] = reason
        else:
            group, stand_ins = _group(layer, uses)
            group.name = name
            qat = make(group)
            vars(qat)["_options"] = keep_options(layer, qat)
            if qat.transposed and (reason := _why_not_swap_transposed(layer, qat, uses)):
                left[name] = reason
                continue
            new |= stand_ins
            if _is_looked_at(layer, qat, uses):
                beside[layer] = qat
            else:
                new[layer] = qat
            # What it gives back, should it load a state in which its norm is apart.
            vars(qat)["_activations"] = {one: old for old, one in stand_ins.items() if type(one) is Folded}

    if unused := [name for name in skip if name not in used]:
        raise ValueError(f"skip names {unused}, where the model has no convolution")
    if left:
        reasons = "; ".join(f"{name} {reason}" for name, reason in left.items())
        warnings.warn(f"these layers stay in floating point: {reasons}", stacklevel=3)
    for stand_in in new.values():
        if isinstance(stand_in, Adopted):  # whose child may be an activation
            swap(stand_in, {old: one for old, one in new.items() if type(one) is Folded})
    model = swap(model, new)
    for conv, qat in beside.items():  # only now, or the swap would take their norms too
        vars(conv).update({name: conv._parameters.pop(name) for name in ("weight", "bias")}, forward=qat)
        conv.quantized = qat
    return model


def replace(model: nn.Module, make: Callable[[QatConv, str], nn.Module]) -> nn.Module:
    """Has `make` give a layer for each `QatConv`, whose name it also gets. It consumes `model`."""
    new: dict[nn.Module, nn.Module] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, QatConv):
            new[layer] = make(layer, name)
            keep_options(layer, new[layer], vars(layer).get("_options", ()))
    held = {getattr(layer, "norm", None) for layer in new.values()}
    for module in model.modules():
        if isinstance(module, Adopted) and module.norm not in held:
            module.let_go()
        elif isinstance(module, CONVS) and "quantized" in module._modules:
            module._parameters |= {name: vars(module).pop(name) for name in ("weight", "bias") if name in vars(module)}
    return swap(model, new)


def _is_looked_at(conv: nn.Module, layer: QatConv, uses: Uses) -> bool:
    """Whether the model's code reads what the int8 layer would not have."""
    asked = uses.questions[conv].keys()
    return bool(conv in uses.exposed or {"weight", "bias"} & asked or uses.why_not_swap(conv, layer))


def _why_not_swap_transposed(conv: nn.Module, layer: QatConv, uses: Uses) -> str:
    """The second argument of its call is an `output_size`, where that of a quantised layer is a residual."""
    if conv in uses.obstacles or any(len(call.args) + len(call.kwargs) > 1 for call in uses.calls[conv]):
        return "is transposed, and may be given an output_size"
    return "is transposed, and the model's code reads its weight or its class" * _is_looked_at(conv, layer, uses)


def _group(conv: nn.Module, uses: Uses) -> tuple[FloatConv, dict[nn.Module, nn.Module]]:
    """With what follows it at every one of its calls, and the stand-ins for that."""
    chains = [_chain_from(node) for node in uses.calls[conv]]
    if not chains or own_activation(conv) != "identity" or conv in uses.obstacles:
        return FloatConv(conv), {}
    first, stand_ins = chains[0], dict[nn.Module, nn.Module]()

    def is_exclusive(part: Callable[[_Chain], Any], stand_in: nn.Module) -> bool:
        nodes, layer = set(map(part, chains)), layer_of(part(first))
        is_alike = all(layer_of(node) is layer for node in nodes) and all(is_local(filter(None, one)) for one in chains)
        return is_alike and not (
            why_not_only(uses, [part(first)], nodes.__contains__) or uses.why_not_swap(layer, stand_in)
        )

    norm = None
    if any(one.norm for one in chains):
        whole, chains = chains, [one._replace(activation=None) for one in chains]
        # A layer's norm would be frozen along with it.
        if first.norm is None or (conv in uses.frozen and layer_of(first.norm) not in uses.frozen):
            return FloatConv(conv), {}
        stand_in = Adopted(layer_of(first.norm), norm := first.norm.meta["norm"])
        # Once converted, it has none of the norm's tensors.
        if not is_exclusive(lambda one: one.norm, Folded(layer_of(first.norm))):
            return FloatConv(conv), {}
        stand_ins[layer_of(first.norm)], chains = stand_in, whole

    names = {one.activation and activation_of(one.activation) for one in chains}
    activation: Any = names.pop() if len(names) == 1 else None
    if activation is not None:
        if (layer := layer_of(first.activation)) is not None and is_exclusive(
            lambda one: one.activation, Folded(layer)
        ):
            stand_ins[layer] = Folded(layer)
        elif activation not in CLAMPS or not all(is_local(filter(None, one)) for one in chains):
            activation = None  # a clamp that stays does no harm, since it changes nothing the second time
    return FloatConv(conv, norm, activation or "identity"), stand_ins


def _chain_from(conv: fx.Node) -> _Chain:
    norm, user = None, _reader_of(conv)
    if user is not None and role_of(user) is Role.NORM and input_of(conv) is not None:
        if not fits(user.meta["norm"], layer_of(conv)):
            return _Chain(conv)
        norm, user = user, _reader_of(user)
    is_joined = user is not None and activation_of(user) in INT8_ACTIVATIONS
    return _Chain(conv, norm, user if is_joined else None)


def _reader_of(node: fx.Node) -> fx.Node | None:
    """Past the additions of the branches that `fuse` has merged into it."""
    user = sole_user(node)
    if user is not None and is_addition(user) and all(_is_zero(one) for one in user.args if one is not node):
        return _reader_of(user)
    return user if user is not None and input_of(user) is node else None


def _is_zero(value: Any) -> bool:
    if not isinstance(value, fx.Node):
        return type(value) is int and value == 0
    return role_of(value) is Role.ZEROS or (is_addition(value) and all(map(_is_zero, value.args)))
