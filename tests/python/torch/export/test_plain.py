"""`cw.plain` of every layer, and of every form of a model."""

import copy
import io
import lzma
import pickle

import chanwise.torch as cw
import pytest
import stored_models
import torch
from chanwise._options.activations import ACTIVATIONS
from chanwise.compat.correlation_package.correlation import Correlation
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.compat.mmcv import ops as mmcv
from chanwise.compat.spatial_correlation_sampler import SpatialCorrelationSampler
from chanwise.torch import quantization
from exporting import calibrated, either_exporter
from small_layers import C, Net, Side, bn, dw, dw_bn, pointwise, trained
from stored_models import STORED, plain_network
from support import counting, run_python, table
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")


def image(*sizes):
    return torch.randn(3, C, *(sizes or (8, 12)))


def assert_plain(model, *inputs, scripts=True, **tolerances):
    """Returns the plain copy."""
    before, expected = copy.deepcopy(model.state_dict()), model(*inputs)
    plain = cw.plain(model)
    stored = pickle.dumps(plain)
    assert b"chanwise" not in stored
    forms = [plain, pickle.loads(stored), copy.deepcopy(plain)]
    with counting() as kernels:
        for form in forms + [torch.jit.script(one) for one in forms[:2] if scripts]:
            assert_close(form(*inputs), expected, **(tolerances or {"rtol": 1e-4, "atol": 1e-4}))
    assert not kernels
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_close(model(*inputs), expected, rtol=0, atol=0)
    assert {one.data_ptr() for one in plain.parameters()}.isdisjoint(one.data_ptr() for one in model.parameters())
    return plain


def kinds(model):
    return [type(one).__name__ for one in model.modules() if not one._modules]


def randomised(layer):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    layer.train()(image())
    return layer.eval()


