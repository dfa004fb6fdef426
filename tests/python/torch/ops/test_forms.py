"""Transposition, padding modes and the fused epilogue, against PyTorch's separate operators."""

from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from definitions import ACTIVATIONS
from support import assert_rounded_once, channels_last, counting, table, value_and_gradients

SCALES = {"alpha": 0.5, "beta": -2.0, "gamma": 3.0}

# PyTorch itself uses torch.jit.script when it first differentiates in forward mode.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script")


def leaves(*shapes, device="cpu"):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def assert_like_stock(ours, stock, tensors):
    dy = torch.randn_like(stock(*tensors))
    with counting() as calls:
        results = value_and_gradients(ours, tensors, dy)
    assert sum(calls.values()) in (2, 3) and "torch" not in calls  # one pass may give both gradients
    assert_rounded_once(results, stock, tensors, dy)


def test_the_known_answer_of_tensorflow():
    x = np.arange(1.0, 13).reshape(1, 2, 3, 2).transpose(0, 3, 1, 2)
    w = np.arange(1.0, 17).reshape(2, 2, 4, 1).transpose(2, 3, 0, 1)
    y = chanwise.depthwise_conv(x, w, padding="valid")
    assert y.transpose(0, 2, 3, 1).ravel().tolist() == [196, 216, 272, 296, 252, 280, 344, 376]


def test_the_known_answer_of_reflection():
    x = np.arange(1.0, 10).reshape(1, 1, 3, 3)
    y = chanwise.depthwise_conv(x, np.ones((1, 1, 1, 1)), padding=[(2, 0), (1, 2)], padding_mode="reflect")
    bottom, middle, top = [8, 7, 8, 9, 8, 7], [5, 4, 5, 6, 5, 4], [2, 1, 2, 3, 2, 1]
    assert y[0, 0].tolist() == [bottom, middle, top, middle, bottom]


@table(leftover_at_the_end=(4, 3, 2, (0, 1)), odd_size=(5, 3, 2, (1, 1)), stride_beyond_filter=(8, 2, 4, (0, 0)))
def test_same_padding_at_any_stride(row):
    size, taps, stride, ends = row
    x, w = torch.randn(2, 3, size), torch.randn(3, 1, taps)
    want = F.conv1d(F.pad(x, ends), w, stride=stride, groups=3)
    torch.testing.assert_close(cw.depthwise_conv(x, w, stride=stride, padding="same"), want)
    torch.testing.assert_close(chanwise.depthwise_conv(x, w, stride=stride, padding="same"), want)


@table(
    signal=((2, 3, 9), (3, 2, 4), {"stride": 2, "padding": 1}),
    image=((2, 3, 5, 6), (3, 1, 3, 4), {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2)}),
    padding_beyond_stride=((2, 3, 5, 6), (3, 2, 3, 2), {"dilation": 3, "output_padding": 2}),
    volume=((1, 2, 3, 4, 5), (2, 1, 2, 3, 2), {"stride": 2, "padding": (0, 3, 1)}),
)
def test_transposed(row, device):
    x_shape, w_shape, options = row
    name, channels = f"conv_transpose{len(x_shape) - 2}d", x_shape[1]
    x, w, bias = leaves(x_shape, w_shape, (channels * w_shape[1],), device=device)
    ours, stock = (partial(getattr(module, name), groups=channels, **options) for module in (cw, F))
    assert_like_stock(ours, stock, [x, channels_last(w), bias])


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode, device):
    def stock(x, w, bias):
        return F.conv2d(F.pad(x, (4, 1, 0, 3), mode), w, bias, stride=(1, 2), dilation=(2, 1), groups=3)

    ours = partial(cw.depthwise_conv, padding=[(0, 3), (4, 1)], padding_mode=mode, stride=(1, 2), dilation=(2, 1))
    assert_like_stock(ours, stock, leaves((2, 3, 6, 5), (6, 1, 3, 4), (6,), device=device))


@table(
    reflect={"padding": 2, "padding_mode": "reflect"}, transposed={"transposed": True, "stride": 2, "output_padding": 1}
)
def test_the_array_functions_agree_with_autograd(row):
    x, w, bias = (tensor.detach() for tensor in leaves((2, 3, 7), (6, 1, 3), (6,)))
    options = {**row, "mode": "convolution"}
    y = chanwise.depthwise_conv(x, w, bias, **options)
    dy = torch.randn_like(y)
    dx = chanwise.depthwise_conv_grad_input(dy, w, x.shape, **options)
    dw, dbias = chanwise.depthwise_conv_grad_weight(x, dy, w.shape, with_bias=True, **options)
    want = value_and_gradients(partial(cw.depthwise_conv, **options), [x, w, bias], dy)
    torch.testing.assert_close([y, dx, dw, dbias], want)


def fused(activation):
    return lambda x, w, bias, z: cw.depthwise_conv(
        x, w, bias, padding="same", residual=z, activation=activation, **SCALES
    )


def unfused(activation):
    def layer(x, w, bias, z):
        bias = bias[:, None, None] if bias.ndim == 1 else bias
        return ACTIVATIONS[activation](0.5 * F.conv2d(x, w, padding=1, groups=2) - 2 * bias + 3 * z)

    return layer


def fused_leaves(bias_shape=(4,), device="cpu"):
    return leaves((2, 2, 4, 3), (4, 1, 3, 3), bias_shape, (2, 4, 4, 3), device=device)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@table(per_channel=(4,), full=(2, 4, 4, 3))
