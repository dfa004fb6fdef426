"""Depthwise blocks on NumPy arrays against PyTorch's layers."""

import chanwise
import numpy as np
import pytest
import torch
import torch.nn.functional as F


def test_results_gradients_and_running_statistics():
    x, w, bias, dy = (torch.randn(shape).double() for shape in ((2, 3, 8, 7), (3, 1, 3, 3), (3,), (2, 3, 4, 4)))
    first, second = (list(vectors) for vectors in torch.rand(2, 4, 3).double() + 0.5)
    before, after = ((*(t.numpy().copy() for t in norm), norm is first, 0.25, 1e-3) for norm in (first, second))
    options = {"before": before, "activation_before": "relu6", "after": after, "activation": "silu"}
    y, saved = chanwise.depthwise_block(x.numpy(), w.numpy(), bias.numpy(), 2, 1, **options)
    gradients = chanwise.depthwise_block_grad(dy.numpy(), x.numpy(), w.numpy(), saved, 2, 1, **options)

    inputs = [t.requires_grad_() for t in (x, w, bias, *first[2:], *second[2:])]
    z = F.conv2d(F.relu6(F.batch_norm(x, *first, *before[4:])), w, bias, 2, 1, groups=3)
    want = F.silu(F.batch_norm(z, *second, *after[4:]))
    wanted = want, *torch.autograd.grad(want, inputs, dy), *first[:2], *second[:2]
    torch.testing.assert_close(
        [torch.from_numpy(one) for one in (y, *gradients, *before[:2], *after[:2])], list(wanted)
    )


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_gate_and_its_gradients(has_bias):
    x, w, bias, dy = (torch.randn(shape).double() for shape in ((2, 6, 8, 7), (6, 1, 3, 3), (6,), (2, 3, 8, 7)))
    bias, options = bias * has_bias, {"padding": 1, "activation": "sigmoid", "gate": "second"}
    y, saved = chanwise.depthwise_block(x.numpy(), w.numpy(), bias.numpy() if has_bias else None, **options)
    gradients = chanwise.depthwise_block_grad(dy.numpy(), x.numpy(), w.numpy(), saved, **options)

    inputs = [t.requires_grad_() for t in (x, w, bias)]
    want = F.glu(F.conv2d(*inputs, padding=1, groups=6), 1)
    wanted = [want, *torch.autograd.grad(want, inputs, dy)]
    torch.testing.assert_close([torch.from_numpy(one) for one in (y, *gradients[:3])], wanted)
    with pytest.raises(ValueError, match="even number of channels"):
        chanwise.depthwise_block(np.ones((1, 3, 4)), np.ones((3, 1, 3)), **options)


def test_no_channels():
    x, w, norm = np.ones((2, 0, 5)), np.ones((0, 1, 3)), (None, None, None, None, True, 0.1, 1e-5)
    y, saved = chanwise.depthwise_block(x, w, after=norm)
    assert y.shape == (2, 0, 3) and chanwise.depthwise_block_grad(y, x, w, saved, after=norm)[0].shape == x.shape


def test_bad_arguments_leave_the_running_statistics_alone():
    x, w, mean = np.ones((1, 2, 3), np.float32), np.ones((2, 1, 3), np.float32), np.zeros(2, np.float32)
    norm, bare = (mean, mean.copy(), None, None, True, 0.1, 1e-5), (None, None, None, None, True, 0.1, 1e-5)
    for filters, options, cause in (
        (w, {"after": bare}, "more than one value"),
        (w, {"after": norm, "padding": 1}, "share memory"),
        (w, {"activation": "relu"}, "needs a norm after"),
        (np.ones((4, 1, 3), np.float32), {}, "one filter for each channel"),
    ):
        with pytest.raises(ValueError, match=cause):
            chanwise.depthwise_block(x, filters, before=norm, **options)
    with pytest.raises(ValueError, match="saved"):
        chanwise.depthwise_block_grad(x, x, w, (None, None, None), padding=1, before=norm)
    assert not mean.any()
