"""Proves, from the graph of its `forward`, that a class of the user's is a convolution or a batch norm."""

import copy
import operator
from typing import Any

import torch
from torch import fx, nn

from chanwise.torch._rewrite.nodes import inputs_of, one_of, sole_user

METADATA = ("device", "dim", "dtype", "element_size", "is_cuda", "is_floating_point", "ndim", "numel", "shape", "size")

_KINDS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NORMS = {2: nn.BatchNorm2d, 1: nn.BatchNorm1d, 3: nn.BatchNorm3d}
_AFFINE = (operator.add, operator.sub, operator.mul, operator.truediv)
_ARITHMETIC = (
    *(*_AFFINE, operator.neg, operator.pow, operator.getitem, getattr, torch.sqrt, torch.rsqrt),
    *("expand", "reciprocal", "reshape", "rsqrt", "sqrt", "unsqueeze", "view"),
)


def ends_in_convolution(layer: nn.Module, graph: fx.Graph) -> bool:
    """Whether every result is a convolution with the layer's weight and bias, which are used for nothing else."""
    results, pending = set(), list(graph.output_node().args)
    while pending:
        if not isinstance(node := pending.pop(), fx.Node) or sole_user(node) is None:
            return False
        if "is_merge" in node.meta:
            pending += node.args
        elif _operands(node, layer) == ["weight", "bias"]:
            results.add(node)
        else:
            return False
    others = [node for node in graph.nodes if node not in results and not is_metadata(node)]
    return (
        not any(_tensor_name(one) for node in others for one in inputs_of(node))
        and not any(one is layer and node.target is not getattr for node in others for one in node.args)
        and all(sum(bool(_tensor_name(one)) for one in inputs_of(node)) in (0, 2) for node in results)
    )


def as_batch_norm(layer: Any, graph: fx.Graph) -> nn.Module | None:
    """A float64 norm that equals the layer, if that only scales and shifts each channel by what it holds itself."""
    (x, *others), result = graph.find_nodes(op="placeholder"), graph.output_node().args[0]
    chain = [x]
    while (user := sole_user(chain[-1])) is not None and user.target in _AFFINE:
        if user.target is operator.truediv and user.args[0] is not chain[-1]:
            return None
        chain.append(user)
    rest = [node for node in graph.nodes if node not in chain and node.op != "output"]
    is_arithmetic = all(node.target in _ARITHMETIC or (node.target is one_of and not node.args) for node in rest)
    if others or chain[-1] is not result or not is_arithmetic:
        return None

    probe, channels = copy.deepcopy(layer).double(), len(layer.running_mean)
    for rank, kind in _NORMS.items():
        zeros = probe.running_mean.new_zeros(1, channels, *[1] * rank)
        try:
            shift, both = probe(zeros), probe(zeros + 1)
        except RuntimeError:  # it is for another rank
            continue
        if shift.shape == zeros.shape:
            norm = kind(channels, eps=0, device=zeros.device, dtype=zeros.dtype)
            norm.weight, norm.bias = (nn.Parameter(one.flatten()) for one in (both - shift, shift))
            return norm.eval()
    return None


def is_metadata(node: fx.Node) -> bool:
    """Whether it asks a tensor something other than its values."""
    name = node.args[1] if node.target is getattr else node.target
    return node.op != "call_module" and isinstance(name, str) and name in METADATA


def _operands(node: fx.Node, layer: nn.Module) -> list[str]:
    """The names of the layer's tensors that a convolution takes as its weight and bias."""
    if any(node.target is kind.forward for kind in _KINDS) and layer in node.args[:1]:
        return ["weight", "bias"] if any(type(layer)._conv_forward is kind._conv_forward for kind in _KINDS) else []  # type: ignore[attr-defined]
    is_method = any(node.target is kind._conv_forward for kind in _KINDS)
    if not (is_method or node.target in (torch.conv1d, torch.conv2d, torch.conv3d)):
        return []
    given = dict(zip(("input", "weight", "bias"), node.args[is_method:], strict=False)) | node.kwargs
    return [_tensor_name(given.get(name)) for name in ("weight", "bias")]


def _tensor_name(value: Any) -> str:
    is_read = isinstance(value, fx.Node) and value.target is getattr and isinstance(value.args[0], nn.Module)
    return value.args[1] if is_read and value.args[1] in ("weight", "bias") else ""
