"""What chanwise would gain on a model: on its whole step, and on its depthwise layers."""

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from chanwise import _core
from chanwise._arrays.libraries import PYTORCH
from chanwise.torch._override import switched

if TYPE_CHECKING:
    from chanwise._bench.step import Step


class Timing(NamedTuple):
    layer: str  # the name of the first module with this problem
    layers: int  # how many have it
    problem: str
    algorithm: str
    time_us: float
    floor_us: float
    torch_us: float | None


class Timings(list[Timing]):
    steps: "dict[str, Step]"  # by "PyTorch", "enable()" and "accelerate()"


def profile(model: torch.nn.Module, example: Any) -> Timings:
    """Prints the times of the model's depthwise layers and of its whole step, without and with chanwise.

    It works under the caller's autocast, includes the gradients if the model is in training mode, and leaves the model
    as it was. Each layer is checked and timed alone, on random data. The step is timed on a copy of the model.

    Args:
        model: A module that is not traced or scripted, on the CPU or a GPU.
        example: Its input, or a tuple of its arguments.

    Returns:
        The rows of the layers' table. Their attribute `steps` has the step's `time_us` and `peak_bytes`.
    """
    from chanwise._bench.step import print_steps, time_steps

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    if isinstance(model, torch.nn.DataParallel):
        model = model.module
    arguments = example if isinstance(example, tuple) else (example,)
    tensors = [*model.parameters(), *(one for one in arguments if isinstance(one, torch.Tensor))]
    gpus = sorted({tensor.get_device() for tensor in tensors if tensor.is_cuda})

    with switched(False), torch.random.fork_rng(gpus):  # or PyTorch's time would be ours
        timings = Timings(_time_layers(model, arguments, gpus))
        timings.steps = time_steps(model, arguments, gpus)
    print_steps(timings.steps, model.training)
    return timings


def _time_layers(model: torch.nn.Module, arguments: tuple[Any, ...], gpus: list[int]) -> list[Timing]:
    # These are slow to import, and most programs never need them.
    from chanwise._bench import report
    from chanwise._bench.layers import layers_of
    from chanwise._bench.machines import machine_for
    from chanwise._bench.measure import Bench

    if not (cases := layers_of(model, arguments, model.training)):
        print("This model runs no depthwise convolution on that example.")
        return []
    with torch.autocast("cuda" if gpus else "cpu", enabled=False):
        bench = Bench(machine_for(gpus[0] if gpus else None), PYTORCH.allows_split())
        rows = [(case, bench.measure_all(case)) for case in cases]

    print(report.heading(bench))
    report.print_table(rows, with_peer=True)
    timings = []
    for case, results in rows:
        for result in results:
            line, times = _core.problem_line(result.problem), result.times
            if times is None:
                raise RuntimeError(f"wrong result from {result.algorithm}: {line}")
            timings.append(Timing(case.name, case.count or 1, line, result.algorithm, *dataclasses.astuple(times)))
    return timings
