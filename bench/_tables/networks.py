"""The jobs that time whole networks, with random weights, on 224x224 images."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import chanwise.torch as cw
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from _tables.rows import INFERENCE, INFERENCE_BATCH, NETWORKS, TRAINING, Network
from _tables.scheduler import PROCESSES, Job
from _tables.timing import Cell, Setup, compiled, require_chanwise, wall_us

# A training step takes up to 11 GiB, so only a few jobs may warm up at once.
_MEMORY = PROCESSES.Semaphore(4)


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


def replknet(stages: int) -> nn.Module:
    """Ding et al., 2022, as it is trained: with a 5x5 filter beside each large one."""
    width = 128
    model = nn.Sequential(
        normalised(nn.Conv2d(3, width, 3, 2, 1, bias=False)), nn.ReLU(), depthwise(width, 3), nn.ReLU()
    )
    for channels, taps, blocks in ((128, 31, 2), (256, 29, 2), (512, 27, 18), (1024, 13, 2))[:stages]:
        model.extend([pointwise(width, channels), nn.ReLU(), depthwise(channels, 3, stride=2), nn.ReLU()])
        width = channels
        for _ in range(blocks):
            filters = Sum([depthwise(width, taps), depthwise(width, 5)])
            model.append(
                residual(width, pointwise(width, width), nn.ReLU(), filters, nn.ReLU(), pointwise(width, width))
            )
            model.append(residual(width, pointwise(width, 4 * width), nn.GELU(), pointwise(4 * width, width)))
    return model.extend([nn.BatchNorm2d(width), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)])


def _model_and_images(setup: Setup, network: Network, column: str, batch: int) -> tuple[nn.Module, Tensor]:
    # PyTorch runs large filters faster with the channels first, and all else with them last.
    is_first = network.timm_name is None and "chanwise" not in column
    layout = torch.contiguous_format if is_first else torch.channels_last
    with torch.device(setup.device):
        if network.timm_name is None:
            model = replknet(stages=0 if setup.small else 4)
        else:
            model = timm.create_model("test_efficientnet" if setup.small else network.timm_name)
        images = torch.randn((4, 3, 64, 64) if setup.small else (batch, 3, 224, 224))
    return model.to(memory_format=layout), images.to(memory_format=layout)


def _timed(network: Network, column: str, step: Callable[[], object], on_gpu: bool) -> Iterator[Cell]:
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    figures = {"ms": wall_us(step, 0.2) / 1e3}
    if "chanwise" in column:
        require_chanwise()
    yield network.name, column, figures | ({"GiB": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {})


def _training(setup: Setup, network: Network, column: str) -> Iterator[Cell]:
    model, images = _model_and_images(setup, network, column, network.batch)
    labels = torch.randint(1000, (len(images),), device=setup.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        with torch.autocast(setup.device, torch.bfloat16):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    if "chanwise" in column:
        cw.enable()
    with contextlib.ExitStack() as held:
        take_memory = functools.cache(lambda: held.enter_context(_MEMORY))
        if "compile" in column:
            torch._dynamo.on_compile_end(lambda _: take_memory())
            model = compiled(model, threads=4)
        else:
            take_memory()
            model = cw.accelerate(model) if column == "chanwise" else model
        step()
        torch.cuda.empty_cache()
    return _timed(network, column, step, images.is_cuda)


def _inference(setup: Setup, network: Network, column: str) -> Iterator[Cell]:
    model, images = _model_and_images(setup, network, column, INFERENCE_BATCH)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        model(images[:8])  # gives the norms real statistics, which keep the activations in range
    model, images = model.eval().bfloat16(), images.bfloat16()
    if column == "chanwise":
        cw.enable()
        model = cw.fuse(model, images)
    elif column == "compile":
        model = compiled(model, threads=2)

    @torch.inference_mode()
    def step() -> None:
        model(images)

    step()
    return _timed(network, column, step, images.is_cuda)


def jobs(setup: Setup) -> Iterator[Job]:
    for network in NETWORKS:
        size = 2 if network.timm_name is None else 1
        for column in TRAINING:
            cost = size * (100 if "compile" in column else 30 if column == "chanwise" else 3)
            yield setup.job("training", f"{network.name} {column}", cost, _training, network, column)
        for column in INFERENCE:
            cost = size * {"eager": 2, "compile": 25, "chanwise": 15}[column]
            yield setup.job("inference", f"{network.name} {column}", cost, _inference, network, column)
