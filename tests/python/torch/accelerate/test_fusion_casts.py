"""The fusion rules under autocast, and the weights that they cast together."""

import torch
import torch.nn.functional as F
from chanwise.torch._accelerate import rules
from fusable import INVERTED, autocast, convnext, excited, lfm2, run
from rewritten import C, Program, Rewritten
from support import channels_last, table
from torch import nn


def autocast_ends(m, x, r):
    y = m.ln(x.permute(0, 2, 3, 1))
    with torch.autocast(x.device.type, enabled=False):
        return m.linear(y), m.a(m.dw(r))


def autocast_begins(m, x, r):
    with torch.autocast(x.device.type, enabled=False):
        y = m.ln(m.a(x).permute(0, 2, 3, 1))
        with torch.autocast(x.device.type, torch.bfloat16):
            return m.linear(y), m.b(m.dw(r))


@table(
    inverted=(lambda m, x, r: F.silu(m.b(m.dw(F.silu(m.a(m.pw(x)))))), [INVERTED.replace("relu6", "silu")]),
    wider_residual=(lambda m, x, r: m.a(m.pw(x)) + r, ["batch norm"]),
    cast=(lambda m, x, r: m.pw(m.ln(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)), ["layer norm + cast"]),
    seen=(lambda m, x, r: (y := m.ln(x.permute(0, 2, 3, 1)), m.linear(y)), ["layer norm"]),
    ends=(autocast_ends, ["layer norm", "depthwise + batch norm"]),
    begins=(autocast_begins, ["batch norm", "layer norm + cast", "depthwise + batch norm"]),
    branches=(lambda m, x, r: m.b(m.dw(u := m.a(m.pw(x)))) + m.c(m.large(u)), ["batch norm + depthwise branches"]),
    excited=(excited, ["depthwise + batch norm + silu + mean", "gate"]),
)
def test_autocast(row, device):
    assert run(row[0], **autocast(device)).fused == row[1]


def test_under_autocast_an_optimizer_may_step_before_the_backward_pass(device):
    for code, rank in ((lfm2, 1), (excited, 2)):
        program, x = Program(code, rank).to(device), torch.randn(3, C, *[50] * rank, device=device)
        with torch.autocast(device, torch.bfloat16):
            y = Rewritten(program).call(x, x)
        with torch.no_grad():
            program.dw.weight.zero_(), program.causal.weight.zero_()
        y.sum().backward()
        assert (program.causal if rank == 1 else program.dw).weight.grad.any()


def _casts_in(rewritten):
    return [len(node.args) - 1 for node in rewritten.graphs[0].graph.nodes if node.target is rules.casts.cast_all]


def shared_weight(m, x, r):
    return m.thrice(m.pw(m.pw(m.dw(m.large(x)))))


def unused_layer(m, x, r):
    m.linear(x.movedim(1, -1)), m.pw(x).detach()
    return m.thrice(m.a(m.dw(x)))


def wider_between(m, x, r):
    x = m.pw(m.dw(x))
    with torch.autocast(x.device.type, enabled=False):
        return m.thrice(m.large(x.float()))


@table(
    chain=(convnext, [4]),
    with_a_mean=(excited, [4]),
    shared_weight=(shared_weight, [5]),
    unused_layer=(unused_layer, [4]),
    only_its_dtype=(lambda m, x, r: m.thrice(m.a(m.dw(x))).float().type_as(m.pw(r)), [4]),
    wider_between=(wider_between, [4]),
    two_results=(lambda m, x, r: (m.pw(m.dw(x)), m.thrice(r)), []),
)
def test_one_call_casts_many_weights(row, device):
    assert _casts_in(run(row[0], **autocast(device))) == row[1]


def test_a_recurrent_cell_keeps_no_copy_of_its_weights_for_each_step(device):
    cell = nn.Sequential(nn.BatchNorm2d(C), nn.Conv2d(C, C, 1), nn.Conv2d(C, C, 1)).to(device)
    rewritten, copies = Rewritten(cell), set()

    def note(saved):
        copies.update([saved.data_ptr()] * (saved.shape == (C, C, 1, 1)))
        return saved

    for _ in range(2):
        x = torch.randn(3, C, 9, 9, device=device, dtype=torch.bfloat16)
        copies.clear()
        with torch.autocast(device, torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(note, lambda one: one):
            for _ in range(5):
                x = rewritten.call(x)
        x.sum().backward()
        assert len(copies) == 2 * 2  # ours, which the next step makes again, and autocast's


def test_weights_that_are_cast_together_have_the_gradients_of_single_casts(device):
    weights = [channels_last(torch.randn(4, 3, 2, size, device=device)).requires_grad_() for size in (1, 2, 3)]

    def derivatives(cast):
        y = sum((one**3).sum() for one in cast()[:2])
        first = torch.autograd.grad(y, weights, create_graph=True, allow_unused=True)
        mapped = torch.autograd.grad(y, weights[0], y.new_ones(2), retain_graph=True, is_grads_batched=True)
        every = torch.autograd.grad(sum(one.square().sum() for one in cast()), weights)
        return cast(), first, mapped, every, torch.autograd.grad(first[0].sum(), weights[0])

    together = derivatives(lambda: rules.casts.cast_all(torch.bfloat16, *weights))
    single = derivatives(lambda: [one.bfloat16() for one in weights])
    torch.testing.assert_close(together, single, rtol=0, atol=0, check_stride=True)
