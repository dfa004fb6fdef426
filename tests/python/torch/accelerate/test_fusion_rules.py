"""Which blocks the rules fuse, and that a program sees no difference."""

import copy

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise import _core
from chanwise.torch._accelerate import rules
from chanwise.torch._accelerate.rules.block import is_copied_by_norms
from chanwise.torch._accelerate.rules.convolutions import Conv
from chanwise.torch._ops.options import window_of
from fusable import INVERTED, autocast, convnext, excited, halves, inverted, lfm2, replknet, run
from rewritten import C, Program, Rewritten, assert_alike, assert_same, observe, shaken
from support import channels_last, counting, table
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils.checkpoint import checkpoint


def resnet(m, x, r):
    y = m.a(m.pw(x))
    y += m.b(m.pw(r))
    y.relu_()
    return y


def mobileone(m, x, r):
    y = m.a(m.dw(x)) + 0 + m.b(x)
    y += m.c(m.large(x))
    y += m.d(m.pw(x))
    return F.gelu(y)


def shared_branches(m, x, r):
    u = m.a(x).relu()
    return m.b(m.large(u)) + m.bare(m.dw(u)), u


def pooled(m, x, r):
    y = m.a(x).relu()
    means = F.adaptive_avg_pool2d(y, 1)
    return y * F.hardsigmoid(m.pw(means)).expand_as(y), m.pw(means)


def channels_first_norm(m, x, r):
    x = m.pw(x)
    u = x.mean(1, keepdim=True)
    s = (x - u).pow(2).mean(1, keepdim=True)
    return m.gain[:, None, None] * ((x - u) / torch.sqrt(s + 1e-6)) + m.shift[:, None, None]


def var_mean_norm(m, x, r):
    s, u = torch.var_mean(x := m.pw(x), dim=1, unbiased=False, keepdim=True)
    return (x - u) * torch.rsqrt(s + 1e-6)


def token_norm(m, x, r):
    x = m.pw(x).flatten(2).mT
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(
        x.var(-1, keepdim=True, unbiased=False) + 1e-5
    ) * m.gain + m.shift


def sliced_halves(m, x, r):
    y = m.twice(x)
    return y[:, :C] * F.silu(y[:, C:])


def plain_halves(m, x, r):
    a, b = torch.split(m.twice(x), C, dim=1)
    return b * a


def halves_and_whole(m, x, r):
    a, b = (y := m.dw(x)).chunk(2, 1)
    return F.gelu(a) * b, y


def dropped_path(m, x, r):
    y = m.a(x)
    mask = y.new_empty(len(y), 1, 1, 1).bernoulli_(0.7)
    mask.div_(0.7)
    return y * mask + r


def permuted_residual(m, x, r):
    y = m.gain * m.linear(x.permute(0, 2, 3, 1))
    return y.permute(0, 3, 1, 2) + r


def swish(m, x, r):
    y = m.a(x)
    return y * y.sigmoid()


@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["first", "last"])
@table(
    inverted=(inverted, [INVERTED]),
    same_padding=(lambda m, x, r: m.b(m.strided(F.pad(m.a(x), (0, 1, 1, 1)))), ["batch norm + depthwise + batch norm"]),
    residual=(lambda m, x, r: F.relu(r + m.a(r)), ["batch norm + residual + relu"]),
    resnet=(resnet, ["batch norm + branch + relu"]),
    mobileone=(mobileone, ["depthwise", "batch norm + branch", "depthwise", "batch norm + residual + branch + gelu"]),
    replknet=(replknet, ["batch norm + relu + depthwise branches + gelu"]),
    shared_branches=(shared_branches, ["batch norm + relu", "depthwise branches"]),
    excited=(excited, ["depthwise + batch norm + silu + mean", "gate"]),
    pooled=(pooled, ["batch norm + relu + mean", "gate"]),
    convnext=(convnext, ["depthwise", "layer norm", "gate + residual"]),
    channels_first_norm=(channels_first_norm, ["layer norm"]),
    halves=(halves, ["depthwise + gated halves"]),
)
def test_blocks_of_images(row, layout, device):
    fused = run(row[0], device, layout=layout).fused
    # On a GPU, PyTorch's float64 convolutions give channels-first results, which the branches' operator would not.
    turns = device == "cuda" and layout is channels_last and "branches" in row[1][-1]
    assert fused.count("depthwise") == 2 if turns else fused == row[1]


