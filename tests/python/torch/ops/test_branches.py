"""The operator that `accelerate` gives RepLKNet's branches, against PyTorch's layers."""

import copy

import pytest
import torch
from chanwise.torch._ops.batch_norm import arguments_of
from chanwise.torch._ops.branches import depthwise_branches
from chanwise.torch._ops.options import window_of
from rewritten import shaken
from support import channels_last, counting, table
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

C = 8


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.first_norm, self.second_norm = (nn.BatchNorm2d(C) for _ in range(3))
        self.first = nn.Conv2d(C, C, 3, padding=(2, 1), dilation=2, groups=C)
        self.second = nn.Conv2d(C, C, (5, 7), padding=2, groups=C, bias=False)

    def forward(self, x):
        u = nn.functional.silu(self.before(x))
        return (self.first_norm(self.first(u)) + self.second_norm(self.second(u))).sigmoid()

    def fused(self, x, planar=True):
        convs = self.first, self.second
        return depthwise_branches(
            x,
            *(one for conv in convs for one in (conv.weight, conv.bias)),
            windows=[window_of(2, 1, conv.padding, conv.dilation, 0) for conv in convs],
            norms=[arguments_of(self.first_norm), arguments_of(self.second_norm)],
            before=arguments_of(self.before),
            activation_before="silu",
            activation="sigmoid",
            planar=planar,
        )


def twins(device):
    stock = shaken(Branches()).to(device, torch.float64)
    return stock, copy.deepcopy(stock), channels_last(torch.randn(3, C, 6, 10, device=device, dtype=torch.float64))


def step(model, call, x, create_graph=False):
    y = call(x)
    wanted = [one for one in (x, *model.parameters()) if one.requires_grad]
    gradients = torch.autograd.grad(y.square().sum(), wanted, create_graph=create_graph)
    if create_graph:
        gradients = torch.autograd.grad(sum(one.square().sum() for one in gradients), wanted)
    return y, gradients, list(model.buffers())


@pytest.mark.parametrize("planar", [False, True])
@table(everything=(), filters=("x", "before", "second_norm"), norms=("first.weight", "second.", "x"))
def test_only_what_is_trained_gets_a_gradient(row, planar, device):
    stock, ours, x = twins(device)
    for name, one in (("x", x), *stock.named_parameters(), *ours.named_parameters()):
        one.requires_grad_(not name.startswith(row))
    with counting() as calls:
        found = step(ours, lambda x: ours.fused(x, planar), x)
    torch.testing.assert_close(found, step(stock, stock, x))
    assert calls and found[0].is_contiguous(memory_format=torch.channels_last)


def test_second_derivatives(device):
    stock, ours, x = twins(device)
    x.requires_grad_()
    torch.testing.assert_close(step(ours, ours.fused, x, True), step(stock, stock, x, True))


def test_tracers_see_its_strides_and_its_work(device):
    stock, ours, x = twins(device)
    x.requires_grad_()
    with FlopCounterMode(display=False) as counter:
        step(stock, stock.fused, x)
    assert counter.get_total_flops() == 3 * 2 * 3 * C * 6 * 8 * (9 + 35)
    step(ours, ours.fused, x)
    with torch._subclasses.CrossRefFakeMode(
        lambda operator: operator.namespace != "chanwise", only_check_ops_with_meta=False
    ):
        torch.testing.assert_close(step(ours, ours.fused, x), step(stock, stock, x))
