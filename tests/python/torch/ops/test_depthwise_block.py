"""cw.depthwise_block and its layer against PyTorch's own operations."""

import copy

import chanwise
import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.torch._ops import depthwise_block
from definitions import ACTIVATIONS
from support import needs_cuda, table
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode


def stock(x, w, bias, stride=1, padding=1, before=None, after=None, return_mean=False, **options):
    def beside(y, norm, suffix):
        activation = ACTIVATIONS[options.get(f"activation{suffix}", "identity")]
        if gate := options.get(f"gate{suffix}"):
            a, b = y.chunk(2, 1)[:: 1 if gate == "first" else -1]
            return activation(a) * b
        return activation(y if norm is None else F.batch_norm(y, *norm))

    u = beside(x, before, "_before")
    y = beside(getattr(F, f"conv{x.ndim - 2}d")(u, w, bias, stride, padding, groups=u.shape[1]), after, "")
    return (y, y.mean(tuple(range(2, y.ndim)), keepdim=True)) if return_mean else y


def ours(x, w, bias, stride=1, padding=1, **options):
    return cw.depthwise_block(x, w, bias, stride, padding, **options)


def norm_for(x, training=True, affine=True):
    mean, variance, weight, bias = (torch.rand(x.shape[1]).to(x) + 0.5 for _ in range(4))
    parameters = (weight.requires_grad_(), bias.sub_(1).requires_grad_()) if affine else (None, None)
    return mean, variance, *parameters, training, 0.3, 1e-3


def block_for(device, shape=(3, 4, 7, 6), taps=3, dtype=torch.float64, **options):
    x = torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device=device).movedim(-1, 1) * 2 + 1
    w, bias = torch.randn(shape[1], 1, *[taps] * (x.ndim - 2)).to(x), torch.randn(shape[1]).to(x)
    tensors = {"x": x.requires_grad_(), "w": w.requires_grad_(), "bias": bias.requires_grad_()}
    return (
        tensors
        | {"before": norm_for(x), "activation_before": "relu6", "after": norm_for(x), "activation": "silu"}
        | options
    )


def tensors_of(block):
    values = [one for value in block.values() for one in (value if isinstance(value, tuple) else (value,))]
    return [value for value in values if isinstance(value, torch.Tensor)]


def outcome(function, block):
    """The results, the gradients and the running statistics, on copies of the arguments."""
    block = copy.deepcopy(block)
    results, tensors = function(**block), tensors_of(block)
    results = results if isinstance(results, tuple) else (results,)
    changes = [torch.empty_like(r).copy_(torch.arange(r.numel()).cos().bfloat16().view(r.shape)) for r in results]
    gradients = torch.autograd.grad(results, [t for t in tensors if t.requires_grad], changes)
    return [*results, *gradients, *(t for t in tensors if not t.requires_grad)]


def runs(prefix="block"):
    return sum(count for name, count in chanwise.counters().items() if name.startswith(prefix))


def check(block, function=ours, calls=2):
    before = runs()
    assert_close(outcome(function, block), outcome(stock, block))
    assert runs() - before == calls


@table(
    inverted=lambda x: {},
    strided=lambda x: {"stride": 2, "padding": (2, 0), "bias": None},
    separable=lambda x: {"before": None, "activation_before": "hswish", "return_mean": True},
    norm_before_only=lambda x: {"after": None, "return_mean": True},
    frozen_before=lambda x: {"before": norm_for(x, training=False)},
    frozen_after=lambda x: {"after": norm_for(x, training=False), "return_mean": True},
    bare=lambda x: {"before": norm_for(x, False, False), "after": (None, None, *norm_for(x, affine=False)[2:])},
    channels_first=lambda x: {"x": x.detach().contiguous().requires_grad_()},
    sliced=lambda x: {"x": x.detach()[:, :, ::2, 1:].requires_grad_()},
    constant_input=lambda x: {"x": x.detach()},
)
def test_each_form(device, row):
    block = block_for(device)
    check(block | row(block["x"]))


@pytest.mark.parametrize("shape", [(2, 5, 19), (2, 2, 4, 5, 3)])
def test_signals_and_volumes(device, shape):
    check(block_for(device, shape))


def test_what_the_operator_does_not_take_runs_in_steps(device):
    block = block_for(device)
    check(block | {"after": block["before"]}, calls=0)
    check(block | {"before": None, "after": None}, calls=0)
    doubled = {"w": torch.randn(8, 1, 3, 3).to(block["x"]).requires_grad_(), "bias": None, "after": None}
    check(block | doubled, calls=0)


def test_a_gradient_may_be_broadcast_and_the_result_overwritten(device):
    block = block_for(device)
    assert_close(*(torch.autograd.grad(function(**block).mul_(2).sum(), block["x"]) for function in (ours, stock)))


@pytest.mark.parametrize("training", [True, False])
def test_without_gradients(device, training):
    block = block_for(device)
    block |= {"before": norm_for(block["x"], training), "after": norm_for(block["x"], training)}
    mine, before = copy.deepcopy(block), runs()
    with torch.no_grad():
        assert_close([ours(**mine), *tensors_of(mine)], [stock(**block), *tensors_of(block)])
    assert runs() - before == 1


