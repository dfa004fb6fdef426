"""Quantisation-aware training, conversion to int8, and the saved format."""

import copy
import math
import re

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.torch.quantization import FloatConv, Int8Conv, Observer, QatConv, calibrating, convert, load, prepare_qat
from quantizing import (
    assert_agrees,
    assert_channels_near_float,
    assert_near_float,
    assert_same,
    calibrated,
    depthwise,
    either_rounding,
    images,
    layers,
    network,
    norm,
    saved_and_read,
    snapshot,
)
from support import ROOT, needs_cuda, on_chanwise, run_python, table
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

PADDING_MODES = ["zeros", "reflect", "replicate", "circular"]
OBSERVERS = ["recent", "moving_average", "min_max"]


# The definitions


@table(recent=("recent", -10, 4), min_max=("min_max", -10, 4), moving_average=("moving_average", -1.8, 2.11))
def test_an_observer_follows_the_extremes_of_each_channel(row, device):
    kind, low, high = row
    whole, apart = Observer(kind, device), Observer(kind, device, channels=2)
    for batch in ([0.0, 2], [], [-10.0, 1], [-9.0, 4]):
        whole(x := torch.tensor(batch, device=device))
        apart(torch.stack([x, -2 * x], 1))
    assert [whole.min.item(), whole.max.item()] == pytest.approx([low, high])
    assert whole.scale().item() == pytest.approx(1.5 * (high - low) / 255)
    assert apart.min.tolist() + apart.max.tolist() == pytest.approx([low, -2 * high, high, -2 * low])
    assert apart.mean.tolist() == pytest.approx([-2, 4])


def test_the_default_observer_keeps_a_peak_for_32_steps_and_at_most_64():
    for start in (0, 31, 32):
        observer, widest = prepare_qat(depthwise()).input_observer, []
        for size in [1] * start + [50] + [1] * 64:
            observer(torch.full((1, 4, 1, 1), float(size)))
            widest.append(observer.max[0].item())
        assert widest[start : start + 33] == [50] * 33 and widest[-1] == 1


@pytest.mark.parametrize("observer", OBSERVERS)
def test_the_headroom_shrinks_as_more_values_are_seen(observer):
    few, many = Observer(observer, "cpu"), Observer(observer, "cpu")
    few(torch.linspace(-1, 1, 100)), many(torch.linspace(-1, 1, 100_000))
    assert [few.scale().item(), many.scale().item()] == pytest.approx([1.5 * 2 / 255, 1.1 * 2 / 255])


@pytest.mark.parametrize("groups", [1, 8])
def test_rounding_keeps_the_sum_of_each_window(groups, device):
    model = nn.Conv2d(8, 8, 5, groups=groups).to(device, memory_format=torch.channels_last)
    model.weight.data[..., 0, :] = 0
    int8 = convert(calibrated(model, torch.randn(2, 8, 6, 6, device=device)))
    errors = int8.weight - model.weight * int8.x_scale.view(groups, -1, 1, 1) / int8.w_scale.view(8, 1, 1, 1)
    assert errors.sum((2, 3)).abs().max() < 0.501 < errors.abs().max() < 1
    assert not int8.weight[..., 0, :].any()


