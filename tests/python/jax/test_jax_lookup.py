"""The correlation lookups in JAX."""

import functools

import numpy as np
import pytest
import torch
from lookups import features_and_coords, igev_lookup, raft_lookup
from support import counting, table, value_and_gradients

jax = pytest.importorskip("jax", minversion="0.9")
cj = pytest.importorskip("chanwise.jax")


def to_jax(tensor):
    return jax.numpy.asarray(tensor.movedim((-2, -1), (1, 2)).float().numpy())


@table(
    flow=lambda: (cj.correlation_lookup, raft_lookup, features_and_coords()),
    stereo=lambda: (cj.correlation_lookup, raft_lookup, features_and_coords(stereo=True)),
    volume=lambda: (cj.volume_lookup, igev_lookup, [torch.randn(2, 3, 9, 4, 5), 9 * torch.rand(2, 1, 4, 5)]),
)
def test_values_and_both_modes_of_derivatives(row):
    ours, stock, tensors = row()
    ours, stock = (functools.partial(one, levels=2, radius=1) for one in (ours, stock))
    dy = torch.randn_like(stock(*tensors))
    wanted, arrays = [*map(to_jax, value_and_gradients(stock, tensors, dy))], [*map(to_jax, tensors)]

    @jax.jit
    def results_of(dy, *arrays):
        y, pull_back = jax.vjp(ours, *arrays)
        return y, *pull_back(dy), (jax.jvp(ours, arrays, arrays)[1] * dy).sum()

    with counting() as calls, jax.default_matmul_precision("highest"):
        *results, change = jax.block_until_ready(results_of(to_jax(dy), *arrays))
    assert sum(calls.values()) >= 2
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=3e-5)
    np.testing.assert_allclose(change, sum(map(np.vdot, wanted[1:], arrays)), rtol=1e-3)
