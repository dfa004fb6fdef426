"""Autocast copies each weight in a kernel launch of its own, and each gradient back. This copies many in one."""

import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensor

from chanwise.torch._accelerate.rules.block import faking_like
from chanwise.torch._accelerate.rules.examples import CONVOLUTIONS, calls
from chanwise.torch._ops.batch_norm import is_recorded
from chanwise.torch._ops.branches import depthwise_branches
from chanwise.torch._ops.depthwise_block import depthwise_block
from chanwise.torch._ops.depthwise_functional import depthwise_conv
from chanwise.torch._ops.operators import has_kernels
from chanwise.torch._rewrite.nodes import example_of, is_opaque

_FEWEST_WEIGHTS = 4
# The gradients of a group arrive together. So that they can still be reduced while the backward pass runs, a group is
# no larger than one of DistributedDataParallel's buckets.
_MOST_BYTES = 25 << 20
_LIKE_ANOTHER = ("to", "type_as", "expand_as", "view_as", "reshape_as")  # tensor, to which they pass no gradient
# By the id of a group's first weight, a copy that a backward pass has yet to use.
_in_use: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def batch_casts(graph: fx.Graph) -> None:
    """Only for the layers that all get a gradient, or all get none: otherwise an unused weight's hooks would run."""
    results = list(filter(_needs_gradient, graph.output_node().all_input_nodes))
    if len(results) != 1:
        return
    trained = set(results)
    for node in reversed(graph.nodes):
        if node in trained:
            sources = node.all_input_nodes[:1] if calls(node, *_LIKE_ANOTHER) else node.all_input_nodes
            trained.update(filter(_needs_gradient, sources))
    for group in list(_groups_of(graph, trained)):
        if len(group) >= _FEWEST_WEIGHTS:
            _cast_together(graph, group)


def _needs_gradient(node: fx.Node) -> bool:
    value = example_of(node)
    return any(
        isinstance(one, Tensor) and one.requires_grad for one in (value if isinstance(value, tuple) else [value])
    )


def _groups_of(graph: fx.Graph, trained: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """Of weights on one device, with no change of mode between their layers."""
    group: list[fx.Node] = []
    size = 0
    for node in graph.nodes:
        weights = _weights_of(node) if node in trained else []
        more, devices = (
            sum(example_of(one).nbytes for one in weights),
            {example_of(one).device for one in group[:1] + weights},
        )
        if size + more > _MOST_BYTES or len(devices) > 1 or is_opaque(node):
            yield group
            group, size = [], 0
        group, size = group + weights, size + more
    yield group


def _weights_of(node: fx.Node) -> list[Any]:
    """The weight and the bias of a layer, if autocast copies them for that layer alone."""
    if not (
        calls(node, "linear", *CONVOLUTIONS) or node.target in (depthwise_block, depthwise_branches, depthwise_conv)
    ):
        return []
    weights: list[Any] = list(filter(_is_own_weight, node.args[1 : 5 if node.target is depthwise_branches else 3]))
    return weights if weights and type(example_of(node.args[0])) is FakeTensor and _dtype_for(weights[0]) else []


def _dtype_for(weight: fx.Node) -> Any:
    (layer,) = weight.users
    return layer.meta["autocast"][example_of(weight).device.type]


def _is_own_weight(node: Any) -> bool:
    if type(weight := example_of(node)) is not FakeTensor or node.op != "placeholder" or len(node.users) > 1:
        return False
    is_static = all(isinstance(size, int) for size in weight.shape)
    return is_static and weight.dtype == torch.float32 and weight.requires_grad and has_kernels(weight)


def _cast_together(graph: fx.Graph, weights: Sequence[fx.Node]) -> None:
    layers = [next(iter(one.users)) for one in weights]
    dtype = _dtype_for(weights[0])
    with graph.inserting_before(layers[0]), faking_like(example_of(weights[0])), torch.enable_grad():
        copies = graph.call_function(cast_all, (dtype, *weights))
        copies.meta["example_value"] = tuple(example_of(one).to(dtype) for one in weights)
        for index, (weight, layer) in enumerate(zip(weights, layers, strict=True)):
            copy = graph.call_function(operator.getitem, (copies, index))
            copy.meta["example_value"] = example_of(copies)[index]
            layer.replace_input_with(weight, copy)


def cast_all(dtype: torch.dtype, *tensors: Tensor) -> Any:
    """Runs in the graph. Further calls before the backward pass, as of a recurrent cell, share autocast's copies."""
    if is_recorded() or id(tensors[0]) in _in_use:
        return tensors
    copies = _record(dtype, *tensors)
    _in_use[id(tensors[0])] = next((one for one in reversed(copies) if one.ndim > 1), copies[0]).untyped_storage()
    return copies


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return tuple(_copies(dtype, tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if torch.is_grad_enabled() or is_recorded() or not all(map(_is_plain, gradients)):
            return None, *(None if one is None else one.float() for one in gradients)
        return None, *_copies(torch.float32, gradients)


_record: Any = _CastAll.apply


def _is_plain(gradient: Any) -> bool:
    return type(gradient) is Tensor and not (torch._C._functorch.is_legacy_batchedtensor(gradient))


def _copies(dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(one, dtype=dtype) for one in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies
