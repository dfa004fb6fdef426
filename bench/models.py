"""Times a training step of whole networks on a GPU: as they are, and after `accelerate()` under `enable()`.

    python bench/models.py replknet convnext_tiny --batch 64

A name is `replknet`, for the layer shapes of RepLKNet-31B, or one of timm's. With `--compile`, `torch.compile` takes
the place of `accelerate()`, and a step's time is the sum of its kernels', without the CPU overhead.
"""

import argparse
import contextlib
import statistics
import sys
import time

import chanwise.torch as cw
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYOUTS = {"first": torch.contiguous_format, "last": torch.channels_last}
STEPS_IN_A_ROW, TIMINGS = 2, 3


class Sum(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        left, right = self
        return left(x) + right(x)


def normalised(convolution: nn.Conv2d) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels))


def pointwise(inputs: int, outputs: int) -> nn.Module:
    return normalised(nn.Conv2d(inputs, outputs, 1, bias=False))


def depthwise(channels: int, taps: int, stride: int = 1) -> nn.Module:
    return normalised(nn.Conv2d(channels, channels, taps, stride, taps // 2, groups=channels, bias=False))


def residual(channels: int, *layers: nn.Module) -> nn.Module:
    return Sum([nn.Identity(), nn.Sequential(nn.BatchNorm2d(channels), *layers)])


def replknet() -> nn.Module:
    """Ding et al., 2022, as it is trained: with a 5x5 filter beside each large one."""
    width = 128
    model = nn.Sequential(
        normalised(nn.Conv2d(3, width, 3, 2, 1, bias=False)), nn.ReLU(), depthwise(width, 3), nn.ReLU()
    )
    for channels, taps, blocks in ((128, 31, 2), (256, 29, 2), (512, 27, 18), (1024, 13, 2)):
        model.extend([pointwise(width, channels), nn.ReLU(), depthwise(channels, 3, stride=2), nn.ReLU()])
        width = channels
        for _ in range(blocks):
            filters = Sum([depthwise(width, taps), depthwise(width, 5)])
            model.append(
                residual(width, pointwise(width, width), nn.ReLU(), filters, nn.ReLU(), pointwise(width, width))
            )
            model.append(residual(width, pointwise(width, 4 * width), nn.GELU(), pointwise(4 * width, width)))
    return model.extend([nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)])


def measure(model: nn.Module, images: Tensor, autocast: bool, only_kernels: bool) -> tuple[float, float]:
    """The median step in milliseconds, and the peak of allocated memory in MiB."""
    labels = torch.randint(1000, (len(images),), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def wall_ms() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_IN_A_ROW):
            step()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / STEPS_IN_A_ROW

    def kernels_ms() -> float:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        return sum(event.device_time_total for event in profile.key_averages()) / 1e3

    wall_ms()
    torch.cuda.reset_peak_memory_stats()
    milliseconds = kernels_ms() if only_kernels else statistics.median(wall_ms() for _ in range(TIMINGS))
    return milliseconds, torch.cuda.max_memory_allocated() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="+")
    parser.add_argument("--batch", type=int, default=64, help="images of 224x224 (%(default)s)")
    parser.add_argument("--layout", choices=LAYOUTS, default="last", help="where the channels are (%(default)s)")
    parser.add_argument("--float32", action="store_true", help="train without bfloat16 autocast")
    parser.add_argument("--compile", action="store_true", help="compare under torch.compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")

    layout = LAYOUTS[options.layout]
    images = torch.randn(options.batch, 3, 224, 224, device="cuda").to(memory_format=layout)
    for name in options.names:
        model = (replknet() if name == "replknet" else timm.create_model(name)).to("cuda", memory_format=layout)
        for who, context in (("PyTorch", contextlib.nullcontext), ("chanwise", cw.enabled)):
            torch.compiler.reset()
            with context():
                changed = torch.compile(model) if options.compile else cw.accelerate(model, who == "chanwise")
                milliseconds, mebibytes = measure(changed, images, not options.float32, options.compile)
            print(f"{name:24} {who:8} {milliseconds:7.1f} ms {mebibytes:7.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
