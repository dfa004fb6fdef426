"""FlopCounterMode counts our operators as it does the same products in PyTorch's."""

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.compat.causal_conv1d import causal_conv1d_update
from support import table
from torch.utils.flop_counter import FlopCounterMode, flop_registry


def flops_of(function, *arguments):
    with FlopCounterMode(display=False) as counter:
        result = function(*arguments)
    return counter.get_total_flops(), result


IMAGE, SIGNAL = (2, 4, 8, 6), (2, 4, 9)


# The shapes of the two operands, our function, and one of PyTorch's with as many products.
@table(
    depthwise=(
        [IMAGE, (8, 1, 3, 2)],
        lambda x, w: cw.depthwise_conv(x, w, stride=2, padding=1, activation="relu"),
        lambda x, w: F.conv2d(x, w, None, 2, 1, groups=4),
    ),
    transposed=(
        [IMAGE, (4, 2, 3, 2)],
        lambda x, w: cw.conv_transpose2d(x, w, stride=2, groups=4),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, groups=4),
    ),
    causal=([SIGNAL, (4, 3)], cw.causal_conv, lambda x, w: F.conv1d(x, w[:, None], padding=1, groups=4)),
    correlation=(
        [IMAGE, IMAGE],
        lambda a, b: cw.correlation_sample(a, b, kernel_size=(3, 1), patch_size=5),
        lambda a, b: F.conv2d(a, torch.ones(25, 4, 3, 1)),
    ),
    local_share=(
        [IMAGE, (2, 2, 2, 2, 3, 3, 5)],
        cw.local_share,
        lambda x, w: F.conv2d(x, torch.ones(10, 2, 3, 3), groups=2),
    ),
)
def test_each_gradient_costs_a_forward_pass(row):
    shapes, ours, stock = row
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    flops, y = flops_of(ours, *operands)
    assert flops == flops_of(stock, *operands)[0] > 0
    assert flops_of(y.sum().backward)[0] == 2 * flops
    assert flops_of(ours, *(operand.to("meta") for operand in operands))[0] == flops


def test_the_fused_block_counts_as_its_three_layers():
    block, x = cw.nn.NormReluConv2d(4, 6, 3), torch.randn(IMAGE, requires_grad=True)
    stock = torch.nn.Sequential(*block.children())
    assert flops_of(lambda: block(x).sum().backward())[0] == flops_of(lambda: stock(x).sum().backward())[0] > 0


def test_operators_without_a_gradient():
    x, w = torch.ones(IMAGE, dtype=torch.int8), torch.ones(4, 1, 3, 3, dtype=torch.int8)
    assert flops_of(cw.quantized_depthwise, x, w, 1, 1, 1)[0] == 2 * (2 * 4 * 6 * 4) * 9
    assert flops_of(causal_conv1d_update, torch.ones(2, 4), torch.ones(2, 4, 5), torch.ones(4, 3))[0] == 2 * 8 * 3


@pytest.mark.parametrize("multiplies", [False, True])
def test_differences_are_no_products(multiplies):
    x = torch.ones(IMAGE)
    assert flops_of(cw.correlation, x, x, 1, 1, 1, 1, 1, multiplies)[0] == multiplies * 2 * x.numel() * 9


def test_every_operator_that_multiplies_has_a_formula():
    names = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("chanwise::")}
    uncounted = {name for name in names if getattr(torch.ops.chanwise, name) not in flop_registry}
    kinds = "_pack", "_unpack", "_pad", "_sliding_window", "_batch_norm", "_layer_norm", "_gate", "_glu"
    kinds += "_correlation_pyramid", "_volume_lookup", "_run"  # the last stands only in AOTInductor's packages
    assert all(name.startswith(kinds) for name in uncounted), uncounted
