"""cw.batch_norm and its layer against PyTorch's own operations."""

import copy

import chanwise
import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core
from definitions import ACTIVATIONS
from support import needs_cuda, table
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def stock(*main, activation="identity", residual=None, branch=None, return_mean=False):
    y = F.batch_norm(*main)
    y = y if residual is None else y + residual
    y = y if branch is None else y + F.batch_norm(*branch)
    y = y if activation == "identity" else ACTIVATIONS[activation](y)
    return (y, y.mean(tuple(range(2, y.ndim)), keepdim=True)) if return_mean else y


def norm_for(x, training=True, affine=True, tracks=True, dtype=None):
    mean, variance, weight, bias = (torch.rand(x.shape[1]).to(x.device, dtype or x.dtype) + 0.5 for _ in range(4))
    statistics = (mean, variance) if tracks else (None, None)
    parameters = (weight.requires_grad_(), bias.sub_(1).requires_grad_()) if affine else (None, None)
    return x.requires_grad_(), *statistics, *parameters, training, 0.3, 1e-3


def images(device, shape=(3, 6, 5, 4), dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device) * 2 + 1


def last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def outcome(function, main, **options):
    """The results, the gradients and the running statistics, on copies of the arguments."""
    main, options = copy.deepcopy((main, options))
    results = function(*main, **options)
    results = results if isinstance(results, tuple) else (results,)
    tensors = [t for t in (*main, options.get("residual"), *options.get("branch", ())) if isinstance(t, torch.Tensor)]
    changes = [torch.arange(r.numel(), device=r.device).cos().bfloat16().view(r.shape).to(r) for r in results]
    gradients = torch.autograd.grad(results, [t for t in tensors if t.requires_grad], changes)
    return [*results, *gradients, *(t for t in tensors if not t.requires_grad)]


def runs():
    return sum(count for name, count in chanwise.counters().items() if name.startswith("norm"))


def check(main, function=cw.batch_norm, calls=2, **options):
    before = runs()
    got, want = outcome(function, main, **options), outcome(stock, main, **options)
    assert runs() - before == calls
    assert_close(got, want)
    assert got[0].stride() == want[0].stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(device, activation):
    check(norm_for(last(images(device))), activation=activation)


@table(
    rows=lambda device: images(device, (9, 5)),
    columns=lambda device: images(device, (5, 9)).T,
    signal=lambda device: images(device, (2, 5, 9)),
    signal_last=lambda device: last(images(device, (2, 5, 9))),
    volume=lambda device: images(device, (2, 3, 2, 3, 4)),
    volume_last=lambda device: last(images(device, (2, 3, 2, 3, 4))),
    one_pixel=lambda device: last(images(device, (4, 3, 1, 1))),
    one_channel=lambda device: last(images(device, (4, 1, 3, 3))),
    sliced=lambda device: last(images(device))[:, 1:4, ::2],
    turned=lambda device: images(device).transpose(2, 3),
)
def test_each_rank_and_layout(device, row):
    check(norm_for(row(device)), activation="silu")


@pytest.mark.parametrize("activation", ["identity", "gelu"])
@pytest.mark.parametrize("training", [True, False])
@table(
    plain=lambda x: {},
    residual=lambda x: {"residual": last(x.cos()).requires_grad_()},
    mean=lambda x: {"return_mean": True},
    all=lambda x: {
        "branch": norm_for(x.sin(), affine=False),
        "residual": x.cos().requires_grad_(),
        "return_mean": True,
    },
    frozen_branch=lambda x: {"branch": norm_for(x.sin(), training=False)},
)
def test_each_form(device, row, training, activation):
    x = images(device)
    check(norm_for(x.clone(), training), activation=activation, **row(x))


def test_absent_statistics_and_parameters_and_gradients(device):
    check(norm_for(images(device), affine=False, tracks=False), activation="relu")
    x, mean, variance, weight, bias, *options = norm_for(images(device))
    if device == "cpu":  # On a GPU, PyTorch's own backward pass fails for a bias without a weight.
        check((x, mean, variance, None, bias, *options))
    check((x, mean, variance, weight.detach(), bias.detach(), False, 0.1, 1e-5), activation="relu")
    check((x.detach(), mean, variance, weight, bias, *options), activation="relu")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("wide_parameters", [True, False])
