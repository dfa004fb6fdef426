"""What cw.fuse does with the biases, gates and layer norms of large tensors."""

import copy
import itertools
import pickle

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.torch._rewrite import streaming
from small_layers import Net, assert_same, image, steps, trained
from support import needs_cuda, on_chanwise, table
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

C = 8
LAST = torch.channels_last


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(streaming, "LARGE", 1)
    monkeypatch.setattr(streaming, "VERY_LARGE", 1)


def conv(taps=1, **options):
    return nn.Conv2d(C, C, taps, padding=taps // 2, **options)


def scale(*shape):
    return nn.Parameter(torch.randn(shape))


def inverted():
    return nn.Sequential(conv(), nn.BatchNorm2d(C), nn.ReLU6(), conv(3, groups=C), nn.BatchNorm2d(C), nn.SiLU())


def excited(m, x):
    return x * m.gate(m.mix(x.mean((2, 3), keepdim=True)))


def halves(m, x):
    value, gate = m.conv(x).chunk(2, dim=1)
    return value * m.act(gate)


def convnext(m, x):
    y = m.norm(m.conv(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return y.mul(m.gamma.reshape(1, -1, 1, 1)) + x


def scaled_in_place(m, x):
    y = m.gamma * m.conv(x)
    y += x
    return y


def basic_block(m, x):
    y = m.conv(x)
    y += x
    return m.act(y)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x.movedim(1, -1), self.normalized_shape, self.weight, eps=self.eps).movedim(-1, 1)


class InheritedNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


BLOCKS = {
    "pointwise": (lambda: nn.Sequential(conv(), nn.BatchNorm2d(C), nn.ReLU()), ["addmm", "relu"]),
    "projection": (lambda: Net(lambda m, x: x + m.conv(x), conv=conv()), ["addmm", "add"]),
    "basic_block": (lambda: Net(basic_block, conv=conv(3), act=nn.ReLU(inplace=True)), ["conv", "batch_norm"]),
    "inverted": (inverted, ["conv", "depthwise_block"]),
    "excited": (lambda: Net(excited, mix=conv(bias=False), gate=nn.Sigmoid()), ["mean", "conv", "gate"]),
    "other_gate": (
        lambda: Net(excited, mix=conv(bias=False), gate=nn.Hardsigmoid()),
        ["mean", "conv", "hardsigmoid", "gate"],
    ),
    "gated": (lambda: Net(lambda m, x: F.gelu(x) * m.conv(x), conv=conv(3, groups=C)), ["conv", "gate"]),
    "halves": (lambda: Net(halves, conv=conv(3, groups=C), act=nn.SiLU()), ["3x3", "glu"]),
    "convnext": (
        lambda: Net(convnext, conv=conv(7, groups=C), norm=nn.LayerNorm(C), gamma=scale(C)),
        ["conv", "layer_norm", "gate"],
    ),
    "in_place": (lambda: Net(scaled_in_place, conv=conv(3, groups=C), gamma=scale(C, 1, 1)), ["conv", "gate"]),
    "own_norm": (lambda: nn.Sequential(ChannelNorm(C, eps=0.1)), ["layer_norm"]),
    "inherited_norm": (lambda: nn.Sequential(InheritedNorm(C)), ["layer_norm"]),
}
WITHOUT_LAYER_NORM = {name: row for name, row in BLOCKS.items() if "layer_norm" not in row[1]}


@table(**BLOCKS)
def test_blocks(row, device, all_are_large):
    model = trained(row[0](), device).to(memory_format=LAST)
    x = image(device, (2, C, 9, 8)).to(memory_format=LAST)
    assert_same(cw.fuse(model), model, x)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    found = steps(cw.fuse(model.to(dtype)), x.to(dtype))
    # Only a GPU's kernel takes a gate.
    wanted = ["depthwise_block"] if "glu" in row[1] and device == "cuda" else row[1]
    assert [{"mm": "conv"}.get(step, step) for step in found if step != "unsafe_view"] == wanted


@table(**BLOCKS)
@torch.no_grad()
def test_dtypes_and_strides_are_the_originals(row, device, all_are_large):
    layouts = torch.contiguous_format, LAST
    for weights in layouts:
        model = trained(row[0](), device, torch.float32).to(memory_format=weights)
        fused = cw.fuse(model)
        shapes = (2, C, 5, 4), (1, C, 5, 4), (2, C, 1, 4), (2, C, 1, 1)
        images = [image(device, shape).float().to(memory_format=one) for shape in shapes for one in layouts]
        for x, is_on in itertools.product([*images, images[0].mT, images[1][:, :, ::2]], (False, True)):
            with torch.autocast(device, torch.bfloat16, enabled=is_on):
                y, expected = fused(x), model(x)
            if device == "cuda" and x.shape[2:] == (1, 1):  # where the strides of single pixels depend on the backend
                y, expected = y.flatten(1), expected.flatten(1)
            assert (y.dtype, y.stride()) == (expected.dtype, expected.stride()), (x.shape, x.stride(), is_on)
            tolerance = 0.03 if is_on else 2e-3 if device == "cuda" else 1e-5  # cuDNN may use TF32
            assert (y - expected).abs().max() <= tolerance * expected.abs().max()


@table(**BLOCKS)
def test_small_tensors_and_autograd_get_pytorchs_operations(row, monkeypatch):
    model = trained(row[0]()).to(memory_format=LAST)
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    assert not {"addmm", "batch_norm", "depthwise_block", "gate", "layer_norm"} & set(steps(fused, x))
    assert_same(fused, model, x)
    monkeypatch.setattr(streaming, "LARGE", 1)
    x.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(one(x).square().sum(), x) for one in (fused, model)))


