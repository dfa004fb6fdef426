"""Rewrites a model through torch.fx, and recognises the layers in its graphs."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from chanwise._activations import Activation
from chanwise.torch._fx_tracer import UPDATES, has_additions, trace
from chanwise.torch._layer import Layer
from chanwise.torch.nn import _DepthwiseConv

CONVS = (_ConvNd, _DepthwiseConv)

# By name, since timm may be absent and the drop-in layer imports this package.
_CONV_FORWARDS = (
    *(f"torch.nn.modules.conv.Conv{rank}d" for rank in (1, 2, 3)),
    "chanwise.torch.nn._DepthwiseConv",
    "chanwise.compat.depthwise_conv2d_implicit_gemm.DepthWiseConv2dImplicitGEMM",
)
_NORM_FORWARDS = ("torch.nn.modules.batchnorm._BatchNorm", "torch.nn.modules.batchnorm.SyncBatchNorm")
_NORMS_WITH_ACTIVATION = {
    "timm.layers.norm_act.BatchNormAct2d": nn.BatchNorm2d,
    "timm.layers.norm_act.SyncBatchNormAct": nn.SyncBatchNorm,
}
_SPELLINGS: dict[Activation, tuple[Any, ...]] = {
    "relu": (nn.ReLU, F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    "sigmoid": (nn.Sigmoid, torch.sigmoid, torch.sigmoid_, torch.special.expit, "sigmoid", "sigmoid_"),
    "hswish": (nn.Hardswish, F.hardswish),
    "silu": (nn.SiLU, F.silu),
}
_ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy, without a data-parallel wrapper."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be a torch.nn.Module that is not scripted, but is a {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    # Neither a process group nor a weight that a hook has computed lets itself be copied.
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == "process_group":
                memo[id(value)] = value
            elif isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def rewrite(
    model: nn.Module, change: Callable[[fx.GraphModule, str], bool], *, keep_modes: bool
) -> tuple[nn.Module, dict[str, str]]:
    """Has `change` edit the graph of each largest part of `model` that traces. It consumes `model`.

    `change` also gets the part's name, ending in a dot unless it is empty, and tells whether it changed anything. It
    must put new layers in with `install`, and alter none that is there. With `keep_modes`, code that reads
    `self.training` stays out of the graphs, so that `train()` and `eval()` still work.

    A model that traces whole becomes its graph. A smaller part keeps its class and its layers, which the code around it
    may reach for, and gets the graph as its `forward`.

    Returns the new model and, by name, why each module with convolutions in it did not trace.
    """
    failures: dict[str, str] = {}
    seen: set[nn.Module] = set()

    def visit(module: nn.Module, name: str) -> nn.Module:
        is_closed = isinstance(module, (*CONVS, Layer, nn.DataParallel, torch.jit.ScriptModule))
        if module in seen or is_closed or not any(isinstance(one, CONVS) for one in module.modules()):
            return module
        seen.add(module)
        prefix = f"{name}." if name else ""
        graph = vars(module).get("forward")
        is_rewritten = isinstance(graph, fx.GraphModule)
        if not isinstance(graph, fx.GraphModule):
            try:
                graph = trace(module, keep_modes)
            except Exception as error:
                if type(module).forward is not nn.Module.forward:
                    failures[name] = str(error).partition("\n")[0] or type(error).__name__
                for child_name, child in module.named_children():
                    visit(child, prefix + child_name)
                return module

        calls = [node for node in graph.graph.nodes if node.op == "call_module"]
        for node in calls:
            visit(module_of(node), f"{prefix}{node.target}")
            _split_activation(node)
        convs = {node: module_of(node) for node in calls if is_plain_conv(module_of(node))}
        stays = module is not model or has_additions(module)
        if stays and not is_rewritten:
            for node, conv in convs.items():
                install(node, childless(conv))
        if not change(graph, prefix):
            return module
        graph.delete_all_unused_submodules()
        graph.recompile()
        if not stays:
            return graph
        if not is_rewritten:
            # The graph must be some module's child for to() and state_dict() to find it. A container would run it.
            host = next(iter(convs.values()), module)
            host.add_module(_free_name(host, "rewritten"), graph)
            vars(module)["forward"] = graph
        return module

    if isinstance(model, CONVS):
        model = nn.Sequential(model).train(model.training)
    return visit(model, ""), failures


def install(node: fx.Node, layer: nn.Module) -> None:
    """Makes a node that calls a module call `layer` instead, under the same name if nothing else needs that."""
    graph, path = _owner(node), f"{node.target}."
    others = (f"{one.target}." for one in node.graph.nodes if one is not node and one.op in ("call_module", "get_attr"))
    if any(path.startswith(other) or other.startswith(path) for other in others):
        node.target = _free_name(graph, node.name)
    graph.add_submodule(str(node.target), layer)


def insert_after(node: fx.Node, layer: nn.Module, name: str) -> fx.Node:
    """Passes a node's value through `layer` on the way to all its users."""
    graph = _owner(node)
    graph.add_submodule(name := _free_name(graph, name), layer)
    with node.graph.inserting_after(node):
        call = node.graph.call_module(name)
    node.replace_all_uses_with(call)
    call.args = (node,)
    return call


