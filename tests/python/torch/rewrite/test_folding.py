"""cw.fold_batch_norm and cw.merge_branches, in float64."""

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from small_layers import C, assert_same, bn, dw, dw_bn, hooked, image, pointwise, trained
from support import table
from torch import nn


@table(full=(True, True), bare=(False, False))
def test_fold_batch_norm(row, device):
    conv, norm = model = trained(nn.Sequential(nn.Conv2d(C, 6, 3, bias=row[0]), bn(6, affine=row[1], eps=0.1)), device)
    x = image(device)
    folded, plain = F.conv2d(x, *cw.fold_batch_norm(conv.weight, conv.bias, norm)), model(x)
    torch.testing.assert_close(folded, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), model.parameters()) for y in (folded, plain)))


@table(
    norm=((torch.ones(C, 1, 3), None, nn.LayerNorm(C)), TypeError, "must be a batch norm"),
    statistics=((torch.ones(C, 1, 3), None, bn(track_running_stats=False)), ValueError, "no running statistics"),
    weight=((torch.ones(1, 1, 3), None, bn()), ValueError, "4 channels, but weight has shape"),
    integers=((torch.ones(C, 1, 3).int(), None, bn()), TypeError, "floating-point"),
    bias=((torch.ones(C, 1, 3), torch.ones(1), bn()), ValueError, "4 channels, but bias has shape"),
)
def test_fold_batch_norm_refuses(row):
    with pytest.raises(row[1], match=row[2]):
        cw.fold_batch_norm(*row[0])


@table(
    mixed=(lambda: [nn.Identity(), dw_bn(5), dw_bn(3, dilation=3), bn()], (7, 7), (1, 1)),
    crossed=(lambda: [dw((7, 1)), dw((1, 7))], (7, 7), (1, 1)),
    dilated=(lambda: [dw(3, dilation=2), dw(3, dilation=4), bn()], (5, 5), (2, 2)),
    off_centre=(lambda: [dw(3), cw.nn.DepthwiseConv2d(C, 3, padding=((2, 0), (0, 2)))], (4, 4), (1, 1)),
    reflect=(lambda: [dw(1), dw(3, padding_mode="reflect"), dw(5, padding_mode="reflect")], (5, 5), (1, 1)),
    alone=(lambda: [dw_bn()], (3, 3), (1, 1)),
)
def test_merge_branches(row, device):
    branches = trained(nn.ModuleList(row[0]()), device)
    layer = cw.merge_branches(*branches)
    assert (type(layer), layer.kernel_size, layer.dilation) == (cw.nn.DepthwiseConv2d, *row[1:])
    assert_same(layer, lambda x: sum(branch(x) for branch in branches), image(device))


@table(
    none=(lambda: [bn()], ValueError, "at least one branch must have a convolution"),
    activation=(lambda: [nn.Sequential(dw(), nn.ReLU())], TypeError, "has a ReLU at position 1"),
    dense=(lambda: [dw(), pointwise()], ValueError, "branch 1 is not depthwise"),
    stride=(lambda: [dw(3, 2, 1), bn()], ValueError, "strides or output sizes differ"),
    channels=(lambda: [dw(), nn.Conv2d(C, 2 * C, 1, groups=C)], ValueError, "channels differ"),
    modes=(lambda: [dw(), dw(padding_mode="reflect")], ValueError, "padding modes differ"),
    same=(lambda: [dw(3, 2, 1), cw.nn.DepthwiseConv2d(C, 3, 2, "same")], ValueError, "depends on the size"),
    hooks=(lambda: [hooked(dw())], ValueError, "Conv2d of branch 0 has hooks"),
)
def test_merge_branches_refuses(row):
    with pytest.raises(row[1], match=row[2]):
        cw.merge_branches(*row[0]())