def test_a_large_tensor_gets_the_kernels():
    model = trained(BLOCKS["convnext"][0](), dtype=torch.float32)
    fused, x = cw.fuse(model), torch.randn(2, C, 256, 256).to(memory_format=LAST)
    with torch.no_grad(), on_chanwise(2):
        y = fused(x)
    torch.testing.assert_close(y, model(x))


def overwritten_between(m, x):
    y = m.conv(x)
    x.mul_(2)
    return (y + x).relu()


def added_to_the_input(m, x):
    x += m.gamma * m.conv(x)
    return x


@table(
    overwritten_between=lambda: Net(overwritten_between, conv=conv(3)),
    added_to_the_input=lambda: Net(added_to_the_input, conv=conv(3), gamma=scale(C, 1, 1)),
    gate_overwrites=lambda: Net(lambda m, x: m.conv(x) * x.sigmoid_(), conv=conv()),
    used_twice=lambda: Net(lambda m, x: (y := m.conv(x)).relu() * y, conv=conv()),
    residual_broadcasts=lambda: Net(lambda m, x: (m.conv(x) + x.mean((2, 3), True)).relu(), conv=conv()),
    both_broadcast=lambda: Net(lambda m, x: m.conv(x).mean(2, True) * x.mean(3, True) + x, conv=conv()),
    numbers=lambda: Net(lambda m, x: m.conv(x) * (x.shape[0] * x.shape[1] + x.shape[2]), conv=conv()),
    mask=lambda: Net(lambda m, x: m.conv(x) * (x > 0) + x, conv=conv()),
    several_axes=lambda: nn.Sequential(conv(3), nn.LayerNorm((9, 8))),
    reflecting=lambda: nn.Sequential(conv(), nn.ReLU(), conv(3, groups=C, padding_mode="reflect"), nn.ReLU()),
    multiplier=lambda: nn.Sequential(conv(), nn.ReLU(), nn.Conv2d(C, 2 * C, 3, 2, groups=C), nn.ReLU()),
    same_padding=lambda: nn.Sequential(conv(), nn.GELU(), nn.Conv2d(C, C, 3, padding="same", groups=C), nn.ReLU()),
)
def test_other_code_keeps_its_results(row, all_are_large):
    model = trained(row())
    for layout in (torch.contiguous_format, LAST):
        assert_same(cw.fuse(model), model, image(shape=(2, C, 9, 8)).to(memory_format=layout))


def test_later_changes_to_the_layers_count(all_are_large):
    model = trained(nn.Sequential(conv(), nn.Hardtanh(), conv(3, groups=C), nn.Hardtanh()))
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    changes = (
        lambda m: m[0].bias.data.add_(1),
        lambda m: setattr(m[1], "max_val", 0.5),
        lambda m: setattr(m[3], "min_val", 0.0),
        lambda m: m[0].register_forward_hook(lambda _, __, y: -y),
    )
    assert_same(fused, model, x)
    for change in changes:
        change(fused), change(model)
        assert_same(fused, model, x)


def test_a_gate_takes_the_activation_of_a_convolution_with_a_bias(all_are_large):
    model = trained(Net(lambda m, x: x * m.conv(x).sigmoid(), conv=conv())).to(memory_format=LAST)
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    assert steps(fused, x) == ["addmm", "gate"]
    assert_same(fused, model, x)


