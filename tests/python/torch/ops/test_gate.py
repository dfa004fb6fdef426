"""`gate` and `glu` against PyTorch's separate operators, in float64."""

import itertools

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from definitions import ACTIVATIONS
from support import (
    VECTOR,
    broadcast,
    channels_last,
    counting,
    dense,
    every_third,
    middle_channels,
    table,
    value_and_gradients,
)

bf16, f16, f32, f64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def assert_matches(ours, stock, tensors):
    """In two kernels, within a rounding and 32 roundings of a sum at the scale of the largest result."""
    plain = stock(*tensors)
    dy = torch.randn_like(plain)
    with counting() as calls:
        results = value_and_gradients(ours, tensors, dy)
    assert calls == {"gate" if dy.is_cuda else VECTOR.replace("vector", "gate"): 2}
    assert results[0].stride() == plain.stride()
    wanted = value_and_gradients(stock, [tensor.double() for tensor in tensors], dy.double())
    for got, want, like in zip(results, wanted, (plain, *tensors), strict=True):
        summing = 32 * torch.finfo(torch.promote_types(like.dtype, f32)).eps * want.abs().max().item()
        assert got.dtype == like.dtype
        torch.testing.assert_close(got.double(), want, rtol=torch.finfo(like.dtype).eps, atol=summing)


@table(
    full=("gelu", (2, 12, 5, 7), channels_last, bf16, bf16, None),
    excitation=("sigmoid", (2, 12, 1, 1), channels_last, f16, f16, None),
    excitation_first=("silu", (2, 12, 1, 1), dense, f32, f32, f32),
    layer_scale=("identity", (12, 1, 1), channels_last, f32, bf16, f32),
    last_axis=("relu", (7,), every_third, f64, f64, None),
    pixels=("hswish", (2, 1, 5, 7), middle_channels, f16, bf16, bf16),
    scalar=("identity", (), broadcast, f32, bf16, None),
)
def test_gate_matches_pytorch(row, device):
    activation, shape, place, of_a, of_b, of_residual = row
    a, b = torch.randn(shape, device=device, dtype=of_a), place(torch.randn(2, 12, 5, 7, device=device, dtype=of_b))
    assert_matches(
        lambda a, b, residual=None: cw.gate(a, b, activation, residual=residual),
        lambda a, b, residual=0: ACTIVATIONS[activation](a) * b + residual,
        (a, b, torch.randn_like(b, dtype=of_residual)) if of_residual else (a, b),
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_glu_with_each_activation(activation, device):
    def stock(x):
        gate, value = x.chunk(2, 1)
        return ACTIVATIONS[activation](gate) * value

    x = channels_last(3 * torch.randn(2, 38, 3, 5, device=device))
    assert_matches(lambda x: cw.glu(x, activation, gate_first=True), stock, (x,))


@pytest.mark.parametrize(("shape", "dim"), [((4, 6, 8), 0), ((4, 6, 8), 1), ((4, 6, 8), -1), ((10,), 0)])
def test_glu_is_pytorch_s_by_default(shape, dim, device):
    assert_matches(lambda x: cw.glu(x, dim=dim), lambda x: F.glu(x, dim), (torch.randn(shape, device=device).half(),))


def test_results_have_pytorch_s_strides():
    for one, other in itertools.product(itertools.permutations(range(3)), repeat=2):
        b = torch.empty_permuted((2, 3, 4), other).normal_()
        for shape in ((2, 3, 4), (2, 3, 1), (1, 3, 4)):
            a = torch.empty_permuted(shape, one).normal_()
            assert cw.gate(a, b).stride() == (a * b).stride()


def test_other_dtypes_go_to_pytorch():
    a, b = torch.tensor([True, False]), torch.randn(3, 2, dtype=f64)
    with counting() as calls:
        assert torch.equal(cw.gate(a, b), a * b) and torch.equal(cw.gate(b.float(), b, residual=b), b.float() * b + b)
    assert not calls


def test_no_pixels_give_a_zero_gradient(device):
    tensors = torch.ones(2, 3, 1, device=device), torch.ones(2, 3, 0, device=device)
    assert value_and_gradients(cw.gate, tensors, tensors[1])[1].flatten().tolist() == [0] * 6


FORMS = {
    "gate": (lambda a, b, residual: cw.gate(a, b, "silu", residual=residual), [(4, 1), (2, 4, 3), (2, 4, 3)]),
    "glu": (lambda x: cw.glu(x, "gelu"), [(2, 4, 3)]),
}


@table(**FORMS)
def test_derivatives_of_any_order_and_vmap(row):
    function, shapes = row
    tensors = [torch.randn(shape, dtype=f64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)
    first, *others = tensors
    mapped = torch.vmap(lambda one: function(one, *others), -1)(torch.stack([first, 2 * first], -1))
    torch.testing.assert_close(mapped, torch.stack([function(first, *others), function(2 * first, *others)]))


@table(**FORMS)
def test_compiles_with_dynamic_sizes(row, device):
    function, shapes = row
    tensors = [torch.randn(shape, device=device).mT.contiguous().mT for shape in shapes]
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    assert_matches(compiled, function, tensors)
    assert function(*(tensor.to("meta") for tensor in tensors)).stride() == function(*tensors).stride()


@table(
    a=("a must broadcast", lambda x: cw.gate(x, x[:1])),
    residual=("residual must have the shape", lambda x: cw.gate(x, x, residual=x[0])),
    activation=("activation must be", lambda x: cw.gate(x, x, "swish")),
    odd=("even size along dim 1", cw.glu),
)
def test_bad_input_is_named(row):
    with pytest.raises(ValueError, match=row[0]):
        row[1](torch.ones(2, 3))
