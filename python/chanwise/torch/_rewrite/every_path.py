"""All that a model's code may do with its layers: in any method, with any arguments and attributes.

A layer may be swapped only for what holds at every one of its calls. Whatever cannot be followed counts against the
layers that it can reach.
"""

import contextlib
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor, fx, nn

from chanwise.torch._rewrite.layers import CONVS, OWN_FORWARD, is_norm
from chanwise.torch._rewrite.lookalikes import as_batch_norm, ends_in_convolution, is_metadata
from chanwise.torch._rewrite.nodes import Role, layer_of, one_of
from chanwise.torch._rewrite.recorder import Arguments, Keywords, Recorder
from chanwise.torch._rewrite.stand_ins import Folded, Zeros
from chanwise.torch._rewrite.values import (
    CODE,
    CONTAINERS,
    MISSING,
    Unreadable,
    is_library,
    is_literal,
    is_standard,
    modules_behind,
    modules_in,
)
from chanwise.torch.nn._layer import Layer

_TENSOR_LISTS = (
    *("buffers", "named_buffers", "named_parameters", "parameters", "state_dict"),
    *("get_buffer", "get_parameter"),
)
_MODULE_LISTS = ("get_submodule", "modules", "named_modules")
_COMPARISONS = (operator.contains, operator.eq, operator.ne, operator.is_, operator.is_not)
_INDIFFERENT = (*_COMPARISONS, bool, callable, hasattr, id, isinstance, len, print, type)
_COLLECTING = (dict, enumerate, iter, list, reversed, set, tuple, zip)


class Uses:
    """The graphs of all of a model's methods, and what else they do with its convolutions and norms."""

    def __init__(self, model: nn.Module, first: "Uses | None" = None) -> None:
        """After a `first` reading, it takes an attribute that the code would call to stay None or missing."""
        self.slots_stay_empty, self.has_empty_slots = first is not None, False
        self._editors: set[tuple[nn.Module, FunctionType]] = set() if first is None else first._editors
        self.names = {module: name for name, module in model.named_modules()}
        self.graphs: list[fx.Graph] = []
        self.calls: dict[nn.Module, list[fx.Node]] = defaultdict(list)
        self.obstacles: dict[nn.Module, str] = {}  # why not all that is done with a layer is known
        self.exposed: set[nn.Module] = set()  # those of which more than a call may be unknown
        self.frozen: set[nn.Module] = set()  # those that code which switches modes may single out
        self.lent: set[nn.Module] = set()  # those that a call may give other tensors than their own
        self.questions: dict[nn.Module, dict[Any, str]] = defaultdict(dict)  # attribute names or classes, with places
        self._descriptions: dict[nn.Module, dict[str, Any]] = {}
        self._followed: set[nn.Module] = set()
        self._pending: dict[nn.Module, None] = {}
        self._called: set[nn.Module] = set()

        for module, name in self.names.items():
            is_closed = isinstance(module, Layer) and module._modules and not isinstance(module, Folded | Zeros)
            if is_closed or "forward" in vars(module):
                reason = f"is part of {name or 'the model'}, whose forward is not followed"
                self.obstacles |= dict.fromkeys(module.modules(), reason)
                self.exposed.update(module.modules())
            if _is_composite(module):
                if module not in self._followed:
                    self._pending[module] = None
                self._read_pending()
                for function, arguments in _other_code_of(module):
                    if (module, function) not in self._editors:
                        self._read(module, function, arguments)
                for function in (type(module).train, type(module).eval):
                    if not is_library(function):
                        self._read_mode_switch(module, function)
        self._read_pending()

    def why_not_swap(self, old: nn.Module, new: nn.Module) -> str:
        """Why the model's code might tell the two apart other than by their results."""
        for question, place in self.questions[old].items():
            if not isinstance(question, str):
                if isinstance(old, question) != isinstance(new, question):
                    return f"the code asks for the class of {self.names[old]}{at(place)}"
            elif _answer(old, question) != _answer(new, question):
                return f"the code reads {self.names[old]}.{question}{at(place)}"
        return ""

    def _read_pending(self) -> None:
        while self._pending:
            module = self._pending.popitem()[0]
            if module not in self._called:
                self._called.add(module)
                if type(module).forward is nn.Module.forward:
                    continue
                self._read(module, None)

    def _read(self, module: nn.Module, function: FunctionType | None, arguments: Arguments = ()) -> None:
        """Without a function, it reads the module's `forward`."""
        reading = _EveryPath(self._descriptions, self.slots_stay_empty)
        graph = reading.read(module, function, arguments)
        calls = [node for node in graph.nodes if node.op == "call_module"]
        if function is not None and not (calls or reading.calls_unknown):
            # A method that runs no layer edits the model if it gives nothing or replaces a layer, and folds norms
            # itself if it reads both weights and running statistics. Either is meant for the layers that it finds.
            names = {node.args[1] for node in graph.nodes if node.target is getattr}
            gives = graph.output_node().all_input_nodes or _come_from_tensors(reading.kept)
            if reading.replaces or not gives or {"weight", "running_var"} <= names:
                self._editors.add((module, function))
                if any(node.target in ("eval", nn.Module.eval) for node in graph.nodes):
                    self._read_mode_switch(module, function)
                return
        self.graphs.append(graph)
        self.has_empty_slots |= reading.has_empty_slots
        self._followed |= reading.followed
        for node in calls:
            self.calls[layer_of(node)].append(node)
        for layer, question, place in reading.questions:
            self.questions[layer].setdefault(question, place)
        for one, reason in reading.obstacles:
            if function is not None:
                reason = f"{reason} in {function.__name__}"
            self.obstacles.setdefault(one, reason)
        self.exposed |= reading.exposed
        self.lent |= reading.lent
        self._pending |= dict.fromkeys(reading.called)

    def _read_mode_switch(self, module: nn.Module, function: Any) -> None:
        """It may freeze a stand-in as it did the layer, but must find the attributes and the values that it reads."""
        reading = _EveryPath(self._descriptions)
        reading.read(module, function, (module,))
        self.frozen |= {layer for layer, _ in reading.obstacles} | reading.listed["parameters"]
        # Code that picks from all modules by their class passes over the stand-ins, and finds a norm that has moved.
        picked = {layer for layer, question, _ in reading.questions if not isinstance(question, str)}
        picked &= reading.listed["modules"]
        for layer, question, place in reading.questions:
            if layer not in picked:
                self.questions[layer].setdefault(question, place)
                if layer in reading.tensor_readings:
                    self.obstacles.setdefault(layer, reading.tensor_readings[layer])
                    self.exposed.add(layer)


