"""cw.fuse. Float64 makes any slip in the algebra far larger than the rounding."""

import copy
import io
import pickle
import sys

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.torch._rewrite import merging
from small_layers import Branches, C, Net, assert_same, bn, dw, dw_bn, hooked, image, pointwise, steps, trained
from support import ROOT, on_chanwise, table
from torch import nn
from torch.nn.utils import parametrizations, prune


def dense_bn(taps, **options):
    return nn.Sequential(nn.Conv2d(C, C, taps, padding="same", **options), bn())


class Padded(nn.Conv2d):
    """As timm's Conv2dSame."""

    def forward(self, x):
        x = F.pad(x, [x.shape[-1] % 2, self.weight.shape[-1] // 2, 0, 1])
        return F.conv2d(x, self.weight, self.bias, self.stride, groups=self.groups)


class Unbiased(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, groups=self.groups)


class Frozen(nn.Module):
    """As the FrozenBatchNorm2d of detection libraries."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(C) + 0.5)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.reshape(1, -1, 1, 1) + (self.bias - self.running_mean * scale).reshape(1, -1, 1, 1)


class Squaring(Frozen):
    def forward(self, x):
        return x * x * self.weight.view(-1, 1, 1)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def skip_inexact_hardswish(device, has_one):
    if has_one and device == "cuda":
        pytest.skip("there PyTorch's float64 hardswish has a float32 sixth, and is no reference")


@pytest.fixture
def card(monkeypatch):
    """Pins the estimates to a card, whatever device the model is on."""
    (h100,) = (one for one in _core.known_cards() if one.name == "h100")
    monkeypatch.setattr(merging, "_card_of", lambda _: h100)


@table(
    relu_module=(nn.ReLU(inplace=True), "relu"),
    relu_function=(lambda y: F.relu(y, True), "relu"),
    relu_method=(lambda y: y.relu_(), "relu"),
    sigmoid_module=(nn.Sigmoid(), "sigmoid"),
    sigmoid_function=(torch.sigmoid, "sigmoid"),
    sigmoid_functional=(F.sigmoid, "sigmoid"),
    hswish_module=(nn.Hardswish(), "hswish"),
    hswish_function=(F.hardswish, "hswish"),
    relu6_module=(nn.ReLU6(inplace=True), "relu6"),
    relu6_as_hardtanh=(nn.Hardtanh(0, 6), "relu6"),
    relu6_as_clamp=(lambda y: y.clamp(max=6, min=0), "relu6"),
    hardtanh_function=(F.hardtanh, "hardtanh"),
    leaky_relu_module=(nn.LeakyReLU(), "leaky_relu"),
    leaky_relu_function=(lambda y: F.leaky_relu(y, 0.01, True), "leaky_relu"),
    gelu_module=(nn.GELU(), "gelu"),
    gelu_function=(F.gelu, "gelu"),
    gelu_tanh_module=(nn.GELU("tanh"), "gelu_tanh"),
    gelu_tanh_function=(lambda y: F.gelu(y, approximate="tanh"), "gelu_tanh"),
    silu_module=(nn.SiLU(), "silu"),
    silu_function=(lambda y: F.silu(y, inplace=True), "silu"),
)
def test_a_convolution_takes_its_norm_and_activation(row, device):
    skip_inexact_hardswish(device, row[1] == "hswish")
    model = trained(Net(lambda m, x: m.act(m.conv(x)), conv=dw_bn(), act=row[0]), device)
    fused, x = cw.fuse(model), image(device)
    assert steps(fused, x) == [f"3x3 {row[1]}"]
    assert_same(fused, model, x)
    with on_chanwise():
        fused(x)


@table(
    norm_alone=(dw_bn, ["conv"]),
    other_bounds=(lambda: nn.Sequential(dw_bn(), nn.Hardtanh(0, 1)), ["conv", "hardtanh"]),
    other_slope=(lambda: nn.Sequential(dw_bn(), nn.LeakyReLU(0.2)), ["conv", "leaky_relu"]),
    two_activations=(lambda: nn.Sequential(dw(), nn.ReLU(), nn.SiLU(), bn()), ["3x3 relu", "silu", "norm"]),
    idle_layers=(lambda: nn.Sequential(dw(), nn.Identity(), bn(affine=False), nn.Dropout(), nn.ReLU()), ["3x3 relu"]),
    strided=(lambda: nn.Sequential(dw_bn((3, 2), 2, (2, 0), (2, 1), padding_mode="reflect"), nn.ReLU()), ["3x2 relu"]),
    multiplier=(lambda: nn.Sequential(nn.Conv2d(C, 2 * C, 3, groups=C), bn(2 * C), nn.ReLU()), ["3x3 relu"]),
    ours=(
        lambda: nn.Sequential(cw.nn.DepthwiseConv2d(C, 3, 2, "same", alpha=2, beta=3), bn(), nn.ReLU()),
        ["3x3 relu"],
    ),
    ours_with_activation=(
        lambda: nn.Sequential(dw_bn(), cw.nn.DepthwiseConv2d(C, 3, activation="relu"), bn()),
        ["conv", "3x3 relu", "norm"],
    ),
    dense=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 2), bn(6), nn.ReLU()), ["conv", "relu"]),
    dense_padded=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 3, padding=1), bn(6)), ["norm", "conv"]),
    grouped=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 1, groups=2), bn(6)), ["norm", "conv"]),
    residual=(
        lambda: Net(lambda m, x: (m.conv(m.mix(x).relu()) + x).relu(), mix=pointwise(), conv=dw_bn()),
        ["conv", "relu", "3x3+ relu"],
    ),
    residual_computed_later=(
        lambda: Net(lambda m, x: torch.add(m.conv(x), m.mix(x).relu_()), mix=pointwise(), conv=dw_bn()),
        ["conv", "relu", "3x3+"],
    ),
    norm_after_residual=(
        lambda: Net(lambda m, x: m.norm(m.conv(x) + m.mix(x)), mix=pointwise(), conv=dw(), norm=bn()),
        ["3x3", "conv", "add"],
    ),
    two_inputs=(
        lambda: Net(lambda m, x: m.norm(m.a(x) + m.b(x.relu())), a=dw(), b=dw(5), norm=bn()),
        ["relu", "3x3", "5x5+"],
    ),
    input=(lambda: Net(lambda m, x: (x + m.conv(x)).relu(), conv=dw_bn()), ["3x3+ relu"]),
    repvgg=(lambda: nn.Sequential(Branches([dense_bn(1), dense_bn(3), bn()]), nn.ReLU()), ["conv", "relu"]),
    grouped_branches=(lambda: Branches([bn(), dense_bn(3, groups=2), dense_bn((1, 3), groups=2)]), ["conv"]),
    crossed_dense=(lambda: Branches([dense_bn((1, 3)), dense_bn((3, 1))]), ["conv", "conv", "add"]),
    other_groups=(lambda: Branches([dense_bn(3), dense_bn(1, groups=2)]), ["conv", "conv", "add"]),
    own_padding=(lambda: nn.Sequential(Padded(C, C, 3, 2, bias=False), bn()), ["constant_pad_nd", "conv"]),
    frozen=(lambda: nn.Sequential(dw(), Frozen()), ["conv"]),
    identity=(lambda: Net(lambda m, x: m.norm(x + m.conv(x)).relu(), conv=dw(), norm=bn()), ["3x3 relu"]),
    norm_identity=(lambda: Branches([bn(), dw_bn(), dw_bn(1)]), ["3x3"]),
    builtin_sum=(lambda: Net(lambda m, x: sum(one(x) for one in m.all), all=Branches([dw(5), dw(), bn()])), ["5x5"]),
    strided_branches=(lambda: Branches([dw_bn(3, 2, 1), dw_bn(1, 2, 0)]), ["3x3"]),
    even_and_odd=(lambda: Branches([dw_bn(4), dw_bn(3)]), ["4x4"]),
    padding_modes=(lambda: Branches([dw_bn(5), dw_bn(padding_mode="circular")]), ["5x5", "3x3+"]),
    replknet=(
        lambda: nn.Sequential(
            Branches([nn.Sequential(DepthWiseConv2dImplicitGEMM(C, taps), nn.SyncBatchNorm(C)) for taps in (13, 5)]),
            nn.ReLU(),
        ),
        ["13x13 relu"],
    ),
    unireplknet=(
        lambda: nn.Sequential(
            Branches([dw_bn(13), *(dw_bn(taps, dilation=d) for taps, d in ((5, 1), (7, 2), (3, 3), (3, 4), (3, 5)))]),
            nn.SyncBatchNorm(C),
        ),
        ["13x13"],
    ),
    shared_conv=(
        lambda: Net(lambda m, x: m.b(m.conv(m.a(m.conv(x)).relu())) * m.conv.weight.sum(), conv=dw(), a=bn(), b=bn()),
        ["3x3 relu", "3x3", "sum", "mul"],
    ),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patterns(row, device, card):
    model = trained(row[0](), device)
    fused = cw.fuse(model)
    assert type(fused) is type(model)
    assert steps(fused, image(device)) == row[1]
    assert_same(fused, model, image(device))
    torch.testing.assert_close(fused(x := image(device)), model(x))  # with gradients on
    assert_same(cw.fuse(fused), model, image(device))


@table(one=(nn.Conv1d, nn.BatchNorm1d, (9,), "5 silu"), three=(nn.Conv3d, nn.BatchNorm3d, (5, 6, 7), "5x5x5 silu"))
def test_other_ranks(row, device):
    kind, norm, size, step = row
    model = trained(nn.Sequential(Branches([dw(5, kind=kind), dw(3, kind=kind), norm(C)]), norm(C), nn.SiLU()), device)
    fused = cw.fuse(model)
    x = image(device, (2, C, *size))
    assert steps(fused, x) == [step]
    assert_same(fused, model, x)


def test_the_example_gives_the_estimate_its_shape_and_type(monkeypatch):
    lines, explain = [], _core.explain
    monkeypatch.setattr(
        _core, "explain", lambda one, *rest: lines.append(_core.problem_line(one)) or explain(one, *rest)
    )
    model = trained(nn.Sequential(nn.AvgPool2d(2), Branches([dw(5), dw(3)])), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        cw.fuse(model, torch.randn(3, C, 20, 12).to(memory_format=torch.channels_last))
    assert lines and all({"input=3x4x10x6", "dtype=bfloat16", "layout=last"} <= set(line.split()) for line in lines)


@table(h100=True, own_device=False)
def test_slak_keeps_its_long_filters_apart(row, device, request, capsys):
    if row:
        request.getfixturevalue("card")
    model = trained(nn.Sequential(Branches([dw_bn((51, 5)), dw_bn((5, 51)), dw_bn(5)]), bn(), nn.ReLU()), device)
    fused = cw.fuse(model, verbose=True)
    assert sorted(layer.kernel_size for layer in fused.modules() if hasattr(layer, "weight")) == [(5, 51), (51, 5)]
    assert steps(fused, image(device, (1, C, 30, 29)))[1:] == ["5x51+ relu"]
    assert "apart from 51x5, since that is faster" in capsys.readouterr().out
    assert_same(fused, model, image(device, (1, C, 30, 29)))


def add_to_input(m, x):
    x += m.conv(x)
    return x


def change_input_between(m, x):
    y = m.a(x)
    alias = x
    alias *= 2
    return y + m.b(x)


def change_view_between(m, x):
    y = m.a(x)
    x[:1].relu_()
    return y + x


def change_by_overload_between(m, x):
    y = m.a(x)
    torch.ops.aten.mul_.Tensor(x, 2)
    return y + x


def change_attribute_between(m, x):
    y = m.a(x)
    alias = x.mT
    alias *= 2
    return y + x


@table(
    other_user=(lambda: Net(lambda m, x: m.norm(y := m.conv(x)) * y, conv=dw(), norm=bn()), "has other users"),
    other_user_of_activation=(lambda: Net(lambda m, x: (y := m.conv(x)).relu_() * y, conv=dw()), "has other users"),
    doubled=(lambda: Net(lambda m, x: (y := m.conv(x)) + y, conv=dw()), "has other users"),
    add_to_input=(lambda: Net(add_to_input, conv=dw_bn()), "overwrites a value"),
    input_changes=(lambda: Net(change_input_between, a=dw_bn(), b=dw()), "may change their inputs"),
    view_changes=(lambda: Net(change_view_between, a=dw_bn()), "may change their inputs"),
    overload_changes=(lambda: Net(change_by_overload_between, a=dw_bn()), "may change their inputs"),
    attribute_changes=(lambda: Net(change_attribute_between, a=dw_bn()), "may change their inputs"),
    hooked_conv=(lambda: nn.Sequential(hooked(dw()), bn()), "0: left, since it has hooks"),
    hooked_norm=(lambda: nn.Sequential(dw(), hooked(bn())), "1: left, since it has hooks"),
    pruned=(lambda: nn.Sequential(prune.l1_unstructured(dw(dtype=torch.float64), "weight", 0.5), bn()), "has hooks"),
    parametrised=(lambda: nn.Sequential(parametrizations.weight_norm(dw()), bn()), "is parametrised"),
    own_forward=(lambda: nn.Sequential(dw(kind=Standardised), bn()), "has a forward of its own"),
    drops_its_bias=(lambda: nn.Sequential(dw(kind=Unbiased), bn()), "has a forward of its own"),
    no_norm=(lambda: nn.Sequential(dw(), Squaring()), "has a forward of its own"),
    transposed=(lambda: nn.Sequential(nn.ConvTranspose2d(C, C, 3, groups=C), bn()), "is transposed"),
    batch_statistics=(lambda: nn.Sequential(dw(), bn(track_running_stats=False)), "has no running statistics"),
)
def test_what_cannot_be_proved_is_left_and_reported(row, capsys):
    model = trained(row[0]())
    fused = cw.fuse(model, verbose=True)
    assert row[1] in capsys.readouterr().out
    assert not any("+" in step or " " in step for step in steps(fused, image()))
    assert_same(fused, model, image())


def test_a_norm_kept_in_training_mode_is_left(capsys):
    model = trained(dw_bn())
    model[1].train()
    fused = cw.fuse(model, image(), verbose=True)
    assert "1: left, since it is in training mode" in capsys.readouterr().out
    torch.testing.assert_close(fused.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_same(fused, model, image())


def test_a_model_in_training_is_untouched_and_its_copy_evaluates():
    model = trained(nn.Sequential(dw_bn(), nn.ReLU(), nn.Flatten(), nn.Linear(C * 72, 3))).train()
    state = copy.deepcopy(model.state_dict())
    fused = cw.fuse(model, image())
    assert all(layer.training for layer in model.modules()) and not any(layer.training for layer in fused.modules())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not {one.data_ptr() for one in fused.parameters()} & {one.data_ptr() for one in model.parameters()}
    assert_same(fused, model.eval(), image())


@table(
    mean=lambda: Net(lambda m, x: m.conv(x) + x.mean((2, 3), True), conv=dw()),
    channel=lambda: Net(lambda m, x: m.a(x) + m.b(x), a=dw(), b=pointwise(C, 1)),
    branch=lambda: Branches([dw(), dw((9, 8), padding=0)]),
    number=lambda: Net(lambda m, x: (m.conv(x) + x.shape[0]).relu(), conv=dw()),
)
def test_a_residual_that_broadcasts_is_added_apart(row):
    model = trained(row())
    fused = cw.fuse(model)
    assert "add" in steps(fused, image())
    assert_same(fused, model, image())


def test_a_reason_has_its_file_and_line(capsys):
    def body(m, x):
        y = m.conv(x)
        z = m.norm(y)
        return z * y

    cw.fuse(Net(body, conv=dw(), norm=bn()), verbose=True)
    norm, other = (f"{__file__}:{body.__code__.co_firstlineno + offset}" for offset in (2, 3))
    assert capsys.readouterr().out == f"norm ({norm}): left, since its input has other users ({other})\n"


def added_first(m, x):
    y = m.conv(x)
    y += x
    return y


TYPED = {
    "residual": lambda: Net(lambda m, x: m.conv(x) + x, conv=dw_bn()),
    "residual_first": lambda: Net(lambda m, x: F.silu(x + m.conv(x)), conv=dw_bn()),
    "in_place": lambda: Net(added_first, conv=dw_bn()),
    "activation": lambda: nn.Sequential(dw_bn(), nn.ReLU()),
    "norm_first": lambda: Branches([bn(), dw_bn(), dw_bn(1)]),
    "norm_last": lambda: Net(lambda m, x: m.a(x) + m.b(x), a=dense_bn(3), b=bn()),
    "norm_last_in_place": lambda: Branches([dense_bn(1), dense_bn(3), bn()]),
    "norm_of_sum": lambda: Net(lambda m, x: m.norm(x + m.conv(x)), conv=dw(), norm=bn()),
    "frozen": lambda: nn.Sequential(dw(), Frozen(), nn.ReLU()),
    "drop_in": lambda: nn.Sequential(Branches([dw_bn(), DepthWiseConv2dImplicitGEMM(C, 5)][::-1]), nn.ReLU()),
}


@table(**TYPED)
@pytest.mark.parametrize("weights", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_types_and_strides_are_the_originals(row, weights, device):
    """Also where a hook makes the model's own code run."""
    model = trained(row(), device, torch.float32).to(memory_format=weights)
    fused, watched = cw.fuse(model), cw.fuse(model)
    for layer in watched.modules():
        layer.register_forward_hook(lambda *_: None)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = image(device).float().to(memory_format=layout)
        for is_on in (False, True):
            with torch.autocast(device, torch.bfloat16, enabled=is_on):
                expected = model(x)
                for y in (fused(x), watched(x)):
                    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
                    assert (y - expected).abs().max() <= (0.03 if is_on else 1e-5) * expected.abs().max()


def repvgg_and_mobileone():
    blocks = Branches([dense_bn(1), dense_bn(3), bn()]), nn.ReLU(), Branches([bn(), dw_bn(), dw_bn(1)]), nn.ReLU()
    return nn.Sequential(*blocks)


def test_the_result_can_be_copied_and_saved():
    model = trained(repvgg_and_mobileone())
    fused, file = cw.fuse(model), io.BytesIO()
    assert sum(one.numel() for one in fused.parameters()) == C * C * 9 + C * 9 + 2 * C
    fused(image())
    torch.save(fused.state_dict(), file)
    file.seek(0)
    loaded = cw.fuse(trained(repvgg_and_mobileone()))
    loaded.load_state_dict(torch.load(file, weights_only=True))
    twins = [loaded, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    nn.init.zeros_(fused[0][1][0].weight)
    for twin in twins:
        assert twin.state_dict().keys() == fused.state_dict().keys()
        assert_same(twin, model, image())
        assert steps(twin.float(), image().float()) == ["conv", "relu", "3x3 relu"]


@table(
    compiled=lambda fused, x: torch.compile(fused, backend="aot_eager", fullgraph=True),
    exported=lambda fused, x: torch.export.export(
        fused, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}]
    ).module(),
    strictly_exported=lambda fused, x: torch.export.export(fused, (x,), strict=True).module(),
)
def test_the_result_is_one_graph_with_the_fused_calls(row, device):
    model, x = trained(nn.Sequential(repvgg_and_mobileone(), TYPED["residual_first"]()), device), image(device)
    with torch.no_grad():
        program = row(cw.fuse(model), x)
        program(x)
        with on_chanwise(2):
            assert_same(program, model, x)


def test_a_program_that_is_exported_without_gradients_does_not_turn_them_on():
    with torch.no_grad():
        program = torch.export.export(cw.fuse(trained(repvgg_and_mobileone())), (image(),))
        assert not program.module()(image()).requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracers_see_the_layers():
    model, x = trained(repvgg_and_mobileone()), image()
    assert_same(torch.fx.symbolic_trace(nn.Sequential(cw.fuse(model))), model, x)
    if hasattr(torch.jit, "trace"):
        assert_same(torch.jit.trace(cw.fuse(model), x, check_trace=False), model, x)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch no longer has it")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_model_that_only_lost_its_norms_still_scripts():
    model = trained(nn.Sequential(dense_bn(3), nn.ReLU()))
    assert_same(torch.jit.script(cw.fuse(model)), model, image())


def test_a_replica_of_data_parallel_runs_its_own_layers():
    fused = cw.fuse(trained(nn.Sequential(dw(), nn.ReLU())))
    replica = fused._replicate_for_data_parallel()
    replica._modules["0"] = nn.Identity()
    assert_same(replica, torch.relu, image())


def test_a_fused_model_has_gradients():
    model = trained(repvgg_and_mobileone())
    fused, x = cw.fuse(model), image().requires_grad_()
    fused(x).square().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).square().sum(), x)[0])
    assert all(one.grad.any() for one in fused.parameters())


