"""`accelerate` knows a model's kernels before it runs."""

import chanwise.torch as cw
import torch
from accelerated import block, images
from chanwise import _core
from chanwise.torch._accelerate import dynamo, kernels
from support import needs_cuda, run_python
from torch import nn


def train(device, *batches):
    """Its sizes are those of no other test."""
    layers = nn.Conv2d(8, 8, 1), block(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
    model = cw.accelerate(nn.Sequential(*layers, nn.Conv2d(8, 8, 9, groups=8)))
    model.to(device, memory_format=torch.channels_last)
    for batch in batches:
        with torch.autocast(device, torch.bfloat16):
            y = model(images(device, batch, 37).to(memory_format=torch.channels_last))
        y.backward(torch.randn_like(y))


def test_it_foresees_exactly_the_problems_of_both_passes_also_with_symbolic_sizes(monkeypatch):
    foreseen, before = [], set(map(_core.problem_line, _core.used_problems(None)))
    monkeypatch.setattr(
        dynamo,
        "compile_kernels",
        lambda graph: foreseen.extend(kernels.problems_in(list(filter(kernels.is_ours, graph.graph.nodes)))),
    )
    train("cpu", 4, 5)
    used = set(map(_core.problem_line, _core.used_problems(None))) - before
    assert len(used) >= 12 and set(map(_core.problem_line, foreseen)) == used


@needs_cuda
def test_with_an_empty_cache_nothing_is_left_to_compile_in_the_step(tmp_path):
    result = run_python(__file__, CHANWISE_CACHE_DIR=str(tmp_path), CHANWISE_LOG="1")
    ahead, _, in_the_step = result.stderr.partition("the step begins")
    assert result.returncode == 0 and "compiled" in ahead and "compiled" not in in_the_step, result.stderr


if __name__ == "__main__":
    import sys

    def compile_and_say_so(graph):
        kernels.compile_kernels(graph)
        print("the step begins", file=sys.stderr, flush=True)

    dynamo.compile_kernels = compile_and_say_so
    train("cuda", 4)
