"""What a program may do to a block's tensors, and must still see after the rules have run."""

import pytest
import torch
import torch.nn.functional as F
from fusable import convnext, halves, inverted, replknet, run
from rewritten import C, Program, Rewritten, assert_same, shaken
from support import channels_last, table
from torch import nn


def inner_result(m, x, r):
    y = m.a(m.dw(x))
    return y, y.relu()


def overwrites_input(m, x, r):
    r += m.a(x)
    return r.relu_()


def overwrites_view(m, x, r):
    y = r * 2
    part = y[:]
    part += m.a(x)
    return y


def overwritten_after_use(m, x, r):
    y = m.a(x)
    z = y * 2
    return z, y.relu_()


def residual_changes_between(m, x, r):
    z = r * 2
    y = m.a(x) + z
    z.add_(1)
    return y.relu(), z


def residual_changes_later(m, x, r):
    z = r * 2
    y = F.silu(m.a(x) + z)
    return y, z.add_(1)


def result_changes_later(m, x, r):
    y = F.relu6(m.a(m.dw(x)))
    y[:, :2] = 0
    return y, F.relu6(m.dw(r)).mul_(2)


def result_changes_before_mean(m, x, r):
    y = F.silu(m.a(x))
    y[0] = 1
    return y.mean((2, 3))


def input_changes_between(m, x, r):
    with torch.no_grad():
        y = m.a(x)
        x.mul_(2)
        return y.relu()


def statistics_read_between(m, x, r):
    y = m.a(x)
    mean = m.a.running_mean * 1
    return y.relu(), mean


def shared_norm_between(m, x, r):
    y = m.a(x)
    z = m.a(r * 3 + 1)
    return F.silu(z), y.relu()


def counter_read(m, x, r):
    count = m.a.num_batches_tracked + 0
    return m.b(m.a(x)), count, m.a.num_batches_tracked + 0


def gradients_end(m, x, r):
    y = m.a(x)
    with torch.no_grad():
        return y.relu()


def reshaped_in_place(m, x, r):
    y = m.a(x)
    return y.transpose_(2, 3).relu()


def half_overwritten(m, x, r):
    with torch.no_grad():
        a, b = x.chunk(2, 1)
        return F.silu(a, inplace=True) * b


def gate_changes_later(m, x, r):
    a = m.pw(x)
    y = a.sigmoid() * r
    return y, a.mul_(2)


@table(
    inner_result=(inner_result, ["depthwise + batch norm"]),
    overwrites_input=(overwrites_input, ["batch norm"]),
    overwrites_view=(overwrites_view, ["batch norm"]),
    overwritten_after_use=(overwritten_after_use, ["batch norm"]),
    residual_changes_between=(residual_changes_between, ["batch norm + residual"]),
    residual_changes_later=(residual_changes_later, ["batch norm + residual"]),
    result_changes_later=(result_changes_later, ["depthwise + batch norm + relu6", "depthwise"]),
    result_changes_before_mean=(result_changes_before_mean, ["batch norm + silu"]),
    input_changes_between=(input_changes_between, ["batch norm"]),
    statistics_read_between=(statistics_read_between, ["batch norm"]),
    shared_norm_between=(shared_norm_between, ["batch norm", "batch norm + silu"]),
    shared_norm_in_sum=(lambda m, x, r: m.a(x) + m.a(r + 1), ["batch norm", "batch norm + residual"]),
    shared_norm_around=(lambda m, x, r: m.a(m.dw(m.a(x))), ["batch norm + depthwise", "batch norm"]),
    doubled=(lambda m, x, r: (y := m.a(x)) + y, ["batch norm"]),
    counter_read=(counter_read, ["batch norm", "batch norm"]),
    gradients_end=(gradients_end, ["batch norm"]),
    reshaped_in_place=(reshaped_in_place, []),
    half_overwritten=(half_overwritten, []),
    gate_changes_later=(gate_changes_later, []),
    other_layout_first=(lambda m, x, r: r.mT.contiguous().mT + m.a(x), ["batch norm"]),
)
def test_hazards(row):
    assert run(row[0]).fused == row[1]


@table(
    norm=(lambda m, x, r: m.b(m.dw(m.a(x).relu())), ["batch norm + relu", "depthwise + batch norm"]),
    convolution=(lambda m, x, r: m.b(m.large(x)), ["depthwise", "batch norm"]),
    addend=(lambda m, x, r: m.b(r) + m.a(x), ["batch norm", "batch norm"]),
    branches=(replknet, ["batch norm + relu", "depthwise branches + gelu"]),
)
def test_the_input_of_frozen_layers_may_be_overwritten(row):
    def code(m, x, r):
        return row[0](m, z := x.detach() * 2, r), z.add_(1)

    program = shaken(Program(code)).double()
    program.a.requires_grad_(False), program.large.requires_grad_(False)
    assert sorted(assert_same(program, *torch.randn(2, 3, C, 9, 9).double()).fused) == sorted(row[1])


def test_the_caller_may_overwrite_a_residual_before_the_backward_pass():
    rewritten = run(lambda m, x, r: F.silu(m.a(x) + r), afterwards=lambda results, inputs: inputs[1].mul_(2))
    assert rewritten.fused == ["batch norm + residual"]


@table(inverted=inverted, halves=halves, convnext=convnext, activated=lambda m, x, r: F.relu6(m.dw(x)))
def test_the_caller_may_overwrite_a_result_before_the_backward_pass(row):
    assert run(row, afterwards=lambda results, inputs: results[0].mul_(2)).fused


@pytest.mark.parametrize("keepdim", [False, True])
def test_a_result_is_no_view_if_pytorchs_is_none(keepdim):
    def code(m, x, r):
        return F.adaptive_avg_pool2d(m.a(x).relu(), 1) if keepdim else m.a(x).relu().mean((2, 3))

    def check(results, inputs):
        assert not results[0]._is_view()

    assert run(code, layout=channels_last, afterwards=check).fused == ["batch norm + relu + mean"]
    with torch.no_grad():
        y = Rewritten(Program(code)).call(*torch.randn(2, 3, C, 9, 9))
    y += torch.ones((), requires_grad=True)


def test_clamp_keeps_its_gradient_at_the_bound():
    program, x = Program(lambda m, x, r: m.a(x).clamp(min=0)).double(), torch.randn(3, C, 9, 9).double()
    nn.init.zeros_(program.a.weight)
    assert assert_same(program, x, x).fused == ["batch norm"]
