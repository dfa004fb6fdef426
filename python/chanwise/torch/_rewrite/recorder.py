"""Turns what the interpreter meets into the nodes of a graph, and follows calls into the code that they run."""

import abc
import contextlib
import inspect
import operator
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from chanwise.torch._rewrite.interpreter import Frame
from chanwise.torch._rewrite.layers import CONVS, is_norm, tail_of, why_not_foldable, without_tail
from chanwise.torch._rewrite.nodes import Role, one_of
from chanwise.torch._rewrite.source import definition_of
from chanwise.torch._rewrite.stand_ins import Folded, Zeros
from chanwise.torch._rewrite.values import (
    CODE,
    CONTAINERS,
    MISSING,
    Call,
    Display,
    Unreadable,
    is_library,
    is_literal,
    modules_in,
    origins_of,
)
from chanwise.torch.nn._layer import Layer, has_hooks

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_PURE = (abs, bool, float, format, int, len, max, min, range, repr, round, str)
_REARRANGING = (enumerate, list, reversed, tuple, zip)
_CONTAINER_ITERATORS = tuple(kind.__iter__ for kind in CONTAINERS)


class Recorder(abc.ABC):
    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.frames: list[Frame] = []
        self.calls: list[Call] = []
        self.forks = 0

    # What the two ways of reading do differently

    @abc.abstractmethod
    def fork(self, reason: str) -> None:
        """Comes before anything that a fixed list of calls could not do."""

    @abc.abstractmethod
    def data(self, owner: Any, name: str, value: Any) -> Any:
        """The value of an attribute that is neither a module nor code, and may be `MISSING`."""

    @abc.abstractmethod
    def global_value(self, namespace: dict[str, Any], name: str) -> Any: ...

    @abc.abstractmethod
    def opaque(self, function: Any, arguments: Arguments, keywords: Keywords, reason: str = "") -> Any:
        """A call whose code is not followed. If `function` is a name, it is a method of the first argument."""

    @abc.abstractmethod
    def rely_on(self, owner: Any, name: str | None = None) -> None:
        """Notes that the path depends on an attribute, or without a name on a module's list of children."""

    def store(self, owner: Any, name: str, value: Any) -> None:
        self.opaque(setattr, (owner, name, value), {})

    # Nodes

    @property
    def place(self) -> str:
        return f"{self.frames[-1].function.__code__.co_filename}:{self.frames[-1].line}" if self.frames else ""

    def emit(self, target: Any, arguments: Arguments = (), keywords: Keywords | None = None, op: str = "") -> fx.Node:
        op = op or ("call_method" if isinstance(target, str) else "call_function")
        options = {name: self.operand(one) for name, one in (keywords or {}).items()}
        node = self.graph.create_node(op, target, self.operand(arguments), options, f"v{len(self.graph.nodes)}")
        node.meta |= {"place": self.place, "calls": tuple(self.calls)}
        return node

    def operand(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.operand, value))
        if not isinstance(value, Display):
            return value
        if value.node is None and (content := value.content) is not None:
            items = tuple(content.items() if isinstance(content, dict) else content)
            value.node = self.emit(type(content), (items,))
            value.node.meta["may_hold"] = modules_in(items)
        value.content = None
        return value.node

    def unknown(self, *parts: Any) -> fx.Node:
        node = self.emit(one_of, parts)
        node.meta["may_be"] = node.meta["may_hold"] = modules_in(parts)
        return node

    def several(self, *parts: Any) -> fx.Node:
        """Stands for all the arguments of a call, where it is not known which is which."""
        node = self.unknown(*parts)
        node.meta["is_several"] = True
        return node

    def merge(self, values: list[Any]) -> Any:
        """The value where paths meet."""
        first = values[0] if values else None
        if all(one is first or (is_literal((one, first)) and repr(one) == repr(first)) for one in values):
            return first
        node = self.emit(one_of, tuple(values))
        node.meta |= {"is_merge": True, "may_be": set(), "may_hold": set(), "origins": set()}
        for one in node.args:
            node.meta["origins"] |= origins_of(one)
            for key in ("may_be", "may_hold"):
                if isinstance(one, fx.Node):
                    node.meta[key] |= one.meta.get(key, set())
                elif isinstance(one, nn.Module | MethodType) == (key == "may_be"):
                    node.meta[key] |= modules_in(one)
        return node

    def finish(self, result: Any) -> fx.Graph:
        self.emit("output", (result,), op="output")
        for node in reversed(self.graph.nodes):
            if "is_merge" in node.meta and not node.users:  # a variable that is not read again
                self.graph.erase_node(node)
        return self.graph

    @contextlib.contextmanager
    def region(self, module: nn.Module | None = None) -> Iterator[Call]:
        self.calls.append(call := Call(module))
        try:
            yield call
        finally:
            self.calls.pop()

    # Values

    def truth(self, value: Any) -> bool | None:
        if is_literal(value) or isinstance(value, (tuple, *CODE)):
            return bool(value)
        if (items := self.items_of(value)) is not None:
            return bool(items)
        if isinstance(value, nn.Module) and not (hasattr(value, "__len__") or hasattr(value, "__bool__")):
            return True
        self.emit(bool, (value,))
        return None

    def items_of(self, value: Any) -> list[Any] | None:
        """What a loop over it gives, if that is known."""
        if isinstance(value, Display):
            return None if value.content is None else list(value.content)
        if isinstance(value, nn.Module) and getattr(type(value), "__iter__", None) in _CONTAINER_ITERATORS:
            self.rely_on(value)
            return list(value)  # type: ignore[call-overload,no-any-return]
        return list(value) if isinstance(value, tuple | range | str) else None

    def parts_of(self, value: Any, count: int) -> list[Any] | None:
        """What it gives if it is unpacked into so many. A call of `chunk` that gives fewer fails either way."""
        is_cut = isinstance(value, fx.Node) and value.op != "call_module" and value.target in (torch.chunk, "chunk")
        if is_cut and (*value.args[1:2], value.kwargs.get("chunks"))[0] == count:
            return [self.call(operator.getitem, (value, index), {}) for index in range(count)]
        return self.items_of(value)

    def item_of(self, value: Any) -> fx.Node:
        """Any of its items."""
        node, source = self.emit(one_of, (value,)), self.operand(value)
        is_node, is_module = isinstance(source, fx.Node), isinstance(source, nn.Module)
        parents = source.meta.get("may_be", ()) if is_node else [source] * is_module
        held = source.meta.get("may_hold", set()) if is_node else set() if is_module else modules_in(source)
        node.meta["may_be"] = {*held, *(child for parent in parents for child in _items_in(parent))}
        node.meta["may_hold"] = held
        return node

    def attribute(self, owner: Any, name: str, default: Any = None, *, has_default: bool = False) -> Any:
        if isinstance(owner, fx.Node | Display | tuple) or is_literal(owner):
            return self.emit(getattr, (owner, name, default)[: 2 + has_default])
        member = inspect.getattr_static(type(owner), name, None)
        if isinstance(member, property):
            return self.call(member.fget, (owner,), {})
        try:
            children = owner._modules if isinstance(owner, nn.Module) else {}  # which an exporter would wrap
            value = children[name] if name in children else getattr(owner, name)
        except (AttributeError, ValueError):  # the latter from an empty cell
            value = MISSING
        if isinstance(value, (nn.Module, *CODE)) or (callable(value) and isinstance(owner, ModuleType)):
            if isinstance(owner, CellType) or not (isinstance(owner, ModuleType | super) or member is not None):
                self.rely_on(owner, name)
        else:
            value = self.data(owner, name, value)
        if value is MISSING and not has_default:
            self.fork(f"it reads {name}, which is missing")
            return self.unknown()
        return default if value is MISSING else value

    # Calls

    def call_method(self, owner: Any, name: str, arguments: Arguments, keywords: Keywords) -> Any:
        content = owner.content if isinstance(owner, Display) else None
        if isinstance(owner, nn.Module) and not arguments and is_library(getattr(type(owner), name, None)):
            if name in ("items", "keys", "values") and isinstance(owner, nn.ModuleDict):
                self.rely_on(owner)
                content = owner._modules
            elif name in ("children", "named_children"):
                self.rely_on(owner)
                return tuple(getattr(owner, name)())
        if isinstance(content, dict) and name in ("items", "keys", "values"):
            return tuple(getattr(content, name)())
        if isinstance(owner, str) and name == "format" and is_literal((*arguments, *keywords.values())):
            return owner.format(*arguments, **keywords)
        if isinstance(owner, fx.Node | Display | tuple) or is_literal(owner):
            return self.opaque(name, (owner, *arguments), keywords)
        return self.call(self.attribute(owner, name), arguments, keywords)

    def call(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if isinstance(function, MethodType):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if function is nn.Module.__call__ and isinstance(arguments[0], nn.Module):
            function, arguments = arguments[0], arguments[1:]
        if isinstance(function, nn.Module):
            return self.call_module(function, arguments, keywords)
        if isinstance(function, fx.Node | Display) or not callable(function):
            return self.opaque("__call__", (function, *arguments), keywords)
        if function in (locals, eval, exec) or (function is vars and not arguments):
            raise Unreadable(f"it calls {function.__name__} ({self.place})")
        is_plain = not any(isinstance(one, fx.Node) and "is_several" in one.meta for one in arguments)
        if is_plain and (value := self.builtin(function, arguments, keywords)) is not MISSING:
            return value
        if not isinstance(function, FunctionType) or is_library(function):
            return self.opaque(function, arguments, keywords)
        return self.call_function(function, arguments, keywords)

    def call_function(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        try:
            return self.enter(function, arguments, keywords)
        except Unreadable as error:
            return self.opaque(function, arguments, keywords, f"{function.__qualname__} cannot be followed: {error}")

    def enter(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        if function is nn.Sequential.forward:
            items, value = self.items_of(arguments[0]), (*arguments, *keywords.values())[-1]
            if items is None or len(arguments) + len(keywords) != 2:
                raise Unreadable("it is no ordinary Sequential")
            for item in items:
                value = self.call(item, (value,), {})
            return value
        if not isinstance(function, FunctionType) or (tree := definition_of(function)) is None:
            raise Unreadable("its source is missing or has changed")
        frame = Frame(self, function, tree, self.bind(function, arguments, keywords))
        outer = [one.first for one in self.frames if one.function is function]
        if outer and (not isinstance(frame.first, nn.Module) or any(one is frame.first for one in outer)):
            raise Unreadable("it is recursive")
        return self.follow(frame)

    def follow(self, frame: Frame) -> Any:
        self.frames.append(frame)
        try:
            for name in frame.captured & frame.scope.keys():
                self.unknown(frame.scope[name])
            return frame.run()
        except Unreadable:
            raise
        except Exception as error:  # looking at the user's objects runs their code, and nesting may be too deep
            raise Unreadable(f"reading it raised {error!r} ({self.place})") from error
        finally:
            self.frames.pop()

    def bind(self, function: FunctionType, arguments: Arguments, keywords: Keywords) -> Keywords:
        signature = inspect.signature(function, follow_wrapped=False)
        if arguments and isinstance(rest := arguments[-1], fx.Node) and "is_several" in rest.meta:
            known, scope = list(arguments[:-1]), Keywords()
            for name, parameter in signature.parameters.items():
                if parameter.kind == parameter.VAR_POSITIONAL:
                    scope[name] = self.unknown(*known, rest)
                    scope[name].meta["arguments"], known = (*known, rest), []
                else:
                    scope[name] = known.pop(0) if known else self.unknown(rest)
            return scope
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise Unreadable(str(error)) from None
        given = set(bound.arguments)
        bound.apply_defaults()
        scope = {}
        for name, value in bound.arguments.items():
            if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD:
                value = Display(value)
            elif name not in given and not (is_literal(value) or isinstance(value, CODE)):
                self.fork(f"the default of {name} may change")
                value = self.unknown(value)
            scope[name] = value
        return scope

    def builtin(self, function: Any, arguments: Arguments, keywords: Keywords) -> Any:
        """What one of Python's own functions gives, where that is known without running the model."""
        first, last = (arguments[0], arguments[-1]) if arguments else (None, None)
        is_known = not isinstance(first, fx.Node | Display)
        if function is torch._jit_internal.is_scripting:
            return False
        if function is nn.Sequential.forward and isinstance(first, nn.Sequential):
            return self.call_function(function, arguments, keywords)
        if function in (getattr, hasattr, nn.Module.__getattr__) and len(arguments) > 1 and is_known:
            if not isinstance(arguments[1], str):
                return MISSING
            if function is not hasattr:
                return self.attribute(first, arguments[1], last, has_default=len(arguments) == 3)
            value = self.attribute(first, arguments[1], MISSING, has_default=True)
            return MISSING if isinstance(value, fx.Node) else value is not MISSING
        if function is super and len(arguments) == 2 and not isinstance(last, fx.Node):
            return super(first, last)
        if function in (operator.is_, operator.is_not) and not any(isinstance(one, fx.Node) for one in arguments):
            return function(first, last) if first is None or last is None or is_literal(arguments) else MISSING
        if function is isinstance and is_known and all(isinstance(one, type) for one in _flat(last)):
            return isinstance(first, last)
        if function is sum and not keywords and (items := self.items_of(first)) is not None:
            total = last if len(arguments) == 2 else 0
            for item in items:
                total = self.call(operator.add, (total, item), {})
            return total
        if function is len and (items := self.items_of(first)) is not None:
            return len(items)
        if function in _REARRANGING and is_literal(tuple(keywords.values())):
            lists = [one if isinstance(one, int) else self.items_of(one) for one in arguments]
            if None not in lists:
                return _attempt(lambda: (Display if function is list else tuple)(list(function(*lists, **keywords))))
        if function in (operator.getitem, operator.contains) and is_literal(last):
            content = first.content if isinstance(first, Display) else first
            if isinstance(first, CONTAINERS) and is_library(type(first).__getitem__):
                self.rely_on(first)
            elif not isinstance(content, tuple | list | dict) or (is_known and not isinstance(first, tuple)):
                content = None
            if content is not None and (
                function is operator.getitem or not any(isinstance(one, fx.Node) for one in content)
            ):
                value = _attempt(lambda: function(content, last))
                return Display(value) if type(value) is list else value
        is_pure = function in _PURE or getattr(function, "__module__", "") in ("_operator", "math")
        if is_pure and not keywords and is_literal(arguments):
            return _attempt(lambda: function(*arguments))
        return MISSING

    def call_module(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        is_bare = not has_hooks(module) and ("forward" not in vars(module) or hasattr(module.forward, "programs"))
        is_unary = len(arguments) == 1 and not keywords
        if is_bare and is_unary and self.is_idle(module):
            return arguments[0]
        is_layer = isinstance(module, (*CONVS, Layer)) or is_norm(module) or is_library(type(module).forward)
        has_tail = is_unary and (isinstance(module, Folded) or bool(tail_of(module)))
        is_followed = has_tail or not is_layer or type(module).forward is nn.Sequential.forward
        if not (is_bare and is_followed and self.opens(module)):
            return self.call_layer(module, arguments, keywords)
        return self.open(module, arguments, keywords)

    def open(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        with self.region(module) as call:
            if isinstance(module, Folded) or tail_of(module):
                value = arguments[0]
                if not isinstance(module, Folded):
                    value = self.call_layer(module, arguments, {}, whole=False)
                self.rely_on(module)
                for child in module.children() if isinstance(module, Folded) else tail_of(module).values():
                    value = self.call_module(child, (value,), {})
                call.result = value
            else:
                call.result = self.forward(module, arguments, keywords)
        return call.result

    def forward(self, module: nn.Module, arguments: Arguments, keywords: Keywords) -> Any:
        return self.enter(type(module).forward, (module, *arguments), keywords)

    def is_idle(self, module: nn.Module) -> bool:
        return type(module) is nn.Identity

    def opens(self, module: nn.Module) -> bool:
        return True

    def call_layer(self, layer: nn.Module, arguments: Arguments, keywords: Keywords, *, whole: bool = True) -> fx.Node:
        """Unless it is `whole`, the node is a norm without its tail."""
        node = self.emit("layer", arguments, keywords, "call_module")
        node.meta |= {"layer": layer, "is_whole": whole}
        for call in self.calls:
            call.layers.append(node)
        if isinstance(layer, Zeros) and not has_hooks(layer):
            node.meta["role"] = Role.ZEROS
        elif isinstance(layer, CONVS) or is_norm(layer):
            node.meta |= self.describe(layer if whole or has_hooks(layer) else without_tail(layer))
        return node

    def describe(self, layer: nn.Module) -> dict[str, Any]:
        """The part of a node's `meta` that tells the rules what a convolution or a norm is."""
        if reason := why_not_foldable(layer):
            return {"reason": reason}
        return {"role": Role.NORM, "norm": layer} if isinstance(layer, _BatchNorm) else {"role": Role.CONV}


def _attempt(compute: Any) -> Any:
    """An error belongs to the model's own run, if that ever takes this path."""
    try:
        return compute()
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return MISSING


def _items_in(module: nn.Module) -> Iterator[nn.Module]:
    """What indexing it, or a loop over it, may give."""
    methods = (getattr(type(module), name, iter) for name in ("__getitem__", "__iter__"))
    return module.children() if all(map(is_library, methods)) else module.modules()


def _flat(value: Any) -> list[Any]:
    return [one for item in value for one in _flat(item)] if isinstance(value, tuple) else [value]
