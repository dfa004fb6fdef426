"""Whole networks export with a dynamic batch, and ONNX Runtime gives their results."""

import functools

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.compat.spatial_correlation_sampler import SpatialCorrelationSampler
from exporting import EXPORTERS, calibrated, decomposed, either_exporter, relative_error
from small_layers import Branches, steps
from support import on_chanwise, run_python
from torch import nn
from torch.testing import assert_close


def images(count):
    return F.interpolate(torch.randn(count, 3, 4, 4), size=32, mode="bilinear")


@torch.no_grad()
def with_statistics(model):
    """Or the signal would fade from layer to layer, and the result would not depend on the input."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.uniform_(norm.bias, 0, 1)
    model.train()(images(16))
    return model.eval()


def assert_exports(export, model, make=images):
    runtime, x = export(model, (make(2),)), make(5)
    with on_chanwise(), torch.no_grad():
        expected = model(x)
    assert_close(runtime(x), expected, rtol=1e-4, atol=1e-4)
    if runtime.program is not None:
        assert_close(runtime.program.module()(x), expected, rtol=1e-4, atol=1e-4)
    return runtime


def convolutions_in(model):
    return sum(isinstance(one, nn.Conv2d) for one in model.modules())


@pytest.fixture
def mobilenet():
    """One of each kind of its blocks."""
    blocks = [(1, 16, 1, 1), (6, 24, 2, 2)]
    kind = pytest.importorskip("torchvision").models.MobileNetV2
    return with_statistics(kind(num_classes=10, width_mult=0.5, inverted_residual_setting=blocks))


@either_exporter
def test_fused_mobilenet(export, mobilenet):
    operators = assert_exports(export, cw.fuse(mobilenet)).operators
    assert operators.count("Conv") == convolutions_in(mobilenet) and "BatchNormalization" not in operators


@either_exporter
def test_accelerated_mobilenet(export, mobilenet):
    model = cw.accelerate(mobilenet.features[:2].eval())
    with torch.no_grad():
        model(images(2))
    assert assert_exports(export, model).operators.count("Conv") == convolutions_in(model)


@either_exporter
def test_int8_mobilenet(export, mobilenet, tmp_path):
    int8, x = cw.convert(calibrated(mobilenet, images(32))), images(5)
    runtime, expected = export(int8, (images(2),)), int8(x)
    # It rounds every layer's result, so it may be as far off as `round_all` is.
    bound = 1.5 * relative_error(calibrated(mobilenet, images(32), round_all=True)(x), expected)
    assert relative_error(runtime(x), expected) < bound < 0.3 * relative_error(expected.roll(1, 0), expected)
    kernels = runtime.kernels(tmp_path)
    assert [one for one in kernels if "Conv" in one] == ["QLinearConv"] * convolutions_in(mobilenet)


def test_int8_mobilenet_decomposes(mobilenet):
    int8, x = cw.convert(calibrated(mobilenet.features[:2], images(32))), images(5)
    assert relative_error(decomposed(int8, (images(2),))(x), int8(x)) < 1e-3  # a few values tip to the next integer


def replknet(width=8):
    """A stem and one block of Ding et al., 2022, as it is trained."""

    def normalised(conv):
        return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels))

    def residual(inner, *layers):
        first, last = (normalised(nn.Conv2d(*sizes, 1, bias=False)) for sizes in ((width, inner), (inner, width)))
        return Branches([nn.Sequential(nn.BatchNorm2d(width), first, *layers, last), nn.Identity()])

    filters = Branches(normalised(DepthWiseConv2dImplicitGEMM(width, taps)) for taps in (31, 5))
    stem = normalised(nn.Conv2d(3, width, 3, 2, 1, bias=False))
    blocks = residual(width, nn.ReLU(), filters, nn.ReLU()), residual(4 * width, nn.GELU())
    return with_statistics(nn.Sequential(stem, nn.ReLU(), *blocks))


@either_exporter
@pytest.mark.parametrize("fuses", [False, True])
def test_replknet_with_the_drop_in(export, fuses):
    model = replknet()
    operators = assert_exports(export, cw.fuse(model) if fuses else model).operators
    assert operators.count("Conv") == convolutions_in(model) - fuses  # the small filter merges into the large one


class Flow(nn.Module):
    """FlowNetC in small, with PWC-Net's cost volume too."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 5, 2, 2), nn.LeakyReLU(0.1))
        self.sampler, self.head = SpatialCorrelationSampler(patch_size=3), nn.Conv2d(9 + 9 + 8, 2, 3, padding=1)

    def forward(self, x):
        a, b = self.features(x), self.features(x.roll(2, 3))
        volumes = cw.correlation(a, b, 1, 2, 1, 2, 2), self.sampler(a, b).flatten(1, 2)
        return self.head(F.leaky_relu(torch.cat([*volumes, a], 1), 0.1))


@either_exporter
def test_a_network_with_correlation(export):
    assert_exports(export, Flow().eval())


def test_lfm2_under_chanwise_run():
    pytest.importorskip("transformers")
    result = run_python("-m", "chanwise", "run", "--accelerate", __file__)
    assert (result.returncode, result.stdout.split()) == (0, list(EXPORTERS)), result.stderr


def export_lfm2():
    from transformers.models.lfm2.modeling_lfm2 import Lfm2Config, Lfm2DecoderLayer

    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    sizes = {"hidden_size": 32, "intermediate_size": 48, "block_multiple_of": 8}
    block = nn.Sequential(Lfm2DecoderLayer(Lfm2Config(num_hidden_layers=1, layer_types=["conv"], **heads, **sizes), 0))
    operators = steps(block.eval(), torch.randn(2, 9, 32))
    assert any("causal" in name for name in operators), "transformers did not take the drop-in"
    for name, export in EXPORTERS.items():
        assert_exports(functools.partial(export, axes=(0, 1)), block, lambda count: torch.randn(count, 4 * count, 32))
        print(name)


if __name__ == "__main__":
    torch.manual_seed(0)
    export_lfm2()
