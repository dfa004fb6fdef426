"""Prepared and int8 layers in ONNX Runtime, which must run them on its own int8 kernels."""

import chanwise.torch as cw
import pytest
import torch
from chanwise._options.activations import ACTIVATIONS
from chanwise.torch.quantization import FloatConv, load
from exporting import calibrated, either_exporter, in_legacy_onnx, relative_error
from small_layers import C, Net, Side, bn, dw, dw_bn, pointwise, trained
from stored_models import STORED
from torch import nn
from torch.testing import assert_close


def images(count):
    """Each channel has its own size and its own zero point."""
    return (torch.randn(count, C, 9, 8) + torch.linspace(-1, 2, C).view(C, 1, 1)) * torch.arange(1, C + 1).view(C, 1, 1)


def overwritten(m, x):
    y = m.first(x)
    y += x
    return m.second(y)


def with_residual(m, x):
    return m.layer(x, -x)


def excited(m, x):
    return x * m.squeeze(x.mean((2, 3), keepdim=True))


def signal(m, x):
    return m.layers(x.flatten(2))


def chains():
    return Side(
        [
            nn.Sequential(nn.Conv2d(C, C, 3, 2, 1), bn(), nn.ReLU(), dw_bn(), nn.ReLU6(), pointwise()),
            nn.Sequential(pointwise(), dw(5), nn.Conv2d(C, 6, 3, groups=2)),
            nn.Sequential(dw(padding_mode="reflect"), cw.nn.DepthwiseConv2d(C, 2, 2, "same", multiplier=2)),
            Net(overwritten, first=dw(), second=pointwise()),
            Net(with_residual, layer=FloatConv(dw(), bn(), "relu")),
            Net(signal, layers=nn.Sequential(nn.Conv1d(C, C, 1), dw(kind=nn.Conv1d, dilation=2))),
            Net(excited, squeeze=pointwise()),
            *(FloatConv(dw(), None, name) for name in ACTIVATIONS),
        ]
    )


def assert_exports(export, quantised):
    runtime, x = export(quantised, (images(2),)), images(5)
    # Each rounding adds under a percent, and a wrong padding, zero point or activation tens of percent.
    errors = [relative_error(*pair) for pair in zip(runtime(x), quantised(x), strict=True)]
    assert max(errors) < 0.05, errors
    return runtime


@pytest.mark.parametrize("round_all", [False, True])
def test_each_kind_of_layer(round_all, tmp_path):
    prepared = calibrated(trained(chains(), dtype=torch.float32), images(16), round_all=round_all)
    runtime = assert_exports(in_legacy_onnx, cw.convert(prepared))
    in_floats = 1 if round_all else 2  # the one with a residual, and the one on a single pixel
    assert runtime.kernels(tmp_path).count("QLinearConv") == runtime.operators.count("Conv") - in_floats


@either_exporter
def test_a_prepared_model(export, tmp_path):
    runtime = assert_exports(export, calibrated(trained(chains()[2:7], dtype=torch.float32), images(16)))
    assert runtime.kernels(tmp_path).count("QLinearConv") == runtime.operators.count("Conv") - 2


def test_a_depthwise_layer_that_rounds_all_gives_the_same_integers():
    int8, x = cw.convert(calibrated(dw(), images(16), round_all=True)), images(5)
    steps = (in_legacy_onnx(int8, (x,))(x) - int8(x)) / int8.y_scale.view(C, 1, 1)
    assert steps.abs().max() < 1.001 and (steps.abs() > 0.001).float().mean() < 0.01  # which lay on a tie


def test_a_chain_stays_in_integers(tmp_path):
    model = trained(chains()[0], dtype=torch.float32)
    kernels = in_legacy_onnx(cw.convert(calibrated(model, images(16))), (images(2),)).kernels(tmp_path)
    first = kernels.index("QLinearConv")
    assert kernels[first : first + 3] == ["QLinearConv"] * 3


def test_a_loaded_model_exports_the_same_graph():
    model, x = trained(chains()[0], dtype=torch.float32), images(5)
    int8 = cw.convert(calibrated(model, images(16)))
    assert_close(*(in_legacy_onnx(one, (x,))(x) for one in (load(model, int8.state_dict()), int8)), rtol=0, atol=0)


def test_a_model_of_the_first_release(tmp_path):
    int8, x = torch.load(STORED / "int8.pickle", weights_only=False), torch.load(STORED / "results.state")["input"]
    runtime = in_legacy_onnx(int8, (x,))
    assert relative_error(runtime(x), int8(x)) < 0.05
    assert runtime.kernels(tmp_path).count("QLinearConv") == runtime.operators.count("Conv")


def test_a_layer_without_ranges_is_named():
    with pytest.raises(ValueError, match="layer '0' has seen no data"):
        in_legacy_onnx(cw.prepare_qat(nn.Sequential(dw())).eval(), (images(2),))
