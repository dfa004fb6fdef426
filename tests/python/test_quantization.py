"""Quantisation-aware training, conversion to int8, and the saved format."""

import copy
import io
import math
import re
from pathlib import Path

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.torch.quantization import FloatConv, Int8Conv, Observer, QatConv, calibrating, convert, load, prepare_qat
from support import VECTOR, counting, needs_cuda, on_chanwise, run_python, table
from torch import nn
from torch.testing import assert_close

PADDING_MODES = ["zeros", "reflect", "replicate", "circular"]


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


def assert_within_a_step(y, expected, step):
    assert (y.shape, y.dtype, y.device) == (expected.shape, expected.dtype, expected.device)
    assert ((y.double() / step).round() - (expected.double() / step).round()).abs().max() <= 1


def assert_near_float(y, expected):
    """Each rounding adds under a percent, and a wrong padding, norm or activation tens of percent."""
    assert (y - expected).norm() < 0.05 * expected.norm()


def saved_and_read(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


# The definitions


@table(min_max=("min_max", -10, 4), moving_average=("moving_average", -1.8, 2.11))
def test_an_observer_follows_the_extremes(row, device):
    kind, low, high = row
    observer = Observer(kind, device)
    for batch in ([0.0, 2], [], [-10.0, 1], [-9.0, 4]):
        observer(torch.tensor(batch, device=device))
    assert [observer.min.item(), observer.max.item()] == pytest.approx([low, high])
    assert observer.scale().item() == pytest.approx(max(-low, high) / 127.5)


def known_layer(device):
    """f = 3 / sqrt(3 + 1), so w' = (127, -2.25, 3.75) / 64 and b' = 1 + 1.5 * (2 - 1). The second gamma is 0."""
    conv, batch_norm = nn.Conv1d(2, 2, 3, groups=2), nn.BatchNorm1d(2, eps=1)
    conv.weight.data[:], conv.bias.data[:] = torch.tensor([127, -2.25, 3.75]) / 96, 2
    batch_norm.weight.data[:], batch_norm.bias.data[:] = torch.tensor([3, 0]), 1
    batch_norm.running_mean[:], batch_norm.running_var[:] = 1, 3
    layer = QatConv(FloatConv(conv, batch_norm, "relu")).to(device).eval()
    for observer, scale in ((layer.input_observer, 0.5), (layer.output_observer, 2)):
        observer.max.fill_(127.5 * scale)
        observer.batches.fill_(1)
    return layer


def test_a_layer_worked_out_by_hand(device):
    layer = known_layer(device)
    int8 = convert(layer)
    assert int8.weight.tolist() == [[[127, -2, 4]], [[0, 0, 0]]]
    assert int8.w_scale.tolist() == pytest.approx([1 / 64, 1e-5])
    assert (int8.bias.tolist(), int8.x_scale, int8.y_scale) == ([320, 200_000], 0.5, 2)

    # The steps are 2 (a tie), 4 (a tie), -128, 127, 0 and 0, so the sums are 54, 1592, -16190 and 16449, in 1/128.
    x = torch.tensor([1.25, 1.75, -100, 100, 0, 0], device=device).expand(1, 2, 6)
    expected = torch.tensor([0.0, 12, 0, 128], device=device)
    assert_close(layer(x)[0, 0], expected)
    with on_chanwise():
        assert_close(int8(x)[0, 0], expected)


def test_a_bias_saturates_to_int32(device):
    layer = known_layer(device)
    layer.norm.bias.data[:] = torch.tensor([-1e9, 1e9])
    int8 = convert(layer)
    assert int8.bias.tolist() == [-(2**31), 2**31 - 1]
    assert int8(torch.full((1, 2, 3), -50.0, device=device)).flatten().tolist() == [0, 254]


def fake(t, scale, least=-128, most=127):
    steps = (t / scale).round().detach()
    return steps.clamp(least, most) * scale + (t - t.detach()) * ((least <= steps) & (steps <= most))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("per_channel", [True, False])
def test_training_follows_the_formula(groups, per_channel, device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=groups), norm(), nn.ReLU()).to(device)
    prepared = prepare_qat(model, per_channel=per_channel)
    (layer,) = layers(prepared, QatConv)
    x = images(device).requires_grad_()
    with calibrating(prepared):
        prepared(x / 2)  # so that some of x is clamped
    y = prepared(x)

    conv, batch_norm, relu = model
    f = (batch_norm.weight / (batch_norm.running_var + 1e-5).sqrt())[:, None, None]
    folded = f[:, None] * conv.weight
    w_scale = folded.detach().abs().amax((1, 2, 3) if per_channel else (), keepdim=True) / 127
    u = F.conv2d(fake(x, layer.input_observer.scale()), fake(folded, w_scale, -127), groups=groups) / f
    step = layer.output_observer.scale()
    expected = fake(relu(batch_norm(u + conv.bias[:, None, None])), step)

    assert_within_a_step(y, expected, step)
    assert_close(layer.norm.state_dict(), batch_norm.state_dict())
    dy = torch.randn_like(y)
    gradients = torch.autograd.grad(y, [x, layer.weight, *layer.norm.parameters()], dy)
    wanted = torch.autograd.grad(expected, [x, conv.weight, *batch_norm.parameters()], dy)
    assert (wanted[0] == 0).any()
    for gradient, want in zip(gradients, wanted, strict=True):
        assert (gradient - want).norm() <= y.numel() * torch.finfo().eps * want.norm()


