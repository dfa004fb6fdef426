"""`layer_norm` against PyTorch's, in float64."""

import pickle

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import (
    VECTOR,
    broadcast,
    channels_last,
    counting,
    dense,
    every_third,
    needs_cuda,
    one_element_in,
    table,
    value_and_gradients,
)


def stock(x, weight=None, bias=None, eps=1e-5, dim=1):
    return F.layer_norm(x.movedim(dim, -1), x.shape[dim:][:1], weight, bias, eps).movedim(-1, dim)


def operands(shape, device="cpu", dtype=torch.float64, dim=1, parameters=None):
    x = torch.randn(shape, device=device, dtype=dtype)
    return [x, *torch.randn(2, shape[dim], device=device, dtype=parameters or dtype)]


def assert_near(results, tensors, dy, **options):
    """Within a rounding, and 32 roundings of a sum at the scale of the largest result."""
    wanted = value_and_gradients(lambda *wide: stock(*wide, **options), [t.double() for t in tensors], dy.double())
    for got, want, like in zip(results, wanted, (dy, *tensors), strict=True):
        summing = 32 * torch.finfo(torch.promote_types(like.dtype, torch.float32)).eps * want.abs().max().item()
        assert got.dtype == like.dtype
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(like.dtype).eps, atol=summing)


@table(
    convnext=((3, 96, 7, 5), 1, channels_last, torch.bfloat16, torch.float32, torch.bfloat16),
    widening=((2, 9, 200), -1, dense, torch.float16, torch.float32, torch.float32),
    narrowing=((2, 40, 9, 12), 1, dense, torch.float32, torch.float32, torch.bfloat16),
    volume=((2, 7, 3, 4, 5), 1, every_third, torch.float64, torch.float64, torch.float64),
    first_axis=((33, 2, 5), 0, one_element_in, torch.float16, torch.float16, torch.float16),
    one_axis=((50,), 0, dense, torch.float32, torch.float32, torch.float32),
    repeated=((4, 6, 10), 1, broadcast, torch.float32, torch.float32, torch.float32),
)
def test_matches_pytorch_with_a_kernel_for_each_pass(row, device):
    shape, dim, place, dtype, parameters, result = row
    x, weight, bias = operands(shape, device, dtype, dim, parameters)
    tensors, dy = (place(x), weight, bias), torch.randn(shape, device=device, dtype=result)
    with counting() as calls:
        results = value_and_gradients(lambda *given: cw.layer_norm(*given, 1e-3, dim=dim, dtype=result), tensors, dy)
    assert calls == {"layer_norm" if dy.is_cuda else VECTOR.replace("vector", "layer_norm"): 2}
    assert_near(results, tensors, dy, eps=1e-3, dim=dim)


@pytest.mark.parametrize("place", [dense, channels_last])
def test_a_large_mean_costs_no_accuracy(place, device):
    x, weight, bias = operands((2, 100, 4, 5), device, torch.float32)
    tensors, dy = (place(x + 1e5), weight, bias), torch.randn_like(x)
    assert_near(value_and_gradients(cw.layer_norm, tensors, dy), tensors, dy)


def test_only_the_wanted_gradients_are_computed(device):
    x, weight, bias = operands((2, 5, 3), device)
    for needs in ((True, False, False), (False, True, False), (False, False, True)):
        tensors = [tensor.clone().requires_grad_(need) for tensor, need in zip((x, weight, bias), needs, strict=True)]
        assert torch.autograd.gradcheck(cw.layer_norm, tensors, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x, bias: cw.layer_norm(x, None, bias), (x.requires_grad_(), tensors[2]))


def test_an_empty_batch_gives_zero_gradients(device):
    tensors = operands((0, 5, 3), device)
    y, dx, *parameters = value_and_gradients(cw.layer_norm, tensors, tensors[0])
    assert y.shape == dx.shape == (0, 5, 3) and all(gradient.tolist() == [0] * 5 for gradient in parameters)


def test_layouts():
    x = torch.randn(2, 6, 4, 5)
    assert cw.layer_norm(x).is_contiguous() and cw.layer_norm(channels_last(x)).stride() == channels_last(x).stride()
    assert cw.layer_norm(x.permute(0, 2, 3, 1), dim=-1).is_contiguous()


def test_autocast_gives_pytorch_s_dtype(device):
    x, weight, bias = operands((2, 3, 16), device, torch.bfloat16, -1, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        assert cw.layer_norm(x, weight, bias, dim=-1).dtype == F.layer_norm(x, (16,), weight, bias).dtype


def test_derivatives_of_any_order_and_vmap():
    tensors = [tensor.requires_grad_() for tensor in operands((2, 4, 3))]
    assert torch.autograd.gradcheck(cw.layer_norm, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(cw.layer_norm, tensors, check_fwd_over_rev=True, fast_mode=True)
    x, weights = torch.randn(2, 4, 5, 3), torch.randn(5, 4)
    for axes, given in (((2, None), (x, weights[0])), ((2, 0), (x, weights)), ((None, 0), (x, weights))):
        torch.testing.assert_close(torch.vmap(cw.layer_norm, axes)(*given), torch.vmap(stock, axes)(*given))


def test_compiles_with_dynamic_sizes(device):
    compiled = torch.compile(cw.layer_norm, backend="aot_eager", dynamic=True, fullgraph=True)
    x, weight, bias = operands((2, 8, 5, 3), device)
    tensors, dy = (channels_last(x), weight, bias), torch.randn_like(x)
    with counting() as calls:
        results = value_and_gradients(compiled, tensors, dy)
    assert sum(calls.values()) == 2
    assert_near(results, tensors, dy)


@table(
    weight=(ValueError, r"weight must have shape \(4,\)", {"weight": torch.ones(3)}),
    bias=(ValueError, "bias has dtype float16", {"weight": torch.ones(4), "bias": torch.ones(4).half()}),
    float64=(ValueError, "float64 mixes with no other", {"dtype": torch.float64}),
    dtype=(ValueError, "dtype must be a floating-point", {"dtype": torch.int32}),
    eps=(ValueError, "epsilon", {"eps": float("inf")}),
    dim=(IndexError, "dim is 3", {"dim": 3}),
)
def test_bad_input_is_named(row):
    kind, message, options = row
    with pytest.raises(kind, match=message):
        cw.layer_norm(torch.ones(2, 4, 3), **options)


def test_tracers_see_the_refusal_of_dtypes():
    with torch._subclasses.FakeTensorMode():
        x, weight = torch.ones(2, 4), torch.ones(4)
        for parameters in ((weight, weight.half()), (weight.double(), None), (None, weight.int())):
            with pytest.raises(ValueError, match="one floating-point dtype"):
                cw.layer_norm(x, *parameters)


def test_the_layer_has_the_state_of_pytorch_s():
    theirs, x = torch.nn.LayerNorm(6, 1e-3), torch.randn(2, 6, 4)
    torch.nn.init.normal_(theirs.weight), torch.nn.init.normal_(theirs.bias)
    ours = cw.nn.LayerNorm(6, 1e-3)
    torch.testing.assert_close(ours(x), stock(x, eps=1e-3))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(pickle.loads(pickle.dumps(ours))(x), theirs(x.mT).mT)


@needs_cuda
def test_more_elements_than_31_bits_count():
    x = torch.randn(1, 1024, device="cuda", dtype=torch.bfloat16).repeat(2**21 + 3, 1)
    y = cw.layer_norm(x)
    assert torch.equal(y[-3:], cw.layer_norm(x[:3]))
