"""cw.fuse. Float64 makes any slip in the algebra far larger than the rounding."""

import copy
import io
import pickle

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core
from chanwise.compat.depthwise_conv2d_implicit_gemm import DepthWiseConv2dImplicitGEMM
from chanwise.torch import _merging
from small_layers import C, assert_same, bn, dw, dw_bn, hooked, image, pointwise, trained
from support import on_chanwise, table
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrizations, prune

OURS = (cw.nn.DepthwiseConv1d, cw.nn.DepthwiseConv2d, cw.nn.DepthwiseConv3d)


class Net(nn.Module):
    """Its forward is `body(self, x)`."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.body(self, x)


class Branches(nn.ModuleList):
    def forward(self, x):
        out = self[0](x)
        for branch in list(self)[1:]:
            out += branch(x)
        return out


class Untraceable(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x):
        if x.ndim == 4:
            for block in self.blocks:
                x = block(x)
        return x


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight / self.weight.std(), self.bias)


def skip_inexact_hardswish(device, has_one):
    if has_one and device == "cuda":
        pytest.skip("there PyTorch's float64 hardswish has a float32 sixth, and is no reference")


def steps(fused):
    """What a graph calls. A layer of ours shows as its filter size, a + for a residual, and its activation."""

    def step(node):
        if node.op != "call_module":
            return getattr(node.target, "__name__", node.target)
        if not isinstance(layer := fused.get_submodule(node.target), OURS):
            return type(layer).__name__
        size = "x".join(map(str, layer.kernel_size)) + "+" * (len(node.args) - 1)
        return size if layer.activation == "identity" else f"{size} {layer.activation}"

    return [step(node) for node in fused.graph.nodes if node.op.startswith("call")]


@pytest.fixture
def card(monkeypatch):
    """Pins the estimates to a card, whatever device the model is on."""
    (h100,) = (one for one in _core.known_cards() if one.name == "h100")
    monkeypatch.setattr(_merging, "_card_of", lambda _: h100)


@table(
    relu_module=(nn.ReLU(inplace=True), "relu"),
    relu_function=(lambda y: F.relu(y, True), "relu"),
    relu_method=(lambda y: y.relu_(), "relu"),
    sigmoid_module=(nn.Sigmoid(), "sigmoid"),
    sigmoid_function=(torch.sigmoid, "sigmoid"),
    sigmoid_functional=(F.sigmoid, "sigmoid"),
    hswish_module=(nn.Hardswish(), "hswish"),
    hswish_function=(F.hardswish, "hswish"),
    silu_module=(nn.SiLU(), "silu"),
    silu_function=(lambda y: F.silu(y, inplace=True), "silu"),
)
def test_a_convolution_takes_its_norm_and_activation(row, device):
    skip_inexact_hardswish(device, row[1] == "hswish")
    model = trained(Net(lambda m, x: m.act(m.conv(x)), conv=dw_bn(), act=row[0]), device)
    fused, x = cw.fuse(model), image(device)
    assert steps(fused) == [f"3x3 {row[1]}"]
    assert_same(fused, model, x)
    with on_chanwise():
        fused(x)


@table(
    norm_alone=(dw_bn, ["Conv2d"]),
    relu6=(lambda: nn.Sequential(dw_bn(), nn.ReLU6()), ["Conv2d", "ReLU6"]),
    gelu=(lambda: nn.Sequential(dw_bn(), nn.GELU()), ["Conv2d", "GELU"]),
    two_activations=(lambda: nn.Sequential(dw(), nn.ReLU(), nn.SiLU(), bn()), ["3x3 relu", "SiLU", "BatchNorm2d"]),
    idle_layers=(lambda: nn.Sequential(dw(), nn.Identity(), bn(affine=False), nn.Dropout(), nn.ReLU()), ["3x3 relu"]),
    strided=(lambda: nn.Sequential(dw_bn((3, 2), 2, (2, 0), (2, 1), padding_mode="reflect"), nn.ReLU()), ["3x2 relu"]),
    multiplier=(lambda: nn.Sequential(nn.Conv2d(C, 2 * C, 3, groups=C), bn(2 * C), nn.ReLU()), ["3x3 relu"]),
    ours=(
        lambda: nn.Sequential(cw.nn.DepthwiseConv2d(C, 3, 2, "same", alpha=2, beta=3), bn(), nn.ReLU()),
        ["3x3 relu"],
    ),
    ours_with_activation=(
        lambda: nn.Sequential(dw_bn(), cw.nn.DepthwiseConv2d(C, 3, activation="relu"), bn()),
        ["Conv2d", "3x3 relu", "BatchNorm2d"],
    ),
    dense=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 2), bn(6), nn.ReLU()), ["Conv2d", "ReLU"]),
    dense_padded=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 3, padding=1), bn(6)), ["BatchNorm2d", "Conv2d"]),
    grouped=(lambda: nn.Sequential(bn(), nn.Conv2d(C, 6, 1, groups=2), bn(6)), ["BatchNorm2d", "Conv2d"]),
    residual=(
        lambda: Net(lambda m, x: (m.conv(m.mix(x).relu()) + x).relu(), mix=pointwise(), conv=dw_bn()),
        ["Conv2d", "relu", "3x3+ relu"],
    ),
    residual_computed_later=(
        lambda: Net(lambda m, x: torch.add(m.conv(x), m.mix(x).relu_()), mix=pointwise(), conv=dw_bn()),
        ["Conv2d", "relu_", "3x3+"],
    ),
    norm_after_residual=(
        lambda: Net(lambda m, x: m.norm(m.conv(x) + m.mix(x)), mix=pointwise(), conv=dw(), norm=bn()),
        ["Conv2d", "3x3+", "BatchNorm2d"],
    ),
    two_inputs=(
        lambda: Net(lambda m, x: m.norm(m.a(x) + m.b(x.relu())), a=dw(), b=dw(5), norm=bn()),
        ["relu", "Conv2d", "5x5+"],
    ),
    identity=(lambda: Net(lambda m, x: m.norm(x + m.conv(x)).relu(), conv=dw(), norm=bn()), ["3x3 relu"]),
    norm_identity=(lambda: Branches([bn(), dw_bn(), dw_bn(1)]), ["3x3"]),
    builtin_sum=(lambda: Net(lambda m, x: sum(one(x) for one in m.all), all=Branches([dw(5), dw(), bn()])), ["5x5"]),
    strided_branches=(lambda: Branches([dw_bn(3, 2, 1), dw_bn(1, 2, 0)]), ["3x3"]),
    even_and_odd=(lambda: Branches([dw_bn(4), dw_bn(3)]), ["4x4"]),
    padding_modes=(lambda: Branches([dw_bn(5), dw_bn(padding_mode="circular")]), ["Conv2d", "3x3+"]),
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
        ["3x3 relu", "Conv2d", "sum", "mul"],
    ),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patterns(row, device, card):
    model = trained(row[0](), device)
    fused = cw.fuse(model)
    assert steps(fused) == row[1]
    assert_same(fused, model, image(device))
    assert_same(cw.fuse(fused), model, image(device))


@table(one=(nn.Conv1d, nn.BatchNorm1d, (9,), "5 silu"), three=(nn.Conv3d, nn.BatchNorm3d, (5, 6, 7), "5x5x5 silu"))
def test_other_ranks(row, device):
    kind, norm, size, step = row
    model = trained(nn.Sequential(Branches([dw(5, kind=kind), dw(3, kind=kind), norm(C)]), norm(C), nn.SiLU()), device)
    fused = cw.fuse(model)
    assert steps(fused) == [step]
    assert_same(fused, model, image(device, (2, C, *size)))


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
    assert steps(fused)[1:] == ["5x51+ relu"]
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
    broadcast=(lambda: Net(lambda m, x: m.conv(x) + x.mean((2, 3), True), conv=dw()), "not known to have one shape"),
    broadcast_channel=(lambda: Net(lambda m, x: m.a(x) + m.b(x), a=dw(), b=pointwise(C, 1)), "to have one shape"),
    broadcast_branch=(lambda: Branches([dw(), dw((9, 8), padding=0)]), "not known to have one shape"),
    hooked_conv=(lambda: nn.Sequential(hooked(dw()), bn()), "0: left, since it has hooks"),
    hooked_norm=(lambda: nn.Sequential(dw(), hooked(bn())), "1: left, since it has hooks"),
    pruned=(lambda: nn.Sequential(prune.l1_unstructured(dw(dtype=torch.float64), "weight", 0.5), bn()), "has hooks"),
    parametrised=(lambda: nn.Sequential(parametrizations.weight_norm(dw()), bn()), "is parametrised"),
    own_forward=(lambda: nn.Sequential(dw(kind=Standardised), bn()), "has a forward of its own"),
    transposed=(lambda: nn.Sequential(nn.ConvTranspose2d(C, C, 3, groups=C), bn()), "is transposed"),
    batch_statistics=(lambda: nn.Sequential(dw(), bn(track_running_stats=False)), "has no running statistics"),
)
def test_what_cannot_be_proved_is_left_and_reported(row, capsys):
    model = trained(row[0]())
    fused = cw.fuse(model, verbose=True)
    assert row[1] in capsys.readouterr().out
    assert not any(isinstance(layer, OURS) for layer in fused.modules())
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


def block():
    return nn.Sequential(dw_bn(), nn.ReLU())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = block()

    def forward(self, x, mask=None):
        return self.block(x) if mask is None else self.block(x) * mask


def keep_features(m, x):
    m.features = m.block(x)
    return m.features


class Picky(Masked):
    def forward(self, x):
        return self.block(x) if isinstance(x, torch.Tensor) else x


def double_tensors(x):
    return 2 * x if isinstance(x, torch.Tensor) else x


def replace_data(m, x):
    x.data = 2 * x
    return m.block(x)


def without_gradients(m, x):
    with torch.no_grad():
        return m.block(x)


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return m.block(x)


@table(
    control_flow=(lambda: Untraceable(block(), block()), "The model: not traced"),
    inner_control_flow=(lambda: nn.Sequential(block(), Untraceable(block()), bn()), "1: not traced"),
    optional_argument=(Masked, "whether mask is None"),
    type_test=(Picky, "uses isinstance"),
    type_test_in_a_call=(
        lambda: Net(lambda m, x: double_tensors(m.block(x)), block=block()),
        "tensors uses isinstance",
    ),
    is_tensor=(lambda: Net(lambda m, x: m.block(x) * torch.is_tensor(x), block=block()), "is_tensor uses isinstance"),
    attribute_test=(lambda: Net(lambda m, x: m.block(getattr(x, "logits", x)), block=block()), "for its logits"),
    attribute_set=(lambda: Net(replace_data, block=block()), "sets a tensor's data"),
    state=(lambda: Net(keep_features, block=block()), "changes its attributes"),
    constant=(lambda: Net(lambda m, x: m.block(x) + torch.ones(1).to(x), block=block()), "as a constant"),
    no_grad=(lambda: Net(without_gradients, block=block()), "switches autocast or gradients"),
    autocast=(lambda: Net(without_autocast, block=block()), "switches autocast or gradients"),
    hooked_model=(lambda: hooked(nn.Sequential(dw_bn(), nn.SiLU())), "0.0: 3x3, with norm, silu"),
    hooked_block=(
        lambda: nn.Sequential(hooked(nn.Sequential(dw_bn(), nn.SiLU())), bn()),
        "0.0.0: 3x3, with norm, silu",
    ),
)
def test_the_parts_that_trace_are_fused(row, device, capsys):
    model = trained(row[0](), dtype=torch.float32)
    fused = cw.fuse(model, verbose=True).to(device, torch.float64)
    assert row[1] in capsys.readouterr().out
    with on_chanwise():
        fused(image(device))
    # Folding in float32 rounded the weights, so the comparison needs a second pass.
    model.to(device, torch.float64)
    assert_same(cw.fuse(cw.fuse(model)), model, image(device))


def test_untraced_code_may_reach_into_a_fused_part():
    def body(m, x):
        return m.block(x) + m.block[0][0](x) + len(m.block) if x.ndim == 4 else x

    model = trained(Net(body, block=block()))
    fused = cw.fuse(model)
    assert type(fused) is Net and type(fused.block) is nn.Sequential
    assert_same(fused, model, image())


class Updating(nn.Module):
    def forward(self, x):
        alias = x
        alias += 1
        return x


@table(
    whole=lambda: nn.Sequential(Updating(), block(), Untraceable(block())), parts=lambda: Untraceable(block(), block())
)
def test_the_result_can_be_copied_and_saved(row):
    model = trained(row())
    fused, file = cw.fuse(model), io.BytesIO()
    torch.save(fused.state_dict(), file)
    file.seek(0)
    loaded = cw.fuse(trained(row()))
    loaded.load_state_dict(torch.load(file, weights_only=True))
    for twin in (loaded, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert twin.state_dict().keys() == fused.state_dict().keys()
        assert_same(twin, model, image())
        with on_chanwise(2):
            twin.float()(image().float())


def test_weights_are_rounded_once_and_keep_their_layout():
    model = trained(nn.Sequential(nn.Conv2d(C, C, 3), bn(), Branches([dw_bn(5), dw_bn()]), bn()), dtype=torch.bfloat16)
    fused, exact = cw.fuse(model.to(memory_format=torch.channels_last)), cw.fuse(copy.deepcopy(model).double())
    torch.testing.assert_close(fused.state_dict(), exact.bfloat16().state_dict(), rtol=0, atol=0)
    assert fused.get_submodule("0").weight.stride() == model[0].weight.stride()


@table(mobilenetv3=("mobilenetv3_large_100", 15), efficientnet=("efficientnet_b0", 16))
def test_timm(row, device, request):
    skip_inexact_hardswish(device, "mobilenetv3" in request.node.name)
    timm = pytest.importorskip("timm")
    model = trained(timm.create_model(row[0], drop_path_rate=0.1), device)
    x = image(device, (1, 3, 64, 64))
    fused = cw.fuse(model)
    assert not any(isinstance(layer, _BatchNorm) for layer in fused.modules())
    assert sum(isinstance(layer, OURS) for layer in fused.modules()) == row[1]
    with on_chanwise(row[1]):
        fused(x)
    assert_same(fused, model, x)


def test_fuse_needs_a_module():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module.*but is a dict"):
        cw.fuse({})
