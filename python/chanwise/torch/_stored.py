"""Reads what earlier releases stored. Saved models name this module's classes and its hook, so those must stay.

Version 0.1 replaced a model by its `torch.fx` trace. Its state dicts lack the layers that it had joined or never
called, and have others under new names. Each is first turned back into a state of the model as the user wrote it, and
then folded as this version has folded that model.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from chanwise.torch._rewrite.filter import Axis, Filter, axes_of, union_of
from chanwise.torch._rewrite.folding import fold_batch_norm, scale_and_shift
from chanwise.torch._rewrite.layers import CONVS, is_norm, is_stock, swap, without_tail
from chanwise.torch._rewrite.nodes import UPDATES, activation_of, layer_of
from chanwise.torch._rewrite.one_path import OnePath
from chanwise.torch._rewrite.rules import Branch, Rules, Term
from chanwise.torch._rewrite.stand_ins import Adopted, Folded, Zeros
from chanwise.torch._rewrite.values import Unreadable

State = dict[str, Any]

_MARK = "fused_version"
_SCALES = {"input": "x", "residual": "residual", "output": "y"}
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
    axes: tuple[tuple[Any, ...], ...]
    scales: tuple[float, float]  # of the weight and the bias
    norms: tuple[Norm, ...]
    norm_before: Norm | None
    alias: str = ""  # what a trace named this call, if the convolution's own name was taken
    activation: str | None = None


@dataclass
class Layout:
    sums: list[list[Part]] = field(default_factory=list)  # the terms on one input that a trace could join
    folds: list[tuple[str, list[Part]]] = field(default_factory=list)  # each layer that now has the weights of some
    uncalled: list[str] = field(default_factory=list)  # the modules that a trace left out


class _Trace(OnePath):
    """Also names each call of a layer as `torch.fx` did."""

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.names, self.namer = names, fx.Graph()

    def call_module(self, module: nn.Module, arguments: Any, keywords: Any) -> Any:
        is_layer = is_stock(module) or isinstance(module, CONVS) or is_norm(module)
        is_named = is_layer and module in self.names and not (self.calls and is_norm(self.calls[-1].module))
        alias = self.namer.create_node("call_module", self.names[module]).name if is_named else ""
        result = super().call_module(module, arguments, keywords)
        if layer_of(result) is module:
            result.meta["alias"] = alias
        return result


def layout_of(model: nn.Module) -> Layout:
    """Of a model whose layers are yet to be swapped."""
    if (known := vars(model).get("_stored_layout")) is not None:
        return known  # type: ignore[no-any-return]
    names, layout = {module: name for name, module in model.named_modules()}, Layout()
    pending, called = [model], set()
    while pending:
        called.add(module := pending.pop())
        try:
            graph = _Trace(names).read(module) if module._modules and not isinstance(module, CONVS) else fx.Graph()
        except Unreadable:
            pending += module.children()
            continue
        pending += {layer_of(node) for node in graph.nodes if layer_of(node) in names} - called
        called |= {node.args[0] for node in graph.nodes if node.target is getattr and _is_in(node.args[0], names)}
        for join in Rules(graph).largest(lambda one: all(layer_of(node) in names for node in one.convs + one.norms)):
            activation = next(filter(None, map(activation_of, (join.nodes[-1], *join.nodes[-1].users))), None)
            for source in dict.fromkeys(term.source for term in join.terms):
                terms = [term for term in join.terms if term.source is source]
                if source in join.addends and Rules.is_depthwise(join) and Rules.takes_input(join, source):
                    terms.append(Term(source, None))
                layout.sums.append([_part_of(term, names)._replace(activation=activation) for term in terms])
    layout.uncalled = [name for module, name in names.items() if module not in called]
    return layout


def add_folds(model: nn.Module, layout: Layout, branches: Iterable[Branch], names: Mapping[nn.Module, str]) -> None:
    """Notes what `fuse` has folded, and marks the model's state dicts as new ones."""
    for branch in branches:
        if branch.is_new:
            layout.folds.append((names[branch.filter.layer], [_part_of(term, names) for term in branch.terms]))
    could_join = any(
        len(parts) > 1 or parts[0].norms or parts[0].norm_before or parts[0].activation for parts in layout.sums
    )
    if (layout.folds or could_join) and not hasattr(model, _MARK):
        model.register_buffer(_MARK, torch.tensor(2, device=next(model.parameters()).device))


