"""What a layer is known to compute."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize

from chanwise.torch.nn._depthwise import _DepthwiseConv
from chanwise.torch.nn._layer import has_additions

CONVS = (_ConvNd, _DepthwiseConv)
OWN_FORWARD = "has a forward of its own"

# By name, since timm may be absent and the drop-in layer imports this package.
_DROP_IN = "chanwise.compat.depthwise_conv2d_implicit_gemm.DepthWiseConv2dImplicitGEMM"
_CONV_FORWARDS = (
    *(f"torch.nn.modules.conv.Conv{rank}d" for rank in (1, 2, 3)),
    "chanwise.torch.nn._depthwise._DepthwiseConv",
    _DROP_IN,
)
_TRANSPOSED_FORWARDS = tuple(f"torch.nn.modules.conv.ConvTranspose{rank}d" for rank in (1, 2, 3))
_NORM_FORWARDS = ("torch.nn.modules.batchnorm._BatchNorm", "torch.nn.modules.batchnorm.SyncBatchNorm")
_NORMS_WITH_TAIL: dict[str, type[nn.Module] | None] = {
    "timm.layers.norm_act.BatchNormAct2d": nn.BatchNorm2d,
    "timm.layers.norm_act.SyncBatchNormAct": nn.SyncBatchNorm,
    "timm.layers.norm_act.FrozenBatchNormAct2d": None,
}


def is_norm(module: Any) -> bool:
    """Whether it looks like a batch norm, as the frozen ones of many libraries do."""
    buffers = module._buffers if isinstance(module, nn.Module) else {}
    is_stock_kind = type(module).__module__.startswith("torch.nn.")
    return isinstance(module, _BatchNorm) or ("running_mean" in buffers and not is_stock_kind)


def is_plain_conv(module: Any) -> bool:
    return isinstance(module, CONVS) and not why_not_plain(module)


def is_plain_norm(module: Any) -> bool:
    return isinstance(module, _BatchNorm) and not why_not_plain(module)


def is_stock(layer: nn.Module) -> bool:
    """Whether a call runs only PyTorch's code for a single layer."""
    return type(layer).__module__.startswith("torch.nn.modules.") and not (has_additions(layer) or layer._modules)


def is_quantised(layer: Any) -> bool:
    """Such a layer leaves its input as it was, and gives a new tensor."""
    return type(layer).__module__ == "chanwise.torch.quantization" and not has_additions(layer)


def is_int8(layer: Any) -> bool:
    return is_quantised(layer) and type(layer).__name__ == "Int8Conv"


def is_depthwise(conv: Any) -> bool:
    return isinstance(conv, _DepthwiseConv) or bool(conv.groups == conv.in_channels > 1)


def weights_of(layer: Any) -> tuple[Any, Any]:
    """Its weight and its bias, which as attributes would each take a failed search and an exception to find."""
    own = layer._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (layer.weight, layer.bias)


def ignores_autocast(conv: nn.Module) -> bool:
    return _class_of(conv.forward) == _DROP_IN


def pads_by_size(conv: nn.Module) -> bool:
    """Whether it is a plain convolution with TensorFlow's padding "same"."""
    return _class_of(conv.forward) == "timm.layers.conv2d_same.Conv2dSame"


def why_not_plain(layer: Any, *, may_be_transposed: bool = False) -> str:
    """Why the attributes of a convolution or a norm may not tell what it computes. Empty if they do."""
    if has_additions(layer):
        return "has hooks or a replaced forward"
    if parametrize.is_parametrized(layer):
        return "is parametrised"
    if not isinstance(layer, CONVS):
        if layer.running_mean is None or getattr(layer, "running_var", None) is None:
            return "has no running statistics"
    elif getattr(layer, "transposed", False) and not may_be_transposed:
        return "is transposed"
    elif type(layer.weight) not in (nn.Parameter, FakeTensor) or not layer.weight.is_floating_point():
        return "has a weight that is no floating-point parameter"
    if any(isinstance(one, nn.UninitializedBuffer) for one in layer._buffers.values()):
        return "is lazy, and has not run yet"
    if getattr(layer, "transposed", False):
        return "" if _class_of(layer.forward) in _TRANSPOSED_FORWARDS else OWN_FORWARD
    convolve = getattr(layer, "_conv_forward", nn.Conv2d._conv_forward)
    is_known = _class_of(layer.forward) in _CONV_FORWARDS + _NORM_FORWARDS and _class_of(convolve) in _CONV_FORWARDS
    return "" if is_known else OWN_FORWARD


def why_not_foldable(layer: nn.Module) -> str:
    has_activation = isinstance(layer, _DepthwiseConv) and layer.activation != "identity"
    return why_not_plain(layer) or ("has an activation already" if has_activation else "")


def tail_of(norm: Any) -> dict[str, nn.Module]:
    """The children that one of timm's norms runs on its result, in order."""
    names = ("drop", "act") if _class_of(type(norm).forward) in _NORMS_WITH_TAIL else ()
    return {name: norm._modules[name] for name in names if name in norm._modules}


def without_tail(norm: Any) -> Any:
    """The norm alone, with the same parameters and buffers."""
    if (name := _class_of(norm.forward)) not in _NORMS_WITH_TAIL:
        return norm
    twin = twin_of(norm)
    if kind := _NORMS_WITH_TAIL[name]:
        twin._modules.clear()
        twin.__class__ = kind
    else:
        twin._modules.update(dict.fromkeys(twin._modules, nn.Identity()))
    return twin


def twin_of(layer: nn.Module) -> Any:
    """A layer with the same parameters, buffers and children, which can be given others."""
    twin = copy.copy(layer)
    vars(twin).update({name: value.copy() for name, value in vars(layer).items() if isinstance(value, dict)})
    return twin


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


def swap(model: nn.Module, new: dict[nn.Module, nn.Module]) -> nn.Module:
    """Puts each new layer wherever the old one is held."""
    for parent in list(model.modules()):
        for holder in (parent._modules, vars(parent)):
            holder.update({name: new[one] for name, one in holder.items() if isinstance(one, nn.Module) and one in new})
    return new.get(model, model)


def _class_of(method: Any) -> str:
    """The full name of the class that defines it."""
    return f"{getattr(method, '__module__', '')}.{getattr(method, '__qualname__', '').rpartition('.')[0]}"
