"""Times a forward pass of whole networks: as they are, under `enable()`, and after `fuse()` under `enable()`.

    python bench/inference.py --batch 64

A name is `replknet`, for the layer shapes of RepLKNet-31B, or one of timm's. The channels are last. The weights are
random, and the norms have the statistics of random images. A difference is the largest one from the float32 network's
output, as a share of that output's largest value, so PyTorch's own shows what the type costs.
"""

import argparse
import contextlib
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import chanwise.torch as cw
import timm
import torch
from models import replknet
from torch import Tensor, nn

NAMES = ["replknet", "mobilenetv2_100", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny"]
CHECKED_IMAGES = 8
LEAST_PASSES, LEAST_SECONDS = 3, 0.3


class Network(NamedTuple):
    name: str
    plain: nn.Module
    fused: nn.Module
    expected: Tensor
    shapes: dict[str, torch.Size]  # of one image at each depthwise layer


@torch.no_grad()
def prepare(name: str, images: Tensor) -> Network:
    with images.device:
        model = replknet() if name == "replknet" else timm.create_model(name)
    model.to(images.device, memory_format=torch.channels_last)
    checked, shapes = images[:CHECKED_IMAGES].float(), {}
    with contextlib.ExitStack() as hooks:
        for path, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
            elif isinstance(layer, nn.Conv2d) and layer.groups > 1:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda _, x, path=path: shapes.update({path: x[0].shape[1:]}))
                )
        model(checked)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = model.eval()(checked)
    return Network(name, model.to(images.dtype), cw.fuse(model, images), expected, shapes)


@torch.inference_mode()
def forward(model: nn.Module, images: Tensor) -> Tensor:
    output = model(images)
    if images.is_cuda:
        torch.cuda.synchronize()
    return output


def compile_kernels(networks: list[Network], images: Tensor) -> None:
    """Runs each distinct depthwise layer once, in threads. A network's first pass would compile them one by one."""
    jobs = {
        (repr(layer), network.shapes[path]): layer
        for network in networks
        for model in (network.plain, network.fused)
        for path, layer in model.named_modules()
        if path in network.shapes and isinstance(layer, nn.Conv2d)
    }

    def run(key: tuple[str, torch.Size]) -> None:
        forward(jobs[key], images.new_zeros(len(images), *key[1]).to(memory_format=torch.channels_last))

    with cw.enabled(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        # A fused layer takes its residual and its activation only within its block.
        passes = [pool.submit(forward, network.fused, images) for network in networks]
        list(pool.map(run, jobs))
        for one in passes:
            one.result()


def median_ms(model: nn.Module, images: Tensor) -> float:
    times: list[float] = []
    while len(times) < LEAST_PASSES or sum(times) < LEAST_SECONDS:
        start = time.perf_counter()
        forward(model, images)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", metavar="NAME", nargs="*", default=NAMES)
    parser.add_argument("--batch", type=int, default=64, help="images in a pass (%(default)s)")
    parser.add_argument("--size", type=int, default=224, help="their side (%(default)s)")
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16" if has_gpu else "float32"
    )
    options = parser.parse_args()

    torch.manual_seed(0)
    images = torch.randn(options.batch, 3, options.size, options.size, device="cuda" if has_gpu else "cpu")
    images = images.to(getattr(torch, options.dtype), memory_format=torch.channels_last)
    print(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, batch {options.batch}, {options.dtype}", flush=True)
    networks = [prepare(name, images) for name in options.names]
    compile_kernels(networks, images)

    for name, plain, fused, expected, _ in networks:
        ways = ("PyTorch", plain, contextlib.nullcontext), ("enable", plain, cw.enabled), ("fuse", fused, cw.enabled)
        for who, model, context in ways:
            with context():
                output = forward(model, images)[:CHECKED_IMAGES]
                milliseconds = median_ms(model, images)
            difference = (output - expected).abs().max() / expected.abs().max()
            print(f"{name:24} {who:8} {milliseconds:8.2f} ms   difference {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
