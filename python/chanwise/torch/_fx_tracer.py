"""A torch.fx tracer that declines the code which the stock one would record wrongly, and calls it instead."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.proxy import Attribute, TraceError
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from chanwise.torch._layer import Layer

UPDATES = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
]

# A proxy answers these as a proxy, not as the tensor that it stands for.
_TYPE_TESTS = ("isinstance", "is_tensor", "type")


def trace(module: nn.Module, keep_modes: bool) -> fx.GraphModule:
    """Raises if the module's own `forward` does not trace. A submodule that does not becomes a call."""
    parameters = inspect.signature(module.forward).parameters.values()
    if "forward" in vars(module) or any(one.kind != one.POSITIONAL_OR_KEYWORD for one in parameters):
        raise TraceError("its forward is replaced, or takes variable or keyword-only arguments")

    def record(absent: int | None) -> fx.Graph:
        with torch.inference_mode(False), torch.enable_grad():
            tracer = _Tracer(keep_modes, absent)
            graph: fx.Graph = tracer.guarded(module, lambda: tracer.trace(module))
        return graph

    graph = record(None)
    for index, parameter in enumerate(parameters):
        may_be_none = index > 0 or parameter.default is None
        if may_be_none and [node.target for node in record(index).nodes] != [node.target for node in graph.nodes]:
            raise TraceError(f"what it does depends on whether {parameter.name} is None")
    traced = fx.GraphModule(module, graph, type(module).__name__)
    for holder in traced.modules():
        if type(holder) is nn.Module:
            holder.training = module.training
    return traced


def has_additions(module: nn.Module) -> bool:
    """Whether calling it may do more than run the `forward` of its class."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    has_own_call = type(module).__call__ is not nn.Module.__call__ and not isinstance(module, fx.GraphModule)
    return bool(hooks) or has_own_call or "forward" in vars(module)


class _Proxy(fx.Proxy):
    """Refuses what a graph would lose, and the questions that it would answer unlike a tensor."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this before it says no, however deep in a `forward` it is called."""
        caller = sys._getframe(1)
        is_library = caller.f_globals.get("__name__", "").startswith(("torch.", "chanwise."))
        if "isinstance" in caller.f_code.co_names and not is_library:
            raise TraceError(f"{caller.f_code.co_name} uses isinstance")
        return type(self)

    def __getattr__(self, name: str) -> Attribute:
        if not (name.startswith("_") or hasattr(Tensor, name)):  # or hasattr() would always say yes
            raise TraceError(f"it asks a value for its {name}, which no tensor has")
        return _Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("tracer", "node", "root", "attr", "_node"):
            raise TraceError(f"it sets a tensor's {name}")
        super().__setattr__(name, value)

    def _update(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        """The stock proxy records `a += b` as `a + b`, which the aliases of `a` would not see."""
        return self.tracer.create_proxy("call_function", function, (self, other), {})


class _Attribute(Attribute, _Proxy):
    pass


for _function in UPDATES:
    setattr(_Proxy, f"__{_function.__name__}__", functools.partialmethod(_Proxy._update, _function))


class _UnknownMode:
    """Stands for `self.training`, in whichever method reads it. A graph cannot hold it either."""

    def __bool__(self) -> bool:
        raise TraceError("it reads self.training")


# A pickled graph is traced again with this class when it is loaded, so its module and name must stay.
class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def __init__(self, keep_modes: bool = False, absent: int | None = None) -> None:
        """The argument at index `absent` is traced as None."""
        super().__init__()
        self._keep_modes = keep_modes
        self._absent = absent
        self._declined: set[nn.Module] = set()
        self._context = _context()

    def guarded(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """Traces a module's `forward` by `run`, and leaves the module as it was."""
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        if names := [name for name in _TYPE_TESTS if code is None or name in code.co_names]:
            raise TraceError(f"its forward uses {names[0]}")
        mode = module.training
        vars(module)["training"] = _UnknownMode() if self._keep_modes else mode
        holders = [one for part in module.modules() for one in (vars(part), *vars(part).values())]
        before = [(one, one.copy()) for one in holders if isinstance(one, dict | list)]
        try:
            result = run()
        finally:
            changed = [(one, old) for one, old in before if _identities(one) != _identities(old)]
            for one, old in changed:
                one.clear()
                (one.update if isinstance(one, dict) else one.extend)(old)
            vars(module)["training"] = mode
        if changed:
            raise TraceError("its forward changes its attributes")
        return result

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        is_special = isinstance(m, Layer | _ConvNd | _BatchNorm) or has_additions(m) or parametrize.is_parametrized(m)
        return is_special or m in self._declined or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        call = functools.partial(super().call_module, m, forward, args, kwargs)
        if self.is_leaf_module(m, ""):
            return call()
        count, depth = len(self.graph.nodes), len(self.module_stack)
        try:
            return self.guarded(m, call)
        except Exception:
            for node in reversed(list(self.graph.nodes)[count:]):
                if node.op != "get_attr":  # fx keeps these for the next use of the parameter
                    self.graph.erase_node(node)
            while len(self.module_stack) > depth:
                self.module_stack.popitem()
            self._declined.add(m)
            return call()

    def create_args_for_root(self, root_fn: Any, is_module: bool, concrete_args: Any = None) -> Any:
        function, arguments = super().create_args_for_root(root_fn, is_module, concrete_args)  # type: ignore[no-untyped-call]
        if self._absent is not None:
            arguments[1 + self._absent] = None
        return function, arguments

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor) and not isinstance(a, nn.Parameter):
            raise TraceError("it uses a tensor that a graph would hold as a constant")
        return super().create_arg(a)

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        if _context() != self._context:
            raise TraceError("it switches autocast or gradients, which a graph does not record")
        return super().create_node(*arguments, **options)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


def _context() -> tuple[int, bool]:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting(), torch.is_grad_enabled()


def _identities(holder: Any) -> list[int]:
    return list(map(id, holder.values() if isinstance(holder, dict) else holder))
