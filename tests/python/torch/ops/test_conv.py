"""chanwise.torch.conv1d, conv2d and conv3d: values, gradients, layouts and errors."""

from functools import partial

import chanwise
import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from support import (
    STOCK,
    assert_rounded_once,
    broadcast,
    channels_last,
    counting,
    dense,
    every_third,
    middle_channels,
    one_element_in,
    table,
    value_and_gradients,
    with_element,
)

OURS = {1: cw.conv1d, 2: cw.conv2d, 3: cw.conv3d}


def check(device, dtype, shape, taps, multiplier=1, bias=True, x=dense, w=dense, dy=dense, **options):
    """`x`, `w` and `dy` place those tensors in memory."""
    random = partial(torch.randn, dtype=dtype, device=device)
    options["groups"] = shape[-len(taps) - 1]
    filters = options["groups"] * multiplier
    tensors = [x(random(shape)), w(random(filters, 1, *taps)), *([random(filters)] if bias else [])]
    stock = partial(STOCK[len(taps)], **options)
    gradient = dy(random(stock(*(tensor.cpu().double() for tensor in tensors)).shape))
    with counting() as calls:
        results = value_and_gradients(partial(OURS[len(taps)], **options), tensors, gradient)
    assert sum(calls.values()) in (2, 3) and "torch" not in calls  # one pass may give both gradients
    assert_rounded_once(results, stock, tensors, gradient)


def image(**changes):
    return {"shape": (3, 4, 11, 14), "taps": (5, 3), "padding": (2, 1)} | changes


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@table(
    plain=image(bias=False),
    unbatched=image(shape=(4, 11, 14)),
    no_images=image(shape=(0, 4, 11, 14)),
    many_images={"shape": (66000, 1, 3), "taps": (2,)},
    one_channel=image(shape=(1, 1, 11, 14), multiplier=6, w=channels_last),
    multiplier=image(multiplier=2, stride=(2, 1)),
    stride_and_dilation=image(stride=(3, 2), dilation=(2, 3)),
    wide_padding=image(padding=(6, 5)),
    valid=image(padding="valid"),
    same_with_even_filter=image(taps=(4, 2), padding="same", dilation=(1, 3)),
    filter_beyond_image={"shape": (2, 2, 7, 7), "taps": (27, 27), "padding": 13},
    tall_filter={"shape": (2, 2, 20, 9), "taps": (41, 3), "padding": (20, 1)},
    long_sum={"shape": (12, 1, 64, 64), "taps": (3, 3), "padding": 1},
    signal={"shape": (2, 3, 101), "taps": (7,), "padding": 6},
    volume={"shape": (2, 2, 5, 6, 7), "taps": (2, 3, 4), "padding": (0, 1, 2), "stride": (1, 2, 1), "x": channels_last},
    all_channels_last=image(x=channels_last, w=channels_last, dy=channels_last),
    mixed_layouts=image(dy=channels_last),
    gaps=image(x=every_third, w=every_third, dy=every_third),
    odd_addresses=image(shape=(2, 8, 8, 16), x=one_element_in, w=one_element_in, dy=one_element_in),
    split_projection={"shape": (2, 6, 37), "taps": (4,), "padding": 3, "x": middle_channels},
    zero_strides=image(x=broadcast, w=broadcast, dy=broadcast),
    nan_in_signal={"shape": (17, 2, 24), "taps": (4,), "x": with_element(torch.nan, 3, 1, slice(20, None))},
    nan_in_image={"shape": (2, 2, 30, 30), "taps": (13, 13), "padding": 6, "x": with_element(torch.nan, 1, 0, 27, 1)},
    infinite_gradient=image(dy=with_element(-torch.inf, 2, 1, 5, 7)),
)
def test_output_and_gradients(row, device, dtype):
    check(device, dtype, **row)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("place_x", "place_others"), [(dense, channels_last), (channels_last, dense)])
def test_output_and_input_gradient_take_the_layout_of_the_input(device, rank, place_x, place_others):
    x = place_x(torch.randn(2, 3, *[4] * rank, device=device))
    w = place_others(torch.randn(3, 1, *[3] * rank, device=device))
    dy = place_others(torch.randn(x.shape, device=device))
    y, dx, dw = value_and_gradients(partial(OURS[rank], padding=1, groups=3), [x, w], dy)
    assert y.stride() == dx.stride() == x.stride()
    assert dw.stride() == w.stride()