def test_channels_last_branches_under_autocast(device):
    def code(m, x, r):
        u = F.silu(m.a(m.pw(x)))
        return F.gelu(m.b(m.dw(u)) + m.c(m.large(u)))

    assert run(code, layout=channels_last, **autocast(device)).fused == [
        "batch norm + silu + depthwise branches + gelu"
    ]


@table(
    evaluation=(lambda m, x, r: m.frozen(m.dw(x)).relu(), ["depthwise + batch norm + relu"]),
    no_parameters=(lambda m, x, r: F.hardtanh(m.bare(x)), ["batch norm + hardtanh"]),
    through_nothing=(lambda m, x, r: F.dropout(m.a(x).to(x.dtype), 0.0).relu(), ["batch norm + relu"]),
    swish=(swish, ["batch norm + silu"]),
    flat_mean=(lambda m, x, r: m.a(x).mean((-1, -2)), ["batch norm + mean"]),
    other_mean=(lambda m, x, r: m.a(x).mean((1, 2)), ["batch norm"]),
    residual_after=(lambda m, x, r: m.a(x).relu() + r, ["batch norm + relu"]),
    broadcast_addend=(lambda m, x, r: (m.a(x) + r[:1]).relu(), ["batch norm"]),
    scaled_addend=(lambda m, x, r: torch.add(m.a(x), r, alpha=2), ["batch norm"]),
    clamped=(lambda m, x, r: m.dw(x).relu(), ["depthwise + relu"]),
    curved=(lambda m, x, r: F.gelu(m.dw(x)), ["depthwise"]),
    curved_for_inference=(torch.no_grad()(lambda m, x, r: F.gelu(m.dw(x))), ["depthwise + gelu"]),
    wide_filter=(lambda m, x, r: m.b(m.wide(m.a(x))), ["batch norm", "depthwise + batch norm"]),
    multiplier=(lambda m, x, r: m.twice(m.a(x)), ["batch norm + depthwise"]),
    permuted_residual=(permuted_residual, ["gate + residual"]),
    reflected=(lambda m, x, r: m.a(m.valid(F.pad(x, (1, 2, 1, 2), "reflect"))), ["depthwise + batch norm"]),
    cropped=(lambda m, x, r: m.valid(F.pad(m.a(x), (-1, 2, 0, 0))), ["batch norm", "depthwise"]),
    padded_with_ones=(lambda m, x, r: m.valid(F.pad(m.a(x), (1, 1), value=1)), ["batch norm", "depthwise"]),
    var_mean_norm=(var_mean_norm, ["layer norm"]),
    token_norm=(token_norm, ["layer norm"]),
    sliced_halves=(sliced_halves, ["depthwise + gated halves"]),
    plain_halves=(plain_halves, ["depthwise + gated halves"]),
    glu=(lambda m, x, r: F.glu(m.dw(x), 1), ["depthwise + gated halves"]),
    halves_of_columns=(lambda m, x, r: F.glu(m.dw(x), 3), ["depthwise", "gated halves"]),
    halves_and_whole=(halves_and_whole, ["depthwise", "gated halves"]),
    two_tensors=(lambda m, x, r: F.silu(x) * r, ["gate"]),
    dropped_path=(dropped_path, ["batch norm", "gate + residual"]),
)
def test_other_spellings(row, device):
    assert run(row[0], device).fused == row[1]


def conformer(m, x, r):
    return F.silu(m.a(m.large(F.glu(torch.cat([x, r], 1) if x.is_contiguous() else torch.cat([x.mT, r.mT], 2).mT, 1))))


