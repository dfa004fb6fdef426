"""Every operator and drop-in function, exported in PyTorch's own operations and run on other sizes."""

import chanwise.torch as cw
import pytest
import torch
from chanwise._options.activations import ACTIVATIONS
from chanwise.compat import alt_cuda_corr, causal_conv1d, causal_conv1d_cuda, corr_sampler
from chanwise.compat.causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from chanwise.compat.correlation_package.correlation import Correlation
from chanwise.compat.mmcv import ops as mmcv
from chanwise.compat.spatial_correlation_sampler import SpatialCorrelationSampler
from chanwise.torch._ops.decompositions import DECOMPOSITIONS, FAKES
from exporting import decomposed, either_exporter, exported, in_legacy_onnx, in_onnx, operators_in
from support import channels_last, on_chanwise, table
from torch import nn
from torch.testing import assert_close

C = 4
_random = torch.Generator().manual_seed(0)
W1, W2, W3, WIDE, TAPS, B, B2, SHARED, STATES = (
    torch.randn(shape, generator=_random)
    for shape in [
        *[(C, 1, 4), (C, 1, 3, 3), (C, 1, 2, 3, 2), (2 * C, 1, 3, 2), (C, 3), (C,), (2 * C,)],
        *[(2, 2, 3, 2, 3, 3, 5), (3, C, 4)],
    ]
)
I8, BIAS32, SCALES = (40 * W2).to(torch.int8), (900 * B).int(), B.abs() / 50
BOUNDS = torch.tensor([1, 2, 2, 7])


def steps(x, count):
    return x[:, :, 0].index_select(2, torch.arange(count))


def depthwise(x):
    yield cw.conv1d(x[:, :, 0], W1, B, stride=2, padding=1, groups=C)
    yield cw.conv3d(x[:, :, None], W3, padding=1, groups=C)
    yield cw.conv2d(x[0], W2, padding="same", dilation=2, groups=C)
    yield cw.depthwise_conv(x, WIDE, B2, padding=[(0, 2), 1], mode="convolution")
    yield cw.depthwise_conv(x, WIDE, stride=(2, 4), padding="same")
    yield cw.depthwise_conv(x, W2, B, padding=1, residual=x, activation="relu", alpha=0.5, beta=2, gamma=-1)
    yield cw.depthwise_conv(x, W2, x, padding="same", beta=3)
    for mode in ("reflect", "replicate", "circular"):
        yield cw.depthwise_conv(x, W2, padding=[(2, 1), 1], padding_mode=mode)


def activations(x):
    return (cw.depthwise_conv(3 * x, W2, activation=name) for name in ACTIVATIONS)


def transposed_and_regions(x):
    yield cw.conv_transpose2d(x, WIDE.view(C, 2, 3, 2), B2, 2, 1, 1, groups=C)
    yield cw.depthwise_conv(x, W2, B, stride=2, padding=[(0, 2), (1, 0)], transposed=True, output_padding=1)
    labels = (x[:, 0] > 0).int()
    yield cw.depthwise_conv(x, WIDE, B2, padding="same", dilation=2, regions=(labels, labels), activation="relu")


def int8(x):
    q = (30 * x).to(torch.int8)
    yield cw.quantized_conv2d(q, I8, 2, "same", padding_values=I8[:C, 0, 0, 0], dtype=torch.int32)
    yield cw.quantized_depthwise(q, I8, None, None, None, BIAS32, 2, "same")
    yield cw.quantized_depthwise(q, I8, None, None, None, stride=2, transposed=True)
    yield cw.quantized_depthwise(q, I8, 0.25, 2**-6, 1.0, BIAS32, 1, 1, "relu", residual=q, residual_scale=0.5)
    yield cw.quantized_depthwise(q, I8, 0.5, torch.exp2(SCALES.log2().round()), 2.0, padding_mode="reflect", padding=1)


def norms_and_gates(x):
    norm = B, B.abs(), B, B, False, 0.1, 1e-3
    yield from cw.batch_norm(x, *norm, activation="silu", residual=x, branch=(-x, *norm), return_mean=True)
    yield cw.depthwise_block(x, W2, B, 2, 1, before=norm, activation_before="relu6", after=norm, activation="hswish")
    yield cw.layer_norm(x, B, B).view(x.shape[0], -1)
    yield cw.layer_norm(x.permute(0, 2, 3, 1), None, B, dim=-1)
    yield cw.layer_norm(x.half(), B, dtype=torch.float32)
    yield cw.gate(x.mean((2, 3), keepdim=True), x, "sigmoid", residual=x)
    yield cw.glu(x)
    yield cw.glu(x, "gelu", gate_first=True)


