"""Local-share convolution, the fused weight gradient and the block built on it, against plain PyTorch in float64."""

import contextlib
import copy
import pickle

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import counting, on_chanwise
from torch import nn

LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])


def randn(*shape, device, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def plain_share(x, w, stride=1, padding=0):
    """Convolves the whole image with each tile's filter, and keeps that tile."""
    w = w if w.ndim == 7 else w[None]
    groups, down, across = w.shape[:3]

    def tile(i, j):
        y = F.conv2d(x, w[:, i, j].permute(0, 4, 1, 2, 3).flatten(0, 1), None, stride, padding, groups=groups)
        return y.chunk(down, 2)[i].chunk(across, 3)[j]

    return torch.cat([torch.cat([tile(i, j) for j in range(across)], 3) for i in range(down)], 2)


def plain_wgrad(x, dy, scale, bias, kernel, **window):
    t = (x.double() * scale + bias).relu().to(x.dtype).double()
    shape = (dy.shape[3], x.shape[3], *kernel)
    return torch.nn.grad.conv2d_weight(t.movedim(3, 1), shape, dy.double().movedim(3, 1), **window).movedim(1, 3)


def assert_near(got, want):
    """Within a rounding or two of the largest value."""
    share = max(2 * torch.finfo(got.dtype).eps, 2**-14 if got.dtype == torch.float32 else 1e-12)
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=share * want.abs().max().item())