def test_a_layer_worked_out_by_hand(device):
    """f = 3 / sqrt(3 + 1), so w' = (127, -2.375, 3.75) / 64 and b' = 1 + 1.5 * (2 - 1). The second gamma is 0."""
    conv, batch_norm = nn.Conv1d(2, 2, 3, padding=1, groups=2), nn.BatchNorm1d(2, eps=1)
    conv.weight.data[:], conv.bias.data[:] = torch.tensor([127, -2.375, 3.75]) / 96, 2
    batch_norm.weight.data[:], batch_norm.bias.data[:] = torch.tensor([3, 0]), 1
    batch_norm.running_mean[:], batch_norm.running_var[:] = 1, 3
    # With its headroom the range is [-18, 109.5]. The mean is 32. To keep the filter's sum, -2.375 goes to -3,
    # which leaves it 0.375 / 64 too low.
    seen = torch.tensor([-12.0, 73, 35], device=device).expand(1, 2, 3)
    layer = calibrated(FloatConv(conv, batch_norm, "relu").to(device), seen)
    int8 = convert(layer)
    assert (int8.x_scale.tolist(), int8.x_zero_point.tolist()) == ([0.5, 0.5], [-92, -92])
    assert int8.weight.tolist() == [[[127, -3, 4]], [[0, 0, 0]]]
    assert [int8.w_scale[0].item(), *int8.bias.tolist()] == pytest.approx([1 / 128, 2.6875, 1])

    # From the zero point, the steps are 2 (a tie), 4 (a tie), -36, 219 and 0, between two zeros of padding.
    x = torch.tensor([1.25, 1.75, -100, 200, 0], device=device).expand(1, 2, 5)
    sums = torch.tensor([10.0, 98, 1492, -5229, 27813], device=device)
    expected = torch.stack([(sums / 128 + 2.6875).relu(), torch.ones_like(sums)])[None]
    assert_close(layer(x), expected)
    with on_chanwise():
        assert_close(int8(x), expected)


