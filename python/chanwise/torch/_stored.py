"""Reads what earlier releases stored. Saved models name this module's classes and its hook, so those must stay.

Version 0.1 replaced a model by its `torch.fx` trace. Its state dicts lack the layers that it had joined or never
called, and have others under new names. Each is first turned back into a state of the model as the user wrote it, and
then folded as this version has folded that model.
"""

import functools
import itertools
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from chanwise.torch._rewrite.filter import Axis, Filter, axes_of, union_of
from chanwise.torch._rewrite.layers import CONVS, is_norm, swap, without_tail
from chanwise.torch._rewrite.nodes import UPDATES, layer_of
from chanwise.torch._rewrite.one_path import OnePath
from chanwise.torch._rewrite.rules import Branch, Rules, Term
from chanwise.torch._rewrite.stand_ins import Adopted, Folded
from chanwise.torch._rewrite.values import Unreadable

State = dict[str, Any]

_MARK = "fused_version"
_NORM_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")


# Pickles


class _Proxy(fx.Proxy):
    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        """The stock proxy records `a += b` as `a + b`, which the aliases of `a` would not see."""
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)


class _Attribute(fx.proxy.Attribute, _Proxy):
    pass


for _function in UPDATES:
    setattr(_Proxy, f"__{_function.__name__}__", functools.partialmethod(_Proxy._update, _function))


class _Tracer(fx.Tracer):
    """A pickled `GraphModule` holds its code, and has this trace that again."""

    proxy_buffer_attributes = True

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


sys.modules["chanwise.torch._fx_tracer"] = sys.modules[__name__]


# What a model keeps of the layers that it had, by their names


class Norm(NamedTuple):
    name: str
    eps: float
    shifts: bool


class Part(NamedTuple):
    """A term of a sum: a convolution, or without one the input, and its norms."""

    conv: str | None
    call: int  # how often the convolution was called before
    axes: tuple[tuple[Any, ...], ...]
    scales: tuple[float, float]  # of the weight and the bias
    norms: tuple[Norm, ...]
    norm_before: Norm | None


@dataclass
class Layout:
    sums: list[list[Part]] = field(default_factory=list)  # the terms on one input that a trace could join
    folds: list[tuple[str, list[Part]]] = field(default_factory=list)  # each layer that now has the weights of some
    uncalled: list[str] = field(default_factory=list)  # the modules that a trace left out


def layout_of(model: nn.Module) -> Layout:
    """Of a model whose layers are yet to be swapped."""
    if (known := vars(model).get("_stored_layout")) is not None:
        return known  # type: ignore[no-any-return]
    names, layout = {module: name for name, module in model.named_modules()}, Layout()
    pending, called = [model], set()
    while pending:
        called.add(module := pending.pop())
        try:
            graph = OnePath().read(module) if not isinstance(module, CONVS) and module._modules else fx.Graph()
        except Unreadable:
            pending += module.children()
            continue
        calls = [node for node in graph.nodes if layer_of(node) in names]
        pending += {layer_of(node) for node in calls} - called
        called |= {node.args[0] for node in graph.nodes if node.target is getattr and node.args[0] in names}
        for join in Rules(graph).largest(lambda one: all(layer_of(node) in names for node in one.convs + one.norms)):
            for source in dict.fromkeys(term.source for term in join.terms):
                terms = [term for term in join.terms if term.source is source]
                if source in join.addends and Rules.is_depthwise(join) and Rules.takes_input(join, source):
                    terms.append(Term(source, None))
                layout.sums.append([_part_of(term, names, calls) for term in terms])
    layout.uncalled = [name for module, name in names.items() if module not in called]
    return layout


def keep_layout(model: nn.Module, layout: Layout, names: Any = None, branches: Iterable[Branch] | None = None) -> None:
    """Lets the model load the state dicts of earlier releases. `fuse` also gives the branches that it has folded."""
    for branch in branches or ():
        if len(branch.terms) > 1 or branch.terms[0].norms or branch.terms[0].norm_before:
            layout.folds.append((names[branch.filter.layer], [_part_of(term, names, []) for term in branch.terms]))
    if branches is not None and (layout.folds or layout.sums) and not hasattr(model, _MARK):
        model.register_buffer(_MARK, torch.tensor(2, device=next(model.parameters()).device))
    if "_stored_layout" not in vars(model):
        model.register_load_state_dict_pre_hook(upgrade_state)
    vars(model)["_stored_layout"] = layout