def test_the_epilogue_and_its_gradients(activation, row, device):
    tensors = fused_leaves(row, device)
    dy = torch.randn_like(tensors[3])
    with counting() as calls:
        results = value_and_gradients(fused(activation), tensors, dy)
    assert sum(calls.values()) == (3 if activation in ("identity", "relu", "relu6", "hardtanh", "sigmoid") else 4)
    # PyTorch's hardswish gradient has its constants in float32.
    torch.testing.assert_close(results, value_and_gradients(unfused(activation), tensors, dy), rtol=1e-7, atol=1e-7)


@table(large_sums=(100.0, 1.0, 4000.0, 1e-4, 1e-2), tiny_weight=(1.0, 1e-3, 1e4, 1e-5, 1e-2))
def test_float16_gradients_need_only_fit_once_they_are_scaled(row, device):
    pixel, tap, slope, alpha, beta = row
    fill = partial(torch.full, dtype=torch.float16, device=device)
    tensors, dy = [fill((2, 1, 4, 4), pixel), fill((1, 1, 1, 1), tap), fill((1,), 1)], fill((2, 1, 4, 4), slope)
    results = value_and_gradients(partial(cw.depthwise_conv, alpha=alpha, beta=beta), tensors, dy)
    assert_rounded_once(results, lambda x, w, bias: alpha * F.conv2d(x, w) + beta * bias, tensors, dy)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_higher_derivatives_of_the_epilogue(activation):
    assert torch.autograd.gradcheck(fused(activation), fused_leaves(), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fused(activation), fused_leaves(), check_fwd_over_rev=True, fast_mode=True)


@table(relu=("relu", [0, 0, 0, 1, 1]), hswish=("hswish", [0, -0.5, 0.5, 1.5, 1]))
def test_slopes_at_the_corners(row):
    activation, slopes = row
    x = torch.tensor([[[-4.0, -3, 0, 3, 4]]], requires_grad=True)
    cw.depthwise_conv(x, torch.ones(1, 1, 1), activation=activation).sum().backward()
    assert x.grad.flatten().tolist() == slopes


def test_the_epilogue_rounds_once():
    x, w, bias, z = (
        np.full(shape, value, np.float16)
        for shape, value in [((1, 1, 1), 2048), ((1, 1, 1), 1), (1, 1), ((1, 1, 1), -2048)]
    )
    assert chanwise.depthwise_conv(x, w, bias, residual=z, activation="relu").item() == 1


def test_gradients_for_a_frozen_filter():
    x, w, bias, z = fused_leaves()
    ours, stock = (torch.autograd.grad(f("relu")(x, w.detach(), bias, z).sum(), [bias, z]) for f in (fused, unfused))
    torch.testing.assert_close(ours, stock)


@table(per_channel=(4,), full=(2, 4, 4, 3))
def test_vmap_over_the_epilogues_operands(row):
    x, w, bias, z = fused_leaves(row)
    mapped = x, w, torch.stack([bias, -bias], -1), torch.stack([z, 2 * z])
    ours, stock = (torch.vmap(f("silu"), (None, None, -1, 0))(*mapped) for f in (fused, unfused))
    torch.testing.assert_close(ours, stock)


def test_autocast_reaches_the_residual():
    tensors = [tensor.detach().float() for tensor in fused_leaves()]
    with torch.autocast("cpu", torch.bfloat16):
        y = fused("relu")(*tensors)
    assert torch.equal(y, fused("relu")(*(tensor.bfloat16() for tensor in tensors)))


def test_compile_makes_one_graph_for_all_sizes():
    def block(x, w):
        y = cw.depthwise_conv(x, w, padding="same", padding_mode="circular", residual=x, activation="silu", alpha=0.5)
        y = cw.depthwise_conv(y, w, padding="same", stride=2, activation="relu")
        return cw.conv_transpose1d(y, w, stride=2, output_padding=1, groups=2)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, size in (("default", 9), ("fail_on_recompile", 12)):
        tensors = leaves((4, 2, size), (2, 1, 3))
        dy = torch.randn_like(block(*tensors))
        with torch.compiler.set_stance(stance):
            results = value_and_gradients(compiled, tensors, dy)
        torch.testing.assert_close(results, value_and_gradients(block, tensors, dy))


@pytest.mark.parametrize("function", [chanwise.depthwise_conv, cw.depthwise_conv], ids=["arrays", "torch"])
@table(
    activation=({"activation": "swish"}, ValueError, "activation must be.*silu.*'swish'"),
    padding_mode=({"padding_mode": "edge"}, ValueError, "padding_mode must be.*replicate"),
    reflection_too_wide=({"padding": 5, "padding_mode": "reflect"}, ValueError, "at least 6"),
    broadcast_bias=({"bias": torch.ones(1, 2, 1)}, ValueError, "bias.*or the output's shape"),
    residual_shape=({"residual": torch.ones(1, 2, 5)}, ValueError, "residual.*1x2x3"),
    residual_dtype=({"residual": torch.ones(1, 2, 3).double()}, ValueError, "residual has dtype"),
    tensor_scale=({"alpha": torch.ones(())}, TypeError, "alpha must be a number"),
    output_padding=({"output_padding": 1}, ValueError, "needs transposed"),
    transposed_same=({"transposed": True, "padding": "same"}, ValueError, "in numbers"),
    transposed_reflect=({"transposed": True, "padding_mode": "reflect"}, ValueError, "only padding_mode zeros"),
    zero_stride=({"stride": 0, "padding": "same"}, ValueError, "stride"),
)
def test_an_error_names_its_cause(function, row):
    options, error, message = row
    with pytest.raises(error, match=message):
        function(torch.ones(1, 2, 5), torch.ones(2, 1, 3), **options)
