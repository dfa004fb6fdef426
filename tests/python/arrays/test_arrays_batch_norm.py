"""Batch norm on NumPy arrays against PyTorch's."""

import chanwise
import numpy as np
import pytest
import torch
import torch.nn.functional as F


@pytest.mark.parametrize("training", [True, False])
def test_results_gradients_and_running_statistics(training):
    x, residual, dy = torch.randn(3, 4, 5, 6, 3, dtype=torch.float64).movedim(-1, 2)
    vectors = list(torch.rand(4, 3, dtype=torch.float64) + 0.5)
    arrays, options = [t.numpy().copy() for t in vectors], {"activation": "silu", "residual": residual.numpy()}
    y, moments = chanwise.batch_norm(x.numpy(), *arrays, training, 0.25, **options)
    gradients = chanwise.batch_norm_grad(dy.numpy(), x.numpy(), moments, training, **options)

    inputs = [t.clone().requires_grad_() for t in (x, *vectors[2:], residual)]
    want = F.silu(F.batch_norm(inputs[0], *vectors[:2], *inputs[1:3], training, 0.25) + inputs[3])
    wanted = want.detach(), *torch.autograd.grad(want, inputs, dy), *vectors
    torch.testing.assert_close([torch.from_numpy(one) for one in (y, *gradients, *arrays)], list(wanted))
    assert y.strides == gradients[0].strides == x.numpy().strides


@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True)])
def test_a_branch_and_the_mean(modes):
    *images, dy = torch.randn(3, 4, 3, 5, 6, dtype=torch.float64)
    dmean, vectors = torch.randn(4, 3, dtype=torch.float64), torch.rand(2, 4, 3, dtype=torch.float64) + 0.5
    norms = [[x, *map(torch.clone, own), mode, 0.25, 1e-3] for x, own, mode in zip(images, vectors, modes, strict=True)]
    main, branch = ([one.numpy().copy() for one in norm[:5]] + norm[5:] for norm in norms)
    y, *moments, mean = chanwise.batch_norm(*main, activation="silu", branch=branch, return_mean=True)
    options = {"activation": "silu", "branch": (branch[0], moments[1], modes[1]), "dmean": dmean.numpy()}
    gradients = chanwise.batch_norm_grad(dy.numpy(), main[0], moments[0], modes[0], **options)

    inputs = [norm[at].requires_grad_() for norm in norms for at in (0, 3, 4)]
    want = F.silu(F.batch_norm(*norms[0]) + F.batch_norm(*norms[1]))
    results = want, want.mean((2, 3))
    wanted = [*results, *torch.autograd.grad(results, inputs, (dy, dmean)), *norms[0][1:3], *norms[1][1:3]]
    found = y, mean, *gradients[:3], *gradients[4:], *main[1:3], *branch[1:3]
    torch.testing.assert_close([torch.from_numpy(one) for one in found], wanted)
    with pytest.raises(TypeError, match="branch must be a tuple of 8"):
        chanwise.batch_norm(*main, branch=branch[:5])


def test_bad_arguments_leave_the_running_statistics_alone():
    x, mean, variance = np.ones((2, 3), np.float32), np.zeros(3, np.float32), np.ones(3, np.float32)
    for arguments, cause in (
        ((x[:1], mean, variance), "more than one value"),
        ((x, mean, None), "running_var"),
        ((x, mean, variance, variance[:2].copy()), "weight"),
        ((x, mean, mean), "share memory"),
    ):
        with pytest.raises(ValueError, match=cause):
            chanwise.batch_norm(*arguments, training=True)
    assert not mean.any()