class _EveryPath(Recorder):
    def __init__(self, descriptions: dict[nn.Module, dict[str, Any]], slots_stay_empty: bool = False) -> None:
        super().__init__()
        self.descriptions, self.slots_stay_empty = descriptions, slots_stay_empty
        self.followed: set[nn.Module] = set()
        self.called: list[nn.Module] = []  # by code that is not followed
        self.calls_unknown = self.replaces = self.has_empty_slots = False
        self.exposed: set[nn.Module] = set()
        self.obstacles: list[tuple[nn.Module, str]] = []
        self.questions: list[tuple[nn.Module, Any, str]] = []
        self.lent: set[nn.Module] = set()
        self.listed: dict[str, set[nn.Module]] = defaultdict(set)  # what `modules`, `parameters` and such went through
        self.tensor_readings: dict[nn.Module, str] = {}
        self.kept: list[fx.Node] = []  # in the attributes of modules other than layers

    def read(self, module: nn.Module, function: FunctionType | None, arguments: Arguments) -> fx.Graph:
        if function is None:
            x = self.unknown() if type(module).forward is nn.Sequential.forward else self.several()
            with self.region(module):
                result = self.forward(module, (x,), {})
        else:
            result = self.call_function(_unwrapped(function), (*arguments, self.several()), {})
        if isinstance(result, nn.Sequential):  # perhaps a slice, for the caller to run
            self.let_call([result], "is returned")
        graph = self.finish(result)
        for node in graph.nodes:
            if "firsts" in node.meta and _is_picked_from(node):
                self.questions += ((*one, node.meta["place"]) for one in node.meta["firsts"])
            if "reads" in node.meta and _uses_values(node):
                reason = f"has its tensors read{at(node.meta['place'])}"
                self.tensor_readings = dict.fromkeys(node.meta["reads"], reason) | self.tensor_readings
        self.obstacles += self.tensor_readings.items()
        self.exposed.update(self.tensor_readings)
        return graph

    def let_call(self, modules: Iterable[nn.Module], reason: str) -> None:
        """Code that is not followed may call them, each as a whole."""
        for module in modules:
            if type(module).forward is nn.Module.forward:
                self.let_call(module.children(), reason)
            elif _is_composite(module):
                self.called.append(module)
            else:
                self.obstacles += ((one, f"{reason}{at(self.place)}") for one in module.modules())

    def let_go(self, modules: Iterable[nn.Module], reason: str) -> None:
        """Code that is not followed may do anything with them."""
        parts = [one for module in modules for one in module.modules()]
        self.exposed.update(parts)
        self.obstacles += ((one, f"{reason}{at(self.place)}") for one in parts)

    def fork(self, reason: str) -> None:
        self.forks += 1

    def rely_on(self, owner: Any, name: str | None = None) -> None:
        """Which layer stands where is taken to stay."""

    def store(self, owner: Any, name: str, value: Any) -> None:
        node = self.unknown(owner, value)
        if isinstance(owner, nn.Module) and _is_composite(owner):
            self.kept.append(node)
        self.let_go(modules_in(value), "is stored")
        for module in modules_in(owner):
            changed = module._modules.get(name) if _is_composite(module) else module
            self.replaces |= name in module._modules
            self.let_go([] if changed is None else [changed], "is changed")

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace[name]
        return value if isinstance(value, CODE) else self.unknown()

    def data(self, owner: Any, name: str, value: Any) -> Any:
        is_empty = value is None or value is MISSING
        if is_empty and isinstance(owner, nn.Module) and self.frames and name in self.frames[-1].callees:
            self.has_empty_slots = True
            if self.slots_stay_empty:
                return value
        node = self.emit(getattr, (owner, name))
        node.meta["may_hold"] = modules_in(value)
        self.let_go(modules_behind(value), f"is held by {name}, which is not followed")
        if _is_watched(owner):
            self.questions.append((owner, name, self.place))
            if isinstance(value, Tensor | dict) or name in owner._parameters:
                node.meta["reads"] = [owner]
        return node

    def attribute(self, owner: Any, name: str, default: Any = None, *, has_default: bool = False) -> Any:
        values = [super().attribute(owner, name, default, has_default=has_default)]
        if isinstance(owner, fx.Node):
            values += (self.attribute(one, name) for one in owner.meta.get("may_be", ()) if hasattr(one, name))
        elif isinstance(owner, nn.Module) and vars(owner).get(name) is values[0] and _is_library_code(values[0]):
            return self.unknown()  # an option, such as which activation to use
        elif name == "__class__" and _is_watched(owner):
            self.questions.append((owner, name, self.place))
        return self.merge([*values, *[default] * (has_default and isinstance(values[0], fx.Node))])

    def builtin(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if function in (isinstance, type) and arguments:
            kinds = arguments[-1] if function is isinstance and not modules_in(arguments[-1]) else "__class__"
            is_known = all(isinstance(one, type) for one in (kinds if isinstance(kinds, tuple) else [kinds]))
            for module in filter(_is_watched, modules_in(arguments[0])):
                self.questions.append((module, kinds if is_known else "__class__", self.place))
        if function is hasattr and len(arguments) == 2 and isinstance(arguments[0], fx.Node):
            for name in _strings_in(arguments[1]) or ():
                self.questions += ((one, name, self.place) for one in modules_in(arguments[0]) if _is_watched(one))
        if function is getattr and len(arguments) > 1 and isinstance(arguments[1], str):
            return self.attribute(*arguments[:3], has_default=len(arguments) == 3)
        return super().builtin(function, arguments, keywords)

    def call(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        inner = getattr(function, "__func__", function)
        if isinstance(inner, FunctionType) and (unwrapped := _unwrapped(inner)) is not inner:
            arguments = (function.__self__, *arguments) if inner is not function else arguments
            with self.region():
                return super().call(unwrapped, arguments, keywords)
        return super().call(function, arguments, keywords)

    def forward(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        self.followed.add(module)
        function = _unwrapped(type(module).forward)
        try:
            with self.region() if function is not type(module).forward else contextlib.nullcontext():
                return self.enter(function, (module, *arguments), keywords)
        except Unreadable as error:
            self.let_go(
                [module], f"is within reach of {type(module).__name__}.forward, which cannot be followed: {error}"
            )
            self.let_go(modules_in((arguments, keywords)), "is passed to code that cannot be followed")
            return self.unknown(*arguments, *keywords.values())

    def bind(self, function: FunctionType, arguments: Arguments, keywords: Keywords) -> Keywords:
        scope = super().bind(function, arguments, keywords)
        module = self.calls[-1].module if self.calls else None
        if module is not None and function is _unwrapped(type(module).forward):
            # Another caller may give it other options, and different tensors where this one gives the same.
            given = list(scope.values())
            for index, (name, value) in enumerate(scope.items()):
                if is_literal(value) or any(value is one for one in given[:index]):
                    scope[name] = self.unknown(*[value] * (not is_literal(value)))
        return scope

    def call_layer(self, layer: nn.Module, arguments: Arguments, keywords: Keywords, *, whole: bool = True) -> fx.Node:
        self.let_go(modules_in((arguments, keywords)), "is passed to a layer")
        if _is_composite(layer):
            self.let_call([layer], "is called")
        elif whole:
            self.let_go(layer.children(), f"is part of a {type(layer).__name__}")
        if any(isinstance(one, fx.Node) and "is_several" in one.meta for one in arguments) and isinstance(layer, Layer):
            arguments = (*arguments, self.unknown())  # perhaps a residual
        return super().call_layer(layer, arguments, keywords, whole=whole)

    def describe(self, layer: Any) -> dict[str, Any]:
        description = super().describe(layer)
        if description.get("reason") != OWN_FORWARD:
            return description
        if layer not in self.descriptions:
            self.descriptions[layer] = _recognise(layer) or description
        return self.descriptions[layer]

    def opaque(self, function: Any, arguments: Arguments, keywords: Keywords, reason: str = "") -> Any:
        node, values = self.emit(function, arguments, keywords), (*arguments, *keywords.values())
        if not (modules := modules_in(values) | modules_in(function)):
            return node
        if isinstance(function, str):
            return self.method_of_unknown(node, function, values)

        name = getattr(function, "__name__", "")
        is_method = bool(arguments) and isinstance(arguments[0], nn.Module) and hasattr(nn.Module, name)
        if function in _INDIFFERENT:
            return node
        if is_method and is_library(function) and name in _TENSOR_LISTS + _MODULE_LISTS:
            return self.listing(node, name, modules)
        if name == "functional_call":
            self.lent.update(one for module in modules for one in module.modules())
        if name == "functional_call" or (is_method and name == "train" and self.calls):
            self.let_go(modules, f"is changed by {name}")
        if function is next or (function is operator.getitem and not isinstance(arguments[1], slice)):
            return self.merge([node, self.item_of(arguments[0])])
        if function is getattr and (names := _strings_in(arguments[1])) is not None:
            return self.merge([node, *arguments[2:], *(self.attribute(arguments[0], one) for one in sorted(names))])
        if function is getattr:
            self.let_go(filter(_is_watched, modules), "has an attribute read by name")
            return self.merge([node, self.item_of(arguments[0]), *arguments[2:]])
        if function in (*_COLLECTING, operator.getitem, operator.add, operator.iadd):
            node.meta["may_hold"] = modules_in([self.item_of(one) for one in values])
            self.hold(node.args[0] if function is operator.iadd else None, node.meta["may_hold"])
            return node
        if function is operator.setitem and isinstance(node.args[0], fx.Node) and not node.args[0].meta.get("may_be"):
            self.hold(node.args[0], modules)
            return node

        if function in CONTAINERS:
            node.meta["may_be"] = node.meta["may_hold"] = modules
            return node
        if not is_library(function) or function in (setattr, vars, operator.setitem) or any(map(_is_own_code, values)):
            methods = [one for one in values if isinstance(one, MethodType)]  # which are read by themselves
            self.let_call(modules_in([one for one in methods if hasattr(nn.Module, one.__name__)]), "is called")
            passed = modules_in([function, *(one for one in values if not isinstance(one, MethodType))])
            self.let_go(passed, f"is within reach of code that is not followed ({reason or name})")
            return node
        if is_standard(function):  # Python's own functions take a container for a list
            modules |= {child for one in modules if isinstance(one, CONTAINERS) for child in one.children()}
            node.meta["may_be"] = node.meta["may_hold"] = modules
        self.calls_unknown |= not is_method
        self.let_call(modules, f"is passed to {name}")
        return node

    def method_of_unknown(self, node: fx.Node, name: str, values: Arguments) -> fx.Node:
        owner, passed = node.args[0], modules_in(values[1:])
        candidates = owner.meta.get("may_be", set()) if isinstance(owner, fx.Node) else set()
        if name in ("append", "extend", "insert") and not candidates:
            self.hold(owner, passed if name != "extend" else modules_in([self.item_of(one) for one in values[1:]]))
            return node
        self.let_go(passed, "is passed to code that is not followed")
        if name in _TENSOR_LISTS + _MODULE_LISTS:
            return self.listing(node, name, candidates)
        if name in ("__call__", "forward"):
            self.calls_unknown |= bool(modules_in(owner))
            self.let_call(modules_in(owner), "is called in a way that depends on a value")
            return node
        members = [getattr(one, name, None) for one in candidates]
        if layers := [one for one in members if isinstance(one, nn.Module)]:
            self.calls_unknown = True
            self.let_call(layers, "is called in a way that depends on a value")
        elif name == "train" and self.calls:
            self.let_go(candidates, "is changed by train")
        elif not hasattr(nn.Module, name):
            self.let_go(
                (one for one in candidates if _is_watched(one) and hasattr(one, name)), f"has its {name} called"
            )
        if name in ("children", "get", "items", "named_children", "pop", "values", "copy"):
            node.meta["may_hold"] = modules_in(self.item_of(owner))
            node.meta["may_be"] = node.meta["may_hold"] if name in ("get", "pop") else set()
        return node

    def hold(self, container: Any, modules: set[nn.Module]) -> None:
        if isinstance(container, fx.Node):
            container.meta["may_hold"] = container.meta.get("may_hold", set()) | modules
            if container.target is getattr or not container.args:  # an attribute or a global, which others can read
                self.let_go(modules, "is stored")

    def listing(self, node: fx.Node, name: str, modules: set[nn.Module]) -> fx.Node:
        parts = {one for module in modules for one in module.modules()}
        self.listed[name.removeprefix("named_")] |= parts
        if name in _MODULE_LISTS:
            node.meta["may_be" if name == "get_submodule" else "may_hold"] = parts
        elif self.calls or name.startswith("get_"):  # elsewhere they are wanted as they are, as by an optimiser
            node.meta["reads"] = list(filter(_is_watched, parts))
        if name in ("parameters", "buffers"):
            node.meta["firsts"] = [one for module in modules for one in _first_to_keep(module, name)]
        return node


def at(place: str) -> str:
    return f" ({place})" if place else ""


def _first_to_keep(module: nn.Module, kind: str) -> list[tuple[nn.Module, str]]:
    """The layer and name of its first parameter or buffer, if swaps could leave it none to ask for a device or type."""
    paths = [name.rpartition(".") for name, _ in getattr(module, f"named_{kind}")()]
    tensors = [(module.get_submodule(owner), name) for owner, _, name in paths]
    return tensors[:1] if all(_is_watched(owner) for owner, _ in tensors) else []


def _is_picked_from(node: fx.Node) -> bool:
    return any(
        user.target in (next, operator.getitem) or (user.target in _COLLECTING and _is_picked_from(user))
        for user in node.users
    )


def _come_from_tensors(nodes: list[fx.Node]) -> bool:
    """Whether any is computed from the tensors of a convolution or a norm."""
    pending, seen = list(nodes), set(nodes)
    while pending:
        if "reads" in (node := pending.pop()).meta:
            return True
        pending += (new := set() if is_metadata(node) else set(node.all_input_nodes) - seen)
        seen |= new
    return False


def _recognise(layer: Any) -> dict[str, Any] | None:
    reading = _EveryPath({})
    try:
        graph = reading.finish(reading.enter(type(layer).forward, (layer, reading.emit("x", op="placeholder")), {}))
    except Unreadable:
        return None
    if isinstance(layer, CONVS):
        return {"role": Role.OWN_CONV} if ends_in_convolution(layer, graph) else None
    norm = as_batch_norm(layer, graph)
    return None if norm is None else {"role": Role.FROZEN_NORM, "norm": norm}


def _is_watched(module: Any) -> bool:
    return isinstance(module, CONVS) or is_norm(module)


def _is_composite(module: nn.Module) -> bool:
    return bool(module._modules) and not (isinstance(module, Layer) or _is_watched(module))


def _is_library_code(value: Any) -> bool:
    return isinstance(value, FunctionType | BuiltinFunctionType) and is_library(value)


def _is_own_code(value: Any) -> bool:
    if isinstance(value, fx.Node):
        return "is_code" in value.meta
    return isinstance(value, FunctionType | MethodType | type) and not is_library(getattr(value, "__func__", value))


def _unwrapped(function: Any) -> Any:
    """Without the decorators of libraries, such as `torch.no_grad()`."""
    return inspect.unwrap(function, stop=lambda one: not is_library(one))


def _other_code_of(module: nn.Module) -> Iterator[tuple[FunctionType, Arguments]]:
    """Its methods, properties and hooks, with their first arguments, but not those that PyTorch calls, as `train`."""
    for kind in type(module).__mro__:
        is_base = kind.__module__.startswith("transformers.") and "forward" not in vars(kind)
        if not is_base:
            for name, member in vars(kind).items():
                if name == "__call__" or not hasattr(nn.Module, name):
                    yield from _function_of(member, (module,))
    for name, member in vars(module).items():
        if isinstance(member, MethodType) and not hasattr(nn.Module, name):
            yield from _function_of(member, ())
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        is_object = not isinstance(hook, (*CODE, functools.partial))
        yield from _function_of(MethodType(type(hook).__call__, hook) if is_object else hook, (module,))


def _function_of(code: Any, arguments: Arguments) -> Iterator[tuple[FunctionType, Arguments]]:
    """The user's function that it runs, if any, and what that then gets."""
    if isinstance(code, FunctionType):
        if not is_library(_unwrapped(code)):
            yield code, arguments
    elif isinstance(code, MethodType):
        yield from _function_of(code.__func__, (code.__self__, *arguments))
    elif isinstance(code, functools.partial):
        yield from _function_of(code.func, (*code.args, *arguments))
    elif isinstance(code, functools.cached_property | functools.partialmethod):
        yield from _function_of(code.func, arguments)
    elif isinstance(code, property):
        yield from _function_of(code.fget, arguments)
    elif hasattr(code, "cache_clear"):
        yield from _function_of(getattr(code, "__wrapped__", None), arguments)


def _strings_in(value: Any) -> set[str] | None:
    """Those that a value may be, where it can only be one of a few that the code spells out."""
    if isinstance(value, str):
        return {value}
    if isinstance(value, fx.Node):
        is_item = value.target is operator.getitem and not isinstance(value.args[0], str)
        value = value.args[:1] if is_item else value.args if value.target is one_of else ()
    parts = list(map(_strings_in, value)) if isinstance(value, tuple) else []
    return set().union(*parts) if parts and None not in parts else None  # type: ignore[arg-type]


def _uses_values(node: fx.Node) -> bool:
    """Whether more than the shape or type of a tensor, or of those in a list, is used."""
    users = [user for user in node.users if not (is_metadata(user) or user.target in (operator.is_, operator.is_not))]
    return any(user.target not in (one_of, next, iter, list) or _uses_values(user) for user in users)


def _answer(layer: nn.Module, name: str) -> Any:
    value = getattr(layer, name, MISSING)
    return (value.shape, value.dtype) if isinstance(value, Tensor) else value
