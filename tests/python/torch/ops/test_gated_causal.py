"""Causal convolution with a dilation, gates and a residual, against PyTorch's convolution in float64."""

import pytest
import torch
import torch.nn.functional as F
from causal_checks import assert_close, assert_same_function, randn
from chanwise.torch import causal_conv, causal_conv_update, gated_causal_conv
from support import VECTOR, channels_last, counting, dense, middle_channels, table


def stock(x, w, bias=None, states=None, dilation=1):
    """The sums and the final states."""
    signal = F.pad(x, ((w.shape[1] - 1) * dilation, 0)) if states is None else torch.cat([states, x], 2)
    return F.conv1d(signal, w[:, None], bias, dilation=dilation, groups=len(w)), signal[..., x.shape[2] :]


def stock_block(x, w, bias=None):
    b, c, v = x.chunk(3, 1)
    return c * stock(b * v, w, bias)[0]


@table(
    last=(450, 3, 1, torch.bfloat16, channels_last, "streaming"),
    first=(456, 4, 3, torch.float16, dense, "streaming"),
    far_apart=(440, 3, 16, torch.float32, middle_channels, "streaming"),
    long_filter=(450, 20, 2, torch.bfloat16, channels_last, "tiled"),
    shorter_than_history=(5, 4, 2, torch.float32, channels_last, "general"),
)
def test_everything_at_once(device, row):
    steps, taps, dilation, dtype, place, on_gpu = row
    shape = 2, 24 if device == "cpu" else 2048, steps  # A GPU gives small problems to the general kernel.
    x, before, after, residual = map(place, randn(device, dtype, *[shape] * 4))
    w, bias, states = randn(device, torch.float32, (shape[1], taps), shape[1], (*shape[:2], (taps - 1) * dilation))

    def ours(x, w, bias, states, before, after, residual):
        gates = {"input_gate": before, "output_gate": after, "residual": residual}
        options = {"activation": "silu", "dilation": dilation, "return_final_states": True}
        return causal_conv(x, w, bias, initial_states=states, **gates, **options)

    def theirs(x, w, bias, states, before, after, residual):
        sums, final_states = stock(x * before, w, bias, states, dilation)
        return F.silu(sums) * after + residual, final_states

    with counting() as calls:
        assert_same_function(ours, theirs, [x, w, bias, states, before, after.contiguous(), residual])
    assert calls == {on_gpu if x.is_cuda else VECTOR: 2}


@pytest.mark.parametrize("place", [dense, channels_last])
def test_the_input_as_its_own_residual_and_padding(device, place):
    x, w = randn(device, torch.float32, (1, 8, 50), (8, 4))
    cu_seqlens = torch.tensor([0, 20, 47], device=device)

    def ours(x, w):
        tokens = x[0]
        return [causal_conv(tokens, w, dilation=2, residual=tokens, cu_seqlens=cu_seqlens)]

    def theirs(x, w):
        parts = [stock(part, w, dilation=2)[0] for part in x[..., :47].split([20, 27], 2)]
        return [(x + F.pad(torch.cat(parts, 2), (0, 3)))[0]]

    assert_same_function(ours, theirs, [place(x), w])


@pytest.mark.parametrize("place", [dense, channels_last])
def test_three_projections_take_one_call_each_way_and_no_copy(device, place):
    x, (w, bias) = place(*randn(device, torch.bfloat16, (2, 48, 37))), randn(device, torch.float32, (16, 3), 16)
    with counting() as calls:
        assert_same_function(lambda *t: [gated_causal_conv(*t)], lambda *t: [stock_block(*t)], [x, w, bias])
    assert calls == {"streaming" if x.is_cuda else VECTOR: 2}

    y = gated_causal_conv(x.requires_grad_(), w, bias)
    dy = torch.randn_like(y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        (dx,) = torch.autograd.grad(y, x, dy)
    assert not {"aten::copy_", "aten::cat", "aten::mul"} & {event.name for event in profile.events()}
    assert dx.stride() == x.stride() and y.stride() == place(y.contiguous()).stride()


def _gated(x, w, states, before, after):
    options = {"activation": "silu", "dilation": 2, "return_final_states": True}
    return causal_conv(x, w, initial_states=states, input_gate=before, output_gate=after, residual=x, **options)


@table(
    gates=(_gated, [(1, 2, 4), (2, 2), (1, 2, 2), (1, 2, 4), (1, 2, 4)]),
    residual=(lambda x, w, residual: causal_conv(x, w, dilation=2, residual=residual), [(1, 2, 4), (2, 2), (1, 2, 4)]),
    joined=(gated_causal_conv, [(1, 6, 4), (2, 2), (2,)]),
)
def test_derivatives_of_any_order_and_vmap(row):
    function, shapes = row
    tensors = [tensor.requires_grad_() for tensor in randn("cpu", torch.float64, *shapes)]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, fast_mode=True)

    gradient = torch.func.grad(lambda x: function(x, *tensors[1:])[0].square().sum())
    many = torch.randn(3, *shapes[0], dtype=torch.float64)
    leaves = [x.clone().requires_grad_() for x in many]
    singly = [torch.autograd.grad(function(x, *tensors[1:])[0].square().sum(), x)[0] for x in leaves]
    torch.testing.assert_close(torch.vmap(gradient)(many), torch.stack(singly))


def test_compiled_with_any_length(device):
    def block(x, w):
        y = gated_causal_conv(x, w)
        return [causal_conv(y, w, dilation=2, residual=y)]

    def theirs(x, w):
        y = stock_block(x, w)
        return [y + stock(y, w, dilation=2)[0]]

    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for steps in (9, 14):
        x, w = randn(device, torch.float64, (2, 12, steps), (4, 3))
        assert_same_function(compiled, theirs, [channels_last(x), w])


@pytest.mark.parametrize("differentiable", [False, True])
def test_decoding_goes_on_where_a_prompt_ended(device, differentiable):
    *signals, w = randn(device, torch.float32, *[(2, 5, 12)] * 4, (5, 3))

    def run(function, steps, *arguments, **options):
        x, *others = (signal[..., steps] for signal in signals)
        gates = dict(zip(("input_gate", "output_gate", "residual"), others, strict=True))
        return function(x, *arguments, w.requires_grad_(differentiable), dilation=2, **gates, **options)

    prompt, state = run(causal_conv, slice(8), return_final_states=True)
    rest = [run(causal_conv_update, 8, state)[..., None], run(causal_conv_update, slice(9, 12), state)]
    x, before, after, residual = (signal.double() for signal in signals)
    sums, final_states = stock(x * before, w.double(), dilation=2)
    assert_close(torch.cat([prompt, *rest], 2), sums * after + residual)
    assert_close(state, final_states)


@table(
    no_dilation=(lambda x, w: causal_conv(x, w, dilation=0), "dilation must be from 1"),
    broadcast_gate=(lambda x, w: causal_conv(x, w, input_gate=x[:1]), "input_gate"),
    other_dtype=(lambda x, w: causal_conv(x, w, residual=x.half()), "residual"),
    short_states=(lambda x, w: causal_conv(x, w, dilation=2, initial_states=x[..., :2]), "initial_states"),
    short_state=(lambda x, w: causal_conv_update(x, x[..., :3].clone(), w, dilation=2), "at least 4 slots"),
    no_thirds=(gated_causal_conv, r"3 \* channels"),
)
def test_errors_name_the_argument(row):
    call, message = row
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 4, 9), torch.ones(4, 3))
