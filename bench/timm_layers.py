"""Times a sample of timm's depthwise layers under `enable()` against PyTorch, at batch sizes from 1 up.

PyTorch's time is the faster of cuDNN in benchmark mode and its own kernels. Both sides are replayed from CUDA graphs. A
pass that falls back to PyTorch is marked, and timed all the same. The exit status is 1 if any pass is over 5% slower.
timm-layers.csv lists the distinct depthwise layers of 28 models.
"""

import argparse
import csv
import itertools
import math
import os
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import chanwise
import chanwise.torch as cw
import torch
from chanwise._bench.peer import gpu_us

PASSES = ("forward", "grad_input", "grad_weight")
TOLERATED = 1.05
ROTATED_BYTES = 150e6  # three times the L2 cache of an H100
MOST_ROTATIONS = 16


class Case(NamedTuple):
    batch: int
    layout: str
    channels: int
    height: int
    width: int
    filter_height: int
    filter_width: int
    stride: int
    multiplier: int

    def __str__(self) -> str:
        image = f"{self.batch}x{self.channels}x{self.height}x{self.width}"
        window = f"filter={self.filter_height}x{self.filter_width} stride={self.stride} multiplier={self.multiplier}"
        return f"input={image} {window} layout={self.layout}"

    def rotations(self, dtype: torch.dtype) -> int:
        size = self.batch * self.channels * self.height * self.width * dtype.itemsize
        return min(math.ceil(ROTATED_BYTES / size), MOST_ROTATIONS)

    def calls(self, dtype: torch.dtype, rotations: int) -> list[Callable[[int], object]]:
        """One for each pass. It takes the number of a set of operands."""

        def images(channels: int, height: int, width: int) -> list[torch.Tensor]:
            layout = torch.channels_last if self.layout == "last" else torch.contiguous_format
            shape = self.batch, channels, height, width
            return [
                torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout).normal_() for _ in range(rotations)
            ]

        filters, stride = self.channels * self.multiplier, self.stride
        xs = images(self.channels, self.height, self.width)
        dys = images(filters, math.ceil(self.height / stride), math.ceil(self.width / stride))
        w = torch.randn(filters, 1, self.filter_height, self.filter_width, dtype=dtype, device="cuda")
        options = [stride] * 2, [self.filter_height // 2, self.filter_width // 2], [1, 1], False, [0, 0], self.channels
        backward = torch.ops.aten.convolution_backward
        return [
            lambda turn: torch.ops.aten.convolution(xs[turn], w, None, *options),
            lambda turn: backward(dys[turn], xs[turn], w, None, *options, [True, False, False]),
            lambda turn: backward(dys[turn], xs[turn], w, None, *options, [False, True, False]),
        ]


def sample(count: int, seed: int, batches: list[int]) -> list[Case]:
    """Layers take turns with the layouts."""
    with Path(__file__).with_name("timm-layers.csv").open(newline="") as file:
        layers = random.Random(seed).sample(list(csv.reader(file))[1:], count)
    pairs = list(zip(layers, itertools.cycle(("last", "first"))))
    return [Case(batch, layout, *map(int, layer[1:])) for batch in batches for layer, layout in pairs]


def compile_kernels(cases: list[Case], dtype: torch.dtype) -> None:
    def run(case: Case) -> None:
        for call in case.calls(dtype, 1):
            call(0)

    with cw.enabled(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(run, cases))


def pytorch_us(call: Callable[[int], object], rotations: int) -> float:
    times = []
    for use_cudnn in (True, False):
        with torch.backends.cudnn.flags(enabled=use_cudnn, benchmark=True):
            times.append(gpu_us(call, rotations))
    return min(times)


def compare(case: Case, dtype: torch.dtype) -> list[float]:
    """Prints a line, and returns our time over PyTorch's for each pass."""
    rotations, ratios, cells = case.rotations(dtype), [], []
    for call in case.calls(dtype, rotations):
        theirs, before = pytorch_us(call, rotations), chanwise.counters().get("torch")
        with cw.enabled():
            ours = gpu_us(call, rotations)
        falls_back = chanwise.counters().get("torch") != before
        ratios.append(ours / theirs)
        cells.append(f"{ours:7.1f} {theirs:7.1f}{'*' if falls_back else ' '}{'!' if ratios[-1] > TOLERATED else ' '}")
    print(f"{case!s:70}", *cells, flush=True)
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30, help="of layers")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache on all cores, and stop")
    options = parser.parse_args()

    cases, dtype = sample(options.count, options.seed, options.batches), getattr(torch, options.dtype)
    compile_kernels(cases, dtype)
    if options.compile_only:
        return 0
    print(f"{torch.cuda.get_device_name()}, {options.dtype}: our microseconds and PyTorch's for", ", ".join(PASSES))
    print("* falls back to PyTorch, ! is over 5% slower")
    ratios: dict[int, list[float]] = {batch: [] for batch in options.batches}
    for case in cases:
        ratios[case.batch] += compare(case, dtype)
    for batch, own in ratios.items():
        slower, mean = sum(ratio > TOLERATED for ratio in own), statistics.geometric_mean(own)
        print(f"batch {batch}: {slower} of {len(own)} are slower; ours/PyTorch is {mean:.2f}, at worst {max(own):.2f}")
    return int(max(map(max, ratios.values())) > TOLERATED)


if __name__ == "__main__":
    sys.exit(main())
