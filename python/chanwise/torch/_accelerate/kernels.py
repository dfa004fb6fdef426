"""Compiles the GPU kernels of a rewritten graph before it first runs, those of its backward pass too."""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from chanwise import _core
from chanwise._arrays.libraries import PYTORCH
from chanwise._terminal import with_progress
from chanwise.torch._ops.recipe import problems_of


def compile_kernels(graph: fx.GraphModule) -> None:
    nodes = [node for node in graph.graph.nodes if is_ours(node) and _gpu_of(node) is not None]
    if not nodes or (gpu := _gpu_of(nodes[0])) is None:
        return
    problems, allow_split = problems_in(nodes), PYTORCH.allows_split()
    with contextlib.suppress(RuntimeError, ValueError):  # the call itself will say what is wrong
        for problem in problems:
            _core.compile_ahead(problem, gpu, allow_split)
        for problem in with_progress(problems, "chanwise: compiling kernels"):
            _core.Plan(problem, gpu, "", allow_split)


def problems_in(nodes: list[fx.Node]) -> list[_core.Problem]:
    """Runs each distinct call on fake tensors. A gradient is taken to lie like its result."""
    recorder, seen = _Recorder(_gpu_of(nodes[0])), set()
    with FakeTensorMode(shape_env=ShapeEnv()), torch.autograd.set_multithreading_enabled(False):
        for node in nodes:
            arguments = tree_map(_like, fx.node.map_arg((node.args, dict(node.kwargs)), _example_of))
            if (key := (node.target, repr(tree_map(_signature, arguments)))) not in seen:
                seen.add(key)
                with recorder:
                    _both_passes(node.target, *arguments)
    return list(recorder.problems.values())


def _both_passes(function: Any, args: Any, kwargs: Any) -> None:
    def differentiable(values: Any) -> list[Tensor]:
        return [value for value in tree_leaves(values) if isinstance(value, Tensor) and value.requires_grad]

    if results := differentiable(function(*args, **kwargs)):
        gradients = [torch.empty_like(result) for result in results]
        torch.autograd.grad(results, differentiable((args, kwargs)), gradients, allow_unused=True)


class _Recorder(TorchDispatchMode):
    def __init__(self, gpu: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.gpu = gpu
        self.problems: dict[str, _core.Problem] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "chanwise":
            with torch.utils._python_dispatch._disable_current_modes():
                problems = problems_of(func, args, self.gpu)
            self.problems |= {_core.problem_line(problem): problem for problem in problems}
        return func(*args, **kwargs or {})


def is_ours(node: fx.Node) -> bool:
    return node.op == "call_function" and "chanwise" in str(getattr(node.target, "__module__", ""))


def _gpu_of(node: fx.Node) -> int | None:
    tensors = [value for value in tree_leaves(_example_of(node)) if isinstance(value, Tensor)]
    return tensors[0].device.index if tensors and tensors[0].is_cuda else None


def _example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _like(value: Any) -> Any:
    """A new fake tensor, or a number, with this call's sizes in place of symbols."""
    if isinstance(value, torch.SymInt):
        return value.node.hint
    if not isinstance(value, Tensor):
        return value
    shape, strides, offset = tree_map(_like, (list(value.shape), list(value.stride()), value.storage_offset()))
    extent = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    tensor = torch.empty(extent, dtype=value.dtype, device=value.device).as_strided(shape, strides, offset)
    return tensor.detach().requires_grad_(value.requires_grad)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.requires_grad
    return value