def _part_of(term: Term, names: Any, calls: list[fx.Node]) -> Part:
    def norm(node: fx.Node, shifts: bool) -> Norm:
        return Norm(names[layer_of(node)], getattr(layer_of(node), "eps", 1e-5), shifts)

    conv = layer_of(term.conv)
    earlier = itertools.takewhile(lambda node: node is not term.conv, calls)
    return Part(
        names.get(conv),
        sum(layer_of(node) is conv for node in earlier),
        () if conv is None else tuple((one.taps, one.stride, one.dilation, one.padding) for one in axes_of(conv)),
        (getattr(conv, "alpha", 1.0), getattr(conv, "beta", 1.0)),
        tuple(norm(*one) for one in term.norms),
        term.norm_before and norm(term.norm_before, True),
    )


# State dicts


def upgrade_state(model: nn.Module, whole: State, prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`. Where a quantised model was saved with other groups, it takes those."""
    state = {key.removeprefix(prefix): whole.pop(key) for key in list(whole) if key.startswith(prefix)}
    try:
        _Upgrade(model, state).run()
    finally:
        whole.update({prefix + key: value for key, value in state.items()})


class _Upgrade:
    def __init__(self, model: nn.Module, state: State) -> None:
        self.model, self.state = model, state
        self.layout: Layout = vars(model)["_stored_layout"]
        self.modules = dict(model.named_modules())
        self.affine: dict[str, tuple[Any, Any]] = {}  # the scale and shift that stand for a norm which is missing
        self.is_quantised = any(
            _is_first_version(state, key.rpartition(".")[0]) for key in state if key.endswith("version")
        )

    def run(self) -> None:
        is_unmarked = _MARK in self.model._buffers and _MARK not in self.state
        is_old = self.is_quantised or (is_unmarked and any(key.endswith("weight") for key in self.state))
        kept = self.unwrap_parts() if is_old else []
        if self.is_quantised:
            self.rename_quantised()
        self.regroup()
        if is_old:
            weights = {name: self.dequantise(name) for name in self.modules if _is_first_version(self.state, name)}
            for parts in self.layout.sums:
                self.restore(parts, is_fused=is_unmarked and not any(_lies_in(parts[0].conv, one) for one in kept))
            for name, parts in self.layout.folds * is_unmarked:
                self.fold(name, parts)
            for name, before in weights.items():
                self.requantise(name, before)
            self.complete()
        for name, module in self.modules.items():
            self.fit_bias(name, module)

    def take(self, name: str) -> State:
        """Removes the module's own part of the state."""
        keys = [key for key in self.state if key.startswith(f"{name}.")]
        return {key.removeprefix(f"{name}."): self.state.pop(key) for key in keys}

    def put(self, name: str, part: State) -> None:
        self.state.update({_key(name, key): value for key, value in part.items()})

    def get(self, name: str | None, tensor: str) -> Any:
        return None if name is None else self.state.get(_key(name, tensor))

    # Names

    def unwrap_parts(self) -> list[str]:
        """A part of a model that did not trace kept its layers, and its graph under the first convolution."""
        parts = []
        for host in sorted({key.rpartition(".rewritten.")[0] for key in self.state} - {""}, key=len, reverse=True):
            if f"{host}.rewritten" in self.modules:
                continue
            graph, steps = self.take(f"{host}.rewritten"), host.split(".")
            depths = range(len(steps))
            depth = next((one for one in depths if _key(".".join(steps[one:]), "weight") in graph), len(steps) - 1)
            parts.append(part := ".".join(steps[:depth]))
            if self.is_quantised:
                for module in {key.rpartition(".")[0] for key in self.state if _lies_in(key, part)}:
                    is_layer = isinstance(self.modules.get(module), (*CONVS, Folded)) or is_norm(
                        self.modules.get(module)
                    )
                    if (
                        is_layer
                        and not any(".quantized." in key for key in self.state if _lies_in(key, module))
                        or hasattr(self.modules.get(module), "input_observer")
                    ):
                        self.take(module)
                self.put(part, graph)
        if isinstance(self.model, CONVS):
            self.put("", self.take("0"))
        return parts

    def alias(self, name: str, call: int) -> str | None:
        """The name that the trace gave one call of a layer, if it could not keep its own."""
        flat = re.sub(r"\W", "_", name).lower() + (f"_{call}" if call else "")
        found = (key.rpartition(".")[0] for key in self.state if key.endswith(".weight"))
        return next((one for one in found if one.strip("_") == flat.strip("_") and one not in self.modules), None)

    def rename_quantised(self) -> None:
        for name, module in self.modules.items():
            holder = name.removesuffix(".quantized")
            if not hasattr(module, "_read_state"):
                continue
            part = self.take(f"{holder}.quantized")
            for call in itertools.count():
                if (alias := self.alias(holder, call)) is None and call:
                    break
                if alias is not None:
                    part = _widest(part, self.take(alias))
            if _is_first_version(self.state, holder):
                part = _widest(self.take(holder), part)
            if part:
                floats = self.take(holder)
                self.put(name, part)
                if holder != name and "x_scale" in part:
                    self.put(holder, floats or dict(self.modules[holder].named_parameters(recurse=False)))

    # Groups

    def regroup(self) -> None:
        """A norm is part of a quantised layer, or apart from it, as the state has it."""
        stand_ins = {module.norm: name for name, module in self.modules.items() if isinstance(module, Adopted)}
        pairs = {part.conv: part.norms[0].name for parts in self.layout.sums for part in parts if part.norms}
        for name, layer in self.modules.items():
            if not hasattr(layer, "input_observer"):
                continue
            if layer.norm in stand_ins and self.get(stand_ins[layer.norm], "running_var") is not None:
                stand_in = self.modules[stand_ins[layer.norm]]
                swap(self.model, {stand_in: stand_in.restored()})  # type: ignore[operator]
                swap(self.model, vars(layer).pop("_activations", {}))
                layer.norm, layer.activation = None, "identity"  # type: ignore[assignment]
            elif layer.norm is None and self.get(name, "norm.running_var") is not None:
                if is_norm(norm := self.modules.get(pairs.get(name.removesuffix(".quantized"), "?"))):
                    swap(self.model, {norm: Adopted(norm, plain := without_tail(norm))})  # type: ignore[arg-type,dict-item]
                    layer.norm = plain
        self.modules = dict(self.model.named_modules())

    # Weights

    def restore(self, parts: list[Part], *, is_fused: bool) -> None:
        """Gives the layers that a trace had joined tensors that add up to the same."""
        convs = [part for part in parts if part.conv is not None]
        present = [part for part in convs if self.get(part.conv, "weight") is not None]
        norms = [(part, one) for part in parts for one in (*part.norms, *filter(None, [part.norm_before]))]
        missing = [(part, one) for part, one in norms if self.get(one.name, "running_var") is None]
        if not present:
            return
        for part, norm in missing:
            self.affine.setdefault(
                norm.name,
                (0.0 if part.conv is None and norm == part.norms[0] and self.is_own(norm, parts) else 1.0, 0.0),
            )
        for part in present:
            if (alias := self.alias(part.conv or "", part.call)) is not None:
                self.unfold_call(part, self.take(alias))
        if not is_fused or len(missing) < len(norms):
            return
        absent = [part for part in convs if part not in present]
        if any(part.conv is None and not (part.norms and self.is_own(part.norms[0], parts)) for part in parts):
            self.remove_input(present[0], absent)
        for part in present:
            self.widen_by_residual(part.conv or "")
            self.split(part, absent)
        for part in absent:
            if self.get(part.conv, "weight") is None:
                like = self.get(present[0].conv, "weight")
                self.put(part.conv or "", {"weight": like.new_zeros(*like.shape[:2], *(one[0] for one in part.axes))})
            self.state.setdefault(
                _key(part.conv or "", "bias"),
                self.get(part.conv, "weight").new_zeros(len(self.get(part.conv, "weight"))),
            )

    @staticmethod
    def is_own(norm: Norm, parts: list[Part]) -> bool:
        return sum(one.name == norm.name for part in parts for one in part.norms) == 1

    def unfold_call(self, part: Part, folded: State) -> None:
        """Each call of a shared convolution had its own folded copy, whose ratio to the first is the norm."""
        if part.norms and (name := part.norms[0].name) in self.affine:
            weight, bias = self.get(part.conv, "weight").flatten(1).double(), self.get(part.conv, "bias")
            scale = ((folded["weight"].flatten(1) * weight).sum(1) / weight.square().sum(1)).nan_to_num(1)
            self.affine[name] = scale, folded["bias"] - (0 if bias is None else scale * bias)

    def merged_with(self, host: Part, absent: list[Part]) -> tuple[list[Part], list[tuple[Axis, list[slice]]]]:
        """Those whose taps, with the host's, make the filter that the state has, and where each lies in it."""
        taps = self.get(host.conv, "weight").shape[2:]
        for count in range(len(absent) + 1):
            for others in itertools.combinations(absent, count):
                parts = [host, *others]
                if any(axis[3] is None for part in parts for axis in part.axes):
                    continue
                unions = [
                    union_of(*(Axis(*one) for one in axes)) for axes in zip(*(one.axes for one in parts), strict=True)
                ]
                if tuple(axis.taps for axis, _ in unions) == taps:
                    return parts, unions
        return [], []

    def remove_input(self, host: Part, absent: list[Part]) -> None:
        """The input that a sum adds was one more tap, and is a residual now."""
        if unions := self.merged_with(host, absent)[1]:
            weight = self.get(host.conv, "weight").clone()
            weight[(..., *(axis.padding[0] // axis.dilation for axis, _ in unions))] -= 1  # type: ignore[index]
            self.put(host.conv or "", {"weight": weight})
            self.widen(host.conv or "", self.range_of(host.conv or "", "input"))

    def split(self, host: Part, absent: list[Part]) -> None:
        parts, unions = self.merged_with(host, absent)
        if len(parts) > 1:
            rest = self.get(host.conv, "weight").clone()
            for part, place in zip(parts, zip(*(places for _, places in unions), strict=True), strict=True):
                self.put(part.conv or "", {"weight": rest[(..., *place)].clone()})
                rest[(..., *place)] = 0

    def fold(self, name: str, parts: list[Part]) -> None:
        """As `fuse` has done with the model's own tensors."""
        layer: Any = self.modules[name]
        convs = sorted((part for part in parts if part.conv is not None), key=lambda part: part.conv != name)
        if any(self.get(part.conv, "weight") is None for part in convs):
            return
        saved = next((one for one in convs if _is_first_version(self.state, one.conv or "")), convs[0]).conv or ""
        dtype, total = self.get(name, "weight").dtype, None
        for part in [*convs, *(part for part in parts if part.conv is None)]:
            if part.conv is None:
                one = total.identity()  # type: ignore[union-attr]
            else:
                weight, bias = self.get(part.conv, "weight").double(), self.get(part.conv, "bias")
                bias = weight.new_zeros(len(weight)) if bias is None else bias.double()
                axes = tuple(Axis(*one) for one in part.axes)
                scales = (
                    part.scales if any(self.get(one.name, "running_var") is not None for one in part.norms) else (1, 1)
                )
                one = Filter(layer, scales[0] * weight, scales[1] * bias, len(weight), axes, layer.padding_mode)
            if part.norm_before is not None:
                one = one.after(self.norm_for(part.norm_before, one.weight, 1))
            for norm in part.norms:
                one = one.before(self.norm_for(norm, one.weight, 0), shifts=norm.shifts)
            total = one if total is None else total.beside(one)
        assert total is not None
        for part in convs:
            if part.conv != saved:
                self.widen(saved, self.range_of(part.conv or "", "output"))
        others = {key: value for key, value in self.take(saved).items() if key not in ("weight", "bias")}
        for part in convs:
            self.take(part.conv or "")
        self.put(name, others | {"weight": total.weight.to(dtype), "bias": total.bias.to(dtype)})

    def norm_for(self, norm: Norm, weight: Tensor, axis: int) -> nn.Module:
        layer = nn.BatchNorm1d(weight.shape[axis], norm.eps, device=weight.device, dtype=weight.dtype)
        saved = {name: one for name in _NORM_TENSORS[:4] if (one := self.get(norm.name, name)) is not None}
        layer.load_state_dict(saved or _state_for(layer, *self.affine.get(norm.name, (1.0, 0.0))), strict=False)
        return layer.requires_grad_(False)

    def complete(self) -> None:
        """Leaves exactly the keys of the model."""
        wanted = self.model.state_dict()
        for name, module in self.modules.items():
            if isinstance(module, Folded) or hasattr(module, "sizings"):
                for tensor in _NORM_TENSORS:
                    self.state.pop(_key(name, tensor), None)
            elif is_norm(module) and name in self.affine:
                self.put(name, _state_for(module, *self.affine[name]))
            for buffer in module._non_persistent_buffers_set:  # a graph saved those too
                self.state.pop(_key(name, buffer), None)
            own = {
                key: wanted[_key(name, key)]
                for key in (*module._parameters, *module._buffers)
                if _key(name, key) in wanted
            }
            if own and not any(_key(name, key) in self.state for key in own):
                if (alias := self.alias(name, 0)) is not None:
                    self.put(name, self.take(alias))
                elif any(
                    name == one or (hasattr(module, "_read_state") and _lies_in(name, one))
                    for one in self.layout.uncalled
                ):
                    is_int8 = any(key.endswith("x_scale") for key in self.state)
                    own = module.state_dict()
                    self.put(name, {key: one for key, one in own.items() if not (is_int8 and _is_for_training(key))})
        if _MARK in wanted:
            self.state[_MARK] = wanted[_MARK]

    def fit_bias(self, name: str, layer: Any) -> None:
        """A convolution that was joined had a bias, which one that stays apart may lack."""
        is_conv = isinstance(layer, CONVS) or hasattr(layer, "input_observer")
        is_float = is_conv and isinstance(bias := self.get(name, "bias"), Tensor) and self.get(name, "w_scale") is None
        if is_float and layer._parameters.get("bias", 0) is None and bias.shape == layer.weight.shape[:1]:
            if bias.any():
                layer.bias = nn.Parameter(layer.weight.new_zeros(bias.shape), layer.weight.requires_grad)
            else:
                del self.state[_key(name, "bias")]

    # Quantised layers in version 1 of their format

    def dequantise(self, name: str) -> State:
        if self.get(name, "x_scale") is None:
            return {}
        before = {key: self.get(name, key) for key in ("weight", "bias", "w_scale")}
        weight, unit = before["weight"], before["w_scale"].double()
        self.put(name, {"weight": weight * unit.view(-1, *[1] * (weight.ndim - 1))})
        if before["bias"] is not None:
            self.put(name, {"bias": before["bias"] * unit * self.get(name, "x_scale")})
        return before | {"floats": self.get(name, "weight")}

    def requantise(self, name: str, before: State) -> None:
        for one in [name] if self.get(name, "x_scale") is not None else []:
            weight, unit = self.get(one, "weight"), self.get(one, "w_scale").double()
            if not torch.equal(weight, before["floats"]):
                unit = (weight.flatten(1).abs().amax(1) / 127).clamp(min=1e-5)
            self.put(
                one,
                {
                    "weight": (weight / unit.view(-1, *[1] * (weight.ndim - 1))).round().to(torch.int8),
                    "w_scale": unit.float(),
                },
            )
            if (bias := self.get(one, "bias")) is not None:
                steps = (bias / (unit * self.get(one, "x_scale"))).round().clamp(-(2**31), 2**31 - 1)
                self.put(one, {"bias": steps.to(torch.int32)})

    def range_of(self, name: str, tensor: str) -> Any:
        """The largest magnitude that the layer allows for, or 0."""
        if not _is_first_version(self.state, name):
            return 0
        if (scale := self.get(name, f"{dict(input='x', output='y').get(tensor, tensor)}_scale")) is not None:
            return 127.5 * scale
        ends = [self.get(name, f"{tensor}_observer.{end}") for end in ("min", "max")]
        return 0 if ends[0] is None else ends[0].abs().maximum(ends[1].abs())

    def widen(self, name: str, by: Any) -> None:
        """The output is now another part of a sum than the one whose range was observed."""
        if _is_first_version(self.state, name):
            wider = self.range_of(name, "output") + by
            self.put(
                name,
                {"y_scale": wider / 127.5} if self.get(name, "y_scale") is not None else {"output_observer.max": wider},
            )

    def widen_by_residual(self, name: str) -> None:
        self.widen(name, self.range_of(name, "residual"))
        self.state.pop(_key(name, "residual_scale"), None)


def _key(name: str, tensor: str) -> str:
    return f"{name}.{tensor}" if name else tensor


def _lies_in(name: str | None, part: str) -> bool:
    return not part or f"{name}.".startswith(f"{part}.")


def _is_for_training(key: str) -> bool:
    return "_observer." in key or key == "round_all"


def _is_first_version(state: State, name: str) -> bool:
    """Whether it has a quantised layer there, in version 1 of their format."""
    marks = (state.get(_key(name, one)) for one in ("x_scale", "input_observer.max"))
    return any(isinstance(one, Tensor) and one.ndim == 0 for one in marks)


def _widest(one: State, other: State) -> State:
    """Each call of a shared convolution was quantised by itself."""
    both = other | one
    for key in one.keys() & other.keys():
        if key.endswith(("_scale", ".max", ".min")):
            both[key] = (torch.minimum if key.endswith(".min") else torch.maximum)(one[key], other[key])
    if "x_scale" in one and "bias" in one:
        both["bias"] = (one["bias"].double() * one["x_scale"] / both["x_scale"]).round().to(torch.int32)
    return both


def _state_for(norm: Any, scale: Any, shift: Any) -> State:
    """Of a norm that computes `scale * x + shift`."""
    zeros, eps = torch.zeros_like(norm.running_mean, dtype=torch.float64), getattr(norm, "eps", 1e-5)
    scale, shift = (zeros + torch.as_tensor(one).to(zeros) for one in (scale, shift))
    if norm.weight is None:
        state = {"running_mean": (-shift / scale).nan_to_num(0), "running_var": scale**-2 - eps}
    else:
        state = {"weight": scale * (1 + eps) ** 0.5, "bias": shift, "running_mean": zeros, "running_var": zeros + 1}
    return {key: value for key, value in norm.state_dict().items() if "." not in key} | state


# One quantised layer. Version 1 rounded every activation, with one scale for a tensor and no zero point.


def upgrade_observer_state(state: State, prefix: str, channels: int) -> None:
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


def upgrade_qat_state(saved: State) -> State:
    return saved | {"round_all": torch.tensor(1)} if _is_scalar(saved.get("input_observer.max")) else saved


def upgrade_qat_layer(layer: Any) -> None:
    """Neighbours shared an observer, and now get one each."""
    filters = len(layer.weight)
    for tensor, channels in {"input": layer._channels, "residual": filters, "output": filters}.items():
        old = getattr(layer, name := f"{tensor}_observer")
        new = type(old)(old.kind, old.min.device, channels).train(old.training)
        for key, values in old._buffers.items():
            getattr(new, key).copy_(values)
        setattr(layer, name, new)
    del layer.observes_input, layer.hands_on_int8
    layer.round_all = True


def upgrade_int8_state(saved: State, channels: int) -> State:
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


def upgrade_int8_layer(layer: Any) -> None:
    """The scales were Python numbers. A layer that handed int8 on now hands on the same values as floats."""
    scales = {name: vars(layer).pop(name) for name in ("x_scale", "residual_scale", "y_scale")}
    saved = {name: torch.tensor(scale, dtype=torch.float32) for name, scale in scales.items() if scale is not None}
    saved |= {name: values for name, values in layer._buffers.items() if values is not None}
    del layer._floats, layer.hands_on_int8, saved["_floats"]
    layer._buffers.update(layer._grid_buffers({}) | upgrade_int8_state(saved, layer._channels))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0