@contextlib.contextmanager
def on_fast_kernels(count):
    with counting() as calls:
        yield
    assert sum(calls.values()) == count
    assert all(name.startswith(("vector", "gemm", "direct")) for name in calls), calls


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((16, 64, 12, 12), (3, 2, 64, 3, 3, 72), (1, 1)),
        ((16, 68, 12, 11), (2, 2, 3, 34, 5, 3, 40), ((2, 1), (2, 0))),
        ((32, 64, 3, 3), (3, 3, 64, 3, 3, 64), (1, 1)),
    ],
    ids=["dense", "grouped", "locally_connected"],
)
def test_local_share_and_its_gradients(device, layout, dtype, x_shape, w_shape, options):
    x = randn(*x_shape, device=device, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    w = randn(*w_shape, device=device, dtype=dtype).requires_grad_()
    with on_fast_kernels(3):
        y = cw.local_share(x, w, *options)
        dy = randn(*y.shape, device=device, dtype=dtype)
        got = y, *torch.autograd.grad(y, (x, w), dy)
    assert y.is_contiguous(memory_format=layout)
    assert got[1].is_contiguous(memory_format=layout)
    wide = x.double(), w.double()
    want = plain_share(*wide, *options)
    for one, other in zip(got, (want, *torch.autograd.grad(want, wide, dy.double())), strict=True):
        assert_near(one, other)


def test_local_share_has_derivatives_of_any_order_and_maps(device):
    x, w = randn(2, 4, 4, 5, device=device), randn(2, 2, 1, 2, 3, 2, 1, device=device)

    def share(x, w):
        return cw.local_share(x, w, padding=(1, (0, 1)), mode="convolution")

    torch.testing.assert_close(share(x, w), plain_share(F.pad(x, (0, 1, 1, 1)), w.flip(4, 5)))
    torch.testing.assert_close(torch.vmap(share, (None, 0))(x, torch.stack([w, 2 * w]))[1], 2 * share(x, w))
    each = torch.vmap(torch.func.grad(lambda w, image: share(image[None], w).square().sum()), (None, 0))(w, x)
    torch.testing.assert_close(each.sum(0), torch.func.grad(lambda w: share(x, w).square().sum())(w))
    leaves = x.requires_grad_(), w.requires_grad_()
    assert torch.autograd.gradcheck(share, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(share, leaves, check_fwd_over_rev=True, fast_mode=True)


def test_the_operators_pass_opcheck(device):
    x = randn(2, 4, 4, 6, device=device).contiguous(memory_format=torch.channels_last)
    w, y = randn(1, 2, 2, 4, 3, 3, 5, device=device), randn(2, 5, 2, 4, device=device)
    steps = [1, 1, 1, 1, 0, 0, 0, 0]
    for written in range(3):
        tensors = [tensor.clone().requires_grad_(index != written) for index, tensor in enumerate((x, w, y))]
        torch.library.opcheck(torch.ops.chanwise._local_share, (*tensors, written, steps, False))
    factors = randn(4, device=device)
    torch.library.opcheck(
        torch.ops.chanwise._fused_wgrad, (x, y, factors, factors, None, [3, 3], steps, 2.0, 0.0, False)
    )


def test_the_layer_trains_under_autocast_and_pickles(device):
    layer = cw.nn.LocalShare2d(4, 6, 3, (2, 1), padding=1, groups=2, bias=True, device=device)
    assert layer.weight.shape == (2, 2, 1, 2, 3, 3, 3)
    assert 0.1 < layer.weight.abs().max() <= 18**-0.5
    x = randn(2, 4, 6, 5, device=device, dtype=torch.float32)
    assert_near(
        pickle.loads(pickle.dumps(layer))(x),
        plain_share(x.double(), layer.weight.double(), 1, 1) + layer.bias[:, None, None],
    )
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert (y.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("wide", [False, True], ids=["narrow", "wide"])
def test_fused_wgrad(device, dtype, wide):
    other = torch.float32 if wide else dtype
    window = {"stride": (2, 1), "padding": (2, 1), "dilation": (2, 1)}
    x, dy = randn(9, 13, 10, 44, device=device, dtype=dtype), randn(9, 7, 11, 24, device=device, dtype=dtype)
    scale, bias = randn(2, 44, device=device, dtype=other)
    dw0 = randn(24, 3, 2, 44, device=device, dtype=other)
    with on_fast_kernels(3):
        plain = cw.fused_wgrad(x, dy, scale, bias, (3, 2), **window, dtype=other)
        blended = cw.fused_wgrad(x, dy, scale, bias, (3, 2), **window, alpha=0.5, beta=-8, dw0=dw0)
        unread = cw.fused_wgrad(x, dy, scale, bias, (3, 2), **window, dw0=dw0 * torch.nan)
    want = plain_wgrad(x, dy, scale, bias, (3, 2), **window)
    assert plain.is_contiguous()
    assert plain.dtype == blended.dtype == other
    assert torch.equal(plain, unread)
    assert_near(plain, want)
    assert_near(blended, 0.5 * want - 8 * dw0)


def test_padding_is_zero_after_the_relu(device):
    one = torch.ones(1, 1, 1, 8, device=device, dtype=torch.float16)
    dw = cw.fused_wgrad(one, one, one[0, 0, 0], 2 * one[0, 0, 0], 3, padding=1)
    assert dw[0, :, :, 0].tolist() == [[0, 0, 0], [0, 3, 0], [0, 0, 0]]


def test_the_array_functions(device):
    def given(*tensors):
        return [tensor.numpy() if device == "cpu" else tensor for tensor in tensors]

    x, w = randn(2, 3, 7, 7, device=device).requires_grad_(), randn(2, 2, 3, 3, 3, 4, device=device).requires_grad_()
    y = plain_share(x, w, 2, 1)
    dx, dw = torch.autograd.grad(y, (x, w), y)
    a, b, c = given(x.detach(), w.detach(), y.detach())
    torch.testing.assert_close(torch.as_tensor(chanwise.local_share(a, b, 2, 1)), y)
    torch.testing.assert_close(torch.as_tensor(chanwise.local_share_grad_input(c, b, a.shape, 2, 1)), dx)
    torch.testing.assert_close(torch.as_tensor(chanwise.local_share_grad_weight(a, c, b.shape, 2, 1)), dw)

    tensors = randn(2, 5, 5, 3, device=device), randn(2, 3, 3, 4, device=device), *randn(2, 3, device=device)
    (total,) = given(torch.ones(4, 3, 3, 3, device=device, dtype=torch.float64))
    assert chanwise.fused_wgrad(*given(*tensors), 3, beta=2, dw0=total, out=total) is total
    torch.testing.assert_close(torch.as_tensor(total), plain_wgrad(*tensors, (3, 3)) + 2)


def test_jax(device):
    jax = pytest.importorskip("jax")
    import chanwise.jax as cj
    from jax.test_util import check_grads

    def given(*tensors):
        return [jax.device_put(tensor.numpy(), jax.devices(device)[0]) for tensor in tensors]

    x, w = randn(2, 4, 6, 4, device="cpu"), randn(2, 2, 3, 2, 3, 3, 3, device="cpu")
    fused = randn(2, 5, 5, 3, device="cpu"), randn(2, 3, 3, 4, device="cpu"), *randn(2, 3, device="cpu")
    with jax.enable_x64(True):
        share = jax.jit(lambda x, w: cj.local_share(x, w, padding=1))
        np.testing.assert_allclose(share(*given(x, w)), plain_share(x.movedim(3, 1), w, 1, 1).movedim(1, 3), atol=1e-12)
        check_grads(share, given(x, w), order=2)
        np.testing.assert_allclose(
            jax.vmap(share, (0, None))(*given(x[:, None], w))[:, 0], share(*given(x, w)), atol=1e-12
        )
        dw = cj.fused_wgrad(*given(*fused), 3, 2, 1, alpha=3, beta=2, dw0=np.ones((4, 3, 3, 3)))
        np.testing.assert_allclose(dw, 3 * plain_wgrad(*fused, (3, 3), stride=2, padding=1) + 2, atol=1e-12)


@pytest.mark.parametrize("module", [chanwise, cw], ids=["arrays", "torch"])
@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("local_share", [(1, 2, 5, 4), (2, 2, 2, 1, 1, 3)], {}, "2x2 tiles, which do not divide the 5x4 output"),
        ("local_share", [(1, 3, 4, 4), (2, 2, 2, 1, 1, 3)], {}, "for 2 input channels, but input has 3"),
        ("local_share", [(1, 2, 4, 4), (3, 2, 1, 1)], {}, r"weight \(3x2x1x1\) must be|w must be"),
        ("local_share", [(1, 2, 4, 4), (0, 2, 2, 1, 1, 3)], {}, "at least one group and tile"),
        ("local_share", [(1, 2, 4, 4), (1, 1, 2, 5, 5, 3)], {}, "the filter spans 5"),
        ("local_share", [(1, 2, 4, 4), (1, 1, 2, 1, 1, 3)], {"stride": 0}, "stride must be at least 1"),
        ("fused_wgrad", [(1, 4, 4, 2), (1, 4, 4, 3), (2,), (2,)], {"kernel": 3}, r"dy must have .*\(1, 2, 2, 3\)"),
        ("fused_wgrad", [(1, 4, 4, 2), (1, 4, 4, 3), (3,), (2,)], {"kernel": 1}, r"scale \(3\) must be 2"),
        ("fused_wgrad", [(1, 4, 4, 2), (1, 4, 4, 3), (2,), (2,)], {"kernel": 1, "beta": 1}, "beta needs dw0"),
        ("fused_wgrad", [(4, 4, 2), (1, 4, 4, 3), (2,), (2,)], {"kernel": 1}, "x must be"),
    ],
)
def test_errors_name_their_cause(device, module, name, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(module, name)(*(torch.zeros(shape, device=device) for shape in shapes), **options)


def modules(device, dtype=torch.float64, **norm_options):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.BatchNorm2d(16, **norm_options), nn.ReLU(), nn.Conv2d(16, 24, 3, 2, 2, 2))
    for parameter in plain[0].parameters():
        nn.init.normal_(parameter)
    block = cw.nn.NormReluConv2d(16, 24, 3, 2, 2, 2, **norm_options)
    block.load_state_dict(plain.state_dict())
    return plain.to(device, dtype), block.to(device, dtype)


def step(module, x, call=None):
    x = x.detach().requires_grad_()
    y = (module if call is None else call)(x)
    dy = randn(*y.shape, device=y.device, dtype=y.dtype)
    return [y, *torch.autograd.grad(y, (x, *module.parameters()), dy), *(buffer.clone() for buffer in module.buffers())]


@LAYOUTS
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}], ids=str
)
def test_the_block_matches_the_three_modules(device, layout, options):
    plain, block = modules(device, **options)
    for training, offset in ((True, 0), (True, 3), (False, 1)):
        x = (randn(4, 16, 9, 10, device=device) + offset).contiguous(memory_format=layout)
        with on_chanwise(3):
            torch.testing.assert_close(step(block.train(training), x), step(plain.train(training), x))