def test_a_gamma_of_zero_stays_finite_and_can_grow(device):
    model = nn.Sequential(depthwise(), norm()).to(device)
    model[1].weight.data[:2] = torch.tensor([0, 1e-42])
    prepared, x = prepare_qat(model), images(device)
    y = prepared(x)
    y.backward(torch.randn_like(y))
    assert y.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    assert layers(prepared, nn.BatchNorm2d)[0].weight.grad[:2].abs().min() > 0.01
    int8 = convert(prepared)
    assert (int8(x)[:, 0] - model[1].bias[0]).abs().max() <= layers(int8, Int8Conv)[0].y_scale / 2


# Layers and models


@table(
    conv=lambda: [depthwise()],
    conv_relu=lambda: [depthwise(bias=False), nn.ReLU(inplace=True)],
    conv_norm=lambda: [depthwise(bias=False), norm(affine=False)],
    conv_norm_relu=lambda: [depthwise(), norm(nn.SyncBatchNorm), nn.Identity(), nn.ReLU()],
    multiplier=lambda: [nn.Conv2d(4, 8, (3, 2), (2, 1), (2, 0), (1, 2), groups=4), norm(channels=8), nn.Hardswish()],
    one_dimension=lambda: [nn.Conv1d(4, 4, 4, padding="same", groups=4), norm(nn.BatchNorm1d), nn.ReLU()],
    drop_in=lambda: [DepthWiseConv2dImplicitGEMM(4, (13, 5)), norm()],
    ours=lambda: [cw.nn.DepthwiseConv2d(4, 4, 2, "same", activation="hswish")],
    ours_one_dimension=lambda: [cw.nn.DepthwiseConv1d(4, 3, padding=[(2, 0)]), norm(nn.BatchNorm1d)],
    dense=lambda: [nn.Conv2d(4, 4, (2, 3), padding="same"), norm(), nn.ReLU()],
    grouped=lambda: [nn.Conv2d(4, 6, 3, 2, (1, 2), groups=2, padding_mode="circular")],
    dense_one_dimension=lambda: [nn.Conv1d(4, 4, 3, padding=2, padding_mode="replicate"), norm(nn.BatchNorm1d)],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_three_forms_agree(row, device):
    model = nn.Sequential(*row()).to(device).eval()
    x = images(device) if model[0].weight.ndim == 4 else images(device).flatten(2)
    prepared = calibrated(model, x)
    converted = convert(prepared)
    (qat,), (int8,) = layers(prepared, QatConv), layers(converted, Int8Conv)
    assert list(converted.children()) == [int8] and int8.weight.dtype == torch.int8

    activation = "identity" if len(model) == 1 else qat.activation
    assert_close(FloatConv(model[0], qat.norm, activation)(x), model(x))
    assert_near_float(prepared(x), model(x))
    with on_chanwise(at_least=int8.is_depthwise):
        assert_within_a_step(converted(x), prepared(x), int8.y_scale)
    assert_within_a_step(converted(x[0]), prepared(x)[0], int8.y_scale)


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, residual=3 * x.flip(1))


