"""Times a PyTorch model's whole step, without and with chanwise."""

import contextlib
import copy
import statistics
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from rich import box
from rich.table import Column, Table
from torch.utils._pytree import tree_leaves, tree_map_only

from chanwise._terminal import print_wide
from chanwise.torch._accelerate.model import accelerate
from chanwise.torch._override import switched

_WARM_UPS, _RUNS = 2, 5
_WAYS = {"PyTorch": (False, False), "enable()": (True, False), "accelerate()": (True, True)}


class Step(NamedTuple):
    time_us: float  # on the wall, so with the CPU overhead
    peak_bytes: int | None  # on a GPU, beyond the model and its input


def time_steps(model: torch.nn.Module, arguments: tuple[Any, ...], gpus: list[int]) -> dict[str, Step]:
    """Empty if the model cannot be copied."""
    with torch.inference_mode(False), torch.set_grad_enabled(model.training), _spared(model):
        try:
            twin = copy.deepcopy(model)
        except Exception:  # each object refuses in its own way
            return {}
        steps = {}
        for way, (is_enabled, is_accelerated) in _WAYS.items():
            with switched(is_enabled):
                runs = [_step(accelerate(twin, is_accelerated), arguments, gpus) for _ in range(_WARM_UPS + _RUNS)]
            steps[way] = runs[-1]._replace(time_us=statistics.median(run.time_us for run in runs[_WARM_UPS:]))
        return steps


@contextlib.contextmanager
def _spared(model: torch.nn.Module) -> Iterator[None]:
    """Gives it other buffers and gradients for a while, as a lambda that reads `self` leads from a copy back to it."""
    spares: dict[int, torch.Tensor] = {id(one): one.detach().clone() for one in model.buffers()}
    gradients = [(one, one.grad) for one in model.parameters()]
    holders = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    try:
        for holder, own in holders:
            holder.update({name: spares[id(one)] for name, one in own.items() if one is not None})
        for parameter, _ in gradients:
            parameter.grad = None
        yield
    finally:
        for holder, own in holders:
            holder.update(own)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def _step(model: torch.nn.Module, arguments: tuple[Any, ...], gpus: list[int]) -> Step:
    arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
    model.zero_grad()
    torch.clear_autocast_cache()
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
        torch.cuda.reset_peak_memory_stats(gpu)
    held, start = sum(map(torch.cuda.memory_allocated, gpus)), time.perf_counter()

    if results := [one for one in tree_leaves(model(*arguments)) if torch.is_tensor(one) and one.requires_grad]:
        with torch.autocast("cuda" if gpus else "cpu", enabled=False):
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])

    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    time_us = (time.perf_counter() - start) * 1e6
    return Step(time_us, sum(map(torch.cuda.max_memory_allocated, gpus)) - held if gpus else None)


def print_steps(steps: dict[str, Step], training: bool) -> None:
    if not steps:
        print("The whole step is not timed, as the model cannot be copied.")
        return
    stock = steps["PyTorch"]
    titles = ["ms", "speed-up", *([] if stock.peak_bytes is None else ["peak MiB"])]
    heading = "whole step, forward and backward" if training else "whole step, forward"
    table = Table(heading, *(Column(title, justify="right") for title in titles), box=box.HORIZONTALS)
    for way, (time_us, peak_bytes) in steps.items():
        memory = [] if peak_bytes is None else [f"{peak_bytes / 2**20:,.0f}"]
        table.add_row(way, f"{time_us / 1e3:.2f}", f"{stock.time_us / time_us:.2f}x", *memory)
    print_wide(table)