def padded_conformer(m, x, r):
    gate, value = torch.cat([x, r], 1).chunk(2, 1)
    return m.valid(F.pad(value * gate.sigmoid(), (2, 1)))


def canon(m, x, r):
    tokens = x.mT.contiguous()
    return tokens + F.silu(m.dilated(tokens.transpose(1, 2))[..., :-4]).transpose(1, 2)


@table(
    lfm2=(lfm2, ["causal depthwise + input gate + output gate"]),
    canon=(canon, ["causal depthwise + silu + residual"]),
    padded=(lambda m, x, r: x + m.valid(F.pad(m.pw(x), (3, 0))), ["causal depthwise + residual"]),
    gates=(lambda m, x, r: m.causal(x * r)[:, :, :-2] * r, ["causal depthwise + input gate + output gate"]),
    mamba=(lambda m, x, r: F.silu(m.causal(m.pw(x))[..., :50]), ["depthwise + silu"]),
    bare_slice=(lambda m, x, r: m.causal(x)[..., :50], ["depthwise"]),
    other_end=(lambda m, x, r: x + m.causal(x)[..., 2:], ["depthwise"]),
    conformer=(conformer, ["gated halves + depthwise + batch norm + silu"]),
    padded_conformer=(padded_conformer, ["gated halves + depthwise"]),
)
def test_blocks_of_signals(row, device):
    assert run(row[0], device, rank=1).fused == row[1]