def test_weights_are_rounded_once_and_keep_their_layout():
    model = trained(nn.Sequential(nn.Conv2d(C, C, 3), bn(), Branches([dw_bn(5), dw_bn()]), bn()), dtype=torch.bfloat16)
    fused, exact = cw.fuse(model.to(memory_format=torch.channels_last)), cw.fuse(copy.deepcopy(model).double())
    torch.testing.assert_close(fused.state_dict(), exact.bfloat16().state_dict(), rtol=0, atol=0)
    assert fused.get_submodule("0").weight.stride() == model[0].weight.stride()


@table(
    same_padding=("tf_mobilenetv3_small_100", 0),
    branches=("mobileone_s0", 0),
    frozen=("torchvision/resnet18_fpn", 1),
    transformers=("transformers/MobileNetV2", 0),
)
def test_stock_architectures(row, monkeypatch):
    for library in ("timm", "torchvision", "transformers"):
        pytest.importorskip(library)
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "bench")])
    from fuse_survey import survey

    before, after, difference = survey(row[0])
    assert before.all >= 20 and after.all == row[1] and difference < 1e-4


def test_mobilenet_v2s_depthwise_layers_take_their_relu6():
    model = trained(pytest.importorskip("torchvision").models.mobilenet_v2(width_mult=0.25))
    fused, x = cw.fuse(model), torch.randn(1, 3, 32, 32, dtype=torch.float64)
    assert steps(fused, x).count("3x3 relu6") == 17
    assert_same(fused, model, x)


def test_fuse_needs_a_module():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module.*but is a dict"):
        cw.fuse({})
