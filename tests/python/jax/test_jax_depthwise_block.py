"""JAX's depthwise block against the one for arrays."""

import chanwise
import numpy as np
import pytest

jax = pytest.importorskip("jax", minversion="0.9")

import chanwise.jax as cj  # noqa: E402


def test_results_gradients_and_running_statistics():
    random = np.random.default_rng(0)
    x, w, dy = (random.normal(size=shape).astype(np.float32) for shape in ((2, 9, 3), (3, 3, 1), (2, 5, 3)))
    before, after = ((*random.uniform(0.5, 2, (4, 3)).astype(np.float32), True, 0.25, 1e-3) for _ in range(2))
    options = {"stride": 2, "padding": 1, "before": before, "activation_before": "relu6", "after": after}

    def block(x, w):
        y, *statistics = cj.depthwise_block(x, w, **options)
        return y, statistics

    y, backward, statistics = jax.vjp(block, x, w, has_aux=True)
    dx, dw = backward(dy)
    got = jax.block_until_ready([y.mT, dx.mT, dw.transpose(1, 2, 0), *statistics[0], *statistics[1]])

    operands = x.swapaxes(1, 2), w.transpose(1, 2, 0)
    y, saved = chanwise.depthwise_block(*operands, **options)
    gradients = chanwise.depthwise_block_grad(dy.swapaxes(1, 2), *operands, saved, **options)
    for ours, wanted in zip(got, [y, *gradients[:2], *before[:2], *after[:2]], strict=True):
        assert np.linalg.norm(np.asarray(ours) - wanted) <= 2**-16 * np.linalg.norm(wanted)