@LAYOUTS
def test_a_block_with_many_filters_norms_again_for_pytorchs_weight_gradient(device, layout):
    plain = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 128, 3)).to(device, torch.float64)
    block = cw.nn.NormReluConv2d.from_modules(*copy.deepcopy(plain)[::2])
    x = randn(2, 4, 5, 6, device=device).contiguous(memory_format=layout)
    for call in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        with counting() as calls:
            torch.testing.assert_close(step(block, x, call), step(plain, x))
        assert sum(count for name, count in calls.items() if name.startswith("norm")) == sum(calls.values()) == 3


@pytest.mark.parametrize("given", [torch.bfloat16, torch.float32], ids=str)
def test_under_autocast_the_block_is_as_accurate_as_they_are(device, given):
    x = (randn(8, 16, 20, 20, device=device, dtype=given) + 1).contiguous(memory_format=torch.channels_last)
    exact = step(modules(device)[0], x.double())
    with torch.autocast(device, torch.bfloat16):
        theirs, ours = (step(module, x) for module in modules(device, torch.float32))
    for want, plain, got in zip(exact, theirs, ours, strict=True):
        assert got.dtype == plain.dtype
        assert (got.double() - want).norm() <= 1.5 * (plain.double() - want).norm() + 1e-5 * want.double().norm()