@pytest.mark.parametrize(("taps", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2)])
def test_under_autocast_it_is_as_accurate_as_pytorch(device, taps, stride):
    shape = (32, 64, 28, 28) if device == "cuda" else (4, 16, 10, 10)
    options = {"stride": stride, "padding": taps // 2, "bias": None, "activation_before": "silu", "return_mean": True}
    block = block_for(device, shape, taps, torch.float32, **options)
    block["x"], block["w"] = (block[name].detach().bfloat16().float().requires_grad_() for name in "xw")
    exact, before = outcome(stock, block), runs("block_fused" if device == "cuda" else "block")
    block["x"] = block["x"].detach().bfloat16().requires_grad_()
    got, want = (outcome(torch.autocast(device, torch.bfloat16)(function), block) for function in (ours, stock))
    assert runs("block_fused" if device == "cuda" else "block") - before == 2
    assert got[0].stride() == want[0].stride()
    for mine, theirs, right in zip(got, want, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - right).norm() <= 1.5 * (theirs - right).norm() + 2**-21 * right.norm()


def test_it_saves_two_images_and_counts_its_products(device):
    block, sizes = block_for(device), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t)
    with hooks, FlopCounterMode(display=False) as counter:
        ours(**block).sum().backward()
    assert sum(size >= block["x"].numel() for size in sizes) == 2
    assert counter.get_total_flops() == 3 * 2 * 9 * block["x"].numel()


def test_bad_arguments_raise_before_any_statistic_moves():
    block = block_for("cpu")
    statistics = copy.deepcopy(block["before"][:2])
    for error, change, cause in (
        (ValueError, {"activation": "elu"}, "activation"),
        (ValueError, {"activation_before": "elu"}, "activation_before"),
        (TypeError, {"after": block["after"][:3]}, "after"),
        (TypeError, {"w": 1}, "w"),
        (ValueError, {"w": block["w"].float()}, "weight"),
        (ValueError, {"stride": 0}, "stride"),
        (ValueError, {"x": block["x"][:1, :, :3, :3], "padding": 0}, "more than one value"),
    ):
        with pytest.raises(error, match=cause):
            ours(**block | change)
    assert_close(block["before"][:2], statistics)


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_forward_mode_and_vmap(device, training):
    block = block_for(device, (2, 2, 4), activation_before="gelu", return_mean=True)
    first, second = (norm_for(block["x"], training) for _ in range(2))
    statistics = (None, None) if training else first[:2]

    def function(x, w, bias, *parameters):
        norms = {
            "before": (*statistics, *parameters[:2], *first[4:]),
            "after": (*statistics[::-1], *parameters[2:], *first[4:]),
        }
        return ours(**block | norms | {"x": x, "w": w, "bias": bias})

    inputs = block["x"], block["w"], block["bias"], *first[2:4], *second[2:4]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert_close(torch.func.vmap(function, (0, *[None] * 6))(inputs[0][None], *inputs[1:])[0][0], function(*inputs)[0])


def test_compiled_with_dynamic_sizes(device):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((3, 4, 7, 6), (5, 4, 9, 8)):
        check(block_for(device, shape, stride=2, return_mean=True), compiled)


def test_the_layer_follows_its_parts_and_exports(device):
    conv = nn.Conv2d(4, 4, 3, 2, 1, groups=4)
    parts = nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.ReLU6(), conv, nn.BatchNorm2d(4), nn.SiLU()).to(device)
    before, _, conv, after, _ = copy.deepcopy(parts)
    layer, calls = (
        cw.nn.DepthwiseBlock(conv, before=before, activation_before="relu6", after=after, activation="silu"),
        runs(),
    )
    for training in (True, True, False):
        x = torch.randn(3, 4, 7, 6, device=device)
        assert_close(layer.train(training)(x), parts.train(training)(x))
    assert_close(list(layer.state_dict().values()), list(parts.state_dict().values()))
    assert_close(torch.export.export(layer, (x,)).module()(x), parts(x))
    for module in (after, parts[3]):
        module.register_forward_hook(lambda module, inputs, y: y + 1)
    assert_close(layer(x), parts(x))
    assert runs() - calls == 3


@pytest.fixture
def gates_in_one_call(monkeypatch):
    monkeypatch.setattr(depthwise_block, "_has_stages", lambda x: True)


def gated_for(device, shape=(3, 6, 7, 6), **options):
    return block_for(
        device, shape, **{"before": None, "activation_before": "identity", "after": None, "gate": "first"} | options
    )