@torch.no_grad()
def test_a_tracer_follows_a_matrix_product(all_are_large):
    model = trained(BLOCKS["pointwise"][0]()).to(memory_format=LAST)
    fused, (x, other) = cw.fuse(model), image(shape=(4, C, 9, 8)).to(memory_format=LAST).chunk(2)
    fused(x)
    assert_same(make_fx(fused)(x), model, other)


def test_a_weight_may_get_another_size(all_are_large):
    model = trained(nn.Sequential(conv(), nn.ReLU()))
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    assert_same(fused, model, x)
    fused[0].weight = model[0].weight = conv(3).double().weight
    assert_same(fused, model, x)


@table(**WITHOUT_LAYER_NORM)
def test_autograd_may_overwrite_the_result(row, all_are_large):
    fused = cw.fuse(trained(row[0]()).to(memory_format=LAST))
    with torch.no_grad():
        y = fused(image(shape=(2, C, 9, 8)).to(memory_format=LAST))
    assert y.add_(scale(1)).requires_grad


@table(**BLOCKS)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_transforms_work_and_leave_nothing_behind(row, all_are_large):
    streaming._kept_unit_statistics.cache_clear()
    model = trained(row[0]()).to(memory_format=LAST)
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    assert_same(torch.vmap(fused), torch.vmap(model), x[None])
    assert_same(torch.func.functionalize(fused), model, x)
    assert not torch._is_functional_tensor(fused(x))


@table(**WITHOUT_LAYER_NORM)
@torch.no_grad()
def test_a_float16_model_under_bfloat16_autocast(row, device, all_are_large):
    fused = cw.fuse(trained(row[0](), device, torch.float32).to(memory_format=LAST)).half()
    x = image(device, (2, C, 9, 8)).to(torch.bfloat16, memory_format=LAST)
    with torch.autocast(device, torch.bfloat16):
        y, expected = fused(x), type(fused).forward(fused, x)
    assert y.dtype == expected.dtype and (y - expected).abs().max() <= 0.03 * expected.abs().max()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_a_nested_tensor_gets_pytorchs_operations(all_are_large):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x)

    model, x = Norm(C), torch.nested.nested_tensor([torch.randn(2, C), torch.randn(3, C)])
    torch.testing.assert_close(cw.fuse(model)(x).unbind(), model(x).unbind())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_result_saves_exports_and_scripts(all_are_large):
    model = trained(nn.Sequential(inverted(), ChannelNorm(C))).to(memory_format=LAST)
    fused, x = cw.fuse(model), image(shape=(2, C, 9, 8)).to(memory_format=LAST)
    for twin in (fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert steps(twin, x)[-2:] == ["depthwise_block", "layer_norm"]
    with torch.no_grad():
        assert_same(torch.export.export(fused, (x,)).module(), model, x)
    if hasattr(torch.jit, "script"):
        assert_same(torch.jit.script(fused), model, x)
        assert steps(fused, x)[-2:] == ["depthwise_block", "layer_norm"]


def test_the_report_names_them(capsys):
    cw.fuse(trained(nn.Sequential(inverted(), BLOCKS["convnext"][0]())), verbose=True)
    report = capsys.readouterr().out
    assert "0.0: 1x1, with norm, its relu6 in the next depthwise layer" in report
    assert "The layer norm (" in report and "The product and sum (" in report


@table(
    mobilenet=("mobilenetv2_035", {"depthwise_block": 17}),
    efficientnet=("test_efficientnet", {"gate": 2}),
    convnext=("test_convnext", {"layer_norm": 14, "gate": 9}),
)
def test_timms_models(row, all_are_large):
    model = trained(pytest.importorskip("timm").create_model(row[0])).to(memory_format=LAST)
    fused, x = cw.fuse(model), image(shape=(2, 3, 64, 64)).to(memory_format=LAST)
    found = steps(fused, x)
    assert {name: found.count(name) for name in row[1]} == row[1]
    assert_same(fused, model, x)


@needs_cuda
@torch.no_grad()
def test_a_cuda_graph_replays_them(all_are_large):
    blocks = (BLOCKS[name][0]() for name in ("inverted", "excited", "basic_block", "convnext"))
    fused = cw.fuse(trained(nn.Sequential(*blocks), "cuda", torch.bfloat16).to(memory_format=LAST))
    x = image("cuda", (2, C, 9, 8)).to(torch.bfloat16, memory_format=LAST)
    fused(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        y = fused(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, fused(x))