@pytest.mark.parametrize("activation", ["identity", "relu", "hswish", "sigmoid", "silu"])
def test_a_fused_layer_keeps_its_residual_and_activation(activation, device):
    model = Residual(cw.nn.DepthwiseConv2d(4, 3, padding=1, activation=activation, device=device))
    prepared = calibrated(model, x := images(device))
    converted = convert(prepared)
    assert converted.layer.residual_scale == pytest.approx(3 * converted.layer.x_scale)
    assert_near_float(converted(x), model(x))
    assert_within_a_step(converted(x), prepared(x), converted.layer.y_scale)
    assert_same(load(model, converted.state_dict())(x), converted(x))


def test_a_value_that_is_also_a_residual_stays_float():
    class Twice(Residual):
        def forward(self, x):
            return self.layer(x, x)

    model, x = nn.Sequential(depthwise(), Twice(cw.nn.DepthwiseConv2d(4, 3, padding=1))), images()
    assert_near_float(convert(calibrated(model, x))(x), model(x))


def test_a_norm_after_a_residual_or_an_activation_is_not_folded():
    inner = Residual(cw.nn.DepthwiseConv2d(4, 3, padding=1))
    model, x = nn.Sequential(inner, norm(), depthwise(), nn.ReLU(), norm()).eval(), images()
    converted = convert(calibrated(model, x))
    assert len(layers(converted, nn.BatchNorm2d)) == 2
    assert_near_float(converted(x), model(x))


def test_neighbours_hand_on_int8(device):
    model, x = network().to(device).eval(), images(device)
    prepared = calibrated(model, x)
    assert [layer.input_observer.batches for layer in layers(prepared, QatConv)] == [1, 1, 1]
    first, second, third = layers(convert(prepared), Int8Conv)
    assert first.y_scale == second.x_scale and first(x).dtype == torch.int8
    assert second(first(x)).dtype == third(x).dtype == torch.float32
    assert_near_float(convert(prepared)(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("how", ["before", "after", "autocast"])
def test_other_types_and_channels_last(dtype, how, device):
    is_autocast = how == "autocast" and dtype != torch.float64
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), depthwise(), norm())
    model.to(device, dtype if how == "before" else None, memory_format=torch.channels_last)
    x = images(device).to(torch.float32 if is_autocast else dtype, memory_format=torch.channels_last)
    prepared = prepare_qat(model) if is_autocast else prepare_qat(model).to(dtype)
    with torch.autocast(device, dtype if is_autocast else None, enabled=is_autocast):
        prepared(x).square().mean().backward()
        converted = convert(prepared)
        y, expected = converted(x), prepared.eval()(x)
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    assert y.dtype == dtype
    # On a GPU, PyTorch's own float64 convolution puts the channels first.
    assert y.is_contiguous(memory_format=torch.channels_last) or (device, dtype) == ("cuda", torch.float64)
    assert_within_a_step(y, expected, layers(converted, Int8Conv)[1].y_scale)


def test_a_converted_model_moves_and_keeps_its_scales(device):
    converted = convert(calibrated(network(), images()))
    before = snapshot(converted)
    converted.to(device, torch.bfloat16)
    assert_close(converted.state_dict(), before, rtol=0, atol=0, check_device=False)
    assert converted(images(device, torch.bfloat16)).dtype == torch.bfloat16


@needs_cuda
def test_no_form_waits_for_the_gpu():
    prepared = calibrated(network().cuda(), x := images("cuda"))
    converted = convert(prepared)

    def run():
        prepared.train()(x).sum().backward()
        return prepared.eval()(x), converted(x)

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        outputs = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(y.isfinite().all() for y in outputs)


def test_a_converted_model_compiles_and_exports(device):
    converted = convert(calibrated(network().to(device), x := images(device)))
    assert_same(torch.compile(converted, backend="aot_eager", fullgraph=True)(x), converted(x))
    assert_same(torch.export.export(converted, (x,)).module()(x), converted(x))