def keep_layout(model: nn.Module, layout: Layout) -> None:
    """Lets the model load the state dicts of earlier releases."""
    if "_stored_layout" not in vars(model):
        model.register_load_state_dict_pre_hook(upgrade_state)
    vars(model)["_stored_layout"] = layout


def forget_layout(model: nn.Module) -> None:
    if vars(model).pop("_stored_layout", None) is not None:
        model._buffers.pop(_MARK, None)


def _part_of(term: Term, names: Mapping[nn.Module, str]) -> Part:
    def norm(node: fx.Node, shifts: bool) -> Norm:
        return Norm(names[layer_of(node)], _eps_of(node), shifts)

    conv = layer_of(term.conv)
    return Part(
        names.get(conv),
        () if conv is None else tuple((one.taps, one.stride, one.dilation, one.padding) for one in axes_of(conv)),
        (getattr(conv, "alpha", 1.0), getattr(conv, "beta", 1.0)),
        tuple(norm(*one) for one in term.norms),
        None if term.norm_before is None else norm(term.norm_before, True),
        "" if term.conv is None else term.conv.meta.get("alias", ""),
    )


def _eps_of(node: fx.Node) -> float:
    """A frozen norm may have it in its code, and then shows it only by its scale."""
    layer = layer_of(node)
    if hasattr(layer, "eps") or getattr(layer, "weight", None) is None:
        return getattr(layer, "eps", 1e-5)
    variances = (layer.weight.detach().double() / scale_and_shift(node.meta["norm"])[0].detach()).square()
    return float((variances - layer.running_var).nanmedian().nan_to_num(1e-5).clamp(min=0))