def conformer_for(device, steps=40, taps=9, dtype=torch.float64, shape=(3, 4), **options):
    block = block_for(device, (*shape, steps), taps, dtype, before=None, activation_before="sigmoid", padding=taps // 2)
    x = torch.randn(shape[0], 2 * shape[1], steps).to(block["x"]).requires_grad_()
    return block | {"x": x, "gate_before": "second"} | options


@table(
    conformer=lambda x: {"return_mean": True},
    frozen=lambda x: {"after": norm_for(x[:, :4], training=False), "gate_before": "first", "bias": None},
    without_norm=lambda x: {"after": None, "activation_before": "gelu", "padding": 0},
)
def test_each_form_that_opens_with_a_gate(device, row, gates_in_one_call):
    block = conformer_for(device)
    check(block | row(block["x"]))


@table(
    first=lambda x: {"activation": "gelu"},
    second=lambda x: {"gate": "second", "bias": None, "return_mean": True},
    unpadded=lambda x: {"padding": (1, 0), "activation": "identity"},
    norm_before=lambda x: {"before": norm_for(x), "activation_before": "relu6"},
    channels_first=lambda x: {"x": x.detach().contiguous().requires_grad_()},
)
def test_each_gated_form(device, row, gates_in_one_call):
    block = gated_for(device)
    check(block | row(block["x"]))


def test_a_gate_that_would_not_gain_runs_in_steps(device, gates_in_one_call):
    check(conformer_for(device, stride=2, after=None), calls=0)
    check(conformer_for(device, after=None, gate="first"))
    block = gated_for(device)
    check(block | {"stride": 2}, calls=0)
    check(block | {"w": torch.randn(12, 1, 3, 3).to(block["x"]).requires_grad_(), "bias": None}, calls=0)
    for change, cause in (
        ({"gate": True}, "gate"),
        ({"after": norm_for(block["x"])}, "after must be None"),
        ({"x": block["x"][:, :3], "w": block["w"][:3], "bias": None}, "even"),
    ):
        with pytest.raises(ValueError, match=cause):
            ours(**block | change)


@table(
    after=lambda device: gated_for(device, (2, 4, 3, 4)), before=lambda device: conformer_for(device, 32, 3, after=None)
)
def test_a_gate_has_all_derivatives_and_saves_one_image(device, row, gates_in_one_call):
    block, sizes = row(device) | {"activation": "identity"}, []
    inputs = block["x"], block["w"], block["bias"]

    def function(x, w, bias):
        return ours(**block | {"x": x, "w": w, "bias": bias})

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert_close(torch.func.vmap(function, (0, None, None))(inputs[0][None], *inputs[1:])[0], stock(**block))
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t)
    with hooks, FlopCounterMode(display=False) as counter:
        (y := ours(**block)).sum().backward()
    assert list(filter(None, sizes)) == [t.numel() for t in inputs]
    assert counter.get_total_flops() == 3 * 2 * block["w"].numel() * y[:, 0].numel()


def test_a_gate_compiled_with_dynamic_sizes(device, gates_in_one_call):
    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((3, 6, 7, 8), (5, 6, 9, 4)):
        check(gated_for(device, shape), compiled)
        check(conformer_for(device, 10 * shape[2], shape=shape[:2]), compiled)


@needs_cuda
@table(
    first=lambda: (
        gated_for("cuda", (8, 254, 40, 40), dtype=torch.float32, activation="gelu"),
        torch.contiguous_format,
    ),
    last=lambda: (gated_for("cuda", (8, 254, 40, 40), dtype=torch.float32), torch.channels_last),
    conformer=lambda: (conformer_for("cuda", 500, 31, torch.float32, (16, 256), bias=None), torch.contiguous_format),
)
def test_under_autocast_a_gate_is_fused_and_as_accurate_as_pytorch(row):
    block, layout = row()
    for name in (name for name in ("x", "w", "bias") if block[name] is not None):
        block[name] = block[name].detach().bfloat16().float().requires_grad_()
    exact, before = outcome(stock, block), runs("block_fused")
    block["x"] = block["x"].detach().to(torch.bfloat16, memory_format=layout).requires_grad_()
    got, want = (outcome(torch.autocast("cuda", torch.bfloat16)(function), block) for function in (ours, stock))
    assert runs("block_fused") - before == 2
    assert got[0].stride() == want[0].stride()
    for mine, theirs, right in zip(got, want, exact, strict=True):
        assert mine.dtype == theirs.dtype
        assert (mine - right).norm() <= 1.5 * (theirs - right).norm() + 2**-21 * right.norm()


def test_the_gated_layer_follows_its_convolution(device):
    conv, x = nn.Conv2d(4, 4, 3, groups=4).to(device), torch.randn(3, 4, 7, 6, device=device)
    layer = cw.nn.DepthwiseBlock(conv, activation="sigmoid", gate="second")
    assert_close(layer(x), F.glu(conv(x), 1))
    assert_close(layer(x[0]), F.glu(conv(x[0]), 0))
    conv.register_forward_hook(lambda module, inputs, y: y + 1)
    assert_close(layer(x), F.glu(conv(x), 1))
    opened, x = cw.nn.DepthwiseBlock(conv, activation_before="sigmoid", gate_before="second"), x.repeat(1, 2, 1, 1)
    assert_close(opened(x), conv(F.glu(x, 1)))
    with pytest.raises(ValueError, match="even"):
        cw.nn.DepthwiseBlock(nn.Conv2d(3, 3, 3, groups=3), gate="first")
