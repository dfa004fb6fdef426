"""The types of states and indices in JAX's causal convolution. jax/test_operators.py has its transformations."""

import numpy as np
import pytest

jax = pytest.importorskip("jax", minversion="0.9")

import chanwise.jax as cj  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax.test_util import check_grads  # noqa: E402


def test_initial_states_belong_to_the_first_sequence():
    with jax.enable_x64():
        ids = jnp.array([[0, 2**32, 2**32, 0]])
        packed = jax.jit(lambda x, w, states: cj.causal_conv(x, w, initial_states=states, seq_idx=ids))
        arrays = jnp.arange(1.0, 5).reshape(1, 4, 1), jnp.ones((3, 1)), jnp.array([[[8.0], [16.0]]])
        assert packed(*arrays).ravel().tolist() == [25, 2, 5, 4]
        check_grads(packed, arrays, order=2)


def test_states_keep_a_dtype_of_their_own():
    x, w = jnp.ones((1, 1, 2), jnp.bfloat16), jnp.ones((3, 2), jnp.bfloat16)
    state = jnp.full((1, 2, 2), 1 + 2**-20, jnp.float32)

    def convolve(state):
        return cj.causal_conv(x, w, initial_states=state, return_final_states=True)

    results, tangents = jax.jvp(convolve, [state], [state])
    for y, new_state in results, cj.causal_conv_update(x, state, w):
        assert y.dtype == x.dtype and y.tolist() == [[[3, 3]]]
        np.testing.assert_array_equal(new_state, [[[1 + 2**-20] * 2, [1, 1]]])
    assert [tangent.dtype for tangent in tangents] == [x.dtype, state.dtype]
    assert jax.grad(lambda state: convolve(state)[1].sum())(state).tolist() == [[[0, 0], [1, 1]]]


@pytest.mark.parametrize("own_residual", [False, True])
def test_dilation_gates_and_residual(own_residual):
    def options(x, before, after, other):
        return {"dilation": 2, "input_gate": before, "output_gate": after, "residual": x if own_residual else other}

    with jax.enable_x64():
        random = np.random.default_rng(0)
        w, signals = jnp.array(random.normal(size=(2, 3))), tuple(map(jnp.array, random.normal(size=(4, 2, 5, 3))))
        convolve = jax.jit(lambda w, x, *others: cj.causal_conv(x, w, **options(x, *others)))
        x, before, after, other = signals
        padded = jnp.pad(x * before, ((0, 0), (2, 0), (0, 0)))
        want = (w[0] * padded[:, :5] + w[1] * padded[:, 2:]) * after + (x if own_residual else other)
        np.testing.assert_allclose(convolve(w, *signals), want)
        np.testing.assert_allclose(cj.causal_conv_update(x, jnp.zeros((2, 2, 3)), w, **options(*signals))[0], want)
        check_grads(convolve, (w, *signals), order=1 if own_residual else 2)
