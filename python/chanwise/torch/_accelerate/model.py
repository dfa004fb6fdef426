"""`accelerate`: steps into the call of each module, and runs a rewritten graph in place of its `forward`.

A module's `forward` is either one graph or the user's own Python. In the second case its children get their turn, so
hooks, side effects, checkpoints and control flow on data all run as they were written.
"""

import collections
import copy
import sys
import types
import weakref
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from chanwise.torch._accelerate import raft, surroundings
from chanwise.torch._accelerate.graphs import Graph, Graphs, Refusal, no_new_graphs
from chanwise.torch._accelerate.surroundings import modules_of
from chanwise.torch._rewrite.stand_ins import Folded
from chanwise.torch.quantization._int8 import Int8Conv
from chanwise.torch.quantization._qat import QatConv

_Model = TypeVar("_Model", bound=nn.Module)

_CALL, _FORWARD = "_compiled_call_impl", "_accelerated_forward"  # our attributes of a module
_IGNORED = "__jit_ignored_attributes__"  # TorchScript would trip over them
# They have nothing to fuse, each would be traced by itself, and in a trace they hand on no int8.
_QUANTIZED = QatConv, Int8Conv
_frames: Any = torch._C._dynamo.eval_frame


def accelerate(model: _Model, enabled: bool = True) -> _Model:
    """Runs the model's norms, activations, gates and depthwise convolutions on chanwise, fused where they meet.

    It changes the model in place and returns it, with the same class, parameters, state dict and hooks. The first call
    in each mode takes some seconds. A deep copy is accelerated too, and a pickle holds the original model.

    Args:
        model: Any module, in training or evaluation mode.
        enabled: False undoes it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, but is {enabled!r}")
    if enabled:
        _attach_within(model)
    else:
        for module in modules_of(model):
            _detach(module)
    return model


def accelerate_every_model() -> None:
    """From now on, a module is accelerated when it is first called."""
    setattr(nn.Module, _CALL, _first_call)
    _hide_from_dynamo(_first_call)


def _first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() or _frames.get_eval_frame_callback() is not None:
        return module._call_impl(*args, **kwargs)
    # A forward may build modules on every call, such as an activation or a slice of a Sequential.
    if any(_CALL not in vars(one) and one._parameters for one in modules_of(module)):
        _attach_within(module)
    for one in modules_of(module):
        if _CALL not in vars(one):
            _set_call(one, None)
    return module._wrapped_call_impl(*args, **kwargs)


def forward_of(module: nn.Module) -> "_Forward | None":
    call = vars(module).get(_CALL)
    return call.forward if isinstance(call, _Call) and call.forward.module() is module else None


def _attach_within(module: nn.Module) -> None:
    if surroundings.is_compiled(module, _Call):
        return
    if isinstance(module, _QUANTIZED):
        accelerate(module, False)  # its norm may come from an accelerated model
        return
    if forward_of(module) is None and _may_gain(module):
        _Call(module, Graphs()).attach(module)
    if raft.is_block(module):
        raft.serve(_is_attached)
    for child in module.children():
        _attach_within(child)


def _is_attached(module: nn.Module) -> bool:
    return isinstance(vars(module).get(_CALL), _Call)


def _may_gain(module: nn.Module) -> bool:
    if isinstance(module, Folded) or getattr(module._call_impl, "__func__", None) is not nn.Module._call_impl:
        return False
    return bool(module._modules) or _is_fusable_layer(module) or not type(module).__module__.startswith("torch.nn.")


def _is_fusable_layer(module: nn.Module) -> bool:
    return module.groups > 1 if isinstance(module, _ConvNd) else isinstance(module, _BatchNorm | nn.LayerNorm | nn.GLU)


def _set_call(module: nn.Module, call: "_Call | None") -> None:
    ignored = list(dict.fromkeys([*getattr(module, _IGNORED, ()), _CALL, _FORWARD, _IGNORED]))
    vars(module).update({_IGNORED: ignored, _CALL: call})


def _detach(module: nn.Module) -> None:
    vars(module).pop(_FORWARD, None)
    if _is_attached(module):
        vars(module)[_CALL] = None
        if getattr(type(module), _CALL) is None:
            del vars(module)[_CALL]
            if vars(module)[_IGNORED] == [*getattr(type(module), _IGNORED, ()), _CALL, _FORWARD, _IGNORED]:
                del vars(module)[_IGNORED]


class _Forward:
    """Stands in for a module's `forward`, between its hooks."""

    def __init__(self, module: nn.Module, graphs: Graphs) -> None:
        self.module: Any = weakref.ref(module)  # or `del model` would free no memory until the next collection
        self.graphs = graphs
        self.latest: Graph | Refusal | None = None
        self._hooks: Any = None  # some that were in the way, and may still be

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        scope = {"module": module, "args": args, "kwargs": kwargs}
        own_code = surroundings.own_code_in_checkpoint()
        if self in own_code or surroundings.is_unusual():
            own_code.add(self)
            return module.forward(*args, **kwargs)

        found = self.latest = _HOOKED if self._hooks else self.graphs.find(scope) or self._learn(scope)
        if isinstance(found, Graph):
            return found.run(module, args, kwargs)
        own_code.add(self)
        if found.holds_for_children:
            with no_new_graphs():
                return module.forward(*args, **kwargs)
        try:
            return module.forward(*args, **kwargs)
        except Exception:
            self.graphs.reconsider(found)
            raise

    def _learn(self, scope: dict[str, Any]) -> Graph | Refusal:
        module = scope["module"]
        inner = modules_of(module)[1:]
        self._hooks = surroundings.hooks_of(inner)
        if self._hooks:
            found: Graph | Refusal = _HOOKED
        elif any(surroundings.is_compiled(one, _Call) for one in inner):
            found = self.graphs.refuse(scope, Refusal("a part of it is already compiled"))
        elif any(isinstance(one, _QUANTIZED) for one in inner):
            found = self.graphs.refuse(scope, Refusal("it has quantised layers, which do their own fusing"))
        elif any(map(raft.is_block, inner)):
            found = self.graphs.refuse(scope, Refusal("it has RAFT's correlation block, which runs on our lookup"))
        else:
            found = self.graphs.capture(scope)

        if isinstance(found, Refusal) and found.nothing_to_fuse and not any(map(_is_fusable_layer, inner)):
            for one in inner:  # so that they cost nothing
                if (forward := forward_of(one)) and forward.latest is None:
                    _detach(one)
        elif isinstance(found, Refusal) and not found.holds_for_children:
            _attach_within(module)
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = self.module()
        call = copy.deepcopy(vars(module).get(_CALL), memo) if module is not None and forward_of(module) else None
        return call and call.forward

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, ()  # loads wherever a module does, also with weights_only