def test_a_large_signal_is_made_contiguous_by_our_own_kernel(device, monkeypatch):
    monkeypatch.setattr(rules.depthwise, "_turns_faster", lambda x: not isinstance(x, FakeTensor))
    with counting() as calls:
        fused = run(conformer, device, rank=1, layout=channels_last).fused
    assert sum(count for name, count in calls.items() if not name.startswith(("block", "gate"))) == 1, calls
    assert fused == ["gated halves", "depthwise + batch norm + silu"]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_result_lies_as_the_weight_and_the_input_have_it(rank, device):
    program = shaken(Program(lambda m, x, r: (inverted(m, x, r), m.causal(r)), rank)).to(device, torch.float64)
    x = torch.randn(4, C, *[64 // 2**rank] * rank, device=device, dtype=torch.float64)
    inputs = (x, channels_last(x))
    for weight in program.dw.weight, program.causal.weight:
        weight.data = channels_last(weight.data)
    fused = assert_same(program, *inputs).fused
    assert fused[0].startswith("batch norm + relu6 + depthwise") and fused[-1] == "depthwise"


@table(inverted=inverted, replknet=replknet)
def test_a_result_lies_as_the_norm_of_a_slice_has_it(row, device):
    assert run(lambda m, x, r: row(m, x[:, :, ::2], r), device, layout=channels_last).fused


@table(large=(31, 56, True), odd_plane=(13, 7, False))
def test_large_branches_run_channels_first_on_an_h100(row, monkeypatch):
    taps, side, planar = row
    monkeypatch.setattr(_core, "describe_gpu", lambda _: next(one for one in _core.known_cards() if one.name == "h100"))
    graph, convs = torch.fx.Graph(), []

    def node(*shape, **options):
        with FakeTensorMode():
            example = torch.empty(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True, **options)
        (made := graph.placeholder("x")).meta["example_value"] = example
        return made

    x = node(64, 128, side, side, memory_format=torch.channels_last)
    for size in (taps, 5):
        convs.append(Conv(x, (x,), x, node(128, 1, size, size), None, (1, 1), ((size // 2,) * 2,) * 2, (1, 1)))
    windows = [window_of(2, 1, one.padding, 1, 0) for one in convs]
    assert rules.branches._gains_by_transposing(convs, windows) == planar


def test_a_convolution_without_a_fast_kernel_is_left(device):
    conv = nn.Conv2d(C, C, 3, padding=(2**21, 0), dilation=(2**21, 1), groups=C)
    model = nn.Sequential(conv, nn.BatchNorm2d(C)).to(device, torch.float64)
    rewritten = assert_same(model, torch.randn(3, C, 3, 550, device=device, dtype=torch.float64))
    assert rewritten.fused == ["batch norm"] and "no fast kernel" in rewritten.reasons


def test_our_own_layer_takes_its_neighbours(device):
    model = nn.Sequential(nn.BatchNorm2d(C), cw.nn.DepthwiseConv2d(C, 3, padding=1), nn.BatchNorm2d(C), nn.ReLU())
    x = torch.randn(3, C, 9, 9, device=device, dtype=torch.float64)
    assert assert_same(shaken(model).to(x), x).fused == ["batch norm + depthwise + batch norm + relu"]


def test_volumes(device):
    assert run(inverted, device, rank=3).fused == [INVERTED]


def sized(m, x, r):
    y = m.a(x)
    height = y.shape[2]
    y = F.relu6(y, inplace=True)
    y = m.b(m.strided(F.pad(y, (0, y.shape[3] % 2, 0, height % 2))))
    return y.flatten(2).view(len(y), C, y.shape[2], -1)


@table(sized=(sized, 2), excited=(excited, 2), halves=(halves, 2), convnext=(convnext, 2), lfm2=(lfm2, 1))
def test_symbolic_sizes_stay_symbolic(row):
    code, rank = row
    with torch._dynamo.config.patch(specialize_float=True):
        static, program = run(code, rank=rank), Program(code, rank).double()
        rewritten = Rewritten(program, dynamic=True)
        for shape in ((3, C, 12, 14), (5, C, 11, 17)):
            x, r = torch.randn(2, *shape[: rank + 2]).double()
            torch.testing.assert_close(rewritten.call(x.clone(), r.clone()), program(x, r))
    assert len(rewritten.graphs) == 1 and rewritten.fused == static.fused


def test_symbolic_floats():
    assert run(excited, dynamic=True).fused == ["depthwise + batch norm + silu + mean", "gate"]


def test_inside_a_checkpoint():
    def code(m, x, r):
        return checkpoint(lambda x: F.silu(m.frozen(m.dw(m.bare(x)))), x, use_reentrant=False) * 2

    assert run(code).fused == ["batch norm + depthwise + batch norm + silu"]


def test_a_hook_sees_and_changes_what_it_did():
    program, x = shaken(Program(inverted)).double(), torch.randn(3, C, 9, 9).double()
    program.dw.register_forward_hook(lambda module, inputs, y: y * y)
    assert assert_same(program, x, x).fused == ["batch norm + relu6 + depthwise", "batch norm + silu"]


def test_one_call_counts_the_batches_of_all_norms():
    (graph,) = run(mobileone).graphs
    targets = [node.target for node in graph.graph.nodes]
    assert targets.count(torch._foreach_add_) == 1 and "add_" not in targets


def test_a_decision_names_its_layers():
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.BatchNorm2d(C), nn.ReLU())).double()
    assert assert_same(model, torch.randn(3, C, 9, 9).double()).decisions == [
        ("batch norm + relu", ("1.0", "1.1"), None)
    ]


def test_under_enable_a_lone_convolution_is_ours_already():
    with cw.enabled():
        rewritten = Rewritten(nn.Conv2d(C, C, 3, groups=C))
        rewritten.call(torch.randn(3, C, 9, 9))
    assert not rewritten.fused and "enable()" in rewritten.reasons


@table(
    transformer=(lambda m, x, r: m.ln((x + r).permute(0, 2, 3, 1)), []),
    evaluation=(lambda m, x, r: m.frozen(m.pw(x)).relu(), []),
    convnext=(convnext, ["depthwise", "layer norm"]),
    swiglu=(lambda m, x, r: F.silu(m.pw(x)) * r, []),
)
def test_inductor_keeps_what_it_fuses_better(row):
    rewritten = run(row[0], inductor=True)
    assert rewritten.fused == row[1] and "Inductor" in rewritten.reasons


@table(
    alone=(lambda: torch.randn(3, C, 9, 9), "as fast"),
    small=(lambda: torch.randn(2, C, 3, 3), "too small"),
    meta=(lambda: torch.randn(3, C, 9, 9, device="meta"), "device"),
    subclass=(lambda: _two_tensors(torch.randn(3, C, 9, 9)), "subclass"),
)
def test_other_tensors_are_left_alone(row):
    x = row[0]()
    rewritten = Rewritten(nn.BatchNorm2d(C, device=x.device).eval())
    assert type(rewritten.call(x)) is type(x) and not rewritten.fused and row[1] in rewritten.reasons


@table(small=(64, "too small"), large=(1024, None))
def test_a_layer_norm_by_itself_must_be_large(row):
    model = cw.accelerate(nn.LayerNorm(512))
    model(torch.randn(row[0], 512))
    (decision,) = cw.explain(model)
    assert row[1] in decision.reason if row[1] else decision.reason is None


def test_sizes_that_depend_on_data_are_left_alone():
    def code(m, x, r):
        picked = x[r[:, 0, 0, 0] < 9]
        return picked.sigmoid() * picked.cos()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        rewritten = run(code)
    assert not rewritten.fused and "depend on data" in rewritten.reasons


def test_a_graph_that_the_rules_misread_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(rules.norms, "sums_of", None)
    norm, x, decisions = nn.BatchNorm2d(C).eval(), torch.randn(3, C, 9, 9), []

    def backend(graph, _):
        decisions.extend(rules.rewrite(graph, inductor=False))
        return graph.forward

    assert torch.equal(torch.compile(lambda x: norm(x), backend=backend)(x), norm(x))
    assert "could not read" in decisions[0].reason


def _two_tensors(x):
    from torch.testing._internal.two_tensor import TwoTensor

    return TwoTensor(x, x.clone())


def test_a_subclass_that_overrides_functions_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    program, x = Program(inverted), torch.randn(3, C, 9, 9).as_subclass(Tagged)
    y = Rewritten(program).call(x, x)
    assert type(y) is Tagged
    torch.testing.assert_close(y, program(x, x))


@table(
    norm=lambda m, x, r: m.a(x.double()),
    convolution=lambda m, x, r: m.dw(x.bfloat16()),
    layer_norm=lambda m, x, r: m.ln(x.double().permute(0, 2, 3, 1)),
)
def test_mixed_dtypes_raise_as_before(row):
    program, x = Program(row), torch.randn(3, C, 9, 9)
    for call in (program, Rewritten(program).call):
        with pytest.raises(RuntimeError, match="type"):
            call(x, x)


def checkpointed(m, x, r):
    return checkpoint(excited, m, inverted(m, x, r), r, use_reentrant=False) + resnet(m, x, r)


@table(checkpointed=(checkpointed, 2), convnext=(convnext, 2), lfm2=(lfm2, 1), canon=(canon, 1))
def test_the_rewritten_graph_goes_through_aot_autograd(row):
    """As it does on its way to Inductor. There a checkpoint updates the statistics once, with the rules or without."""
    program, x = shaken(Program(*row)).double(), torch.randn(3, C, *[100 // row[1] ** 3] * row[1]).double()
    twin = copy.deepcopy(program)
    expected = observe(program, torch.compile(lambda *inputs: program(*inputs), backend="aot_eager"), (x, x))
    rewritten = Rewritten(twin, inductor=True, then="aot_eager")
    assert_alike(observe(twin, rewritten.call, (x, x)), expected)
    assert rewritten.fused


@pytest.mark.parametrize(
    "shape, strides, is_copied",
    [((3, 8, 50), (400, 50, 1), False), ((3, 8, 50), (400, 1, 8), True), ((3, 8, 5, 5), (200, 1, 40, 8), False)],
)
def test_which_inputs_pytorchs_norm_copies_on_a_gpu(shape, strides, is_copied):
    node = torch.fx.Graph().placeholder("x")
    with FakeTensorMode():
        node.meta["example_value"] = torch.empty_strided(shape, strides, device="cuda")
    assert is_copied_by_norms(node) == is_copied
