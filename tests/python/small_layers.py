"""The layers that the tests of fusing and folding build their models from, and how they compare two models."""

import copy

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

C = 4


def dw(taps=3, stride=1, padding=None, dilation=1, kind=nn.Conv2d, **options):
    return kind(C, C, taps, stride, "same" if padding is None else padding, dilation, groups=C, **options)


def bn(channels=C, **options):
    return nn.BatchNorm2d(channels, **options)


def dw_bn(*arguments, **options):
    return nn.Sequential(dw(*arguments, **options), bn())


def trained(model, device="cpu", dtype=torch.float64):
    for norm in model.modules():
        if isinstance(norm, _BatchNorm):
            for tensor in (norm.weight, norm.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (norm.bias, norm.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor, std=0.3)
    return model.to(device, dtype).eval()


def image(device="cpu", shape=(2, C, 9, 8)):
    return torch.randn(shape, dtype=torch.float64, device=device)


@torch.no_grad()
def assert_same(fused, model, *inputs):
    """Also compares what becomes of the inputs."""
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    torch.testing.assert_close((fused(*ours), ours), (model(*theirs), theirs), rtol=1e-10, atol=1e-10)


def pointwise(inputs=C, outputs=C):
    return nn.Conv2d(inputs, outputs, 1)


def hooked(layer):
    layer.register_forward_hook(lambda _, __, y: y.abs())
    return layer
