"""JAX's batch norm against its formula."""

import numpy as np
import pytest

jax = pytest.importorskip("jax", minversion="0.9")

import chanwise.jax as cj  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402


def formula(x, mean, variance, weight, bias, training, *, activation, residual):
    used = (x.mean((0, 1)), x.var((0, 1))) if training else (mean, variance)
    y = getattr(jax.nn, activation)((x - used[0]) / jnp.sqrt(used[1] + 1e-5) * weight + bias + residual)
    if not training:
        return y, mean, variance
    return y, 0.9 * mean + 0.1 * used[0], 0.9 * variance + 0.1 * x.var((0, 1), ddof=1)


@pytest.mark.parametrize("training", [True, False])
def test_results_derivatives_vmap_and_sharding(training):
    random = np.random.default_rng(0)
    x, residual = random.normal(size=(2, 4, 5, 6)).astype(np.float32)
    mean, variance, weight, bias = random.uniform(0.5, 2, (4, 6)).astype(np.float32)
    devices = jax.devices("cpu")[:2]
    mesh = jax.make_mesh((len(devices),), ("batch",), (AxisType.Auto,), devices=devices)
    sharded = jax.device_put(x, NamedSharding(mesh, PartitionSpec("batch")))

    def everything(function, x):
        def norm(x, weight, bias, residual):
            return function(x, mean, variance, weight, bias, training, activation="silu", residual=residual)

        inputs = x, weight, bias, residual
        gradients = jax.grad(lambda *inputs: jnp.sin(norm(*inputs)[0]).sum(), range(4))
        mapped = jax.vmap(norm, (0, None, None, None))(jnp.stack([x, x * x]), *inputs[1:])
        return norm(*inputs), gradients(*inputs), jax.jvp(gradients, inputs, inputs)[1], mapped

    wanted = jax.tree.leaves(jax.jit(everything, static_argnums=0)(formula, x))
    for given in (x, sharded):
        found = jax.tree.leaves(jax.jit(everything, static_argnums=0)(cj.batch_norm, given))
        for got, want in zip(found, wanted, strict=True):
            assert np.linalg.norm(got - np.asarray(want)) <= 2**-16 * np.linalg.norm(want)


@pytest.mark.parametrize("modes", [(True, True), (False, True), (False, False)])
def test_a_branch(modes):
    random = np.random.default_rng(0)
    inputs = *random.normal(size=(2, 4, 5, 6)).astype(np.float32), *random.uniform(0.5, 2, (4, 6)).astype(np.float32)
    running = random.uniform(0.5, 2, (2, 2, 6)).astype(np.float32)

    def ours(x, z, *affine):
        branch = z, *running[1], *affine[2:], modes[1], 0.1, 1e-5
        return cj.batch_norm(x, *running[0], *affine[:2], modes[0], activation="silu", branch=branch)

    def plain(x, z, *affine):
        second, *statistics = formula(z, *running[1], *affine[2:], modes[1], activation="identity", residual=0)
        return *formula(x, *running[0], *affine[:2], modes[0], activation="silu", residual=second), *statistics

    def everything(norm):
        gradients = [jax.grad(lambda *inputs: jnp.sin(norm(*inputs)[0]).sum(), which) for which in (range(6), 0, 5)]
        mapped = jax.vmap(lambda z: norm(inputs[0], z, *inputs[2:]))(jnp.stack(inputs[:2]))
        return norm(*inputs), [one(*inputs) for one in gradients], jax.jvp(gradients[0], inputs, inputs)[1], mapped

    found, wanted = (jax.tree.leaves(jax.jit(everything, static_argnums=0)(norm)) for norm in (ours, plain))
    for got, want in zip(found, wanted, strict=True):
        assert np.linalg.norm(got - np.asarray(want)) <= 2**-16 * np.linalg.norm(want)
