"""cw.depthwise_block and its layer against PyTorch's own operations."""

import copy

import chanwise
import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from definitions import ACTIVATIONS
from support import table
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode


def stock(x, w, bias, stride=1, padding=1, before=None, after=None, return_mean=False, **activations):
    def normed(y, norm, name):
        y = y if norm is None else F.batch_norm(y, *norm)
        return ACTIVATIONS[activations[name]](y) if name in activations else y

    convolve = getattr(F, f"conv{x.ndim - 2}d")
    y = convolve(normed(x, before, "activation_before"), w, bias, stride, padding, groups=x.shape[1])
    y = normed(y, after, "activation")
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
