"""chanwise.torch's convolutions under higher derivatives, torch.func and torch.compile."""

from functools import partial

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import channels_last, counting, dense, every_third, table, value_and_gradients
from torch._subclasses import FakeTensorMode

OPTIONS = {"stride": (2, 1), "padding": 1, "groups": 2}
ours, stock = partial(cw.conv2d, **OPTIONS), partial(F.conv2d, **OPTIONS)

# PyTorch itself uses torch.jit.script when it first differentiates in forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")


@pytest.fixture
def tensors(device):
    shapes = (2, 2, 4, 3), (4, 1, 3, 2), (4,)
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def test_first_and_second_derivatives_match_finite_differences(tensors):
    with counting() as calls:
        assert torch.autograd.gradcheck(ours, tensors, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(ours, tensors, check_fwd_over_rev=True, fast_mode=True)
    assert "torch" not in calls


def energy(conv):
    return lambda *tensors: conv(*tensors).square().sum()


@table(
    per_image_gradients=lambda conv: torch.vmap(torch.func.grad(energy(conv), (0, 1, 2)), (0, None, None)),
    many_filters=lambda conv: lambda x, w, b: torch.vmap(conv, (None, 2, None))(x, torch.stack([w, -w, 2 * w], 2), b),
    jacobian=lambda conv: torch.func.jacrev(conv, (0, 1, 2)),
    hessian=lambda conv: torch.func.hessian(energy(conv), (1, 2)),
)
def test_function_transforms(row, tensors):
    torch.testing.assert_close(row(ours)(*tensors), row(stock)(*tensors))


def test_compile_makes_one_graph_for_all_sizes(tensors):
    x, w, bias = tensors
    compiled = torch.compile(lambda *t: ours(*t), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, size in (("default", (5, 7)), ("fail_on_recompile", (9, 8))):
        operands = [channels_last(F.interpolate(x.detach(), size)), w, bias]
        dy = torch.randn_like(stock(*operands))
        with counting() as calls, torch.compiler.set_stance(stance):
            results = value_and_gradients(compiled, operands, dy)
        assert sum(calls.values()) == 3 and "torch" not in calls
        torch.testing.assert_close(results, value_and_gradients(stock, operands, dy))


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (2, 1, 5, 4), (2, 3, 1, 1), (1, 3, 1, 4)], ids=str)
@table(dense=dense, channels_last=channels_last, strided=every_third, flat=lambda t: t[:, :1].expand_as(t))
def test_fake_results_have_the_strides_of_real_ones(device, shape, row):
    x, w = row(torch.ones(shape, device=device)), row(torch.ones(shape[1], 1, 3, 3, device=device))
    form = None, None, [1, 1, 1, 1, 0] * 2, "zeros"

    def strides(x, w):
        y = torch.ops.chanwise._depthwise_conv(x, w, None, None, *form, "identity", 1.0, 1.0, 1.0, False)
        dx = torch.ops.chanwise._depthwise_conv_grad_input(y, w, x, *form)
        dw, dbias = torch.ops.chanwise._depthwise_conv_grad_weight(x, y, w, *form, True)
        return [result.stride() for result in (y, dx, dw, dbias)]

    real = strides(x, w)
    with FakeTensorMode() as mode:
        assert strides(mode.from_tensor(x), mode.from_tensor(w)) == real