def fake(t, scale, least, most):
    steps = (t / scale).round().detach()
    return steps.clamp(least, most) * scale + (t - t.detach()) * ((least <= steps) & (steps <= most))


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("per_channel", [True, False])
def test_training_follows_the_formula(groups, per_channel, device):
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=groups), norm(), nn.ReLU()).to(device)
    x = images(device).requires_grad_()
    prepared = calibrated(model, x / 2, per_channel=per_channel, round_all=True)  # so that some of x is clamped
    (layer,), (int8,) = layers(prepared, QatConv), layers(convert(prepared), Int8Conv)
    prepared.train()
    for observer in layers(prepared, Observer):
        observer.eval()
    y = prepared(x)

    def activation(t, scale, zero_point):
        zero_point = zero_point.float().view(4, 1, 1)
        return fake(t, scale.view(4, 1, 1), -128 - zero_point, 127 - zero_point)

    def along_inputs(values):
        return values.view(groups, -1).repeat_interleave(4 // groups, 0)[..., None, None]

    conv, batch_norm, relu = model
    rounded_x = activation(x, int8.x_scale, int8.x_zero_point)
    variance = F.conv2d(rounded_x, conv.weight, groups=groups).var((0, 2, 3))
    f = (batch_norm.weight / (variance + 1e-5).sqrt()).detach().view(4, 1, 1, 1) * along_inputs(int8.x_scale)
    w_scale = (f * conv.weight).detach().abs().amax((1, 2, 3) if per_channel else (), keepdim=True) / 127
    weight = fake(f * conv.weight, w_scale, -127, 127) / f
    drift = ((weight - conv.weight) * along_inputs(x.mean((0, 2, 3)) / 2)).sum((1, 2, 3)).detach()
    u = batch_norm(F.conv2d(rounded_x, weight, conv.bias - drift, groups=groups))
    expected = relu(activation(u, int8.y_scale, int8.y_zero_point))

    assert_agrees(y, expected)
    assert_close(layer.norm.state_dict(), batch_norm.state_dict())
    dy = torch.randn_like(y)
    gradients = torch.autograd.grad(y, [x, layer.weight, *layer.norm.parameters()], dy)
    wanted = torch.autograd.grad(expected, [x, conv.weight, *batch_norm.parameters()], dy)
    assert (wanted[0] == 0).any()
    for gradient, want in zip(gradients, wanted, strict=True):
        assert (gradient - want).norm() <= y.numel() * torch.finfo().eps * want.norm()
    assert (len(int8.w_scale.unique()) > 1) == per_channel


@pytest.mark.parametrize("per_channel", [True, False])
def test_a_gamma_of_zero_stays_finite_and_can_grow(per_channel, device):
    model = nn.Sequential(depthwise(), norm()).to(device)
    model[1].weight.data[:2] = torch.tensor([0, 1e-42])
    prepared, x = prepare_qat(model, per_channel=per_channel), images(device)
    y = prepared(x)
    y.backward(torch.randn_like(y))
    assert y.isfinite().all() and all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    assert layers(prepared, nn.BatchNorm2d)[0].weight.grad[:2].abs().min() > 0.01
    assert (convert(prepared)(x)[:, 0] == model[1].bias[0]).all()


# Hard data


@either_rounding
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_channels_of_very_different_size(groups, round_all, device):
    """Each layer weighs the channels alike again, and then spreads them the other way."""
    sizes = torch.logspace(-3, 3, 4)
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1, groups=groups, bias=False))
    model[0].weight.data *= sizes.view(4, 1, 1, 1)
    model[0].bias.data = sizes / 2
    model[2].weight.data *= sizes.flip(0).view(4, 1, 1, 1)
    model[2].weight.data /= sizes.view(groups, -1, 1, 1).repeat_interleave(4 // groups, 0)
    model, x = model.to(device), images(device)
    assert_channels_near_float(convert(calibrated(model, x, round_all=round_all))(x), model(x))


@either_rounding
@pytest.mark.parametrize("size", [1e-20, 1e-6, 1e12])
@pytest.mark.parametrize("weights", [1e-9, 1])
def test_tiny_and_huge_values(size, weights, round_all, device):
    model = nn.Sequential(depthwise(bias=False), nn.Conv2d(4, 4, 1, bias=False)).to(device)
    model[0].weight.data *= weights
    x = size * images(device)
    prepared = calibrated(model, x, round_all=round_all)
    for form in (prepared, convert(prepared)):
        assert_near_float(form(x) / size / weights, model(x) / size / weights)


@either_rounding
def test_a_bias_far_above_its_channel_s_products(round_all, device):
    model, x = nn.Sequential(depthwise(), norm()).to(device).eval(), 1e-3 * images(device)
    model[1].weight.data[:2], model[1].bias.data[:2] = 1e-9, torch.tensor([-3.0, 3e4])
    prepared = calibrated(model, x, round_all=round_all)
    for form in (prepared, convert(prepared)):
        assert_channels_near_float(form(x), model(x))


@table(dead=0.0, fired_once=0.2)
def test_a_channel_that_wakes_after_calibration(row, device):
    model, x = nn.Sequential(nn.ReLU(), depthwise(bias=False)).to(device), images(device)
    seen = torch.randn(16, 4, 16, 16, device=device)
    seen[:, 0] = -1
    seen[0, 0, 0, 0] = row
    assert_channels_near_float(convert(calibrated(model, seen))(x), model(x))


def test_a_layer_that_saw_only_zeros(device):
    model, x = depthwise().to(device), images(device)
    assert_near_float(convert(calibrated(model, 0 * x))(x), model(x))


@either_rounding
def test_relu6_bounds_the_output(round_all, device):
    model, x = nn.Sequential(depthwise(), norm(), nn.ReLU6()).to(device).eval(), images(device)
    model[1].weight.data[:2] = 200
    (int8,) = layers(converted := convert(calibrated(model, x, round_all=round_all)), Int8Conv)
    assert int8.activation == "relu6" and [extreme.item() for extreme in converted(x).aminmax()] == [0, 6]
    assert not round_all or int8.y_scale.max() < 6 / 127
    assert_channels_near_float(converted(x)[:, 2:], model(x)[:, 2:])


def test_the_bias_takes_back_the_drift_of_rounded_weights(device):
    model, x = nn.Conv2d(4, 4, 3).to(device), 100 + images(device)
    model.weight.data -= model.weight.mean((1, 2, 3), keepdim=True)
    assert_near_float(convert(calibrated(model, x))(x), model(x))


@either_rounding
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_spoil_nothing(bad, observer, round_all, device):
    model, x = network().to(device).eval(), images(device)
    spotted = x.clone()
    spotted[0, 0, 0, 0] = bad
    options = {"observer": observer, "round_all": round_all}
    assert_near_float(convert(calibrated(model, spotted, **options))(x), model(x))

    prepared = prepare_qat(model, **options).train()
    for batch in (torch.full_like(x, bad), x, spotted, torch.full_like(x, bad), x):
        prepared(batch).sum().backward()
    assert all(tensor.isfinite().all() for tensor in prepared.state_dict().values())
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    assert_close(layers(prepared, QatConv)[0].input_observer.max, x.amax((0, 2, 3)))


# Training


class Head(nn.Module):
    """Runs one tower on every level."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.tower, self.reentrant = (
            nn.Sequential(depthwise(), norm(), nn.ReLU(), nn.Conv2d(4, 4, 1), norm()),
            reentrant,
        )

    def forward(self, levels):
        if self.reentrant is None:
            return [self.tower(level) for level in levels]
        return [checkpoint(self.tower, level, use_reentrant=self.reentrant) for level in levels]


@pytest.mark.parametrize("observer", OBSERVERS)
@table(widest_first=[8] + [1] * 70, widest_last=[1, 2, 8])
def test_the_calls_of_a_step_count_as_one_batch(row, observer, device):
    steps = [[gain * size * images(device) for size in row] for gain in (2, 1)]
    apart, together = (prepare_qat(Head().to(device), observer=observer) for _ in range(2))
    with calibrating(apart), calibrating(together):
        for levels in steps:
            apart(levels), together([torch.cat(levels)])
    found, expected = (layers(model, QatConv)[0].input_observer for model in (apart, together))
    assert_close([found.min, found.max, found.samples], [expected.min, expected.max, expected.samples])
    assert found.batches == 2


@either_rounding
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_recomputes_the_same_values_and_is_observed_once(reentrant, per_channel, round_all, device):
    """Both the later levels and a second call of the model come between a forward pass and its recomputation."""
    levels = [(size * images(device)).requires_grad_() for size in (1, 5, 30)]

    def trained(model):
        model = prepare_qat(model.to(device), observer="moving_average", per_channel=per_channel, round_all=round_all)
        sum(y.sin().sum() for y in model(levels[:2]) + model(levels[2:])).backward()
        observed = [observer.state_dict() for observer in layers(model, Observer)]
        return observed, [layer.weight.grad for layer in layers(model, QatConv)]

    plain, checkpointed = Head(), Head(reentrant)
    checkpointed.load_state_dict(plain.state_dict())
    (observed, gradients), (expected_observed, expected) = trained(checkpointed), trained(plain)
    assert_same(observed, expected_observed)
    for gradient, want in zip(gradients, expected, strict=True):
        assert (gradient - want).norm() <= 1e-5 * want.norm()  # the levels are summed in another order


def floats_only(model):
    average = copy.deepcopy(model)

    def update():
        for mine, theirs in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if mine.is_floating_point():
                mine.lerp_(theirs, 0.001)

    return average, update


def by_timm(name, **options):
    def start(model):
        ema = getattr(pytest.importorskip("timm.utils"), name)(model, decay=0.999, **options)
        return ema.ema if name == "ModelEma" else ema.module, lambda: ema.update(model)

    return start


def by_torch(use_buffers):
    def start(model):
        ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=use_buffers)
        return ema.module, lambda: ema.update_parameters(model)

    return start


@either_rounding
@table(
    floats_only=floats_only,
    timm=by_timm("ModelEma"),
    timm_2=by_timm("ModelEmaV2"),
    timm_3=by_timm("ModelEmaV3"),
    torch=by_torch(use_buffers=False),
    torch_with_buffers=by_torch(use_buffers=True),
)
def test_a_moving_average_of_the_state_has_the_right_ranges_from_the_start(row, round_all, device):
    model = nn.Sequential(depthwise(padding_mode="circular"), nn.ReLU(), depthwise()).to(device)
    prepared, x = prepare_qat(model, round_all=round_all), images(device)
    average, update = row(prepared)
    for _ in range(3):
        prepared(x)
        update()
    assert_near_float(average.eval()(x), model(x))
    assert_near_float(convert(average)(x), model(x))
    with calibrating(average):
        average(x)
    assert_near_float(average(x), model(x))


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs Gloo")
def test_training_under_distributed_data_parallel():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        alone, levels = prepare_qat(Head(reentrant=False)), [images(), 3 * images()]
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        for model in (alone, wrapped) * 2:
            sum(y.sin().sum() for y in model(levels)).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same(wrapped.module.state_dict(), alone.state_dict())
    assert_close([one.grad for one in wrapped.parameters()], [one.grad for one in alone.parameters()])


# Layers and models


@table(
    conv=lambda: [depthwise()],
    conv_relu=lambda: [depthwise(bias=False), nn.ReLU(inplace=True)],
    conv_norm=lambda: [depthwise(bias=False), norm(affine=False)],
    conv_norm_relu=lambda: [depthwise(), norm(nn.SyncBatchNorm), nn.Identity(), nn.ReLU()],
    conv_norm_relu6=lambda: [depthwise(padding_mode="reflect"), norm(), nn.ReLU6()],
    multiplier=lambda: [nn.Conv2d(4, 8, (3, 2), (2, 1), (2, 0), (1, 2), groups=4), norm(channels=8), nn.Hardswish()],
    one_dimension=lambda: [nn.Conv1d(4, 4, 4, padding="same", groups=4), norm(nn.BatchNorm1d), nn.ReLU()],
    drop_in=lambda: [DepthWiseConv2dImplicitGEMM(4, (13, 5)), norm()],
    ours=lambda: [cw.nn.DepthwiseConv2d(4, 4, 2, "same", activation="hswish")],
    ours_one_dimension=lambda: [cw.nn.DepthwiseConv1d(4, 3, padding=[(2, 0)]), norm(nn.BatchNorm1d)],
    transposed=lambda: [nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=4), norm(), nn.ReLU()],
    transposed_multiplier=lambda: [nn.ConvTranspose1d(4, 8, 4, 2, groups=4), norm(nn.BatchNorm1d, 8)],
    large=lambda: [nn.Conv2d(4, 4, 9, padding=4, groups=4), norm()],
    pointwise=lambda: [nn.Conv2d(4, 6, 1, 2), norm(channels=6), nn.Hardswish()],
    dense=lambda: [nn.Conv2d(4, 4, (2, 3), padding="same"), norm(), nn.ReLU()],
    grouped=lambda: [nn.Conv2d(4, 6, 3, 2, (1, 2), groups=2, padding_mode="circular")],
    dense_one_dimension=lambda: [nn.Conv1d(4, 4, 3, padding=2, padding_mode="replicate"), norm(nn.BatchNorm1d)],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@either_rounding
def test_the_three_forms_agree(row, round_all, device):
    model = nn.Sequential(*row()).to(device).eval()
    x = images(device) if model[0].weight.ndim == 4 else images(device).flatten(2)
    prepared = calibrated(model, x, round_all=round_all)
    converted = convert(prepared)
    (qat,), (int8,) = layers(prepared, QatConv), layers(converted, Int8Conv)
    assert not list(converted.parameters()) and int8.weight.dtype == torch.int8

    activation = "identity" if len(model) == 1 else qat.activation
    assert_close(FloatConv(model[0], qat.norm, activation)(x), model(x))
    assert_near_float(prepared(x), model(x))
    with on_chanwise(at_least=int8.is_depthwise or round_all):
        assert_agrees(converted(x), prepared(x))
    assert_agrees(converted(x[0]), prepared(x)[0])
    assert not converted(x.requires_grad_()).requires_grad
    assert converted(x[:0]).shape == model(x[:0]).shape


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, residual=3 * x.flip(1))


@pytest.mark.parametrize("activation", ["identity", "relu", "hswish", "sigmoid", "silu"])
@either_rounding
def test_a_fused_layer_keeps_its_residual_and_activation(activation, round_all, device):
    model = Residual(cw.nn.DepthwiseConv2d(4, 3, padding=1, activation=activation, device=device))
    prepared = calibrated(model, x := images(device), round_all=round_all)
    converted = convert(prepared)
    assert_close(converted.layer.residual_scale, 3 * converted.layer.x_scale.flip(0) if round_all else None)
    assert_near_float(converted(x), model(x))
    assert_agrees(converted(x), prepared(x))
    assert_same(load(model, converted.state_dict())(x), converted(x))


def test_a_norm_after_a_residual_or_an_activation_is_not_folded():
    inner = Residual(cw.nn.DepthwiseConv2d(4, 3, padding=1))
    model, x = nn.Sequential(inner, norm(), depthwise(), nn.ReLU(), norm()).eval(), images()
    converted = convert(calibrated(model, x))
    assert len(layers(converted, nn.BatchNorm2d)) == 2
    assert_near_float(converted(x), model(x))


@either_rounding
def test_a_dense_layer_rounds_activations_only_on_request(round_all, device):
    model, x = nn.Conv2d(4, 4, 1).to(device), torch.randn(8, 4, 16, 16, device=device)
    converted = convert(calibrated(model, x, round_all=round_all))
    assert (len(converted(x)[:, 0].unique()) <= 256) == round_all
    assert ((converted(9 * x) - model(9 * x)).norm() > 0.3 * model(9 * x).norm()) == round_all


@either_rounding
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("how", ["before", "after", "autocast"])
def test_other_types_and_channels_last(dtype, how, round_all, device):
    is_autocast = how == "autocast" and dtype != torch.float64
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), depthwise(), norm())
    model.to(device, dtype if how == "before" else None, memory_format=torch.channels_last)
    x = images(device).to(torch.float32 if is_autocast else dtype, memory_format=torch.channels_last)
    prepared = prepare_qat(model, round_all=round_all).to(None if is_autocast else dtype)
    with torch.autocast(device, dtype if is_autocast else None, enabled=is_autocast):
        prepared(x).square().mean().backward()
        converted = convert(prepared)
        y, expected = converted(x), prepared.eval()(x)
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    assert y.dtype == dtype
    # On a GPU, PyTorch's own float64 convolution puts the channels first.
    assert y.is_contiguous(memory_format=torch.channels_last) or (device, dtype) == ("cuda", torch.float64)
    assert_agrees(y, expected)


def test_a_converted_model_moves_and_keeps_its_scales(device):
    converted = convert(calibrated(network(), images()))
    before = snapshot(converted)
    converted.to(device, torch.bfloat16)
    assert_close(converted.state_dict(), before, rtol=0, atol=0, check_device=False)
    assert converted(images(device, torch.bfloat16)).dtype == torch.bfloat16


@needs_cuda
@either_rounding
@pytest.mark.parametrize("observer", OBSERVERS)
def test_no_form_waits_for_the_gpu(observer, round_all):
    prepared = calibrated(network().cuda(), x := images("cuda"), observer=observer, round_all=round_all)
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


@either_rounding
@pytest.mark.parametrize("observer", OBSERVERS)
def test_no_form_reads_a_tensor_s_value(observer, round_all):
    """On a GPU that would be a wait."""
    prepared = calibrated(network(), x := images(), observer=observer, round_all=round_all)
    resumed = prepare_qat(network(), observer=observer).eval()
    resumed.load_state_dict(prepared.state_dict())
    converted, operators = convert(prepared), set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, options=None):
            operators.add(operator)
            return operator(*arguments, **options or {})

    with Recording():
        prepared.train()(x).sum().backward()
        resumed(x), converted(x)
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert operators and not [operator for operator in operators if waits & set(operator.tags)]


def test_a_converted_model_compiles_and_exports(device):
    converted = convert(calibrated(network().to(device), x := images(device)))
    assert_agrees(torch.compile(converted, backend="aot_eager", fullgraph=True)(x), converted(x))
    program = torch.export.export(converted, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_same(program.module()(x[:2]), converted(x[:2]))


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


class Upsampler(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x), output_size=(20, 18))


def test_a_transposed_layer_stays_float_if_it_must():
    options = {"kernel_size": 3, "stride": 2}
    with pytest.warns(UserWarning, match="0 is transposed, and may be given an output_size"):
        assert calibrated(Upsampler(nn.ConvTranspose2d(4, 4, groups=4, **options), depthwise()), images())
    with pytest.warns(UserWarning, match="0 is transposed, and not depthwise"):
        prepare_qat(nn.Sequential(nn.ConvTranspose2d(4, 4, **options), depthwise()))


@pytest.mark.parametrize("filters", [4, 8])
def test_a_state_with_a_transposed_layer_in_floats_still_loads(filters):
    model = nn.Sequential(
        depthwise(), nn.ConvTranspose2d(4, filters, 2, 2, groups=4), norm(channels=filters), nn.ReLU()
    )
    prepared = calibrated(model.eval(), x := images(), skip="1")
    resumed = prepare_qat(model).eval()
    resumed.load_state_dict(prepared.state_dict())
    assert_close(resumed(x), prepared(x))
    assert_close(load(model, convert(prepared).state_dict())(x), convert(prepared)(x))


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
    observer=(
        lambda: prepare_qat(network(), observer="mean"),
        'observer must be "recent", "moving_average" or "min_max"',
    ),
    skip=(lambda: prepare_qat(network(), skip=["stem"]), r"skip names \['stem'\]"),
    no_convolution=(lambda: prepare_qat(nn.Linear(2, 2)), "no convolution"),
    unprepared=(lambda: convert(network()), "what prepare_qat returned"),
    convert_without_data=(lambda: convert(prepare_qat(network())), "layer '0' has seen no data"),
    evaluate_without_data=(lambda: prepare_qat(network()).eval()(images()), "layer '0' has seen no data"),
    infinite_data=(lambda: convert(calibrated(network(), images() / 0)), "layer '0' .* only NaN and Inf"),
    integers=(lambda: prepare_qat(network())(images().byte()), "layer '0' takes floats"),
    channels=(lambda: prepare_qat(network())(images()[:, :3]), "layer '0' takes 4 channels"),
    new_residual=(lambda: convert(calibrated(depthwise(), x := images(), round_all=True))(x, x), "got a residual"),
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


@table(
    dense=(1, False, {}, {"x_range": (2, 4), "x_mean": (4,), "y_range": (2, 8)}),
    depthwise=(4, False, {"x_zero_point": 4}, {"y_range": (2, 8)}),
    round_all=(1, True, {"x_zero_point": 4, "y_zero_point": 8, "residual_zero_point": 8}, {}),
)
def test_the_format(row):
    groups, round_all, zero_points, observed = row
    conv = nn.Conv2d(4, 8, 3, padding=1, groups=groups, bias=False, padding_mode="replicate")
    state = convert(calibrated(conv, images(), images().repeat(1, 2, 1, 1), round_all=round_all)).state_dict()
    assert {key: (value.dtype, value.shape) for key, value in state.items()} == {
        "version": (torch.int64, ()),
        "padding_mode": (torch.int64, ()),
        "weight": (torch.int8, conv.weight.shape),
        "bias": (torch.float32, (8,)),
        "w_scale": (torch.float32, (8,)),
        "x_scale": (torch.float32, (4,)),
        **{key: (torch.float32, shape) for key, shape in observed.items()},
        **{key: (torch.int8, (size,)) for key, size in zero_points.items()},
        **{key.replace("zero_point", "scale"): (torch.float32, (size,)) for key, size in zero_points.items()},
    }
    assert (state["version"], state["padding_mode"]) == (2, 2)


@either_rounding
@pytest.mark.parametrize("observer", OBSERVERS)
def test_the_state_goes_through_safetensors_whole(observer, round_all, device):
    files = pytest.importorskip("safetensors.torch")
    prepared, x = prepare_qat(network().to(device), observer=observer, round_all=round_all), images(device)
    for size in (3, 1):
        prepared(size * x)
    resumed = prepare_qat(network().to(device), observer=observer)
    resumed.load_state_dict(files.load(files.save(prepared.state_dict())))
    assert_same(resumed(2 * x), prepared(2 * x))
    assert_same(resumed.state_dict(), prepared.state_dict())
    converted = convert(prepared)
    assert_same(load(network().to(device), files.load(files.save(converted.state_dict())))(x), converted(x))


def test_an_int8_state_replaces_all_of_another(device):
    x = images(device)
    models = [convert(calibrated(network().to(device), x, round_all=choice)) for choice in (False, True)]
    for source, target in (models, models[::-1]):
        (target := copy.deepcopy(target)).load_state_dict(source.state_dict())
        assert_same(target.state_dict(), source.state_dict())
        assert_same(target(x), source(x))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("activation", ["identity", "relu", "relu6", "hswish", "silu"])
def test_states_of_version_1_give_what_they_gave(activation, groups, device):
    """That version rounded every tensor with one scale, and had an int32 bias. Of these, only h-swish came before."""
    x, z = 2 * images(device), images(device)
    sizes = {"input": 1 / 32, "residual": 1 / 64, "output": 0.07}
    steps, bias = torch.randint(-126, 127, (4, 4 // groups, 3, 3)), torch.randint(-9999, 9999, (4,))
    steps[:, 0, 0, 0], w_scale = 127, 2.0 ** torch.arange(-9, -5)
    weight, real_bias = steps * w_scale.view(4, 1, 1, 1), bias * w_scale * sizes["input"]

    def old(t, name):
        return fake(t, sizes[name], -128, 127)

    y = F.conv2d(old(x, "input"), weight.to(device), real_bias.to(device), 1, 1, 1, groups) + old(z, "residual")
    after = {"relu": F.relu, "relu6": F.relu6, "silu": F.silu}.get(activation, torch.clone)
    expected = after(old(F.hardswish(y) if activation == "hswish" else y, "output"))

    model = FloatConv(nn.Conv2d(4, 4, 3, padding=1, groups=groups), activation=activation).to(device)
    numbers = {"version": torch.tensor(1), "padding_mode": torch.tensor(0)}
    scales = dict(zip(["x_scale", "residual_scale", "y_scale"], map(torch.tensor, sizes.values()), strict=True))
    int8 = load(model, numbers | scales | {"weight": steps.char(), "bias": bias.int(), "w_scale": w_scale})
    observed = {
        f"{name}_observer.{key}": torch.tensor(value)
        for name, size in sizes.items()
        for key, value in {"min": -127.5 * size, "max": 0.1, "batches": 7}.items()
    }
    prepared = prepare_qat(model).eval()
    prepared.load_state_dict(
        numbers | observed | {"weight": weight, "bias": real_bias + 0.4 * w_scale * sizes["input"]}
    )
    assert_close(convert(prepared).bias, int8.bias, rtol=1e-5, atol=0)
    for form in (int8, load(model, int8.state_dict()), prepared, convert(prepared)):
        assert_agrees(form(x, z), expected)


@table(
    newer=("version", 3, "was saved in version 3 .* upgrade chanwise"),
    padding_mode=("padding_mode", 4, "was saved with the unknown padding mode 4"),
    zero=("x_scale", [1, 0.0, 1, 1], "needs a finite and positive x_scale"),
    infinite=("y_scale", [1, 1, math.inf], "needs a finite and positive y_scale"),
    negative=("y_scale", [-1.0, 1, 1], "needs a finite and positive y_scale"),
    not_a_number=("w_scale", [1, math.nan, 1], "needs a finite and positive w_scale"),
    two_scales=("x_scale", [1.0, 1.0], "needs its x_scale as floats of shape"),
    no_zero_point=("x_zero_point", None, "needs its x_zero_point"),
    no_scale=("y_scale", None, "needs its y_scale"),
    no_bias=("bias", None, "needs its bias"),
    integer_bias=("bias", [1, 2, 3], "needs its bias as floats"),
    infinite_bias=("bias", [1, 2, math.inf], "has a bias that is not finite"),
    shape=("w_scale", [1.0], "needs its w_scale as floats of shape"),
)
def test_a_bad_state_is_refused_before_anything_is_loaded(row, device):
    key, value, words = row
    converted, other = (convert(calibrated(network().to(device), images(device), round_all=True)) for _ in range(2))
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
    result = run_python(ROOT / "examples/quantize_digits.py")
    assert result.returncode == 0, result.stderr
    original, *others = map(float, re.findall(r"accuracy +([\d.]+)%", result.stdout))
    assert original > 90 and len(others) == 4 and min(others) >= original - 1 and others[-1] == others[-2]
    assert not re.search(r"int8.*(\{\}|'torch'|'reference')", result.stdout)
