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


@pytest.mark.parametrize("sides", [("before", "after"), ("before",), ("after",)])
def test_one_call_has_the_derivatives_of_three(sides):
    random = np.random.default_rng(0)
    shapes = (2, 6, 7, 4), (3, 2, 4, 1), (4,), (2, 2, 4)
    given = [jax.numpy.asarray(random.normal(size=shape), "float32") for shape in shapes]
    options = {"stride": (1, 2), "padding": "SAME", "dilation": (2, 1)}

    def one(x, w, bias, vectors):
        norms = {side: (None, None, *pair, True, 0.1, 1e-3) for side, pair in zip(sides, vectors, strict=False)}
        names = {
            key: "silu" for key, side in (("activation_before", "before"), ("activation", "after")) if side in sides
        }
        return cj.depthwise_block(x, w, bias, **options, **norms, **names)[0]

    def three(x, w, bias, vectors):
        def normed(y, side):
            if side not in sides:
                return y
            return cj.batch_norm(y, None, None, *vectors[sides.index(side)], True, eps=1e-3, activation="silu")[0]

        return normed(cj.depthwise_conv(normed(x, "before"), w, bias, **options), "after")

    def everything(block):
        gradients = jax.grad(lambda *arrays: jax.numpy.sin(block(*arrays)).sum(), range(4))
        mapped = jax.vmap(gradients, (0, None, None, None))(jax.numpy.stack([given[0], -given[0]]), *given[1:])
        return (
            jax.jvp(block, given, given),
            jax.jvp(gradients, given, given[:1] + [1 - one for one in given[1:]]),
            mapped,
        )

    step = jax.jit(jax.grad(lambda *arrays: one(*arrays).sum(), range(4))).lower(*given).as_text()
    assert step.count('problem = "depthwise_block') == step.count("problem = ") == 2
    found, expected = (jax.tree.leaves(jax.jit(everything, static_argnums=0)(block)) for block in (one, three))
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, rtol=1e-3, atol=1e-3)


def test_gates():
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(np.float32) for shape in ((2, 9, 12), (3, 6, 1)))
    options = {"activation_before": "sigmoid", "gate_before": "second", "activation": "gelu", "gate": "first"}
    wanted, _ = chanwise.depthwise_block(x.swapaxes(1, 2), w.transpose(1, 2, 0), **options)
    found = np.asarray(cj.depthwise_block(x, w, **options)[0].mT)
    assert np.linalg.norm(found - wanted) <= 2**-16 * np.linalg.norm(wanted)


def test_a_gate_in_one_call_has_the_derivatives_of_two(monkeypatch):
    monkeypatch.setattr("chanwise.jax._depthwise_block._has_stages", lambda: True)
    random = np.random.default_rng(0)
    given = [jax.numpy.asarray(random.normal(size=shape), "float32") for shape in ((2, 6, 7, 6), (3, 3, 6, 1), (6,))]

    def one(*arrays):
        return cj.depthwise_block(*arrays, padding="SAME", activation="silu", gate="first")[0]

    def two(*arrays):
        return cj.glu(cj.depthwise_conv(*arrays, padding="SAME"), "silu", gate_first=True)

    def everything(block):
        gradients = jax.grad(lambda *arrays: jax.numpy.sin(block(*arrays)).sum(), range(3))
        mapped = jax.vmap(gradients, (0, None, None))(jax.numpy.stack([given[0], -given[0]]), *given[1:])
        return jax.jvp(block, given, given), jax.jvp(gradients, given, given), mapped

    step = jax.jit(jax.value_and_grad(lambda *arrays: one(*arrays).sum(), range(3))).lower(*given).as_text()
    assert step.count('problem = "depthwise_block') == step.count("problem = ") == 2
    found, expected = (jax.tree.leaves(jax.jit(everything, static_argnums=0)(block)) for block in (one, two))
    for ours, wanted in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - wanted) <= 2**-14 * np.linalg.norm(wanted)
