"""Times the three passes of typical float32 layers on the CPU, from one thread to as many as PyTorch uses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chanwise
import chanwise.torch as cw
import torch
from chanwise._bench.machines import wall_us


class Layer(NamedTuple):
    shape: tuple[int, ...]
    taps: int
    stride: int = 1
    channels_last: bool = False


LAYERS = {
    "RepLKNet 31x31": Layer((8, 128, 56, 56), 31),
    "ConvNeXt 7x7": Layer((8, 96, 56, 56), 7),
    "MobileNet 3x3, last": Layer((8, 144, 56, 56), 3, channels_last=True),
    "EfficientNet 5x5/2": Layer((8, 144, 56, 56), 5, stride=2),
    "Conformer 31": Layer((8, 512, 500), 31),
    "one RGB image 15x15": Layer((1, 3, 720, 1280), 15),
}


def passes_of(layer: Layer) -> dict[str, Callable[[], object]]:
    channels, rank = layer.shape[1], len(layer.shape) - 2
    x, w = torch.randn(layer.shape), torch.randn(channels, 1, *[layer.taps] * rank)
    if layer.channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    options = [layer.stride] * rank, [layer.taps // 2] * rank, [1] * rank, False, [0] * rank, channels
    forward = partial(torch.convolution, x, w, None, *options)
    backward = partial(torch.ops.aten.convolution_backward, forward(), x, w, None, *options)
    return {
        "forward": forward,
        "grad_input": partial(backward, [True, False, False]),
        "grad_weight": partial(backward, [False, True, False]),
    }


def time_us(call: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    return wall_us(call)


def main() -> None:
    most = torch.get_num_threads()
    counts = sorted({2**power for power in range(1, most.bit_length())} | {most} - {1})
    print(f"{'':34}{'1 thread':>12}", *(f"{count:7}" for count in counts))
    with cw.enabled():
        for name, layer in LAYERS.items():
            for which, call in passes_of(layer).items():
                alone = time_us(call, 1)
                speedups = (f"{alone / time_us(call, count):6.1f}x" for count in counts)
                print(f"{name:22}{which:12}{alone:9.0f} us", *speedups, flush=True)
    print("ran:", chanwise.counters())


if __name__ == "__main__":
    main()
