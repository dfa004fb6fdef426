"""Region-restricted depthwise convolution, in PyTorch and on arrays."""

from functools import partial

import chanwise
import chanwise.torch as cw
import pytest
import torch
from definitions import region_conv
from support import VECTOR, assert_rounded_once, channels_last, counting, dense, table, value_and_gradients


def test_a_known_answer(device):
    tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    regions = (
        tensor([[[1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 1, 1], [0, 1, 1, 1]]]),
        tensor([[[0, 1, 1], [1, 0, 0], [1, 0, 1]]]),
    )
    x = torch.arange(16.0, device=device).view(1, 1, 4, 4)
    assert cw.depthwise_conv(x, x.new_ones(1, 1, 2, 2), regions=regions).flatten().tolist() == [
        4,
        14,
        18,
        5,
        9,
        0,
        13,
        9,
        50,
    ]


@pytest.mark.parametrize("place", [dense, channels_last])
@table(
    small=(torch.float16, torch.uint8, 3, 1),
    large=(torch.float32, torch.int32, 13, 1),
    dilated=(torch.bfloat16, torch.int32, 5, 2),
    wide=(torch.float64, torch.uint8, 7, 1),
)
def test_all_passes(row, place, device):
    dtype, labels, taps, dilation = row
    random = partial(torch.randn, dtype=dtype, device=device)
    x, w, bias, dy = place(random(4, 24, 20, 24)), random(24, 1, taps, taps), random(24), place(random(4, 24, 20, 24))
    # As int32 they are too close for a float32 to tell apart.
    regions = [(torch.randint(3, (4, 20, 24)) + 2**30 * (labels == torch.int32)).to(labels) for _ in range(2)]
    options = {"padding": taps // 2 * dilation, "dilation": dilation}
    with counting() as calls:
        ours = partial(cw.depthwise_conv, regions=[one.to(device) for one in regions], **options)
        results = value_and_gradients(ours, [x, w, bias], dy)
    assert sum(calls.values()) == 3 and calls.keys() <= {VECTOR, "direct", "general"}
    assert_rounded_once(
        results, lambda x, w, bias: region_conv(x, w, *regions, **options) + bias[:, None, None], [x, w, bias], dy
    )


def test_a_nan_stays_in_its_region(device):
    labels = (torch.arange(8, device=device) // 4).int().expand(1, 8, 8)
    x = torch.ones(1, 1, 8, 8, device=device)
    x[..., 3] = torch.nan
    y = cw.depthwise_conv(x, x.new_ones(1, 1, 5, 5), padding=2, regions=(labels, labels))
    assert y[..., 1:4].isnan().all() and y[..., 4:].isfinite().all()


def test_arrays_give_what_pytorch_does():
    x, w, dy = torch.randn(2, 3, 6, 7), torch.randn(3, 1, 3, 2), torch.randn(2, 3, 4, 6)
    regions = torch.randint(2, (2, 6, 7)).byte(), torch.randint(2, (2, 4, 6)).byte()
    results = [
        chanwise.depthwise_conv(x, w, regions=regions),
        chanwise.depthwise_conv_grad_input(dy, w, x.shape, regions=regions),
        chanwise.depthwise_conv_grad_weight(x, dy, w.shape, regions=regions),
    ]
    torch.testing.assert_close(results, value_and_gradients(lambda x, w: region_conv(x, w, *regions), [x, w], dy))


@pytest.mark.parametrize("module", [cw, chanwise])
@table(
    stride=(lambda ids: {"regions": (ids, ids[:, ::2, ::2]), "stride": 2}, ValueError, "regions need stride 1"),
    shape=(lambda ids: {"regions": (ids, ids[:, 1:])}, ValueError, r"output_labels \(1x3x4\) must be 1x4x4"),
    long_labels=(lambda ids: {"regions": (ids.long(), ids.long())}, ValueError, "int32 or uint8"),
    two_types=(lambda ids: {"regions": (ids, ids.byte())}, ValueError, "output_labels has dtype uint8"),
    padding_mode=(lambda ids: {"regions": (ids, ids), "padding_mode": "reflect"}, ValueError, "padding_mode zeros"),
    one_map=(lambda ids: {"regions": ids}, TypeError, "pair"),
)
def test_bad_arguments(row, module):
    options, error, message = row
    with pytest.raises(error, match=message):
        module.depthwise_conv(
            torch.ones(1, 2, 4, 4), torch.ones(2, 1, 3, 3), padding=1, **options(torch.zeros(1, 4, 4).int())
        )