def test_narrow_types_are_as_accurate_as_pytorch(device, dtype, wide_parameters):
    main = norm_for(last(images(device, (8, 24, 7, 7), dtype)), dtype=torch.float32 if wide_parameters else None)
    wide = [t.detach().double().requires_grad_(t.requires_grad) for t in main[:5]]
    exact = outcome(stock, (*wide, *main[5:]), activation="silu")
    got, want = (outcome(function, main, activation="silu") for function in (cw.batch_norm, stock))
    for ours, theirs, right in zip(got, want, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - right).norm() <= 1.5 * (theirs - right).norm() + 2**-21 * right.norm()


@needs_cuda
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_more_than_two_to_the_31_elements(layout):
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    x = torch.empty(2, 8, 12000, 12000, dtype=torch.bfloat16, device="cuda", memory_format=layout)
    x[0], x[1] = 3, 7
    y = cw.batch_norm(x.requires_grad_(), None, None, None, bias := x.new_zeros(8).requires_grad_(), True)
    assert [float(bound) for image in y.detach() for bound in (image.amin(), image.amax())] == [-1, -1, 1, 1]
    dx, dbias = torch.autograd.grad(y, [x, bias], x.detach())
    assert max(-dx.amin(), dx.amax()) < 1e-4
    assert_close(dbias, torch.full_like(dbias, 10 * 12000**2))


def test_what_the_kernels_cannot_join_is_added_afterwards(device):
    x = images(device)
    check(norm_for(x.clone()), residual=x.float())
    check(norm_for(x.clone()), activation="relu", residual=x[:1].cos().requires_grad_())
    main = norm_for(x.clone())
    check(main, calls=4, branch=(x.cos().requires_grad_(), *main[1:3], None, None, *main[5:]))
    check(norm_for(x[:0].clone()), calls=0, activation="relu")


@table(
    one_value=lambda x, *others: (x[:1, :, :1, :1], *others),
    channels=lambda x, *others: (x[:, 1:], *others),
    integers=lambda x, *others: (x.long(), *others),
    narrow_weight=lambda x, mean, variance, weight, *others: (x, mean, variance, weight.half(), *others),
    one_statistic=lambda x, mean, variance, *others: (x, mean, None, *others),
    no_statistics=lambda x, *_: (x, None, None),
    epsilon=lambda *main: (*main[:-1], -1.0),
    no_epsilon=lambda *main: (*main[:-1], 0.0),
    only_variance=lambda x, mean, *others: (x, None, *others),
    learnt_mean=lambda x, mean, *others: (x, mean.requires_grad_(), *others),
    column=lambda x, mean, variance, weight, *others: (x, mean, variance, weight.expand(2, -1), *others),
    list_weight=lambda x, mean, variance, weight, *others: (x, mean, variance, weight.tolist(), *others),
    meta_weight=lambda x, mean, variance, weight, *others: (x, mean, variance, weight[1:].to("meta"), *others),
    number_for_training=lambda *main: (*main[:5], 1),
    momentum=lambda *main: (*main[:-2], None, 1e-5),
)
def test_errors_are_those_of_pytorch(row):
    main = row(*norm_for(images("cpu")))
    with pytest.raises(Exception) as expected:
        F.batch_norm(*main)
    with pytest.raises(expected.type) as found:
        cw.batch_norm(*main)
    assert str(found.value) == str(expected.value)


def test_meta_tensors_are_checked_too():
    x, weight = torch.empty(2, 3, 4, device="meta"), torch.empty(5, device="meta")
    assert cw.batch_norm(x, None, None, weight[:3], training=True).shape == x.shape
    with pytest.raises(RuntimeError, match="weight should contain 3 elements"):
        cw.batch_norm(x, None, None, weight, training=True)


def test_its_own_options_are_checked_before_any_statistic_moves():
    main = norm_for(images("cpu"))
    mean = main[1].clone()
    for error, options in (
        (ValueError, {"activation": "elu"}),
        (TypeError, {"branch": main[:3]}),
        (TypeError, {"residual": 1}),
    ):
        with pytest.raises(error, match=next(iter(options))):
            cw.batch_norm(*main, **options)
    assert torch.equal(main[1], mean)


