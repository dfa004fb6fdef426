"""Sliding windows and padding, in PyTorch and on arrays."""

from functools import partial

import chanwise
import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    VECTOR,
    assert_rounded_once,
    channels_last,
    counting,
    dense,
    every_third,
    needs_cuda,
    on_chanwise,
    operator_info,
    table,
    value_and_gradients,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def calling(function, arguments):
    return lambda x: function(x, *arguments)


def test_known_answers(device):
    windows = cw.sliding_window(torch.arange(42, device=device).view(1, 1, 6, 7), 3, padding=1, stride=2, dilation=2)
    assert windows.shape == (1, 1, 2, 3, 3, 3)
    assert windows[0, 0, 0, 0].flatten().tolist() == [0, 0, 0, 0, 8, 10, 0, 22, 24]
    assert windows[0, 0, 1, 1].flatten().tolist() == [8, 10, 12, 22, 24, 26, 36, 38, 40]
    padded = chanwise.pad(torch.arange(1, 10, device=device).view(3, 3), ((2, 0), (1, 2)), "reflect")
    assert padded.tolist() == [
        [middle, middle - 1, middle, middle + 1, middle, middle - 1] for middle in (8, 5, 2, 5, 8)
    ]


@table(
    unfold=("unfold", ""),
    **{variant: ("pad", variant) for variant in ("constant", "reflect", "replicate", "replicate_negative", "circular")},
)
def test_pytorchs_own_samples(row, device):
    name, variant = row
    info = operator_info(name, variant)
    for dtype in (torch.float64, torch.bfloat16, torch.int16, torch.bool):
        samples = list(info.sample_inputs(device, dtype)) if info.supports_dtype(dtype, device) else []
        for sample in samples if dtype == torch.float64 else samples[::7]:
            ours, stock = (calling(getattr(module, name), sample.args) for module in (cw, F))
            with on_chanwise():
                torch.testing.assert_close(ours(sample.input), stock(sample.input), rtol=0, atol=0)
            if dtype == torch.float64:
                dy = torch.randn_like(stock(sample.input))
                torch.testing.assert_close(*(value_and_gradients(f, [sample.input], dy) for f in (ours, stock)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("place", [dense, channels_last, every_third])
@table(
    unfold=("unfold", (2, 16, 9, 12), ((3, 4), (2, 1), (2, 1), (1, 2))),
    fold=("fold", (2, 50, 63), ((7, 9), 5, 1, 2)),
    unbatched=("fold", (8, 12), ((4, 5), 2)),
    replicate=("pad", (2, 8, 5, 6), ((9, 1, -1, 2), "replicate")),
)
def test_sums_are_rounded_once(row, place, dtype, device):
    name, shape, arguments = row
    ours, stock = (calling(getattr(module, name), arguments) for module in (cw, F))
    x = place(torch.randn(shape, dtype=dtype, device=device))
    dy = place(torch.randn(stock(torch.zeros(shape)).shape, dtype=dtype, device=device))
    with on_chanwise(at_least=2):
        assert_rounded_once(value_and_gradients(ours, [x], dy), stock, [x], dy)


@pytest.mark.parametrize("place", [dense, channels_last])
def test_both_arrangements_hold_the_same_windows(place, device):
    x, options = (
        place(torch.randint(-9, 9, (2, 4, 7, 8), device=device)),
        {"padding": 1, "stride": (1, 2), "dilation": 2},
    )
    windows, unfolded = cw.sliding_window(x, (2, 3), **options), cw.unfold(x, (2, 3), **options)
    assert torch.equal(windows.permute(0, 1, 4, 5, 2, 3).reshape(unfolded.shape), unfolded)
    assert unfolded.is_contiguous() and (windows.stride(1) == 1) == (place is channels_last)
    folded = F.fold(unfolded.double(), (7, 8), (2, 3), **options).long()
    assert torch.equal(cw.sliding_window_transpose(windows, (7, 8), **options), folded)
    assert torch.equal(cw.fold(unfolded, (7, 8), (2, 3), **options), folded)


@pytest.mark.parametrize("rank", range(1, 8))
@table(
    constant=("constant", "constant"),
    reflect=("reflect", "reflect"),
    edge=("edge", "edge"),
    circular=("circular", "wrap"),
)
def test_every_axis_is_padded_as_by_numpy(row, rank, device):
    (mode, numpy_mode), widths = row, [(axis % 2, (axis + 1) % 3) for axis in range(rank)]
    x = np.random.default_rng(0).integers(0, 2**16, (3,) * rank, np.uint16)
    want = np.pad(x, widths, numpy_mode)
    np.testing.assert_array_equal(chanwise.pad(x, widths, mode), want, strict=True)
    amounts = [amount for pair in widths[::-1] for amount in pair]
    np.testing.assert_array_equal(cw.pad(torch.from_numpy(x).to(device), amounts, mode).cpu(), want)


@table(
    nan=(np.float32, np.nan),
    largest=(np.int64, 2**63 - 1),
    smallest=(np.int64, -(2**63)),
    unsigned=(np.uint64, 2**64 - 1),
)
def test_extreme_constants(row):
    dtype, value = row
    np.testing.assert_array_equal(chanwise.pad(np.zeros(1, dtype), 1, value=value), np.array([value, 0, value], dtype))


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_tensor_keeps_its_scale_and_takes_the_stored_value(device):
    x = torch.quantize_per_tensor(torch.tensor([[0.5, 1.0]], device=device), 0.5, 3, torch.quint8)
    for value, edge in ((9, 9), (None, 3)):
        y = cw.pad(x, (1, 0), value=value)
        assert (y.dtype, y.q_scale(), y.q_zero_point(), y.int_repr().tolist()) == (torch.quint8, 0.5, 3, [[edge, 4, 5]])
    x = torch.quantize_per_channel(torch.ones(2, 2), torch.tensor([0.5, 0.25]), torch.tensor([0, 0]), 0, torch.qint8)
    assert cw.pad(x, (0, 1), "reflect").dequantize().tolist() == [[1] * 3] * 2
    with pytest.raises(ValueError, match="axis 0"):
        cw.pad(x, (0, 0, 1, 0))


def test_sizes_that_come_from_a_tensor_stay_symbols_in_a_compiled_program(device):
    def function(module, x):
        x = module.pad(x, (0, x.shape[2] - 3))
        return module.fold(module.unfold(x, 2), x.shape[2:], 2)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: function(cw, x), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in (("default", (4, 3, 6, 7)), ("fail_on_recompile", (5, 3, 9, 8))):
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance(stance), on_chanwise(at_least=3):
            torch.testing.assert_close(compiled(x), function(F, x))


def test_complex_numbers_go_to_pytorch():
    x = torch.randn(1, 2, 3, 3, dtype=torch.complex64)
    with counting() as calls:
        assert torch.equal(cw.pad(x, (1, 1)), F.pad(x, (1, 1))) and torch.equal(cw.unfold(x, 2), F.unfold(x, 2))
    assert calls == {"torch": 2}


@needs_cuda
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(1, 1, 17000, 17000, dtype=torch.uint8, device="cuda")
    x[..., -9:, -9:].random_(0, 9)
    windows = cw.sliding_window(x, 3)
    assert torch.equal(windows[:, :, -7:, -7:], cw.sliding_window(x[..., -9:, -9:], 3))
    corner = cw.sliding_window_transpose(windows[:, :, -11:, -11:], 13)[..., -9:, -9:]
    assert torch.equal(cw.sliding_window_transpose(windows, 17000)[..., -9:, -9:], corner)


def test_arrays_give_what_pytorch_does():
    x = torch.randn(2, 3, 6, 7)
    for name, arguments, transpose, its_arguments in (
        ("unfold", ((2, 3), 2, 1, (1, 2)), "fold", ((6, 7), (2, 3), 2, 1, (1, 2))),
        ("sliding_window", (3, 1, 2), "sliding_window_transpose", ((6, 7), 1, 2)),
        ("pad", ([0, 0, (1, -1), 2], "circular"), "pad_grad", ([0, 0, (1, -1), 2], "circular")),
    ):
        own = ((2, 2, 1, -1), "circular") if name == "pad" else arguments
        function = lambda x, name=name, own=own: getattr(cw, name)(x, *own)  # noqa: E731
        dy = torch.randn_like(function(x))
        with counting() as calls:
            y = getattr(chanwise, name)(x.numpy(), *arguments)
            dx = getattr(chanwise, transpose)(dy.numpy(), *its_arguments, out=np.empty(x.shape, np.float32))
        assert calls == {VECTOR: 2}
        torch.testing.assert_close([torch.from_numpy(y), torch.from_numpy(dx)], value_and_gradients(function, [x], dy))


@table(
    large_window=(lambda x: cw.unfold(x, 7), "does not fit"),
    no_stride=(lambda x: cw.sliding_window(x, 2, stride=0), "stride must be at least 1"),
    negative_padding=(lambda x: chanwise.unfold(x, 2, padding=-1), "padding must be at least 0"),
    five_axes=(lambda x: cw.unfold(x[None], 2), "4 axes"),
    other_size=(lambda x: cw.sliding_window_transpose(cw.sliding_window(x, 2), 6), r"has \(5, 5\) windows"),
    other_length=(lambda x: cw.fold(x[0], 4, 2), "must be .batch, a multiple of 4, 9"),
    long_reflection=(lambda x: cw.pad(x, (5, 0), "reflect"), "at least 6 elements on axis 3"),
    odd_amounts=(lambda x: cw.pad(x, (1, 2, 3)), "pair"),
    deep_crop=(lambda x: cw.pad(x, (-3, -3)), "crops more"),
    mode=(lambda x: cw.pad(x, (1, 1), "wrap"), "mode must be"),
    value_of_a_mode=(lambda x: cw.pad(x, (1, 1), "reflect", 1.0), "constant mode"),
    large_value=(lambda x: chanwise.pad(x.byte(), 1, value=256), "does not fit in uint8"),
    inexact_value=(lambda x: chanwise.pad(x.long(), 1, value=2**53 + 1), "exact"),
    widths=(lambda x: chanwise.pad(x, [1, 2]), "each of the 4 axes"),
    integer_gradient=(lambda x: chanwise.pad_grad(x.int(), 0), "gradient"),
)
def test_bad_arguments(row):
    call, message = row
    with pytest.raises(ValueError, match=message):
        call(torch.ones(1, 2, 4, 5))


@pytest.mark.filterwarnings("ignore:.*quantized")
@table(
    four_bits=lambda: torch.quantize_per_tensor(torch.ones(1, 4, 4, 4), 0.5, 0, torch.quint4x2),
    two_bits=lambda: torch.quantize_per_tensor(torch.ones(1, 4, 4, 4), 0.5, 0, torch.quint2x4),
    float4=lambda: torch.ones(1, 4, 4, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
)
def test_values_that_share_a_byte_are_refused(row):
    for function in (
        cw.pad,
        cw.unfold,
        cw.sliding_window,
        cw.sliding_window_transpose,
        partial(cw.fold, kernel_size=1),
    ):
        with pytest.raises(ValueError, match="packs several values into a byte"):
            function(row(), (1, 1))


@table(reflect=((0, 0, 3, 0), "reflect", 0), circular=((10, 0, 0, 0), "circular", 1), crop=((0, 0, -2, -2), "edge", 0))
def test_an_error_of_pad_names_the_callers_axis(row):
    with pytest.raises(ValueError, match=f"axis {row[2]}"):
        cw.pad(torch.ones(3, 9), *row[:2])


@pytest.mark.parametrize("amounts", [(1, 2, 2, 0), (1, 2, 0, 0)])
def test_vmap_of_a_pad_of_every_axis(amounts):
    x, pad = torch.randn(3, 5, 4), partial(cw.pad, pad=amounts, mode="reflect")
    for function in (pad, torch.func.grad(lambda x: pad(x).square().sum())):
        torch.testing.assert_close(torch.vmap(function, 1)(x), torch.stack(list(map(function, x.unbind(1)))))
