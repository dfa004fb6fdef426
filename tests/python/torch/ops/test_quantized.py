"""Int8 depthwise convolution through each binding, against its definition in PyTorch."""

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import on_chanwise

ACTIVATIONS = {"identity": lambda v: v, "relu": F.relu, "hswish": F.hardswish, "relu6": F.relu6}


def integers(*shape, limit=128, dtype=torch.int8):
    return torch.randint(-limit, limit, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def sums_of(x, w, bias, stride=1, padding=0, padding_mode="constant"):
    padded = F.pad(x.double(), [padding] * 2 * (x.ndim - 2), padding_mode)
    return getattr(F, f"conv{x.ndim - 2}d")(padded, w.double(), bias.double(), stride, groups=x.shape[1])


def assert_rounded(y, exact):
    assert y.dtype == torch.int8 and y.shape == exact.shape
    assert (y.cpu() - exact.clamp(-128, 127)).abs().max() < 0.501


@pytest.mark.parametrize("last", [False, True], ids=["first", "last"])
@pytest.mark.parametrize(
    ("size", "taps", "stride", "padding_mode"),
    [
        ((20, 24), 3, 1, "zeros"),
        ((28, 28), 31, 1, "zeros"),
        ((15, 17), 7, 2, "reflect"),
        ((300,), 9, 1, "circular"),
        ((6, 7, 8), 3, 1, "replicate"),
    ],
)
def test_sums_are_exact_and_results_are_rounded_once(device, last, size, taps, stride, padding_mode):
    x, w, bias = (
        integers(3, 16, *size),
        integers(16, 1, *[taps] * len(size)),
        integers(16, limit=9999, dtype=torch.int32),
    )
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    sums = sums_of(x, w, bias, stride, taps // 2, padding_mode.replace("zeros", "constant"))
    z, w_scale = integers(*sums.shape), torch.linspace(0.5, 2, 16) / sums.std().item()
    operands, options = (
        (x.to(device), w.to(device)),
        {"bias": bias.to(device), "stride": stride, "padding": taps // 2, "padding_mode": padding_mode},
    )
    with on_chanwise(4):
        got = cw.quantized_depthwise(*operands, None, None, None, **options)
        assert got.dtype == torch.int32 and torch.equal(got.cpu().double(), sums) and (got.stride(1) == 1) == last
        real = sums * 3 * w_scale.double().reshape(-1, *[1] * len(size)) + z.double() * 0.01
        for name, activation in ACTIVATIONS.items():
            y = cw.quantized_depthwise(
                *operands,
                3,
                w_scale.to(device),
                0.04,
                activation=name,
                residual=z.to(device),
                residual_scale=0.01,
                **options,
            )
            assert_rounded(y, activation(real) / 0.04)
            assert y.max() == 127


def test_ties_go_to_even(device):
    x, w = (
        torch.arange(-7, 8, 2, dtype=torch.int8, device=device).reshape(1, 1, 8),
        torch.ones(1, 1, 1, dtype=torch.int8, device=device),
    )
    assert cw.quantized_depthwise(x, w, 1, 1, 2).flatten().tolist() == [-4, -2, -2, 0, 0, 2, 2, 4]


def test_arrays_and_compiled_programs_agree(device):
    x, w = integers(2, 4, 9, 9), integers(8, 1, 3, 3)
    options = {"stride": 2, "padding": 1, "transposed": True, "mode": "convolution"}
    sums = F.conv_transpose2d(x.double(), w.double().flip(2, 3).reshape(4, 2, 3, 3), None, 2, 1, groups=4)
    assert np.array_equal(chanwise.quantized_depthwise(x.numpy(), w.numpy(), 1, 1, None, **options), sums)
    assert_rounded(chanwise.quantized_depthwise(x.to(device), w.to(device), 0.5, 0.25, 20, **options), sums / 160)
    compiled = torch.compile(
        lambda x, w: cw.quantized_depthwise(x, w, 0.5, 0.25, 20.0, **options), fullgraph=True, backend="aot_eager"
    )
    with on_chanwise():
        assert_rounded(compiled(x.to(device), w.to(device)), sums / 160)


def test_jax_agrees_under_jit_and_vmap():
    jax, cj = pytest.importorskip("jax"), pytest.importorskip("chanwise.jax")
    x, w, bias = integers(4, 6, 9, 8), integers(12, 1, 3, 3), integers(12, dtype=torch.int32)
    sums, w_scale = sums_of(x, w, bias, padding=1).movedim(1, -1), np.linspace(1, 2, 12, dtype=np.float32)
    images, filters = x.movedim(1, -1).numpy(), w.reshape(6, 2, 3, 3).permute(2, 3, 0, 1).numpy()
    assert np.array_equal(cj.quantized_depthwise(images, filters, 1, 1, None, bias.numpy(), padding="SAME"), sums)
    run = jax.jit(
        jax.vmap(lambda x, s: cj.quantized_depthwise(x, filters, 0.5, s, 90, bias.numpy(), 1, 1, "relu"), (0, None))
    )
    y = torch.tensor(np.asarray(run(images.reshape(2, 2, 9, 8, 6), w_scale))).flatten(0, 1)
    assert_rounded(y, sums.relu() * torch.tensor(w_scale) / 180)


@pytest.mark.parametrize("function", [cw.quantized_depthwise, chanwise.quantized_depthwise], ids=["torch", "arrays"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x_scale": 0}, "x_scale must be finite and positive"),
        ({"y_scale": float("nan")}, "y_scale must be finite and positive"),
        ({"w_scale": torch.tensor([1.0, -1.0])}, "scale of filter 1 must be finite and positive"),
        ({"w_scale": torch.ones(3)}, r"weight_scales \(3\) must be 2"),
        ({"x": torch.ones(1, 2, 5)}, "x must have dtype int8"),
        ({"w": torch.ones(2, 1, 3)}, "weight has dtype float32, but must have int8"),
        ({"bias": torch.ones(2)}, "bias has dtype float32, but must have int32"),
        ({"activation": "sigmoid"}, 'activation must be "identity", "relu", "hswish" or "relu6"'),
        ({"residual": integers(1, 2, 3)}, "needs its residual_scale"),
        ({"y_scale": None, "activation": "relu"}, "take no residual or activation"),
    ],
)
def test_errors_name_their_cause(function, change, cause):
    with pytest.raises(ValueError, match=cause):
        function(**{"x": integers(1, 2, 5), "w": integers(2, 1, 3), "x_scale": 1, "w_scale": 1, "y_scale": 1} | change)


def test_the_float_functions_refuse_int8():
    x, w = integers(1, 2, 5), integers(2, 1, 3)
    for function in (cw.depthwise_conv, chanwise.depthwise_conv):
        with pytest.raises(ValueError, match="quantized_depthwise"):
            function(x, w)


def test_enable_leaves_pytorchs_own_int8_convolution_which_wraps():
    x, w = integers(1, 4, 8, 8), integers(4, 1, 3, 3)
    wanted = F.conv2d(x, w, groups=4)
    with cw.enabled():
        assert torch.equal(F.conv2d(x, w, groups=4), wanted)