def test_it_shares_statistics_with_a_stock_norm_that_awaits_its_backward_pass(device):
    main = norm_for(images(device))
    (F.batch_norm(*main) * cw.batch_norm(*main)).sum().backward()
    assert main[0].grad is not None


def test_only_the_input_is_saved_and_the_result_may_be_overwritten(device):
    main, sizes = norm_for(images(device)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        cw.batch_norm(*main, activation="relu").mul_(2).sum().backward()
    assert sizes.count(main[0].numel()) == 1


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives_forward_mode_and_vmap(device, training):
    x = images(device, (2, 2, 3))
    main, branch = norm_for(x.clone(), training, tracks=not training), norm_for(x.sin(), tracks=False)

    def function(x, weight, bias, other, residual):
        options = {"branch": (other, *branch[1:]), "residual": residual, "return_mean": True}
        return cw.batch_norm(x, *main[1:3], weight, bias, *main[5:], activation="silu", **options)

    inputs = main[0], *main[3:5], branch[0], x.cos().requires_grad_()
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    assert_close(torch.func.vmap(function, (0, *[None] * 4))(inputs[0][None], *inputs[1:])[0][0], function(*inputs)[0])


@pytest.mark.parametrize("training", [True, False])
def test_compiled_with_dynamic_sizes(device, training):
    torch.compiler.reset()
    compiled = torch.compile(cw.batch_norm, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape in ((3, 6, 5, 4), (7, 6, 3, 2)):
        x = last(images(device, shape))
        options = {"branch": norm_for(x.sin(), training), "return_mean": True} if training else {}
        check(norm_for(x, training), compiled, activation="silu", **options)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_checkpoint_moves_the_statistics_as_often_as_with_pytorch(device, backend):
    def checkpointed(function):
        def run(*main):
            return checkpoint(lambda x: function(x.sin(), *main[1:], activation="silu"), main[0], use_reentrant=False)

        return torch.compile(run, backend=backend, fullgraph=True) if backend else run

    main = norm_for(images(device))
    assert_close(outcome(checkpointed(cw.batch_norm), main), outcome(checkpointed(stock), main))


@torch.no_grad()
def test_a_changing_momentum_needs_no_new_plans(device):
    x, w = images(device, dtype=torch.float32), torch.randn(6, 1, 1, 1, device=device)

    def compare(first, second):
        ours = [(*norm_for(x)[1:6], momentum, 1e-3) for momentum in (first, second, first, second)]
        theirs = copy.deepcopy(ours)
        cw.batch_norm(x, *ours[0], branch=(x, *ours[1]))
        stock(x, *theirs[0], branch=(x, *theirs[1]))
        cw.depthwise_block(x, w, before=ours[2], after=ours[3])
        stock(F.conv2d(stock(x, *theirs[2]), w, groups=6), *theirs[3])
        assert_close(ours, theirs, atol=1e-3, rtol=0)  # cuDNN may use TF32
        return {_core.problem_line(one) for one in _core.used_problems(x.device.index)}

    assert compare(1.0, 1.0) == compare(1 / 2, 1 / 2) == compare(1 / 3, 1 / 3)
    assert compare(0.0, 0.4) == compare(0.0, 0.7)
    compare(0.2, 0.6)
    compare(0.5, 0.9)


@table(
    usual={},
    averaging={"momentum": None},
    bare={"affine": False, "track_running_stats": False},
)
def test_the_layer_follows_pytorchs_and_exports(device, row):
    norm, layer = nn.BatchNorm2d(6, **row).to(device), cw.nn.BatchNormAct(6, activation="silu", **row).to(device)
    layer.load_state_dict(norm.state_dict())
    before = runs()
    for training in (True, True, False):
        x = images(device, dtype=torch.float32)
        assert_close(layer.train(training)(x, x), F.silu(norm.train(training)(x) + x))
    assert runs() - before == 3
    assert_close(layer.state_dict(), norm.state_dict())
    norm.load_state_dict(layer.state_dict())
    assert_close(torch.export.export(layer, (x,)).module()(x), F.silu(norm(x)))