def causal(x):
    signal, states = x.flatten(2), steps(x, 4)
    yield cw.causal_conv(signal, TAPS, B, activation="silu", residual=signal)
    gates = {"input_gate": signal.cos(), "output_gate": signal.sin(), "residual": -signal}
    yield from cw.causal_conv(signal, TAPS, dilation=2, initial_states=states, return_final_states=True, **gates)
    yield cw.gated_causal_conv(torch.cat([signal, -signal, signal.cos()], 1), TAPS)
    ids = (signal[:, 0] > 1).int().cumsum(1) - (signal[:, 1] > 1).long()
    yield cw.causal_conv(signal, TAPS, B, activation="sigmoid", dilation=2, seq_idx=ids, initial_states=states)


def packed_sequences(x):
    for states in (None, STATES):
        options = {"cu_seqlens": BOUNDS, "initial_states": states, "return_final_states": True}
        yield from cw.causal_conv(x[0].flatten(1), TAPS, B, dilation=2, activation="sigmoid", **options)


def decoding(x):
    state, counts = steps(x, 5), (x[:, 0, 0, 0].abs() * 9).int()
    yield cw.causal_conv_update(x[:, :, 1, 0], state, TAPS, B, activation="silu", residual=x[:, :, 2, 0])
    yield cw.causal_conv_update(steps(-x, 2), state, TAPS, dilation=2, cache_seqlens=counts)
    yield cw.causal_conv_update(x[:, :, 3], state, TAPS, state_indices=torch.arange(x.shape[0]) - 1)
    yield state


