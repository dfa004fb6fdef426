"""Each activation and its derivatives of every order, in each front end, against PyTorch's own function."""

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
from chanwise._options import activations
from definitions import ACTIVATIONS
from support import on_chanwise, table

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)
# With the corners, except those of h-swish, where PyTorch's slope depends on its release.
POINTS = torch.tensor([-12, -7, -2.5, -1, -0.3, 0, 0.4, 1, 2.9, 5, 6, 9, 12], dtype=torch.float64)


def derivatives(function, v, orders=4):
    """The value of an elementwise function, and then its derivatives."""
    v = v.clone().requires_grad_()
    results = [function(v)]
    while len(results) < orders:
        results += torch.autograd.grad(results[-1].sum() + 0 * v.square().sum(), v, create_graph=True)
    return [result.detach() for result in results]


def assert_same(results, activation):
    # PyTorch's hardswish gradient has its constants in float32.
    tolerance = 1e-7 if activation == "hswish" else 1e-12
    wanted = derivatives(ACTIVATIONS[activation], POINTS, len(results))
    torch.testing.assert_close(results, wanted, rtol=tolerance, atol=tolerance, check_device=False)


def test_every_activation_is_tested():
    assert tuple(ACTIVATIONS) == activations.ACTIVATIONS


@each_activation
@table(depthwise=(cw.depthwise_conv, (1, 1, 1)), causal=(cw.causal_conv, (1, 1)))
def test_three_derivatives_in_pytorch(row, activation, device):
    convolve, shape = row
    one, points = torch.ones(shape, dtype=torch.float64, device=device), POINTS.to(device, copy=True)

    def function(v):
        return convolve(v[None, None], one, activation=activation)[0, 0]

    with on_chanwise():
        assert_same(derivatives(function, points), activation)
    assert_same(list(torch.func.jvp(function, (points,), (torch.ones_like(points),))), activation)
    y = function(points.requires_grad_())
    assert_same([y.detach(), *torch.autograd.grad(y.sum(), points)], activation)


@each_activation
@table(depthwise=("depthwise_conv", (1, 1, 1)), causal=("causal_conv", (1, 1)))
def test_three_derivatives_in_jax(row, activation):
    jax = pytest.importorskip("jax", minversion="0.9")
    import chanwise.jax as cj

    name, shape = row
    functions = [lambda v: getattr(cj, name)(v[None, :, None], np.ones(shape), activation=activation)[0, :, 0]]
    for _ in range(3):
        functions.append(jax.grad(lambda v, function=functions[-1]: function(v).sum()))
    with jax.enable_x64():
        results = jax.jit(lambda v: [function(v) for function in functions])(POINTS.numpy())
    assert_same([torch.tensor(np.asarray(result)) for result in results], activation)


@each_activation
def test_float32_arrays_are_good_to_a_few_roundings(activation):
    v, one = np.linspace(-20, 20, 4000, dtype=np.float32), np.ones((1, 1, 1), np.float32)
    for derivative, wanted in enumerate(derivatives(ACTIVATIONS[activation], torch.tensor(v).double(), 2)):
        result = chanwise.depthwise_conv(v[None, None], one, activation=activation, derivative=derivative)
        assert np.max(np.abs(result[0, 0] - wanted.numpy()) / (1 + np.abs(v))) < 4 * np.finfo(np.float32).eps


@each_activation
def test_large_float16_values_have_finite_second_derivatives(activation):
    one, v = torch.ones(1, 1, 1, dtype=torch.float16), torch.tensor([[[-200.0, 200.0]]], dtype=torch.float16)
    assert not derivatives(lambda v: cw.depthwise_conv(v, one, activation=activation), v, 3)[2].any()
