"""Causal convolution and its drop-in, against plain PyTorch expressions in float64."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from causal_checks import assert_close, assert_same_function, randn
from chanwise.compat import causal_conv1d_cuda
from chanwise.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update, cpp_functions
from chanwise.compat.causal_conv1d.causal_conv1d_interface import (
    CausalConv1dFn,
    causal_conv1d_ref,
    causal_conv1d_update_ref,
)
from chanwise.compat.causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from chanwise.torch import causal_conv, causal_conv_update
from support import (
    VECTOR,
    channels_last,
    counting,
    dense,
    every_third,
    middle_channels,
    needs_cuda,
    needs_jit_trace,
    one_element_in,
    table,
)


def plain(x, w, bias=None, states=None, silu=False):
    """The output and the final states."""
    history = w.shape[1] - 1
    signal = F.pad(x, (history, 0)) if states is None else torch.cat([states, x], 2)
    y = sum(w[:, tap, None] * signal[..., tap : tap + x.shape[2]] for tap in range(w.shape[1]))
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if silu else y, signal[..., x.shape[2] :]


@table(
    mamba=((2, 16, 256), 4, torch.bfloat16, torch.float32, dense),
    mamba2=((2, 24, 151), 4, torch.float16, torch.float16, middle_channels),
    odd_start=((3, 5, 67), 2, torch.bfloat16, torch.bfloat16, one_element_in),
    shorter_than_filter=((2, 3, 2), 5, torch.float32, torch.bfloat16, channels_last),
    long_filter=((2, 3, 70), 33, torch.float32, torch.float32, every_third),
    double=((2, 3, 9), 3, torch.float64, torch.float64, dense),
)
@pytest.mark.parametrize("activation", [None, "swish"])
def test_states_and_gradients(device, row, activation):
    (batch, channels, steps), taps, dtype, weight_dtype, place = row
    x, states = randn(device, dtype, (batch, channels, steps), (batch, channels, taps - 1))
    w, bias = randn(device, weight_dtype, (channels, taps), channels)
    assert_same_function(
        lambda x, w, bias, states: causal_conv1d_fn(x, w, bias, None, states, True, None, activation),
        lambda *tensors: plain(*tensors, silu=activation is not None),
        [place(x), w, bias, states],
    )
    assert_same_function(lambda x, w: [causal_conv1d_fn(x, w)], lambda x, w: plain(x, w)[:1], [place(x), w])


@pytest.mark.parametrize("place", [dense, channels_last])
def test_a_layer_takes_one_fast_call_each_way(device, place):
    x, w, bias = randn(device, torch.bfloat16, (1, 256, 900), (256, 4), 256)
    with counting() as calls:
        assert_same_function(
            lambda *tensors: [causal_conv(*tensors, activation="silu")],
            lambda *tensors: plain(*tensors, silu=True)[:1],
            [place(x), w, bias],
        )
    assert calls == {"streaming" if x.is_cuda else VECTOR: 2}


def test_known_answer(device):
    x, w = torch.tensor([[[1.0, 2, 3, 4]]], device=device), torch.ones(1, 2, device=device)
    seq_idx = torch.tensor([[0, 0, 1, 1]], dtype=torch.int32, device=device)
    assert causal_conv1d_fn(x, w, seq_idx=seq_idx).flatten().tolist() == [1, 3, 3, 7]


@pytest.mark.parametrize("place", [dense, channels_last])
def test_sequences_behave_as_if_alone(device, place):
    bounds = [2, 2, 3, 40, 42, 97]  # the first is empty, and there is padding at both ends
    cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=device)
    x, w, bias, states = randn(device, torch.float32, (1, 8, 99), (8, 4), 8, (5, 8, 3))

    def one_by_one(x, w, bias, states=None):
        parts = [
            plain(x[..., begin:end], w, bias, None if states is None else states[index, None], silu=True)
            for index, (begin, end) in enumerate(itertools.pairwise(bounds))
        ]
        return F.pad(torch.cat([y for y, _ in parts], 2), (2, 2)), torch.cat([final for _, final in parts])

    def packed(x, w, bias, states):
        y, final_states = causal_conv(
            x[0], w, bias, activation="silu", initial_states=states, return_final_states=True, cu_seqlens=cu_seqlens
        )
        return y[None], final_states

    assert_same_function(packed, one_by_one, [place(x), w, bias, states])

    seq_idx = torch.bucketize(torch.arange(99, device=device), cu_seqlens, right=True, out_int32=True)[None] % 6 - 1
    assert_same_function(
        lambda *tensors: [causal_conv1d_fn(*tensors, seq_idx, activation="silu")],
        lambda *tensors: one_by_one(*tensors)[:1],
        [place(x), w, bias],
    )
    assert torch.equal(causal_conv1d_varlen_states(x[0].T, cu_seqlens, 3), one_by_one(x, w, bias)[1])


def test_chunks_may_keep_their_states_in_one_tensor(device):
    x, w = randn(device, torch.float32, (2, 8, 30), (8, 4))
    states = torch.zeros(2, 8, 3, device=device)
    chunks = [causal_conv1d_fn(chunk, w, None, None, states, True, states) for chunk in x.split([13, 2, 15], 2)]
    assert all(final is states for _, final in chunks)
    assert_close(torch.cat([y for y, _ in chunks], 2), plain(x.double(), w.double())[0])


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("taps", "slots"), [(4, 3), (4, 4), (2, 7), (20, 19)])
def test_decoding_continues_the_convolution(device, ring, taps, slots):
    x, w, bias = randn(device, torch.bfloat16, (4, 10, 25), (10, taps), 10)
    state = torch.zeros(6, 10, slots, dtype=x.dtype, device=device)
    rows = torch.tensor([4, -1, 0, 6], dtype=torch.int32, device=device)
    position = torch.tensor([0, 5, 12, 1], dtype=torch.int32, device=device)
    outputs = []
    for chunk in x.split([1, 9, 1, 2, 12], 2):
        given = chunk[..., 0] if chunk.shape[2] == 1 else chunk
        y = causal_conv1d_update(given, state, w, bias, "silu", position if ring else None, rows)
        assert y.shape == given.shape
        outputs.append(y.reshape(chunk.shape))
        position += chunk.shape[2]
    want = plain(x.double(), w.double(), bias.double(), silu=True)[0]
    want[1::2] = 0
    assert_close(torch.cat(outputs, 2), want)
    for image, row in ((0, 4), (2, 0)):
        assert torch.equal(state[row], x[image, :, -slots:].roll(position[image].item() if ring else 0, 1))
    assert not state[[1, 2, 3, 5]].any()


def test_passes_that_mamba_calls(device):
    xz, dy, w, bias = randn(device, torch.float32, (2, 16, 40), (2, 8, 40), (8, 4), 8)
    x = xz[:, :8]
    leaves = [tensor.double().requires_grad_() for tensor in (x, w, bias)]
    want, final_states = plain(*leaves, silu=True)
    state = x.new_empty(2, 8, 3)
    assert_close(cpp_functions.causal_conv1d_fwd_function(x, w, bias, None, None, state, True), want)
    assert_close(state, final_states)

    dxz = torch.zeros_like(xz)
    dx, dw, dbias, dstates = cpp_functions.causal_conv1d_bwd_function(
        x, w, bias, dy, None, None, None, dxz[:, :8], False, True
    )
    assert dx.data_ptr() == dxz.data_ptr() and dstates is None and not dxz[:, 8:].any()
    for got, exact in zip((dx, dw, dbias), torch.autograd.grad(want, leaves, dy.double()), strict=True):
        assert_close(got, exact)

    y = cpp_functions.causal_conv1d_update_function(dy, state, w, bias, False, None, None)
    assert_close(y, plain(dy.double(), w.double(), bias.double(), final_states)[0])


def test_signatures():
    """transformers drops any keyword that the signature does not show."""
    convolution = "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    assert list(inspect.signature(causal_conv1d_fn).parameters) == convolution.split()
    update = "x conv_state weight bias activation cache_seqlens conv_state_indices"
    assert list(inspect.signature(causal_conv1d_update).parameters) == update.split()


def test_compiled_graphs(device):
    def step(x, w, states):
        y, final_states = causal_conv1d_fn(x, w, initial_states=states, return_final_states=True, activation="silu")
        return 2 * y, final_states

    x, w, states = randn(device, torch.float32, (2, 8, 30), (8, 4), (2, 8, 3))
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_function(
        compiled, lambda x, w, states: (2 * (pair := plain(x, w, None, states, True))[0], pair[1]), [x, w, states]
    )
    for given in (x[..., 0], x, channels_last(x)):
        torch.library.opcheck(torch.ops.chanwise._causal_conv_update, (given, w, None, states, None, None, "silu"))


@table(
    rank=(lambda x, w: causal_conv1d_fn(x[0], w), "batch x channels x steps"),
    channels=(lambda x, w: causal_conv1d_fn(x, w[1:]), "weight .* must be 8 channels"),
    bias_dtype=(lambda x, w: causal_conv1d_fn(x, w, w[:, 0].half()), "bias has dtype float16"),
    real_ids=(lambda x, w: causal_conv1d_fn(x, w, seq_idx=x[:, 0]), "seq_idx has dtype float32, but must have int32"),
    few_ids=(lambda x, w: causal_conv1d_fn(x, w, seq_idx=x[:, 0, 1:].int()), r"seq_idx \(2x8\) must be 2x9"),
    ids_and_final_states=(
        lambda x, w: causal_conv1d_fn(x, w, None, x[:, 0].int(), None, True),
        "seq_idx goes with neither",
    ),
    states=(lambda x, w: causal_conv1d_fn(x, w, initial_states=x), r"initial_states \(2x8x9\) must be 2x8x3"),
    states_out=(lambda x, w: causal_conv1d_fn(x, w, None, None, None, True, x), "final_states_out must be"),
    short_state=(lambda x, w: causal_conv1d_update(x, x[..., :2].clone(), w), "at least 3 slots"),
    state_is_input=(lambda x, w: causal_conv1d_update(x, x, w), "state is written"),
    activation=(lambda x, w: causal_conv(x, w, activation="swish"), "activation must be"),
)
def test_bad_input(device, row):
    call, cause = row
    with pytest.raises(ValueError, match=cause):
        call(*randn(device, torch.float32, (2, 8, 9), (8, 4)))


def test_an_argument_that_is_no_tensor_is_named():
    with pytest.raises(TypeError, match="cu_seqlens must be a tensor"):
        causal_conv(torch.ones(2, 9), torch.ones(2, 4), cu_seqlens=[0, 9])


def test_autograd_learns_that_a_state_changed(device):
    x, w, state = randn(device, torch.float32, (2, 8), (8, 4), (2, 8, 4))
    loss = (w.clone().requires_grad_() * state).sum()
    causal_conv1d_update(x, state, w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_training_may_keep_its_states_in_one_buffer(device):
    x, w, states = randn(device, torch.float32, (2, 8, 9), (8, 4), (2, 8, 3))
    wide = w.double().requires_grad_()
    plain(x.double(), wide, None, states.double())[0].sum().backward()
    causal_conv1d_fn(x, w.requires_grad_(), None, None, states, True, states)[0].sum().backward()
    assert_close(w.grad, wide.grad)
    assert torch.equal(states, x[..., -3:])


def test_a_buffer_of_states_does_not_keep_a_training_steps_graph(device):
    x, w, buffer = randn(device, torch.float32, (2, 8, 9), (8, 4), (2, 8, 3))
    for _ in range(2):
        y, final_states = causal_conv1d_fn(x.requires_grad_(), w, None, None, buffer, True, buffer)
        (y.sum() + final_states.sum()).backward()
    assert final_states.data_ptr() == buffer.data_ptr() and final_states.requires_grad and not buffer.requires_grad


@pytest.mark.parametrize("function", [causal_conv, causal_conv1d_fn, causal_conv1d_ref])
@pytest.mark.parametrize("unit", [torch.tensor(1, dtype=torch.int32), torch.tensor(2**32)], ids=["int32", "int64"])
def test_initial_states_belong_to_the_first_sequence(device, function, unit):
    lengths = [2, 1, 30, 7]
    seq_idx = (torch.tensor([[5, 0, 1, -1]], dtype=unit.dtype) * unit).repeat_interleave(torch.tensor(lengths), 1)

    def one_by_one(x, w, bias, states):
        first, *others, _ = x.split(lengths, 2)
        parts = [plain(first, w, bias, states, True), *(plain(part, w, bias, None, True) for part in others)]
        return [F.pad(torch.cat([y for y, _ in parts], 2), (0, lengths[-1]))]

    def packed(x, w, bias, states):
        return [function(x, w, bias, initial_states=states, seq_idx=seq_idx.to(device), activation="silu")]

    assert_same_function(packed, one_by_one, randn(device, torch.float32, (1, 8, 40), (8, 5), 8, (1, 8, 4)))


def test_states_keep_a_dtype_of_their_own(device):
    x, w = randn(device, torch.bfloat16, (2, 8, 2), (8, 4))
    state = torch.randn(2, 8, 3, device=device)
    assert_same_function(
        lambda x, w, states: causal_conv(x, w, initial_states=states, return_final_states=True),
        lambda x, w, states: plain(x, w, None, states),
        [x, w, state],
    )
    want, want_state = plain(x.double(), w.double(), None, state.double())
    with counting() as calls:
        y = causal_conv_update(x, state, w)
    assert calls == {"update" if x.is_cuda else VECTOR: 1} and y.dtype == x.dtype
    assert_close(y, want)
    assert torch.equal(state.double(), want_state)


def decode(update, chunks):
    """A function of x, w, the bias and the state that takes x in such chunks, and gives y and the last state."""

    def function(x, w, bias, state):
        state = state.clone()
        return torch.cat([update(chunk, state, w, bias, activation="silu") for chunk in x.split(chunks, 2)], 2), state

    return function


def whole(x, w, bias, state):
    history = state[..., state.shape[2] - (w.shape[1] - 1) :]
    return plain(x, w, bias, history, silu=True)[0], torch.cat([state, x], 2)[..., x.shape[2] :]


@pytest.mark.parametrize("update", [causal_conv_update, causal_conv1d_update, causal_conv1d_update_ref])
@pytest.mark.parametrize(("taps", "slots"), [(4, 4), (3, 2), (1, 0)])
def test_gradients_reach_earlier_steps_through_the_state(device, update, taps, slots):
    tensors = randn(device, torch.float32, (2, 8, 9), (8, taps), 8, (2, 8, slots))
    assert_same_function(decode(update, [1, 1, 6, 1]), whole, tensors)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 2), (4, 3, 7)])
@pytest.mark.parametrize("rows", [None, [4, -1, 0, 2**32]], ids=["all_rows", "some_rows"])
@pytest.mark.parametrize("positions", [None, [0, -3, 2**63 - 1, 7]], ids=["shift", "ring"])
def test_a_step_with_gradients_is_the_kernels_step(device, shape, rows, positions):
    x, w, bias, state = randn(device, torch.float64, shape, (3, 4), 3, (5 if rows else 4, 3, 5))
    x = channels_last(x)
    positions, rows = (values and torch.tensor(values, device=device) for values in (positions, rows))

    def step(x, w, bias, state):
        state = state.clone()
        return causal_conv_update(
            x, state, w, bias, activation="silu", cache_seqlens=positions, state_indices=rows
        ), state

    want = step(x, w, bias, state)
    leaves = [tensor.requires_grad_() for tensor in (x, w, bias, state)]
    torch.testing.assert_close(step(*leaves), want, check_stride=True)
    assert torch.autograd.gradcheck(step, leaves, check_forward_ad=True, fast_mode=True)


class Decoder(torch.nn.Module):
    def forward(self, x, w, bias, state):
        return decode(causal_conv1d_update, [1, 2])(x, w, bias, state)


@table(
    compiled=lambda tensors: torch.compile(Decoder(), fullgraph=True, backend="aot_eager"),
    exported=lambda tensors: torch.export.export(Decoder(), tuple(tensors)).module(),
    mapped=lambda _: lambda *tensors: [y[0] for y in torch.vmap(Decoder())(*(tensor[None] for tensor in tensors))],
)
def test_decoding_has_gradients_in_other_forms_of_a_program(device, row):
    tensors = randn(device, torch.float32, (2, 8, 3), (8, 4), 8, (2, 8, 4))
    program = row(tensors)
    assert_same_function(program, whole, tensors)
    with counting() as calls, torch.no_grad():
        assert_close(program(*tensors)[0], whole(*(tensor.double() for tensor in tensors))[0])
    assert sum(calls.values()) == 2


@needs_jit_trace
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_of_the_drop_in_runs_without_chanwise():
    def layer(x, w, bias, state):
        return causal_conv1d_fn(x, w, bias), decode(causal_conv1d_update, [1, 2])(x, w, bias, state)

    traced = torch.jit.trace(layer, randn("cpu", torch.float32, (2, 8, 3), (8, 4), 8, (2, 8, 4)))
    tensors = randn("cpu", torch.float32, (5, 8, 3), (8, 4), 8, (5, 8, 4))
    assert "chanwise::" not in str(traced.graph)
    torch.testing.assert_close(traced(*tensors), layer(*tensors))


@table(
    short=(lambda x, state: (x, state[..., :2], {}), "at least 3 slots"),
    rows=(lambda x, state: (x[:1], state, {}), "state .* must"),
    integers=(lambda x, state: (x, state.int(), {}), "floating-point"),
    indices=(lambda x, state: (x, state, {"state_indices": x[:1, 0].long()}), "state_indices .*must"),
)
@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_bad_step_leaves_the_state_alone(device, row, with_gradients):
    x, w, state = randn(device, torch.float32, (2, 8), (8, 4), (2, 8, 4))
    before, (x, given, options) = state.clone(), row[0](x, state)
    with pytest.raises(ValueError, match=row[1]):
        causal_conv_update(x, given, w.requires_grad_(with_gradients), **options)
    assert torch.equal(state, before)


def test_states_that_were_cut_from_one_tensor_take_a_filter_with_gradients(device):
    x, w, states = randn(device, torch.float32, (2, 8), (8, 4), (3, 2, 8, 4))
    for state in states.unbind():
        assert causal_conv1d_update(x, state, w.requires_grad_()).requires_grad
    assert torch.equal(states[..., -1], x.expand(3, 2, 8))


@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("negated", range(4), ids=["x", "state", "w", "bias"])
def test_lazily_negated_tensors(device, negated, with_gradients):
    tensors = randn(device, torch.float32, (2, 8, 3), (2, 8, 3), (8, 4), 8)
    tensors[negated] = torch._neg_view(tensors[negated])
    x, state, w, bias = tensors
    want = plain(x.double(), w.double(), bias.double(), state.double())
    w = w.detach().requires_grad_(with_gradients)
    assert_close(causal_conv(x, w, bias, initial_states=state), want[0])
    assert_close(causal_conv_update(x, state, w, bias), want[0])
    assert_close(state, want[1])


def test_a_lazily_negated_place_for_the_gradient(device):
    x, dy, dx, w = randn(device, torch.float32, *[(2, 8, 9)] * 3, (8, 4))
    want = cpp_functions.causal_conv1d_bwd_function(x, w, None, dy, None, None, None, None, False, False)[0]
    cpp_functions.causal_conv1d_bwd_function(x, w, None, dy, None, None, None, torch._neg_view(dx), False, False)
    assert torch.equal(dx, -want)


@pytest.mark.parametrize("activation", ["relu", "gelu", "relu2"])
@table(
    same=(torch.float32, torch.float32),
    wide_filter=(torch.float32, torch.float64),
    wide_input=(torch.float64, torch.float32),
)
def test_the_activations_and_dtypes_that_transformers_takes(device, row, activation):
    function = pytest.importorskip("transformers.activations").ACT2FN[activation]
    x, w, state = randn(device, torch.float32, (2, 8, 5), (8, 4), (2, 8, 4))
    tensors = [x.to(row[0]), w.to(row[1]), state.to(row[0])]

    def ours(x, w, state):
        return causal_conv1d_fn(x, w, activation=activation), causal_conv1d_update(
            x, state.clone(), w, None, activation
        )

    assert [y.dtype for y in ours(*tensors)] == [row[0]] * 2
    assert_same_function(
        ours,
        lambda x, w, state: (function(plain(x, w)[0]), function(plain(x, w, None, state[..., 1:])[0])),
        tensors,
    )


def test_an_activation_of_transformers_is_compiled(device):
    pytest.importorskip("transformers.activations")
    x, w = randn(device, torch.float32, (2, 8, 5), (8, 4))
    compiled = torch.compile(lambda: causal_conv1d_fn(x, w, activation="gelu"), fullgraph=True, backend="eager")
    assert_close(compiled(), F.gelu(plain(x.double(), w.double())[0]))


def test_an_unknown_activation_is_not_implemented():
    state = torch.zeros(1, 1, 1)
    with pytest.raises(NotImplementedError, match="sillu"):
        causal_conv1d_update(torch.ones(1, 1), state, torch.ones(1, 2), activation="sillu")
    assert not state.any()


@table(padded_prompt=(4, [0, 0, 0, 1]), after_a_cache=(6, [0, 0, 0, 0, 0, 1]))
def test_ids_need_not_cover_the_steps_of_transformers_cache(device, row):
    x, w = randn(device, torch.float32, (2, 8, row[0]), (8, 4))
    want = causal_conv(x, w, seq_idx=torch.tensor([row[1]] * 2, device=device))
    assert torch.equal(causal_conv1d_fn(x, w, seq_idx=torch.tensor([[0, 1]], dtype=torch.int16)), want)


def test_the_positions_that_the_activation_has_had(device):
    x, w, bias = randn(device, torch.float32, (2, 8, 9), (8, 4), 8)
    want = plain(x.double(), w.double(), bias.double(), silu=True)[0]
    for others in [], [None], [None, None, False, None]:
        assert_close(CausalConv1dFn.apply(x, w, bias, *others, "silu"), want)


def test_the_compiled_module_of_each_release(device):
    x, dy, w, bias, states = randn(device, torch.bfloat16, (2, 8, 9), (2, 8, 9), (8, 4), 8, (2, 8, 3))
    forward, backward = causal_conv1d_cuda.causal_conv1d_fwd, causal_conv1d_cuda.causal_conv1d_bwd
    leaves = [tensor.double().requires_grad_() for tensor in (x, w, bias, states)]
    want = plain(*leaves[:3], silu=True)[0]
    gradients = torch.autograd.grad(want, leaves[:3], dy.double())
    for before, after in ([], []), ([None], []), ([None] * 3, [False]):
        assert_close(forward(x, w, bias, *before, True), want)
        dx = torch.empty_like(x)
        results = backward(x, w, bias, dy, *before, dx, *after, True)
        assert results[0] is dx and results[3:] == [None] * len(after)
        for got, exact in zip(results[:3], gradients, strict=True):
            assert_close(got, exact)

    # The newest fills the caller's tensors, and adds to the filter's gradients in float32.
    want = plain(*leaves, silu=True)
    y, dx, final_states, dstates = map(torch.empty_like, (x, x, states, states))
    dw, dbias = (torch.ones_like(tensor, dtype=torch.float32) for tensor in (w, bias))
    assert forward(x, w, bias, None, states, y, final_states, True) is None
    assert backward(x, w, bias, dy, None, states, states, dx, dw, dbias, dstates, True) is None
    gradients = torch.autograd.grad(want, leaves, [dy.double(), states.double()])
    for got, exact in zip((y, final_states, dx, dw - 1, dbias - 1, dstates), (*want, *gradients), strict=True):
        assert_close(got, exact)

    for others in [True], [True, None], [True, None, None], [y.zero_(), True, None, None]:
        result = causal_conv1d_cuda.causal_conv1d_update(x, state := states.clone(), w.requires_grad_(), bias, *others)
        assert_close(y if len(others) == 4 else result, want[0])
        assert torch.equal(state, final_states) and not state.requires_grad
    with pytest.raises(TypeError, match="4, 5, 7 or 8 arguments"):
        forward(x, w, bias, None, None, True)


@needs_cuda
def test_decoding_in_a_cuda_graph():
    x, w, state = randn("cuda", torch.float16, (3, 40), (40, 3), (3, 40, 2))
    want = plain(x.double()[..., None].expand(3, 40, 2), w.double(), None, state.double())[0]
    graph = torch.cuda.CUDAGraph()
    with counting() as calls, torch.cuda.graph(graph):
        y = causal_conv1d_update(x, state, w)
    assert calls == {"update": 1}
    for step in range(2):
        graph.replay()
        assert_close(y, want[..., step])
