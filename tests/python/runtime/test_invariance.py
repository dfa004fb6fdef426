"""With `set_batch_invariant`, an image's results have the same bits alone and in any batch."""

import json

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import channels_last, counting, dense, on_chanwise, run_python, table


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    chanwise.set_batch_invariant(True)
    yield
    chanwise.set_batch_invariant(False)


def stock_layer(x, w):
    with cw.enabled():
        y = F.conv2d(x, w, padding=1, groups=len(w))
        dx, _ = torch.autograd.grad(y, (x, w), y)  # which one launch might give
    return y, dx


def with_gradient(function):
    def results_of(x, w):
        y = function(x, w)
        # The copies of an element differ in their gradients, or else the order of their sum would not matter.
        scales = torch.randn(y.shape[1:], generator=torch.Generator().manual_seed(0)).to(y)
        return y, *torch.autograd.grad(y, x, y * scales)

    return results_of


def depthwise(**options):
    return with_gradient(lambda x, w: cw.depthwise_conv(x, w, **options))


# An image's shape, the weight's, and the results that belong to an image.
@table(
    enabled=((24, 14, 14), (24, 1, 3, 3), stock_layer),
    large=((5, 28, 28), (5, 1, 21, 21), depthwise(padding="same")),
    fused=((40, 19, 23), (40, 1, 5, 5), depthwise(stride=2, padding=2, alpha=0.3, activation="silu")),
    rgb=((3, 70, 90), (3, 1, 7, 7), depthwise(padding=3, padding_mode="reflect")),
    transposed=((6, 9, 9), (12, 1, 4, 4), depthwise(stride=2, transposed=True)),
    signal=((20, 300), (20, 1, 31), depthwise(padding=15)),
    volume=((4, 7, 9, 8), (4, 1, 3, 3, 3), depthwise(padding=1)),
    causal=((24, 133), (24, 4), with_gradient(lambda x, w: cw.causal_conv(x, w, activation="silu"))),
    correlation=((19, 12, 17), (19, 1, 1), with_gradient(lambda x, w: cw.correlation(x, x * w, max_displacement=3))),
    local_share=((24, 6, 12), (2, 3, 24, 3, 3, 10), with_gradient(lambda x, w: cw.local_share(x, w, padding=1))),
    unfold=((5, 9, 12), (1,), with_gradient(lambda x, w: cw.unfold(x, 3, padding=1))),
    unfold_small=((3, 7, 5), (1,), with_gradient(lambda x, w: cw.unfold(x, 3, padding=1))),
    fold=((3, 9, 35), (1,), with_gradient(lambda x, w: cw.fold(x.flatten(1, 2), (7, 5), 3, padding=1))),
    pad=((3, 5, 4), (1,), with_gradient(lambda x, w: cw.pad(x, (1, 1, 1, 1), mode="reflect"))),
)
@pytest.mark.parametrize("layout", [dense, channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorch(row, layout, dtype, device):
    image, weight, results_of = row
    x = layout(torch.randn(70, *image, dtype=dtype, device=device)).requires_grad_()
    w = torch.randn(weight, dtype=dtype, device=device, requires_grad=True)
    with on_chanwise(8):
        whole = results_of(x, w)
        for part in (slice(69, 70), slice(1, 4), slice(20, 37)):
            torch.testing.assert_close(results_of(x[part], w), [one[part] for one in whole], rtol=0, atol=0)


def test_arrays_and_jax():
    pytest.importorskip("jax", minversion="0.9")
    import chanwise.jax as cj

    random = np.random.default_rng(0)
    x, w = random.standard_normal((33, 11, 11, 11), "float32"), random.standard_normal((11, 1, 11, 11), "float32")
    for convolve, filters in ((chanwise.depthwise_conv, w), (cj.depthwise_conv, w.transpose(0, 2, 3, 1))):
        alone, whole = (np.asarray(convolve(part, filters, padding="same")) for part in (x[7:8], x))
        np.testing.assert_array_equal(alone, whole[7:8])


def test_enable_keeps_a_problem_that_it_would_hand_back():
    x, w = torch.randn(1, 1, 8), torch.randn(1, 1, 2)
    for on, ran in ((True, "reference"), (False, "torch")):
        chanwise.set_batch_invariant(on)
        with counting() as calls, cw.enabled():
            F.conv1d(x, w, stride=2**21)
        assert calls == {ran: 1}


def test_the_variable_reaches_the_commands():
    line = "depthwise pass=forward input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16"
    for value, algorithm in (("0", "banded"), ("1", "direct")):
        result = run_python("-m", "chanwise", "explain", "--json", "--card=h100", line, CHANWISE_BATCH_INVARIANT=value)
        assert json.loads(result.stdout)["candidates"][0]["algorithm"] == algorithm


def test_only_a_bool_will_do():
    with pytest.raises(TypeError, match="True or False"):
        chanwise.set_batch_invariant("off")