def test_the_block_keeps_one_activation_where_they_keep_two(device):
    x = randn(4, 16, 20, 20, device=device).requires_grad_()

    def kept(module):
        addresses = set()

        def note(tensor):
            addresses.update([tensor.data_ptr()] * (tensor.numel() == x.numel()))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            module(x)
        return len(addresses)

    assert list(map(kept, modules(device))) == [2, 1]


def test_the_block_has_second_derivatives_and_compiles(device):
    plain, block = modules(device)
    x = randn(2, 16, 6, 6, device=device).requires_grad_()

    def penalty_gradients(module):
        (dx,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), (x, *module.parameters()))

    torch.testing.assert_close(penalty_gradients(block), penalty_gradients(plain))
    with on_chanwise(3):
        torch.testing.assert_close(
            step(block, x, torch.compile(block, fullgraph=True, backend="aot_eager")), step(plain, x)
        )


def test_a_block_from_modules_shares_them_and_follows_a_replaced_one(device):
    plain = modules(device)[0]
    block = cw.nn.NormReluConv2d.from_modules(plain[0], plain[2])
    assert list(map(id, block.parameters())) == list(map(id, plain.parameters()))
    with pytest.raises(ValueError, match="groups=1"):
        cw.nn.NormReluConv2d.from_modules(plain[0], nn.Conv2d(16, 16, 3, groups=2))
    x = randn(2, 16, 6, 6, device=device)
    synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block)).eval()
    with counting() as calls:
        torch.testing.assert_close(synchronised(x), plain.eval()(x))
    assert not calls


def test_a_block_follows_a_replaced_activation_and_runs_hooks(device):
    plain, block = modules(device)
    x = randn(2, 16, 6, 6, device=device)
    seen = []
    with block.conv.register_full_backward_hook(lambda *_: seen.append("conv")):
        torch.testing.assert_close(step(block, x), step(plain, x))
    assert seen == ["conv"]
    for module in (plain, block):
        module.add_module("1", nn.SiLU())
    torch.testing.assert_close(step(block, x), step(plain, x))


def test_a_block_used_twice_has_the_right_differentiable_gradients(device):
    plain = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1)).to(device, torch.float64)
    block = cw.nn.NormReluConv2d.from_modules(plain[0], plain[2])
    x = randn(2, 4, 5, 5, device=device)
    ours, theirs = (
        torch.autograd.grad(module(module(x)).square().sum(), list(plain.parameters()), create_graph=True)
        for module in (block, plain)
    )
    torch.testing.assert_close(ours, theirs)


def test_an_exported_block_trains_and_a_block_has_a_vectorised_jacobian(device):
    plain, block = (module.eval() for module in modules(device))
    x = randn(2, 16, 4, 4, device=device).requires_grad_()
    exported = torch.export.export(block, (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(module(x).square().sum(), x) for module in (exported, plain)))
    torch.testing.assert_close(
        *(torch.autograd.functional.jacobian(module, x, vectorize=True) for module in (block, plain))
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_a_large_mean_leaves_the_blocks_input_gradient_accurate(device, layout):
    x = (randn(8, 16, 9, 9, device=device) + 100).half().contiguous(memory_format=layout)

    def gradient(module, x):
        with torch.autocast(device, torch.float16):
            return torch.autograd.grad(module(x.requires_grad_()).double().square().sum(), x)[0]

    exact = gradient(modules(device)[0], x.double())
    assert (gradient(modules(device, torch.float32)[1], x) - exact).norm() < 2e-3 * exact.norm()