class _Call:
    """Where `Module.compile` would put its function."""

    def __init__(self, module: nn.Module, graphs: Graphs) -> None:
        self.forward = _Forward(module, graphs)

    def attach(self, module: nn.Module) -> None:
        vars(module)[_FORWARD] = self.forward
        _set_call(module, self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.forward.module()
        if torch.compiler.is_dynamo_compiling():
            return module._call_impl(*args, **kwargs)
        # Shallow copies, such as DataParallel's replicas, share this object. Only the caller knows which one is meant.
        called = sys._getframe(1).f_locals.get("self", module)
        if called is not module or _frames.get_eval_frame_callback() is not None:
            return called._call_impl(*args, **kwargs)
        return _call_impl(module, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Call | None":
        if (twin := memo.get(id(self.forward.module()))) is None:
            return None
        call = _Call(twin, self.forward.graphs.for_copy())
        call.attach(twin)
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _with_our_forward(function: Any) -> Any:
    names = tuple(_FORWARD if name == "forward" else name for name in function.__code__.co_names)
    return types.FunctionType(function.__code__.replace(co_names=names), function.__globals__)


def _hide_from_dynamo(function: Any) -> None:
    """Under the user's `torch.compile` it gets no frame of its own, whose recompile limit all models would share."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)


_HOOKED = Refusal("a layer in it has hooks")
_call_impl = _with_our_forward(nn.Module._call_impl)  # so that PyTorch's own code runs the module's hooks
_hide_from_dynamo(_Call.__call__)
