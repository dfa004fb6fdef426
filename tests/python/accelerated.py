"""Small models for the tests of `accelerate`, and ways to tell what became of them."""

import contextlib
import copy
from unittest import mock

import chanwise.torch as cw
import torch
from chanwise.torch._accelerate import dynamo
from torch import nn


def block(taps=3, **norm):
    conv = nn.Conv2d(8, 8, taps, padding=taps // 2, groups=8, bias=False)
    return nn.Sequential(nn.BatchNorm2d(8, **norm), nn.ReLU6(), conv, nn.BatchNorm2d(8, **norm), nn.SiLU())


class Net(nn.Module):
    """A block, with any code around it."""

    def __init__(self, code=lambda self, x: self.block(x)):
        super().__init__()
        self.block, self.code = block(), code

    def forward(self, x, *others):
        return self.code(self, x, *others)


def images(device="cpu", batch=4, side=32):
    return torch.randn(batch, 8, side, side, device=device, requires_grad=True)


def pair(model):
    """The model, and an accelerated copy."""
    return model, cw.accelerate(copy.deepcopy(model))


def is_fused(model, *arguments):
    """Whether a call runs none of PyTorch's batch norms."""
    model(*arguments)
    with torch.autograd.profiler.profile() as profile:
        model(*arguments)
    return not any(event.key.startswith("aten::") and "batch_norm" in event.key for event in profile.key_averages())


def step(model, x, *others, seed=1):
    """The output, all gradients and the buffers. Sums over the pixels are scaled to the size of one term."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    model.zero_grad()
    y = model(x, *others)
    y.backward(torch.randn(y.shape, dtype=y.dtype, device=y.device))
    terms = x.numel() / x.shape[1]
    sums = [None if one.grad is None else one.grad / terms**0.5 for one in model.parameters()]
    return [y, x.grad, *sums, *model.buffers()]


def layout_of(tensor):
    """An axis of size 1 may have any stride, and in a weight's gradient PyTorch's own kernels differ on it."""
    return (
        tensor.dtype,
        tensor.shape,
        [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
    )


def assert_same(results, expected):
    for result, right in zip(results, expected, strict=True):
        assert (result is None) == (right is None)
        if right is not None:
            assert layout_of(result) == layout_of(right), (layout_of(result), layout_of(right))
            torch.testing.assert_close(result, right, rtol=0, atol=1e-4 * max(1, right.abs().max().item()))


def assert_same_steps(stock, model, x, *others):
    for _ in range(2):  # the first one captures
        assert_same(step(model, x, *others), step(stock, x, *others))


@contextlib.contextmanager
def captures():
    """Yields a list with an entry for each time that Dynamo starts."""
    started, capture = [], dynamo.capture
    with mock.patch.object(dynamo, "capture", lambda *arguments: started.append(1) or capture(*arguments)):
        yield started