def test_each_mode_moves_only_what_it_should():
    model = network()
    original, prepared = snapshot(model), prepare_qat(model)

    def moved(x):
        before = snapshot(prepared)
        prepared(x)
        return {key.split(".")[1] for key, value in prepared.state_dict().items() if not value.equal(before[key])}

    with calibrating(prepared):
        assert moved(images()) == {"input_observer", "output_observer"}
    assert moved(images()) == {"input_observer", "output_observer", "norm"}
    for observer in layers(prepared, Observer):
        observer.eval()
    assert moved(images()) == {"norm"}
    prepared.eval()
    assert moved(9 * images()) == set()

    convert(prepared)
    assert len(layers(prepared, QatConv)) == 3
    assert_same(model.state_dict(), original)


class Untraceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block = nn.ModuleList([depthwise()]), nn.Sequential(depthwise(), norm(), nn.ReLU())

    def forward(self, x):
        x = self.stem[0](x.to(self.stem[0].weight.dtype))
        return self.block(x) if len(x) > 1 else x


def test_code_that_does_not_trace_is_quantised_too(device):
    model, x = Untraceable().to(device).eval(), images(device)
    converted = convert(calibrated(model, x))
    assert {layer.name: layer.activation for layer in layers(converted, Int8Conv)} == {
        "stem.0": "identity",
        "block.0": "relu",
    }
    y = converted(x)
    assert_near_float(y, model(x))
    assert_same(load(Untraceable().to(device), saved_and_read(converted.state_dict()))(x), y)
    assert_same(saved_and_read(converted, weights_only=False)(x), y)


def test_a_float_layer_marks_a_group_by_hand():
    model, x = Untraceable().eval(), images()
    model.stem[0] = FloatConv(depthwise(), norm(), "relu").eval()
    prepared = calibrated(model, x)
    assert isinstance(prepared.stem[0], QatConv)
    assert_near_float(prepared(x), model(x))


class DropsInAMethod(nn.Sequential):
    def forward(self, x):
        return self.drop(super().forward(x))

    def drop(self, x):
        return F.dropout(x, training=self.training)


def test_code_that_reads_the_mode_still_follows_it():
    prepared, x = prepare_qat(DropsInAMethod(depthwise())), images()
    assert not prepared(x).equal(prepared(x))
    converted = convert(prepared)
    assert_same(converted(x), converted(x))


def test_a_timm_model_runs_every_depthwise_layer_on_the_kernels():
    timm = pytest.importorskip("timm")
    model, x = timm.create_model("mobilenetv2_035").eval(), torch.randn(2, 3, 32, 32)
    converted = convert(calibrated(model, x))
    assert len(layers(converted, Int8Conv)) == len(layers(model, nn.Conv2d))
    with counting() as calls:
        assert converted(x).isfinite().all()
    assert calls == {VECTOR: sum(conv.groups > 1 for conv in layers(model, nn.Conv2d))}


def test_a_fused_model_trains(device):
    model, x = network().to(device).eval(), images(device)
    prepared = prepare_qat(cw.fuse(model)).train()
    prepared(x).square().mean().backward()
    assert all(layer.weight.grad.any() for layer in layers(prepared, QatConv))
    assert_near_float(convert(prepared)(x), model(x))


def test_layers_stay_float_on_request_or_with_a_warning():
    model = network()
    model[6].register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="stay in floating point: 6 has hooks"):
        assert [layer.name for layer in layers(prepare_qat(model, skip=["0"]), QatConv)] == ["3"]


@table(
    observer=(lambda: prepare_qat(network(), observer="mean"), 'observer must be "moving_average" or "min_max"'),
    skip=(lambda: prepare_qat(network(), skip=["stem"]), r"skip names \['stem'\]"),
    no_convolution=(lambda: prepare_qat(nn.Linear(2, 2)), "no convolution"),
    unprepared=(lambda: convert(network()), "what prepare_qat returned"),
    convert_without_data=(lambda: convert(prepare_qat(network())), "layer '0' has seen no data"),
    evaluate_without_data=(lambda: prepare_qat(network()).eval()(images()), "layer '0' has seen no data"),
    infinite_data=(lambda: convert(calibrated(network(), images() / 0)), "layer '0' needs a finite and positive"),
    channels=(lambda: prepare_qat(network())(images()[:, :3]), "layer '0' takes 4 channels"),
    new_residual=(lambda: convert(calibrated(depthwise(), images()))(images(), images()), "got a residual"),
    three_dimensions=(lambda: FloatConv(nn.Conv3d(1, 1, 1)), "three-dimensional"),
    norm=(lambda: FloatConv(depthwise(), norm(channels=3)), "batch norm of 4 channels"),
    activation=(lambda: FloatConv(cw.nn.DepthwiseConv2d(4, 3, activation="relu"), norm()), "ends in relu"),
)
def test_a_mistake_is_a_clear_error(row):
    call, words = row
    with pytest.raises(ValueError, match=words):
        call()


