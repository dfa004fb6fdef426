"""Causal convolution on NumPy arrays, beside chanwise.torch's, whose own tests hold it to the definition."""

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
from chanwise.compat.causal_conv1d import causal_conv1d_update
from support import VECTOR, counting, table


def random(*shape, dtype=np.float32):
    return torch.randn(shape).numpy().astype(dtype)


def indices(*values):
    return np.array(values, np.int32)


def test_a_known_answer():
    x, w = np.array([[[1.0, 2, 3, 4]]]), np.ones((1, 2))
    with counting() as calls:
        assert chanwise.causal_conv(x, w, seq_idx=indices([0, 0, 1, 1])).tolist() == [[[1, 3, 3, 7]]]
    assert calls == {VECTOR: 1}


@table(
    batch=lambda: (random(2, 3, 9), 2, {}),
    channels_last_in_half=lambda: (random(2, 9, 3, dtype=np.float16).swapaxes(1, 2), 2, {}),
    packed=lambda: (random(3, 9), 3, {"cu_seqlens": indices(0, 2, 2, 9)}),
    packed_channels_last=lambda: (random(9, 3).T, 3, {"cu_seqlens": indices(0, 2, 2, 9)}),
)
def test_results_and_gradients_are_those_of_pytorch(row):
    x, sequences, packing = row()
    w, bias, states = random(3, 4), random(3), random(sequences, 3, 3, dtype=x.dtype)
    dy, dfinal = random(*x.shape, dtype=x.dtype), random(*states.shape, dtype=x.dtype)
    options = {"activation": "silu", "initial_states": states, **packing}
    results = [
        *chanwise.causal_conv(x, w, bias, return_final_states=True, **options),
        *chanwise.causal_conv_grad(dy, x, w, bias, dfinal_states=dfinal, **options),
    ]
    assert results[0].strides == results[2].strides == x.strides

    leaves = [torch.from_numpy(array).requires_grad_() for array in (x, w, bias, states)]
    options |= {"initial_states": leaves[3]} | {name: torch.from_numpy(array) for name, array in packing.items()}
    outputs = cw.causal_conv(*leaves[:3], return_final_states=True, **options)
    wants = [*outputs, *torch.autograd.grad(outputs, leaves, [torch.from_numpy(dy), torch.from_numpy(dfinal)])]
    torch.testing.assert_close(list(map(torch.from_numpy, results)), wants)
    assert wants[0].stride() == wants[2].stride() == leaves[0].stride()


def test_packed_tensors_keep_their_channels_last(device):
    x, w, states = (torch.randn(shape, device=device) for shape in ((50, 8), (8, 4), (2, 8, 3)))
    x, options = x.T, {"initial_states": states, "cu_seqlens": torch.tensor([0, 20, 50], device=device).int()}
    y, final_states = chanwise.causal_conv(x, w, return_final_states=True, **options)
    dx, _, _, dstates = chanwise.causal_conv_grad(y, x, w, **options)
    assert y.stride() == dx.stride() == x.stride() and final_states.stride(1) == dstates.stride(1) == 1
    torch.testing.assert_close((y, final_states), cw.causal_conv(x=x, w=w, return_final_states=True, **options))


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 2)])
def test_an_update_changes_the_state_in_place(shape):
    x, state, w, places = random(*shape), random(5, 3, 4), random(3, 4), [indices(1, 6), indices(4, 0)]
    tensors = [torch.tensor(array) for array in (x, state, w, *places)]
    out = np.empty_like(x)
    assert chanwise.causal_conv_update(x, state, w, cache_seqlens=places[0], state_indices=places[1], out=out) is out
    np.testing.assert_array_equal(out, causal_conv1d_update(*tensors[:3], None, None, *tensors[3:]))
    np.testing.assert_array_equal(state, tensors[1])


def test_int64_ids_and_states_of_another_dtype():
    x, w, state = np.array([[[1, 2, 3, 4]]], np.float16), np.ones((1, 3), np.float16), np.array([[[8, 16]]], np.float32)
    y = chanwise.causal_conv(x, w, initial_states=state, seq_idx=np.array([[0, 2**32, 2**32, 0]]))
    assert y.dtype == x.dtype and y.tolist() == [[[25, 2, 5, 4]]]
    y, final_states = chanwise.causal_conv(x, w, initial_states=state, return_final_states=True)
    assert np.array_equal(chanwise.causal_conv_update(x, state, w, state_indices=np.array([0])), y)
    assert final_states.dtype == np.float32 and final_states.tolist() == state.tolist() == [[[3, 4]]]


def test_out_takes_some_or_all_of_the_gradients():
    x, w, dy = random(2, 3, 9), random(3, 4), random(2, 3, 9)
    dw = np.empty((4, 3), np.float32).T
    results = chanwise.causal_conv_grad(dy, x, w, out=(None, dw, None, None))
    assert results[1] is dw and results[2:] == (None, None)
    np.testing.assert_array_equal(dw, chanwise.causal_conv_grad(dy, x, w)[1])


@table(
    rank=(lambda x, w: chanwise.causal_conv(x[0], w), "must be batch x channels x steps"),
    channels=(lambda x, w: chanwise.causal_conv(x, w[:2]), "3 channels"),
    real_ids=(lambda x, w: chanwise.causal_conv(x, w, seq_idx=x[:, 0]), "seq_idx.*int32 or int64"),
    gradient_shape=(lambda x, w: chanwise.causal_conv_grad(x[:1], x, w), "dy must have the shape"),
    absent_result=(lambda x, w: chanwise.causal_conv_grad(x, x, w, out=[None, None, w[:, 0], None]), r"out\[2\]"),
    read_only_state=(lambda x, w: chanwise.causal_conv_update(x, np.broadcast_to(x, x.shape), w), "state is read-only"),
)
def test_errors_name_the_argument(row):
    call, message = row
    with pytest.raises(ValueError, match=message):
        call(random(2, 3, 9), random(3, 4))


@pytest.mark.parametrize("activation", ["swish", None])
@table(
    forward=chanwise.causal_conv,
    gradients=lambda x, w, **options: chanwise.causal_conv_grad(x, x, w, **options),
    update=lambda x, w, **options: chanwise.causal_conv_update(x, x.copy(), w, **options),
)
def test_only_the_activations_that_run_are_offered(row, activation):
    with pytest.raises(ValueError, match=f'^activation must be "identity", "relu", .*, but is {activation!r}$'):
        row(random(2, 3, 9), random(3, 4), activation=activation)


@pytest.mark.parametrize("own_residual", [False, True])
def test_gates_and_residual_are_those_of_pytorch(own_residual):
    (x, before, after, other, dy), w = random(5, 2, 3, 9), random(3, 3)

    def options(x, before, after, other):
        return {"dilation": 2, "input_gate": before, "output_gate": after, "residual": x if own_residual else other}

    given = options(x, before, after, other)
    dx, dw, _, _, *dgates = chanwise.causal_conv_grad(dy, x, w, **given)
    steps = chanwise.causal_conv_update(x, np.zeros((2, 3, 4), np.float32), w, **given)
    results = [chanwise.causal_conv(x, w, **given), steps, dw, dx, *dgates]

    weight, *leaves = (torch.from_numpy(array).requires_grad_() for array in (w, x, before, after))
    y = cw.causal_conv(leaves[0], weight, **options(*leaves, torch.from_numpy(other)))
    wants = [y, y, *torch.autograd.grad(y, [weight, *leaves], torch.from_numpy(dy))]
    torch.testing.assert_close(list(map(torch.from_numpy, results)), wants)
