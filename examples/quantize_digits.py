"""Trains the network of train_digits.py, fuses it, quantises it to int8 in both ways, and saves and reloads it.

    python examples/quantize_digits.py

Needs PyTorch and scikit-learn, which ships the images.
"""

import tempfile
from collections import Counter
from pathlib import Path

import chanwise
import chanwise.torch as cw
import torch
from chanwise.torch import quantization
from torch import nn
from train_digits import BATCH, STEPS, TEST_IMAGES, accuracy_of, digits, network, train


def main() -> None:
    images, labels = digits()

    def report(name: str, model: nn.Module) -> None:
        calls_before = Counter(chanwise.counters())
        accuracy = accuracy_of(model, images, labels)
        print(f"{name:16}  test accuracy {accuracy:6.1%}  counters {dict(Counter(chanwise.counters()) - calls_before)}")

    torch.manual_seed(0)
    model = network()
    with cw.enabled():  # the quantised layers below need no enable()
        train(model, images, labels, STEPS)
        report("float", model)
        fused = cw.fuse(model)
        report("fused", fused)

    prepared = quantization.prepare_qat(fused)
    with quantization.calibrating(prepared):
        for batch in images[TEST_IMAGES:].split(BATCH):
            prepared(batch)
    report("int8, calibrated", quantization.convert(prepared))

    train(prepared, images, labels, STEPS // 4, rate=1e-3)
    int8 = quantization.convert(prepared)
    report("int8, fine-tuned", int8)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "digits.pt")
        torch.save(int8.state_dict(), path)
        reloaded = quantization.load(cw.fuse(network().eval()), torch.load(path, weights_only=True))
    report("int8, reloaded", reloaded)


if __name__ == "__main__":
    main()