@table(x=(0, 2), w=(1, 2), bias=(2, 1))
def test_only_a_needed_gradient_is_computed(row, device):
    index, passes = row
    tensors = [torch.randn(shape, dtype=torch.float64, device=device) for shape in ((2, 3, 8), (3, 1, 3), (3,))]
    leaf = tensors[index].requires_grad_()
    with counting() as calls:
        got = torch.autograd.grad(cw.conv1d(*tensors, groups=3).sum(), leaf)
    assert sum(calls.values()) == passes
    torch.testing.assert_close(got, torch.autograd.grad(F.conv1d(*tensors, groups=3).sum(), leaf))


@pytest.mark.parametrize(("given", "result"), [(torch.float32, torch.float16), (torch.float64, torch.float64)])
def test_autocast(device, given, result):
    x, w, bias = (torch.randn(shape, dtype=given, device=device) for shape in ((2, 3, 8), (3, 1, 3), (3,)))
    with torch.autocast(device, torch.float16):
        y = cw.conv1d(x, w.requires_grad_(), bias, groups=3)
    assert y.dtype == result
    assert torch.equal(y, cw.conv1d(x.to(result), w.to(result), bias.to(result), groups=3))
    assert torch.autograd.grad(y.sum(), w)[0].dtype == given


@table(dense=(4, 1, torch.float32), grouped=(2, 2, torch.float32), complex=(1, 4, torch.complex64))
def test_other_convolutions_go_to_pytorch(row, device):
    group_size, groups, dtype = row
    x, w = (torch.randn(shape, dtype=dtype, device=device) for shape in ((2, 4, 6, 6), (4, group_size, 3, 3)))
    with counting() as calls:
        y = cw.conv2d(x, w, groups=groups)
    assert calls == {"torch": 1}
    assert torch.equal(y, F.conv2d(x, w, groups=groups))


@pytest.mark.parametrize("place", [dense, channels_last])
def test_a_bank_of_filters_goes_to_pytorch_and_keeps_its_layout(place):
    x, w = place(torch.randn(2, 2, 4000)), torch.randn(64, 1, 9)
    with counting() as calls:
        y = cw.conv1d(x, w, groups=2)
    assert calls == {"torch": 1}
    assert torch.equal(y, F.conv1d(x, w, groups=2))
    assert y.stride() == place(y.contiguous()).stride()
    chanwise.set_batch_invariant(True)
    try:
        with counting() as calls:
            cw.conv1d(x, w, groups=2)
    finally:
        chanwise.set_batch_invariant(False)
    assert len(calls) == 1 and "torch" not in calls


def test_a_call_that_may_go_to_pytorch_takes_and_refuses_the_same_arguments():
    x, w = torch.randn(2, 2, 4000), torch.randn(64, 1, 9)
    assert torch.equal(cw.conv1d(x, w, stride=range(2, 3), groups=2), F.conv1d(x, w, stride=2, groups=2))
    with pytest.raises(ValueError, match="different devices"):
        cw.conv1d(x, w.to("meta"), groups=2)
    with pytest.raises(ValueError, match="different devices"):
        cw.conv1d(x, w, torch.empty(64, device="meta"), groups=2)


@table(
    large_filter=("filter", {"weight": torch.zeros(3, 1, 7, 2)}),
    weight_shape=("weight", {"weight": torch.zeros(3, 2, 2, 2)}),
    weight_dtype=("weight", {"weight": torch.zeros(3, 1, 2, 2, dtype=torch.float64)}),
    bias_shape=("bias", {"bias": torch.zeros(2)}),
    stride=("stride", {"stride": (1, 0)}),
    stride_count=("stride", {"stride": (1, 1, 1)}),
    stride_type=("stride", {"stride": 1.5}),
    dilation=("dilation", {"dilation": -1}),
    padding=("padding", {"padding": (0, -1)}),
    padding_field=("padding", {"padding": "full"}),
    same_with_stride=("stride", {"padding": "same", "stride": 2}),
    groups=("groups", {"groups": 2}),
)
def test_errors_name_the_argument(row):
    word, changes = row
    arguments = {"input": torch.zeros(1, 3, 5, 5), "weight": torch.zeros(3, 1, 2, 2), "groups": 3}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=word):
        cw.conv2d(**arguments | changes)
