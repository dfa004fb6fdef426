"""The calls that a module's `forward` makes, for as long as the conditions that reading it relied on hold."""

import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from chanwise.torch._rewrite.layers import CONVS, is_int8, is_norm, is_stock
from chanwise.torch._rewrite.recorder import Arguments, Keywords, Recorder
from chanwise.torch._rewrite.stand_ins import Folded, Zeros
from chanwise.torch._rewrite.values import CODE, MISSING, Call, Display, Unreadable, is_library, is_literal, modules_in
from chanwise.torch.nn._layer import has_hooks

# For each argument of a call: its keyword or "", its class, and its value if that is an option.
Kinds = tuple[tuple[str, type, Any], ...]

_ONE_TENSOR: Kinds = (("", Tensor, None),)
_OPTIONS = (bool, str, type(None))


class Code:
    """Python source, with the objects that it names."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return value.name
        if type(value) in (tuple, slice) and not is_literal(value):
            items = value if isinstance(value, tuple) else (value.start, value.stop, value.step)
            return f"{'slice' * isinstance(value, slice)}({''.join(f'{self.name(one)}, ' for one in items)})"
        if type(value) in (bool, int, str, type(None)):
            return repr(value)
        return self.global_name(value)

    def global_name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self.namespace[name] = value
        return name

    def function(self, parameters: list[str], lines: list[str]) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in lines)
        exec(compile(f"def run({', '.join(parameters)}):\n{body}", "<chanwise shortcut>", "exec"), self.namespace)
        return self.namespace.pop("run")  # type: ignore[no-any-return]


class OnePath(Recorder):
    """Raises `Unreadable` where the path depends on more than attributes, or where the code stores something."""

    def __init__(self, first: "OnePath | None" = None, opened: set[nn.Module | None] | None = None) -> None:
        """It follows all modules that it can, or after a `first` reading only those that are to be `opened`."""
        super().__init__()
        self.code, self.conditions = Code(), dict[str, None]()
        self.hookless: dict[nn.Module, None] = {}
        self.opened, self.followed = opened, list[Call]()
        self.harmless: set[nn.Module] = set() if first is None else first.harmless - first.harmful
        self.harmful: set[nn.Module] = set()
        self.disturbances = 0  # calls that may have changed attributes since the conditions were checked
        self.touched: set[nn.Module] | None = set()  # the modules whose attributes those can reach, if not all
        self.displays: dict[int, Display] = {}

    def read(self, module: nn.Module, kinds: Kinds | None = None) -> fx.Graph:
        """Without `kinds`, for a call with a tensor for each parameter that has no default."""
        self.rely_on_code(module)
        values = []
        for name, kind, value in usual_kinds(module) if kinds is None else kinds:
            node = self.emit("argument", op="placeholder")
            node.meta["kind"] = kind
            values.append((name, value if kind in _OPTIONS else node))
        arguments = tuple(value for name, value in values if not name)
        return self.finish(self.forward(module, arguments, {name: value for name, value in values if name}))

    def require(self, condition: str, *objects: Any) -> None:
        self.conditions[condition.format(*map(self.code.name, objects))] = None

    def rely_on(self, owner: Any, name: str | None = None) -> None:
        if name is None:
            self.require("len({}._modules) == {}", owner, len(owner._modules))
            for one in owner._modules:
                self.rely_on(owner, one)
        elif isinstance(owner, nn.Module) and name in owner._modules:
            self.require("{}._modules.get({}) is {}", owner, name, owner._modules[name])
        elif isinstance(value := getattr(owner, name, MISSING), list | dict):
            self.require("{}(getattr({}, {}, None), {})", _is_same, owner, name, value.copy())
        elif isinstance(value, tuple) or (is_literal(value) and not isinstance(value, bool | None)):
            same = self.code.global_name(value)
            self.require(f"((v := getattr({{1}}, {{2}}, None)) is {same} or {{0}}(v, {same}))", _is_same, owner, name)
        else:
            self.require("getattr({0}, {1}, {2}) is {3}", owner, name, MISSING, value)

    def rely_on_code(self, module: nn.Module) -> None:
        if not is_library(type(module).forward):
            self.require("{}.forward is {}", type(module), type(module).forward)

    def rely_on_bare(self, module: nn.Module) -> None:
        """That a call of it would run nothing but the `forward` that it has now."""
        self.hookless[module] = None
        if "forward" in vars(module):
            self.require("{}.forward is {}", module, module.forward)
        elif not isinstance(module, Folded | Zeros):
            self.require("'forward' not in {}.__dict__", module)

    def checker(self) -> Callable[[], bool]:
        """Tells whether all conditions hold, other than that the `hookless` modules have no hooks."""
        return self.code.function([], [f"return {' and '.join(self.conditions) or True}"])

    def fork(self, reason: str) -> None:
        raise Unreadable(f"{reason} ({self.place})")

    def global_value(self, namespace: dict[str, Any], name: str) -> Any:
        value = namespace[name]
        if isinstance(value, CODE):
            return value
        if self.disturbances or not is_literal(value):
            self.fork(f"it reads the global {name}")
        self.require("{}({}.get({}), {})", _is_same, namespace, name, value)
        return value

    def data(self, owner: Any, name: str, value: Any) -> Any:
        is_slot = (value is None or value is MISSING) and bool(self.frames) and name in self.frames[-1].callees
        if not (is_slot or self.is_as_checked(owner)):
            return self.emit(getattr, (owner, name)) if value is not MISSING else self.fork(f"{name} may be missing")
        if not isinstance(value, Tensor | list | dict | tuple) or is_literal(value):
            self.rely_on(owner, name)
            return value
        node = self.emit(getattr, (owner, name))
        if isinstance(value, Tensor):
            self.require("isinstance(getattr({}, {}, None), {})", owner, name, Tensor)
            node.meta["kind"] = Tensor
            return node
        items = value.values() if isinstance(value, dict) else value
        if not all(is_literal(one) or isinstance(one, nn.Module) for one in items):
            return node
        self.rely_on(owner, name)
        return self.displays.setdefault(id(value), Display(dict(value) if isinstance(value, dict) else [*value], node))

    def builtin(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if len(arguments) == 2 and isinstance(first := arguments[0], fx.Node) and "kind" in first.meta:
            if function in (operator.is_, operator.is_not) and arguments[1] is None:
                return function is operator.is_not
            kinds = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            if function is isinstance and all(one in (Tensor, list, tuple, dict) for one in kinds):
                return issubclass(first.meta["kind"], kinds)
        return super().builtin(function, arguments, keywords)

    def opaque(self, function: Any, arguments: Arguments, keywords: Keywords, reason: str = "") -> Any:
        values = _leaves((*arguments, *keywords.values()))
        if function in (super, vars) or any(isinstance(one, super) for one in values):
            self.fork("it depends on where it is called from")
        if any(
            isinstance(one, nn.Module) and (one._modules or is_norm(one) or isinstance(one, CONVS)) for one in values
        ):
            self.fork("it passes on a module, whose layers may then change")
        is_known = hasattr(Tensor, function) if isinstance(function, str) else is_library(function)
        if not (is_known and all(is_literal(one) or isinstance(one, fx.Node | Display | type) for one in values)):
            objects = [one for one in values if not (is_literal(one) or isinstance(one, fx.Node | type))]
            is_closed = is_known or (isinstance(function, FunctionType) and not function.__closure__)
            self.disturb(objects if is_closed and all(isinstance(one, nn.Module) for one in objects) else None)
        return self.emit(function, arguments, keywords)

    def is_as_checked(self, owner: Any) -> bool:
        if isinstance(owner, nn.Module) and self.touched is not None:
            return owner not in self.touched
        return not self.disturbances

    def disturb(self, modules: list[nn.Module] | None) -> None:
        """Unknown code has run, which was given these modules, or else could reach any."""
        parts = [one for module in modules or () for one in module.modules()]
        if modules is None or self.touched is None or any(map(_may_reach_out, parts)):
            self.touched = None
        else:
            self.touched.update(parts)
        self.disturbances += 1
        for display in self.displays.values():
            display.content = None

    def attempt(self, follow: Callable[[], Any], otherwise: Callable[[], Any], operands: Arguments) -> Any:
        """Code that cannot be followed leaves no trace, and is called instead."""
        self.operand(operands)
        count, conditions, displays = len(self.graph.nodes), dict(self.conditions), dict(self.displays)
        try:
            return follow()
        except Unreadable:
            for node in reversed(list(self.graph.nodes)[count:]):
                self.graph.erase_node(node)
            self.conditions, self.displays = conditions, displays
            return otherwise()

    def call_function(self, function: FunctionType, arguments: Arguments, keywords: Keywords) -> Any:
        return self.attempt(
            lambda: self.enter(function, arguments, keywords),
            lambda: self.opaque(function, arguments, keywords),
            (*arguments, *keywords.values()),
        )

    def is_idle(self, module: nn.Module) -> bool:
        is_off = (
            isinstance(module, _DropoutNd) and is_stock(module) and not module.training and self.is_as_checked(module)
        )
        if is_off:
            self.rely_on(module, "training")
        if is_idle := is_off or super().is_idle(module):
            self.rely_on_bare(module)
        return is_idle

    def opens(self, module: nn.Module) -> bool:
        if isinstance(module, Folded):
            return module._floats is None
        return self.opened is None or module in self.opened

    def open(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        def follow() -> Any:
            self.rely_on_bare(module)
            self.rely_on_code(module)
            result = Recorder.open(self, module, arguments, keywords)
            self.followed.append(Call(module, result=result))
            return result

        before = self.disturbances
        result = self.attempt(
            follow, lambda: self.call_layer(module, arguments, keywords), (*arguments, *keywords.values())
        )
        (self.harmless if self.disturbances == before else self.harmful).add(module)
        return result

    def call_layer(self, layer: nn.Module, arguments: Arguments, keywords: Keywords, *, whole: bool = True) -> fx.Node:
        node = super().call_layer(layer, arguments, keywords, whole=whole)
        is_known = is_stock(layer) or is_int8(layer) or "role" in node.meta or isinstance(layer, Folded | Zeros)
        is_known |= (isinstance(layer, CONVS) or is_norm(layer)) and is_library(type(layer).forward)
        if not (is_known or (self.opened is not None and layer in self.harmless)):
            self.disturb([layer])
        if "role" in node.meta:
            node.meta["kind"] = Tensor
        return node


def kinds_of(arguments: Arguments, keywords: Keywords) -> Kinds:
    if not keywords and len(arguments) == 1 and type(arguments[0]) is Tensor:
        return _ONE_TENSOR
    named = [("", one) for one in arguments] + list(keywords.items())
    return tuple(
        (name, Tensor if isinstance(one, Tensor) else type(one), one if type(one) in _OPTIONS else None)
        for name, one in named
    )


def usual_kinds(module: nn.Module) -> Kinds:
    parameters = list(inspect.signature(type(module).forward, follow_wrapped=False).parameters.values())[1:]
    return tuple(("", Tensor, None) for one in parameters if one.default is one.empty and one.kind < one.VAR_POSITIONAL)


def _may_reach_out(module: nn.Module) -> bool:
    """Whether it has a hook, a function or a module other than its children."""
    values = [value for name, value in vars(module).items() if name[0] != "_" and name != "forward"]
    return has_hooks(module) or bool(modules_in(values)) or any(callable(one) and not is_library(one) for one in values)


def _leaves(value: Any) -> list[Any]:
    return [one for item in value for one in _leaves(item)] if isinstance(value, tuple) else [value]


def _is_same(found: Any, expected: Any) -> bool:
    if type(found) is not type(expected):
        return False
    if isinstance(found, dict):
        return _is_same(list(found.items()), list(expected.items()))
    if isinstance(found, list | tuple):
        return len(found) == len(expected) and all(map(_is_same, found, expected))
    return found is expected if isinstance(found, nn.Module) else bool(found == expected)