def module_of(node: Any) -> Any:
    """The module that a node calls, or None."""
    is_call = isinstance(node, fx.Node) and node.op == "call_module"
    return _owner(node).get_submodule(node.target) if is_call else None


def sole_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def input_of(node: fx.Node) -> fx.Node | None:
    """The only value that a node reads, if it is the first argument."""
    inputs = [one for one in (*node.args, *node.kwargs.values()) if isinstance(one, fx.Node)]
    return inputs[0] if node.args and inputs == [node.args[0]] else None


def is_plain_conv(module: Any) -> bool:
    return isinstance(module, CONVS) and not why_not_plain(module)


def is_plain_norm(module: Any) -> bool:
    return isinstance(module, _BatchNorm) and not why_not_plain(module)


def is_stock(layer: nn.Module) -> bool:
    """Whether a call runs only PyTorch's code for a single layer."""
    return type(layer).__module__.startswith("torch.nn.modules.") and not (has_additions(layer) or layer._modules)


def why_not_plain(layer: Any) -> str:
    """Why the attributes of a convolution or a batch norm may not tell what it computes. Empty if they do."""
    if has_additions(layer):
        return "has hooks or a replaced forward"
    if parametrize.is_parametrized(layer):
        return "is parametrised"
    if isinstance(layer, _ConvNd) and layer.transposed:
        return "is transposed"
    convolve = getattr(layer, "_conv_forward", nn.Conv2d._conv_forward)
    if _class_of(layer.forward) not in _CONV_FORWARDS + _NORM_FORWARDS or _class_of(convolve) not in _CONV_FORWARDS:
        return "has a forward of its own"
    if isinstance(layer, _BatchNorm):
        return "has no running statistics" if layer.running_mean is None or layer.running_var is None else ""
    is_ordinary = type(layer.weight) is nn.Parameter and layer.weight.is_floating_point()
    return "" if is_ordinary else "has a weight that is no floating-point parameter"


def activation_of(node: fx.Node) -> Activation | None:
    """Which of the epilogue's activations a node is, however it is spelt."""
    if input_of(node) is None or ((module := module_of(node)) is not None and has_additions(module)):
        return None
    spelling = node.target if module is None else type(module)
    return next((name for name, spellings in _SPELLINGS.items() if spelling in spellings), None)


def is_addition(node: fx.Node) -> bool:
    return (
        node.op in ("call_function", "call_method")
        and node.target in _ADDITIONS
        and not node.kwargs
        and len(node.args) == 2
    )


def is_in_place(node: fx.Node) -> bool:
    """Whether one of PyTorch's layers or functions writes to its first argument."""
    if (module := module_of(node)) is not None:
        return bool(getattr(module, "inplace", False))
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]  # an overload is mul_.Tensor
    return node.target in UPDATES or name.endswith("_") or bool(node.kwargs.get("inplace"))


def _split_activation(node: fx.Node) -> None:
    """Turns one of timm's norms into the three layers that it runs."""
    both = module_of(node)
    if not has_additions(both) and (kind := _NORMS_WITH_ACTIVATION.get(_class_of(both.forward))):
        norm = childless(both)
        norm.__class__ = kind
        install(node, norm)
        for name in ("act", "drop"):
            if hasattr(both, name):
                insert_after(node, getattr(both, name), f"{node.name}_{name}")


def childless(layer: nn.Module) -> nn.Module:
    """A layer with the same parameters and buffers."""
    twin = copy.copy(layer)
    vars(twin).update({name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)})
    twin._modules.clear()
    return twin


def _class_of(method: Any) -> str:
    """The full name of the class that defines it."""
    return f"{method.__module__}.{getattr(method, '__qualname__', '').rpartition('.')[0]}"


def _free_name(module: nn.Module, name: str) -> str:
    while hasattr(module, name):
        name += "_"
    return name


def _owner(node: fx.Node) -> Any:
    return node.graph.owning_module