def _is_in(value: Any, names: Mapping[nn.Module, str]) -> bool:
    return isinstance(value, nn.Module) and value in names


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
        self.modules: dict[str, Any] = dict(model.named_modules())
        self.affine: dict[str, tuple[Any, Any]] = {}  # the scale and shift that stand for a norm which is missing
        self.floats: dict[str, State] = {}  # of the convolutions that stayed beside their quantised layers

    def run(self) -> None:
        is_fused = _MARK in self.model._buffers and _MARK not in self.state and bool(self.saved_modules())
        is_quantised = any(map(self.is_quantised, self.saved_modules()))
        if is_fused or is_quantised:
            unfused = [""] if self.is_unfused() else self.unwrap(is_quantised)
            for name in self.saved_modules():
                self.dequantise(name)
            self.join_calls()
            for parts in self.layout.sums:
                self.restore(parts, is_fused=is_fused and not any(_lies_in(parts[0].conv, one) for one in unfused))
            for name, parts in self.layout.folds * is_fused:
                self.fold(name, parts)
            for name in self.modules:
                self.requantise(name)
        self.regroup(is_old=is_quantised)
        if is_fused or is_quantised:
            self.complete()
        for name, module in self.modules.items():
            self.fit_bias(name, module)

    def is_unfused(self) -> bool:
        """Whether it is of the float model as the user wrote it: nothing is joined that could have been."""
        parts = list(itertools.chain(*self.layout.sums))
        convs = [part.conv for part in parts if part.conv is not None]
        norms = [one.name for part in parts for one in part.norms]
        is_whole = all(self.get(name, "weight") is not None for name in convs) and all(
            self.get(name, "running_var") is not None for name in norms
        )
        is_rewritten = any(".rewritten." in key for key in self.state) or any(
            map(self.is_quantised, self.saved_modules())
        )
        # A trace folded PyTorch's own norms, and gave a bias to each convolution that took its input as a tap.
        has_norm = any(self.get(name, "num_batches_tracked") is not None for name in norms)
        lacks_bias = any(
            self.get(one[0].conv, "bias") is None for one in self.layout.sums if one[-1].conv is None and one[0].conv
        )
        return is_whole and not is_rewritten and (has_norm or lacks_bias)

    def saved_modules(self) -> list[str]:
        return [key.rpartition(".")[0] for key in self.state if key.rpartition(".")[2] == "weight"]

    def take(self, name: str | None) -> State:
        """Removes the module's part of the state."""
        keys = [key for key in self.state if key.startswith(f"{name}.") or not name]
        return {key.removeprefix(f"{name}."): self.state.pop(key) for key in keys}

    def put(self, name: str | None, part: State) -> None:
        self.state.update({_key(name, key): value for key, value in part.items()})

    def get(self, name: str | None, tensor: str) -> Any:
        return None if name is None else self.state.get(_key(name, tensor))

    # Names

    def unwrap(self, is_quantised: bool) -> list[str]:
        """Code that did not trace kept its layers, with the new ones under them. Returns the parts that are unfused."""
        parts = []
        hosts = {key.rpartition(".rewritten.")[0] for key in self.state}
        for host in sorted(hosts & self.modules.keys() - {""}, key=len, reverse=True):
            if f"{host}.rewritten" not in self.modules:
                graph, steps = self.take(f"{host}.rewritten"), host.split(".")
                depths = (one for one in range(len(steps)) if _key(".".join(steps[one:]), "weight") in graph)
                parts.append(part := ".".join(steps[: next(depths, len(steps) - 1)]))
                if is_quantised:  # which only the graph is
                    self.take(part)
                    self.put(part, graph)
        for name in self.saved_modules():
            if name.endswith(".quantized") and self.is_quantised(name):
                layer, conv = self.take(name), name.removesuffix(".quantized")
                self.floats[conv] = self.take(conv)
                self.put(conv, layer)
        if isinstance(self.model, CONVS):  # it was wrapped in a Sequential
            self.put("", self.take("0"))
        return [] if is_quantised else parts

    def saved_as(self, alias: str) -> str | None:
        found = (name for name in self.saved_modules() if name not in self.modules)
        return next((name for name in found if name.strip("_") == alias.strip("_")), None)

    def join_calls(self) -> None:
        """Each call of a shared convolution had a copy of its own, with that call's norm in it."""
        calls: dict[str, list[Part]] = {}
        for part in itertools.chain(*self.layout.sums):
            if part.conv is not None:
                calls.setdefault(part.conv, []).append(part)
        for name, parts in calls.items():
            if not any(aliases := [self.saved_as(part.alias) for part in parts]):
                continue
            is_raw = not self.is_quantised(name) and len(parts) == 1  # the model's code reads its weight
            own = self.take(name)
            copies = [own if alias is None else self.take(alias) for alias in aliases]
            if is_raw:
                self.floats[name] = own
            self.put(name, functools.reduce(_widest, copies))
            if len({part.norms for part in parts}) == 1 and (not is_raw or "norm.running_var" in copies[0]):
                continue
            # The norms stay apart now, and are the ratios of the copies to the weights that stay.
            self.take(f"{name}.norm")
            weight, bias = _folded(own or copies[0], parts[0])
            self.put(name, {"weight": weight, "bias": bias})
            ranges = []
            for part, copy in zip(parts, copies, strict=True):
                other, other_bias = _folded(copy, part)
                scale = ((other * weight).flatten(1).sum(1) / weight.square().flatten(1).sum(1)).nan_to_num(1)
                shift = other_bias - scale * bias
                self.affine |= {norm.name: (scale, shift) for norm in part.norms[:1]}
                most = self.range_of(name, "input") * weight.abs().flatten(1).sum(1) + bias.abs()
                ranges.append(((_range_in(copy, "output") + shift.abs()) / scale.abs()).fmin(most).max())
            self.set_range(name, max(ranges))

    # Weights

    def restore(self, parts: list[Part], *, is_fused: bool) -> None:
        """Gives the layers that a trace had joined tensors that add up to the same."""
        present = [part for part in parts if self.get(part.conv, "weight") is not None]
        absent = [part for part in parts if part.conv is not None and part not in present]
        norms = [(part, one) for part in parts for one in (*part.norms, *filter(None, [part.norm_before]))]
        missing = [(part, one) for part, one in norms if self.get(one.name, "running_var") is None]
        # The first norm of the input is its own, unless it follows the whole sum.
        own = [part.norms[0] for part in parts if part.conv is None and part.norms]
        own = [norm for norm in own if sum(one.name == norm.name for _, one in norms) == 1]
        for _, norm in missing * bool(present):
            self.affine.setdefault(norm.name, (0.0 if norm in own else 1.0, 0.0))
        if not present or len(missing) < len(norms):
            return
        if is_fused and sum(part.conv is None for part in parts) > len(own):
            self.remove_input(present[0], absent)
        for part in present:
            self.fit_range(part, is_fused=is_fused)
            if is_fused:
                self.split(part, absent)
        like = self.take(present[0].conv)
        self.put(present[0].conv, like)
        for part in absent * is_fused:
            weight = self.get(part.conv, "weight")
            if weight is None:
                weight = like["weight"].new_zeros(*like["weight"].shape[:2], *(axis[0] for axis in part.axes))
            is_a_layer = not isinstance(self.modules[part.conv or ""], Zeros)
            self.put(
                part.conv, (like if is_a_layer else {}) | {"weight": weight, "bias": weight.new_zeros(len(weight))}
            )

    def merged_with(self, host: Part, absent: list[Part]) -> tuple[list[Part], list[tuple[Axis, list[slice]]]]:
        """Those whose taps, with the host's, make the filter that the state has, and where each lies in it."""
        taps = self.get(host.conv, "weight").shape[2:]
        for others in itertools.chain(*(itertools.combinations(absent, count) for count in range(len(absent) + 1))):
            parts = [host, *others]
            if all(axis[3] is not None for part in parts for axis in part.axes):
                by_axis = zip(*(part.axes for part in parts), strict=True)
                unions = [union_of(*itertools.starmap(Axis, axes)) for axes in by_axis]
                if tuple(axis.taps for axis, _ in unions) == taps:
                    return parts, unions
        return [], []

    def remove_input(self, host: Part, absent: list[Part]) -> None:
        """The input that a sum adds was one more tap, and is a residual now."""
        if unions := self.merged_with(host, absent)[1]:
            weight = self.get(host.conv, "weight").clone()
            weight[(..., *((axis.padding or (0, 0))[0] // axis.dilation for axis, _ in unions))] -= 1
            self.put(host.conv, {"weight": weight})
            self.set_range(host.conv, self.range_of(host.conv, "output") + self.range_of(host.conv, "input"))

    def split(self, host: Part, absent: list[Part]) -> None:
        parts, unions = self.merged_with(host, absent)
        if len(parts) > 1:
            rest = self.get(host.conv, "weight").clone()
            for part, place in zip(parts, zip(*(places for _, places in unions), strict=True), strict=True):
                self.put(part.conv, {"weight": rest[(..., *place)].clone()})
                rest[(..., *place)] = 0

    def fold(self, name: str, parts: list[Part]) -> None:
        """As `fuse` has done with the model's own tensors."""
        convs = sorted((part for part in parts if part.conv is not None), key=lambda part: part.conv != name)
        missing = [_key(part.conv, "weight") for part in convs if self.get(part.conv, "weight") is None]
        norms = [one.name for part in parts for one in (*part.norms, *filter(None, [part.norm_before]))]
        given = [one for one in norms if any(self.get(one, tensor) is not None for tensor in _NORM_TENSORS)]
        if len(missing) == len(convs) and not given:
            return
        tensors = ("running_mean", "running_var")
        if missing := missing + [_key(one, key) for one in given for key in tensors if self.get(one, key) is None]:
            raise ValueError(f"the state dict has only some of what fuse folds into {name}, and lacks {missing[0]}")
        main = next((part.conv for part in convs if self.is_quantised(part.conv)), name)
        filters, reach = list[Filter](), 0.0
        for part in [*convs, *(part for part in parts if part.conv is None)]:
            one = filters[0].identity() if part.conv is None else self.filter_of(part, self.modules[name])
            if part.norm_before is not None:
                norm = self.norm_for(part.norm_before, one.weight, axis=1)
                one, (scale, shift) = one.after(norm), scale_and_shift(norm)
                self.set_range(main, ((self.range_of(main, "input") + shift.abs()) / scale.abs()).max(), "input")
            most = self.range_of(main, "input") if part.conv is None else self.range_of(part.conv, "output")
            for record in part.norms:
                norm = self.norm_for(record, one.weight, axis=0)
                one, (scale, shift) = one.before(norm, shifts=record.shifts), scale_and_shift(norm)
                most = (most * scale.abs() + shift.abs()).max()
            filters.append(one)
            reach += most
        total, dtype = functools.reduce(Filter.beside, filters), self.get(main, "weight").dtype
        self.set_range(main, reach)
        others = self.take(main)
        for part in convs:
            self.take(part.conv)
        self.put(name, others | {"weight": total.weight.to(dtype), "bias": total.bias.to(dtype)})

    def filter_of(self, part: Part, layer: Any) -> Filter:
        weight, bias = _folded({key: self.get(part.conv, key) for key in ("weight", "bias")}, part)
        is_joined = all(self.get(norm.name, "running_var") is None for norm in part.norms)
        alpha, beta = (1.0, 1.0) if is_joined else part.scales
        axes = tuple(itertools.starmap(Axis, part.axes))
        return Filter(layer, alpha * weight.double(), beta * bias.double(), len(weight), axes, layer.padding_mode)

    def norm_for(self, norm: Norm, weight: Tensor, axis: int) -> nn.Module:
        layer = nn.BatchNorm1d(weight.shape[axis], norm.eps, device=weight.device, dtype=weight.dtype)
        saved = {name: one for name in _NORM_TENSORS if (one := self.get(norm.name, name)) is not None}
        layer.load_state_dict(saved or _state_for(layer, *self.affine.get(norm.name, (1.0, 0.0))), strict=False)
        return layer.requires_grad_(False)

    def complete(self) -> None:
        """Leaves exactly the keys of the model."""
        wanted = self.model.state_dict()
        is_int8 = any(key.endswith("x_scale") for key in self.state)
        for name, module in self.modules.items():
            for key in (*module._non_persistent_buffers_set, *_NORM_TENSORS * isinstance(module, Folded | Zeros)):
                self.state.pop(_key(name, key), None)
            if is_norm(module) and name in self.affine:
                self.put(name, _state_for(module, *self.affine[name]))
            if self.get(name, "weight") is None and (alias := self.saved_as(name.replace(".", "_"))) is not None:
                self.put(name, self.take(alias))  # the activation of one of timm's norms
        for name in self.layout.uncalled:
            if name and not any(_lies_in(key, name) for key in self.state):
                own = {key: value for key, value in wanted.items() if _lies_in(key, name)}
                self.put("", {key: value for key, value in own.items() if not (is_int8 and _is_for_training(key))})
        if _MARK in wanted:
            self.state[_MARK] = wanted[_MARK]

    def fit_bias(self, name: str, layer: Any) -> None:
        """A convolution that was joined had a bias, which one that stays apart may lack."""
        bias, is_conv = self.get(name, "bias"), isinstance(layer, CONVS) or hasattr(layer, "input_observer")
        is_float = isinstance(bias, Tensor) and self.get(name, "w_scale") is None
        if is_conv and is_float and layer.bias is None and bias.shape == layer.weight.shape[:1]:
            if bias.any():
                layer.bias = nn.Parameter(layer.weight.new_zeros(bias.shape), layer.weight.requires_grad)
            else:
                del self.state[_key(name, "bias")]

    # Quantised layers, which stay in version 1 of their own format

    def is_quantised(self, name: str | None) -> bool:
        return any(_is_scalar(self.get(name, key)) for key in ("x_scale", "input_observer.max"))

    def dequantise(self, name: str) -> None:
        if self.is_quantised(name) and (unit := self.get(name, "w_scale")) is not None:
            weight, bias = self.get(name, "weight"), self.get(name, "bias")
            self.put(name, {"weight": weight * _per_filter(unit.double(), weight)})
            self.put(name, {} if bias is None else {"bias": bias * unit.double() * self.get(name, "x_scale")})

    def requantise(self, name: str) -> None:
        """Also moves it under its convolution, if that stays."""
        if name.endswith(".quantized") or not self.is_quantised(name):
            return
        layer = self.take(name)
        floats = {"weight": layer["weight"], "bias": layer.get("bias")}
        if "w_scale" in layer:
            weight, unit = layer["weight"], layer["w_scale"].double()
            steps = weight / _per_filter(unit, weight)
            if steps.abs().max() > 127.01 or (steps - steps.round()).abs().max() > 0.01:
                unit = (weight.flatten(1).abs().amax(1) / 127).clamp(min=1e-5)
            layer |= {"weight": (weight / _per_filter(unit, weight)).round().to(torch.int8), "w_scale": unit.float()}
            if "bias" in layer:
                steps = layer["bias"] / (unit * layer["x_scale"])
                layer["bias"] = steps.round().clamp(-(2**31), 2**31 - 1).to(torch.int32)
        if f"{name}.quantized" not in self.modules:
            self.put(name, layer)
            return
        self.put(f"{name}.quantized", layer)
        if "w_scale" in layer:
            floats |= self.floats.get(name, {})
            kept = (key for key in floats if getattr(self.modules[name], key) is not None)
            self.put(
                name, {key: getattr(self.modules[name], key) if floats[key] is None else floats[key] for key in kept}
            )

    def range_of(self, name: str | None, tensor: str) -> Any:
        keys = (f"{_SCALES[tensor]}_scale", f"{tensor}_observer.min", f"{tensor}_observer.max")
        return _range_in({key: one for key in keys if (one := self.get(name, key)) is not None}, tensor)

    def set_range(self, name: str | None, most: Any, tensor: str = "output") -> None:
        """Where a tensor is now another part of the computation than the one that was observed."""
        if self.is_quantised(name):
            most = torch.as_tensor(most, dtype=torch.float32)
            if self.get(name, "w_scale") is not None:
                self.put(name, {f"{_SCALES[tensor]}_scale": most / 127.5})
            else:
                self.put(name, {f"{tensor}_observer.min": -most, f"{tensor}_observer.max": most})

    def fit_range(self, part: Part, *, is_fused: bool) -> None:
        """The layer's output is rounded before a residual or an activation that was once part of it."""
        most, layer = self.range_of(part.conv, "output"), self.modules[part.conv or ""]
        if is_fused and self.range_of(part.conv, "residual") > 0:
            self.set_range(part.conv, most := most + self.range_of(part.conv, "residual"))
            self.state.pop(_key(part.conv, "residual_scale"), None)
        if part.activation == "hswish" != getattr(getattr(layer, "quantized", layer), "activation", None) and most < 3:
            self.set_range(part.conv, 3.0)  # beyond which h-swish changes nothing

    def regroup(self, *, is_old: bool) -> None:
        """A norm is part of a quantised layer, or apart from it, as the state has it."""
        places = {module.norm: name for name, module in self.modules.items() if isinstance(module, Adopted)}
        follows = {part.conv: part.norms[0].name for parts in self.layout.sums for part in parts if part.norms}
        has_scales = any(key.endswith(("x_scale", "input_observer.max")) for key in self.state)
        for name, layer in self.modules.items():
            if not hasattr(layer, "input_observer"):
                continue
            if layer.norm in places and self.get(places[layer.norm], "running_var") is not None:
                stand_in = self.modules[places[layer.norm]]
                swap(self.model, {stand_in: stand_in.restored()})
                swap(self.model, vars(layer).pop("_activations", {}))
                layer.norm, layer.activation = None, "identity"
            elif layer.norm is None and self.get(name, "norm.running_var") is not None:
                norm = self.modules.get(follows.get(name.removesuffix(".quantized"), ""))
                if norm is not None and is_norm(norm):
                    swap(self.model, {norm: Adopted(norm, plain := without_tail(norm))})
                    layer.norm = plain
            # Version 0.1 left timm's Conv2dSame in floating point, and later ones still left transposed layers.
            stayed = is_old and layer.padding == "same" and not self.is_quantised(name)
            stayed |= layer.transposed and has_scales and self.get(name, "version") is None
            if stayed and self.get(name, "weight") is not None:
                swap(self.model, {layer: layer._in_floats()})
        self.modules = dict(self.model.named_modules())


def _key(name: str | None, tensor: str) -> str:
    return f"{name}.{tensor}" if name else tensor


def _lies_in(name: str | None, part: str) -> bool:
    return not part or f"{name}.".startswith(f"{part}.")


def _is_for_training(key: str) -> bool:
    return "_observer." in key or key.endswith((".round_all", ".version"))


def _per_filter(values: Tensor, weight: Tensor) -> Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))


def _range_in(layer: State, tensor: str) -> Any:
    """The largest magnitude that a quantised layer allows for, or 0."""
    if (scale := layer.get(f"{_SCALES[tensor]}_scale")) is not None:
        return 127.5 * scale
    return max(abs(layer.get(f"{tensor}_observer.{end}", 0.0)) for end in ("min", "max"))


def _widest(one: State, other: State) -> State:
    """Of two quantised copies of a layer."""
    both = other | one
    for key in one.keys() & other.keys():
        if key.endswith(("_scale", ".max", ".min")):
            both[key] = (torch.minimum if key.endswith(".min") else torch.maximum)(one[key], other[key])
    return both


def _folded(layer: State, part: Part) -> tuple[Tensor, Tensor]:
    """Its weight and bias, with the norm that it holds, if any."""
    weight, bias = layer["weight"], layer.get("bias")
    if "norm.running_var" not in layer:
        return weight, weight.new_zeros(len(weight)) if bias is None else bias
    norm = nn.BatchNorm1d(len(weight), part.norms[0].eps, device=weight.device).requires_grad_(False)
    norm.load_state_dict({key: layer[f"norm.{key}"] for key in _NORM_TENSORS if f"norm.{key}" in layer}, strict=False)
    return fold_batch_norm(weight, bias, norm)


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
    """In place. The extremes become those that, with the most headroom, give each channel the old scale."""
    keys = [prefix + name for name in ("min", "max", "batches")]
    if not all(_is_scalar(state.get(key)) for key in keys):
        return
    low, high, batches = (state[key] for key in keys)
    magnitude = low.abs().maximum(high.abs()).float()
    seen = ((batches > 0) | (magnitude > 0)).float()
    step = (seen * (magnitude / 127.5).clamp(min=1e-5) / 1.5).expand(channels)
    window = torch.stack([128 * step, 127 * step])
    new = {"min": -128 * step, "max": 127 * step, "mean": 0 * step, "window": window}
    new |= {"samples": 0 * seen, "seen": seen}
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