LAYERS = {
    "scaled": lambda: cw.nn.DepthwiseConv2d(C, 3, 1, 1, multiplier=2, alpha=0.5, beta=3, activation="gelu_tanh"),
    "uneven": lambda: cw.nn.DepthwiseConv2d(C, (2, 3), padding=[(1, 0), 2], padding_mode="reflect", bias=False),
    "same": lambda: cw.nn.DepthwiseConv2d(C, (3, 2), (2, 3), "same", padding_mode="replicate"),
    "norm": lambda: cw.nn.BatchNormAct(C, activation="hswish"),
    "gated_block": lambda: cw.nn.DepthwiseBlock(dw(), activation="gelu", gate="second"),
    "block_after_gate": lambda: cw.nn.DepthwiseBlock(nn.Conv2d(C // 2, C // 2, 3, groups=C // 2), gate_before="first"),
    "block": lambda: cw.nn.DepthwiseBlock(dw(), before=bn(), activation_before="relu", after=bn(), activation="silu"),
    "layer_norm": lambda: cw.nn.LayerNorm(C),
    "layer_norm_last": lambda: cw.nn.LayerNorm(12, dim=-1, bias=False),
    "local_share": lambda: cw.nn.LocalShare2d(C, 6, 3, (2, 3), (2, 1), 1, groups=2, bias=True),
    "norm_relu_conv": lambda: cw.nn.NormReluConv2d(C, 5, 3),
    "marked": lambda: quantization.FloatConv(nn.Conv2d(C, C, 2, padding="same"), bn(), "relu6"),
    "drop_in": lambda: DepthWiseConv2dImplicitGEMM(C, (5, 3), bias=True),
}


@table(**LAYERS)
def test_a_layer(row):
    layer = randomised(row())
    assert_plain(layer, image())
    assert_plain(nn.Sequential(layer), image(12, 12))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@either_exporter
def test_every_layer_exports_as_it_is_and_in_plain_form(export):
    layers = Side(randomised(make()) for make in LAYERS.values()).eval()
    runtime, x = export(Side([layers, cw.plain(layers)]).eval(), (image(),)), torch.randn(5, C, 8, 12)
    assert_close(runtime(x), 2 * layers(x), rtol=1e-4, atol=1e-4)


def test_where_pytorch_has_the_layers_they_are_used():
    layers = [cw.nn.DepthwiseConv2d(C, 3, padding=1, activation=name) for name in ACTIVATIONS]
    plain = assert_plain(nn.Sequential(*layers, LAYERS["uneven"](), LAYERS["drop_in"]()), image())
    assert all(type(one).__module__.startswith("torch.nn.") for one in plain.modules())
    assert type(plain[0]) is type(plain[-1]) is nn.Conv2d
    assert kinds(plain[-2]) == ["ReflectionPad2d", "Conv2d"]


@table(signal=(cw.nn.DepthwiseConv1d, (9,)), volume=(cw.nn.DepthwiseConv3d, (4, 5, 6)))
def test_other_ranks_and_no_batch(row):
    for stride in (1, 2):
        assert_plain(row[0](C, 2, stride, "same"), image(*row[1])[0])
    assert_plain(cw.nn.BatchNormAct(C).eval(), image(*row[1]))


@table(conv=lambda: cw.nn.DepthwiseConv2d(C, 3, padding=1, gamma=-2, activation="relu"), norm=LAYERS["norm"])
def test_a_residual_stays_optional(row):
    layer, x, z = randomised(row()), image(), image().requires_grad_()
    plain = assert_plain(layer, x, z)
    assert_close(plain(x, residual=None), layer(x))
    assert_close(*(torch.autograd.grad(one(x, z).sum(), z) for one in (plain, layer)))
    assert_plain(Net(with_and_without, layer=layer), x, scripts=False)


def with_and_without(m, x):
    return m.layer(m.layer(x), residual=x)


def test_a_norm_still_trains():
    layer, x = cw.nn.BatchNormAct(C), image()
    plain = cw.plain(nn.Sequential(layer))
    assert_close(plain(x), layer(x))
    assert_close(list(plain.buffers()), list(layer.buffers()))


@table(
    flownet=Correlation(2, 3, 2, 2, 2),
    mmcv=mmcv.Correlation(2, 1, 1, 1),
    sampler=SpatialCorrelationSampler(patch_size=(2, 3), dilation_patch=2),
)
def test_correlation_layers(row):
    assert_plain(row, image(), image())


class Merged(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small, self.skip = dw_bn(5), dw_bn(3), bn()
        self.wide, self.narrow = (nn.Sequential(nn.Conv2d(C, 6, n, 2, n // 2), bn(6)) for n in (3, 1))

    def forward(self, x):
        x = torch.relu(self.small(x) + self.large(x) + self.skip(x))
        return self.wide(x) + self.narrow(x)


def test_norms_stay_folded_and_branches_merged():
    model = trained(Merged(), dtype=torch.float32)
    plain = assert_plain(cw.fuse(model), image(9, 7))
    assert type(plain) is Merged and not plain.training
    assert kinds(plain).count("Conv2d") == 2 and "BatchNorm2d" not in kinds(plain)
    assert sorted(plain.state_dict()) == ["large.0.bias", "large.0.weight", "wide.0.bias", "wide.0.weight"]


ONE_STEP = {"rtol": 0, "atol": 0.02}  # a value that floating-point rounding tips to the next integer


@pytest.mark.parametrize("round_all", [False, True])
def test_prepared_and_int8_models(round_all):
    prepared = calibrated(trained(plain_network(), dtype=torch.float32), image(), round_all=round_all)
    for model in (prepared, cw.convert(prepared)):
        assert "BatchNorm2d" not in kinds(assert_plain(model, image(), **ONE_STEP))
        x = 100 * image()  # saturates, which a float model would not
        assert_close(cw.plain(model)(x), model(x), **ONE_STEP)


def test_a_transposed_int8_layer():
    model = nn.Sequential(nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=4), nn.BatchNorm2d(8), nn.ReLU())
    assert "ConvTranspose2d" in kinds(assert_plain(cw.convert(calibrated(model, image())), image(), **ONE_STEP))


@pytest.mark.parametrize("name", ["mobileone", "crossed", "weight_read", "unused_head", "norm_act", "shared_conv"])
@pytest.mark.filterwarnings("ignore:these layers")
def test_models_with_code_of_their_own(name):
    fused, x = cw.fuse(stored_models.model(name)), image()
    for model in (fused, calibrated(fused, image())):
        plain = cw.plain(model)
        assert_close(plain(x), model(x), **ONE_STEP)
        for module in plain.modules():
            vars(module).pop("body", None)  # a lambda
        assert b"chanwise" not in pickle.dumps(plain)


def test_an_accelerated_model():
    model = cw.accelerate(nn.Sequential(dw_bn(), nn.ReLU()).eval())
    plain = cw.plain(model)
    assert b"chanwise" not in pickle.dumps(plain)
    with counting() as kernels:
        plain(image())
    assert not kernels and "_accelerated_forward" in vars(model)


@pytest.mark.parametrize("name", ["layers", "fused", "branched", "prepared", "int8"])
def test_the_pickles_of_the_first_release(name):
    x = torch.load(STORED / "results.state")["input"]
    assert_plain(torch.load(STORED / f"{name}.pickle", weights_only=False), x, **ONE_STEP)


@pytest.mark.parametrize("name", stored_models.PICKLED)
def test_its_rewritten_code(name):
    saved = torch.load(io.BytesIO(lzma.decompress((STORED / "rewritten.pt.xz").read_bytes())))
    model = torch.load(io.BytesIO(saved[f"{name} fused"]["pickle"]), weights_only=False)
    assert_plain(model, saved["input"], scripts=name == "aliased")


def doubled(layer, inputs, y):
    return 2 * y


def test_hooks_computed_weights_and_lists_carry_over():
    layers = [cw.nn.DepthwiseConv2d(C, 3, padding=1, activation="relu") for _ in range(3)]
    layers[0].register_forward_hook(doubled)
    prune.l1_unstructured(layers[1], "weight", 0.5)
    parametrizations.weight_norm(layers[2])
    model = nn.Sequential(*layers)
    model.listed = [layers[0]]
    plain = assert_plain(model, image(), scripts=False)
    assert plain.listed[0] is plain[0] and plain[0].weight.shape == (C, 1, 3, 3)


class Derived(cw.nn.LayerNorm):
    def forward(self, input):
        return -super().forward(input)


class Calling(nn.Module):
    def forward(self, x):
        return cw.glu(x)


class CallingThroughOthers(nn.Module):
    def forward(self, x):
        return self.halves(x)

    def halves(self, x):
        return tuple(gated(half) for half in x.chunk(2))


def gated(x):
    return cw.glu(x)


def test_a_frozen_layer_stays_frozen():
    frozen, free = LAYERS["scaled"]().requires_grad_(False), LAYERS["scaled"]()
    assert [one.requires_grad for one in cw.plain(nn.Sequential(frozen, free)).parameters()] == [False] * 2 + [True] * 2


def test_what_cannot_be_replaced_is_named():
    with pytest.raises(ValueError, match="1 is a Derived"):
        cw.plain(nn.Sequential(pointwise(), Derived(C)))
    for layer in (Calling(), CallingThroughOthers()):
        with pytest.warns(UserWarning, match="the forward of 0 calls chanwise"):
            cw.plain(nn.Sequential(layer))
    with pytest.raises(ValueError, match=r"is a graph that calls chanwise\._glu"):
        cw.plain(torch.export.export(Calling(), (image(),)).module())
    with pytest.raises(ValueError, match="has seen no data"):
        cw.plain(cw.prepare_qat(plain_network()))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        cw.plain(cw.glu)


WITHOUT_CHANWISE = """
import sys, torch
sys.modules["chanwise"] = None
saved = torch.load(sys.argv[1], weights_only=False)
for model in (saved["model"], torch.jit.script(saved["model"]), torch.jit.load(sys.argv[2])):
    torch.testing.assert_close(model(saved["x"]), saved["y"], rtol=0, atol=0.02)
"""


def test_it_loads_where_chanwise_cannot_be_imported(tmp_path):
    layers = [randomised(LAYERS[name]()) for name in ("layer_norm", "norm", "drop_in", "same")]
    model, x = (
        nn.Sequential(*layers, cw.fuse(plain_network()), cw.convert(calibrated(plain_network(), image()))),
        image(12, 12),
    )
    torch.save({"model": (plain := cw.plain(model)), "x": x, "y": model(x)}, tmp_path / "model.pt")
    torch.jit.script(plain).save(tmp_path / "scripted.pt")
    result = run_python("-c", WITHOUT_CHANWISE, tmp_path / "model.pt", tmp_path / "scripted.pt")
    assert result.returncode == 0, result.stderr