def correlation(x):
    yield cw.correlation(x, x.cos(), 1, 2, 2, 2, 3)
    yield cw.correlation(x, x.cos(), max_displacement=1, is_multiply=False)
    yield cw.correlation_sample(x, x.cos(), (2, 1), (2, 3), (1, 2), 1, 2, (2, 1))
    yield cw.group_correlation(x, x.cos(), x.shape[3] // 2, 2)
    yield cw.group_correlation(x / 0, x.cos(), 3, mean=False) == 0


def lookups(x):
    yield cw.correlation_lookup(x, x.cos().transpose(2, 3), 3 + 3 * x[:, :2], 2, 1)
    yield cw.CorrBlock(x, x.cos(), 2, 1, stereo=True)(3 + 3 * x[:, :2])
    yield cw.volume_lookup(x, 2 + x[:, :1], 2, 1)


def dense(x):
    yield cw.local_share(x.repeat(1, 1, 4, 3), SHARED, (2, 1), [(1, 0), 1], mode="convolution")
    last = x.permute(0, 2, 3, 1)
    options = {"alpha": 0.1, "beta": 2.0, "dw0": SHARED.flatten()[: 9 * C * C].view(C, 3, 3, C)}
    yield cw.fused_wgrad(last, last.cos(), B, -B, 3, padding=2, dilation=2, **options)


def windows(x):
    yield (all_windows := cw.sliding_window(x, (2, 3), 1, (2, 1), (1, 2)))
    yield cw.sliding_window_transpose(all_windows, x.shape[2:], 1, (2, 1), (1, 2))
    yield (columns := cw.unfold((9 * x).int(), 3, padding=1))
    yield cw.fold(columns, x.shape[2:], 3, padding=1)
    yield cw.unfold(x > 0, 2)


def padding(x):
    yield cw.pad(x, (1, -1, 0, x.shape[3] % 3), value=2.5)
    yield cw.pad(x > 0, (1, 1), value=True)
    for mode in ("reflect", "replicate", "circular"):
        yield cw.pad(x, (1, 2, 2, 0), mode)
        yield cw.pad((9 * x).long(), (-1, 3, 2, -2, 0, 0, 1, 1), mode)


def packing(x):
    parts = [x.cos(), x[:, 0].contiguous()]
    yield (buffer := cw.pack(parts))
    yield from cw.unpack(buffer, [part.shape for part in parts])
    cw.unpack_into(2 * buffer, parts := [part + 1 for part in parts])
    yield from parts
    yield cw.pack([B + x.sum(), B2], [0, C, 6, 6 + 2 * C]) / 100


def drop_ins(x):
    signal, state, final = x.flatten(2), steps(x, 3), steps(x, 2)
    yield from causal_conv1d.causal_conv1d_fn(signal, TAPS, B, return_final_states=True, activation="silu")
    yield causal_conv1d.causal_conv1d_fn(signal, TAPS, seq_idx=(signal[:, 0] > 1).int().cumsum(1))
    yield causal_conv1d.causal_conv1d_update(signal[..., 0], state, TAPS, B, "swish")
    yield causal_conv1d_cuda.causal_conv1d_update(steps(-x, 2), state, TAPS, B, True)
    yield causal_conv1d_cuda.causal_conv1d_fwd(signal, TAPS, B, None, None, final, True)
    yield causal_conv1d_varlen_states(signal[0].t(), BOUNDS, 2)
    yield from (state, final)
    for layer in (Correlation(1, 1, 1, 1, 1), mmcv.Correlation(), SpatialCorrelationSampler(patch_size=(1, 3))):
        yield layer(x, x.cos())


# Each yields results from a batch of images. They share an export, which takes much longer than a call.
CALLS = [
    *(depthwise, activations, transposed_and_regions, int8, norms_and_gates, causal, packed_sequences, decoding),
    *(correlation, lookups, dense, windows, padding, packing, drop_ins),
]


class Calls(nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, x):
        return list(self.calls(x))


@either_exporter
@pytest.mark.parametrize("calls", CALLS)
def test_an_export_gives_the_kernels_results_on_other_sizes(calls, export):
    model = Calls(calls).eval()
    runtime = export(model, (torch.randn(2, C, 9, 10),), axes=(0, 2, 3))
    if runtime.program is not None:  # a later layer could not check a size that depends on the data
        assert all(str(size).startswith("s") for size in runtime.program.range_constraints)
    for shape in ((3, C, 12, 7), (5, C, 7, 13)):
        x = torch.randn(shape)
        with on_chanwise(at_least=calls is not packing):  # whose copies are not counted
            expected = model(x)
        assert_close(runtime(x), expected, rtol=1e-4, atol=1e-4)
        if runtime.program is not None:
            assert_close(runtime.program.module()(x), expected, rtol=1e-4, atol=1e-4)


@table(
    alt_cuda_corr=lambda x: alt_cuda_corr.forward(x, x.cos(), 3 + x[:, None, :, :, :2], 1)[0],
    corr_sampler=lambda x: corr_sampler.forward(x, 3 + x.permute(0, 3, 1, 2), 1)[0],
)
def test_the_legacy_exporter_sees_into_a_function_as_rafts_are(row):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return row(x)

    runtime = in_legacy_onnx(Calls(lambda x: [Function.apply(x)]).eval(), (torch.randn(2, C, 5, 6),))
    x = torch.randn(3, C, 5, 6)
    assert_close(runtime(x), row(x))


def test_every_forward_operator_decomposes():
    """The norms give PyTorch's operations to an exporter themselves."""
    others = [name for name in FAKES if name not in DECOMPOSITIONS and "_grad" not in name]
    assert all(
        name.startswith(("_batch_norm", "_depthwise_block", "_depthwise_branches", "_run")) for name in others
    ), others


def test_a_decomposition_keeps_the_layout():
    model, x = (
        Calls(lambda x: [cw.correlation(x, x), cw.unfold(x, 2), cw.layer_norm(x)]),
        channels_last(torch.randn(2, C, 9, 8)),
    )
    found = decomposed(model, (x,))(x)
    assert [one.stride() for one in found] == [one.stride() for one in model(x)]


@table(
    default=(lambda: None, []),
    default_table=(torch.export.default_decompositions, []),
    empty_table=(dict, ["chanwise._depthwise_conv.default", "chanwise._glu.default"]),
)
def test_the_table_says_what_stays(row):
    model, x = Calls(lambda x: [cw.glu(cw.depthwise_conv(x, W2))]), torch.randn(2, C, 5, 5)
    program = exported(model, (x,)).run_decompositions(row[0]())
    assert [name for name in operators_in(program) if "chanwise" in name] == row[1]
    assert_close(program.module()(x), model(x))


def test_compilers_keep_our_kernels_after_an_export():
    model, x = Calls(lambda x: [cw.depthwise_conv(x, W2)]).eval(), torch.randn(2, C, 5, 5)
    program = exported(model, (x,))
    assert in_onnx(program, (x,)).operators == ["Conv"]
    for function in (program.module(), torch.compile(model, backend="aot_eager", fullgraph=True)):
        with on_chanwise():
            function(x)
