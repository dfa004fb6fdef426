"""Trains a small large-filter network on handwritten digits from one seed: on PyTorch, under enable(), and accelerated.

    python examples/train_digits.py

Needs PyTorch and scikit-learn, which ships the images.
"""

import argparse
import contextlib
import copy
import time
from collections import Counter

import chanwise
import chanwise.torch as cw
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

BATCH = 64
TEST_IMAGES = 512
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
SIDE, CHANNELS, FILTERS, STEPS = (32, 48, (13, 21, 13), 300) if ON_GPU else (12, 16, (13, 13), 100)


class Block(nn.Sequential):
    """Mixes pixels with one large filter per channel, then channels with a 1x1 convolution."""

    def __init__(self, channels: int, taps: int) -> None:
        super().__init__(
            nn.Conv2d(channels, channels, taps, padding=taps // 2, groups=channels, bias=False),
            nn.BatchNorm2d(channels),
            nn.Conv2d(channels, channels, 1),
            nn.GELU(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, CHANNELS, 3, padding=1, bias=False),
        nn.BatchNorm2d(CHANNELS),
        nn.GELU(),
        *(Block(CHANNELS, taps) for taps in FILTERS),
        nn.BatchNorm2d(CHANNELS),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(CHANNELS, 10),
    ).to(DEVICE)


def digits() -> tuple[Tensor, Tensor]:
    """The 1,797 images, shuffled and enlarged from 8x8, and their labels."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return F.interpolate(images[order], SIDE, mode="bilinear").to(DEVICE), torch.tensor(data.target)[order].to(DEVICE)


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU)


def train(model: nn.Module, images: Tensor, labels: Tensor, steps: int, rate: float = 0.02) -> None:
    """Leaves out the first images, which are for testing."""
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for batch in torch.randint(TEST_IMAGES, len(images), (steps, BATCH)).to(DEVICE):
        with autocast():
            loss = F.cross_entropy(model(images[batch]), labels[batch], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def accuracy_of(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    model.eval()
    with torch.no_grad(), autocast():
        guesses = torch.cat([model(batch).argmax(1) for batch in images[:TEST_IMAGES].split(BATCH)])
    return (guesses == labels[:TEST_IMAGES]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=STEPS, help="training steps (%(default)s)")
    steps = parser.parse_args().steps

    images, labels = digits()
    print(
        f"{steps} steps on {SIDE}x{SIDE} digits, filters {FILTERS}, {torch.cuda.get_device_name() if ON_GPU else 'CPU'}"
    )

    ways = (
        ("PyTorch", contextlib.nullcontext, False),
        ("enable()", cw.enabled, False),
        ("accelerate()", contextlib.nullcontext, True),
    )
    for name, context, accelerated in ways:
        with context():
            torch.manual_seed(0)
            model = cw.accelerate(network()) if accelerated else network()
            train(twin := copy.deepcopy(model), images, labels, 1)  # traces, and loads or compiles the kernels
            accuracy_of(twin, images, labels)
            torch.manual_seed(0)
            calls_before, start = Counter(chanwise.counters()), time.perf_counter()
            train(model, images, labels, steps)
            accuracy = accuracy_of(model, images, labels)
            seconds, calls = time.perf_counter() - start, Counter(chanwise.counters()) - calls_before
        print(f"{name:12}  test accuracy {accuracy:6.1%}  {seconds:5.1f} s  counters {dict(calls)}")


if __name__ == "__main__":
    main()