# Saving


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_the_padding_mode_survives_every_step(mode, device):
    model, x = network(mode).to(device).eval(), images(device)
    prepared = calibrated(model, x)
    resumed = prepare_qat(network("zeros").to(device)).eval()
    resumed.load_state_dict(saved_and_read(prepared.state_dict()))
    converted = convert(resumed)
    reloaded = load(network("zeros").to(device), saved_and_read(converted.state_dict()))
    assert [layer.padding_mode for layer in layers(reloaded, Int8Conv)] == [mode, mode, "zeros"]
    assert_same(reloaded(x), convert(prepared)(x))
    assert_near_float(reloaded(x), model(x))


def test_a_state_without_a_padding_mode_loads_as_zeros():
    converted = convert(calibrated(network("circular"), images()))
    converted.load_state_dict({}, strict=False)
    assert layers(converted, Int8Conv)[0].padding_mode == "circular"
    converted.load_state_dict({key: value for key, value in converted.state_dict().items() if "padding" not in key})
    assert {layer.padding_mode for layer in layers(converted, Int8Conv)} == {"zeros"}


def test_the_format():
    state = convert(calibrated(depthwise(padding_mode="replicate"), images(), images())).state_dict()
    scalar = (torch.float32, ())
    assert {key: (value.dtype, value.shape) for key, value in state.items()} == {
        "version": (torch.int64, ()),
        "padding_mode": (torch.int64, ()),
        "weight": (torch.int8, (4, 1, 3, 3)),
        "bias": (torch.int32, (4,)),
        "w_scale": (torch.float32, (4,)),
        "x_scale": scalar,
        "y_scale": scalar,
        "residual_scale": scalar,
    }
    assert (state["version"], state["padding_mode"]) == (1, 2)


@table(
    newer=("version", 2, "was saved in version 2 .* upgrade chanwise"),
    padding_mode=("padding_mode", 4, "was saved with the unknown padding mode 4"),
    zero=("x_scale", 0.0, "needs a finite and positive x_scale"),
    infinite=("y_scale", math.inf, "needs a finite and positive y_scale"),
    negative=("residual_scale", -1.0, "needs a finite and positive residual_scale"),
    not_a_number=("w_scale", [1, math.nan, 1], "needs a finite and positive w_scale"),
    two_scales=("x_scale", [1.0, 1.0], "needs its x_scale as floats of shape"),
    no_scale=("y_scale", None, "needs its y_scale"),
    no_bias=("bias", None, "needs its bias"),
    float_bias=("bias", [1.0, 2, 3], "needs its bias as torch.int32"),
    shape=("w_scale", [1.0], "needs its w_scale as floats of shape"),
)
def test_a_bad_state_is_refused_before_anything_is_loaded(row, device):
    key, value, words = row
    converted, other = (convert(calibrated(network().to(device), images(device))) for _ in range(2))
    before, state = snapshot(converted), other.state_dict()
    if value is None:
        del state[f"6.{key}"]
    else:
        state[f"6.{key}"] = torch.tensor(value)
    with pytest.raises(ValueError, match=f"layer '6' {words}"):
        converted.load_state_dict(state)
    assert_same(converted.state_dict(), before)


def test_the_example_stays_within_a_point_of_float():
    pytest.importorskip("sklearn")
    result = run_python(Path(__file__).parents[2] / "examples/quantize_digits.py")
    assert result.returncode == 0, result.stderr
    original, *others = map(float, re.findall(r"accuracy +([\d.]+)%", result.stdout))
    assert original > 90 and len(others) == 4 and min(others) >= original - 1 and others[-1] == others[-2]
    assert not re.search(r"int8.*(\{\}|'torch'|'reference')", result.stdout)
