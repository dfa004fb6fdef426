"""Small models to quantise, and comparisons of their results."""

import copy
import io

import pytest
import torch
from chanwise.torch.quantization import calibrating, prepare_qat
from torch import nn
from torch.testing import assert_close

either_rounding = pytest.mark.parametrize("round_all", [False, True], ids=["default", "round_all"])


def norm(kind=nn.BatchNorm2d, channels=4, **options):
    layer = kind(channels, **options)
    for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def depthwise(**options):
    return nn.Conv2d(4, 4, 3, padding=1, groups=4, **options)


def network(padding_mode="reflect"):
    return nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=1, bias=False, padding_mode=padding_mode),
        norm(),
        nn.ReLU(),
        depthwise(padding_mode=padding_mode),
        norm(),
        nn.Tanh(),
        nn.Conv2d(4, 3, 1),
    )


def images(device="cpu", dtype=None):
    return torch.randn(3, 4, 9, 8).to(device, dtype)


def calibrated(model, *inputs, **options):
    prepared = prepare_qat(model, **options).eval()
    with calibrating(prepared):
        prepared(*inputs)
    return prepared


def layers(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(one, other):
    assert_close(one, other, rtol=0, atol=0)


def assert_agrees(y, expected):
    """Two ways to compute the same may round a few values to different neighbours."""
    assert (y.shape, y.dtype, y.device) == (expected.shape, expected.dtype, expected.device)
    differences = (y.double() - expected.double()).abs() / expected.abs().max()
    noise = 8 * max(torch.finfo(y.dtype).eps, torch.finfo().eps)
    assert differences.max() <= 0.02 + noise and differences.quantile(0.9) <= noise


def assert_near_float(y, expected):
    """Each rounding adds under a percent, and a wrong padding, norm or activation tens of percent."""
    assert (y - expected).norm() < 0.05 * expected.norm()


def assert_channels_near_float(y, expected):
    assert (
        (y - expected).norm(dim=0).flatten(1).norm(dim=1) < 0.05 * expected.norm(dim=0).flatten(1).norm(dim=1)
    ).all()


def saved_and_read(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
