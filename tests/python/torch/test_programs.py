"""Every way into chanwise, under each of PyTorch's ways to run, transform, capture and store a program."""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.compat.causal_conv1d import causal_conv1d_update
from definitions import flownet_correlation, region_conv
from support import (
    channels_last,
    counting,
    needs_cuda,
    needs_jit_trace,
    on_chanwise,
    run_python,
    table,
    value_and_gradients,
)
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

pytestmark = [
    pytest.mark.filterwarnings("ignore:`torch.jit"),  # deprecated, and still in use, by PyTorch too
    pytest.mark.filterwarnings("error::torch.jit.TracerWarning"),
]


class Route(NamedTuple):
    ours: Callable
    stock: Callable
    context: Callable = contextlib.nullcontext


def strided(conv):
    return lambda x, w, bias: conv(x, w, bias, stride=2, padding=1, groups=3)


def fused(x, w, bias):
    return cw.depthwise_conv(x, w, bias, stride=2, padding="same", activation="silu", alpha=0.5)


def unfused(x, w, bias):
    return F.silu(F.conv1d(F.pad(x, (1, 1 + x.shape[2] % 2)), 0.5 * w, bias, stride=2, groups=3))


def causal(x, w, bias):
    states = x[..., :3].flip(2)
    return torch.cat(
        cw.causal_conv(x, w[:, 0], bias, activation="silu", initial_states=states, return_final_states=True), 2
    )


def plain_causal(x, w, bias):
    return torch.cat([F.silu(F.conv1d(torch.cat([x[..., :3].flip(2), x], 2), w, bias, groups=3)), x[..., -3:]], 2)


def window_operators(own):
    """One of each, by `cw` or by PyTorch. The images have two rows."""

    def function(x, w, bias):
        module = cw if own else F
        a = module.pad(torch.stack([x, x.cos()], 2), (2, 1, 0, 0), "reflect") + bias[:, None, None]
        b = module.unfold(a, (1, 3), padding=(0, 1))[:, ::3].square().view_as(a)
        labels = (a[:, 0] > 0).int()
        if own:
            b = cw.depthwise_conv(b, w[:, :, None], padding=[0, (0, 3)], regions=(labels, labels))
            return torch.cat([cw.correlation(a, b, pad_size=1, is_multiply=multiply) for multiply in (True, False)], 1)
        b = region_conv(F.pad(b, (0, 3)), w[:, :, None], F.pad(labels, (0, 3)), labels)
        return torch.cat([flownet_correlation(a, b, pad_size=1, is_multiply=multiply) for multiply in (True, False)], 1)

    return function


ROUTES = {
    "conv": Route(strided(cw.conv1d), strided(F.conv1d)),
    "transposed": Route(strided(cw.conv_transpose1d), strided(F.conv_transpose1d)),
    "fused": Route(fused, unfused),
    "causal": Route(causal, plain_causal),
    "windows": Route(window_operators(True), window_operators(False)),
    "enable": Route(strided(F.conv1d), strided(F.conv1d), cw.enabled),
    "enable_transposed": Route(strided(F.conv_transpose1d), strided(F.conv_transpose1d), cw.enabled),
}
OWN = {name: route for name, route in ROUTES.items() if route.context is contextlib.nullcontext}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
own_routes = pytest.mark.parametrize("route", OWN.values(), ids=OWN)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w, bias):
        return self.function(x, w, bias)


def operands(device, batch=2, steps=9, dtype=torch.float64):
    shapes = (batch, 3, steps), (3, 1, 4), (3,)
    return tuple(torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)


def assert_trains_like_stock(function, route, tensors):
    dy = torch.randn_like(route.stock(*tensors))
    with route.context(), on_chanwise(at_least=2):
        results = value_and_gradients(function, tensors, dy)
    torch.testing.assert_close(results, value_and_gradients(route.stock, tensors, dy))


def reloaded(package, program):
    file = io.BytesIO()
    package.save(program, file)
    file.seek(0)
    return package.load(file)


def exported(route, tensors):
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    with route.context():
        program = torch.export.export(Model(route.ours), tensors, dynamic_shapes=(sizes, None, None))
    return reloaded(torch.export, program).module()


def traced(route, tensors):
    with route.context():
        return reloaded(torch.jit, torch.jit.trace(Model(route.ours), tensors))


@every_route
@table(export=exported, trace=pytest.param(traced, marks=needs_jit_trace))
def test_a_stored_program_trains_on_other_sizes(route, row, device):
    program = row(route, operands(device))
    for batch, steps in ((3, 12), (4, 15), (2, 10)):  # TorchScript optimises after its first runs
        assert_trains_like_stock(program, route, operands(device, batch, steps))


@needs_jit_trace
def test_a_trace_under_enable_is_that_of_stock_and_follows_the_switch(device):
    def model(x, w):
        return F.conv1d(F.conv1d(x, w, padding=1, groups=3), w.transpose(0, 1))

    with cw.enabled():
        program = torch.jit.trace(model, (torch.randn(2, 3, 9, device=device), torch.randn(3, 1, 3, device=device)))
    kinds = [node.kind() for node in program.graph.nodes() if "conv" in node.kind()]
    assert kinds == ["aten::_convolution"] * 2
    x, w = torch.randn(1, 3, 8, device=device), torch.randn(3, 1, 3, device=device)
    with counting() as calls:
        torch.testing.assert_close(program(x, w), model(x, w))
    assert not calls
    with cw.enabled(), counting() as calls:
        y = program(x, w)
    assert calls.pop("torch") == 1 and sum(calls.values()) == 1
    torch.testing.assert_close(y, model(x, w))


@every_route
def test_compile_makes_one_graph_for_all_sizes(route, device):
    torch.compiler.reset()
    compiled = torch.compile(route.ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_trains_like_stock(compiled, route, operands(device, 2, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_trains_like_stock(compiled, route, operands(device, 5, 12))


def test_inductor_reaches_our_kernels_by_every_route(device):
    def together(side):
        def function(*tensors):
            return torch.cat([getattr(ROUTES[name], side)(*tensors) for name in ("fused", "causal", "enable")], 2)

        return function

    torch.compiler.reset()
    route = Route(together("ours"), together("stock"), cw.enabled)
    assert_trains_like_stock(torch.compile(route.ours, fullgraph=True, dynamic=True), route, operands(device))


@every_route
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(route, reentrant, device):
    tensors = operands(device)
    with route.context(), on_chanwise(at_least=2):  # one launch may give both gradients
        checkpoint(route.ours, *tensors, use_reentrant=reentrant).sum().backward()
    want = torch.autograd.grad(route.stock(*tensors).sum(), tensors)
    torch.testing.assert_close([tensor.grad for tensor in tensors], want)


@every_route
def test_deterministic_mode(route, device):
    """It also fills new tensors with NaN, which shows any element that a kernel leaves unwritten."""
    tensors = operands(device, 8, 300, torch.float32)
    dy = torch.randn_like(route.stock(*tensors))
    torch.use_deterministic_algorithms(True)
    try:
        with route.context(), on_chanwise():
            first, second = (value_and_gradients(route.ours, tensors, dy) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


def energy(function):
    return lambda *tensors: function(*tensors).square().sum()


def dual(function):
    def tangent(*tensors):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(*(forward_ad.make_dual(t, t.cos()) for t in tensors))).tangent

    return tangent


def penalty_gradients(function):
    def gradients(*tensors):
        first = torch.autograd.grad(energy(function)(*tensors), tensors, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), tensors)

    return gradients


def pulled_back(function):
    """The tensors that it saved outlive their transform."""

    def gradients(*tensors):
        y, pull_back = torch.func.vjp(function, *tensors)
        return torch.autograd.grad(pull_back(y)[0].square().sum(), tensors)

    return gradients


def per_image_gradients(function):
    return torch.vmap(
        torch.func.grad(lambda x, *others: energy(function)(x[None], *others), (0, 1, 2)), (0, None, None)
    )


ALL = (0, 1, 2)


@own_routes
@table(
    forward_mode=dual,
    double_backward=penalty_gradients,
    vjp=pulled_back,
    per_image_gradients=per_image_gradients,
    forward_over_reverse=lambda f: torch.func.hessian(energy(f), ALL),
    forward_over_forward=lambda f: torch.func.jacfwd(torch.func.jacfwd(energy(f), ALL), ALL),
    reverse_over_forward=lambda f: torch.func.jacrev(torch.func.jacfwd(energy(f), ALL), ALL),
)
def test_derivatives(route, row, device):
    tensors = operands(device)
    with on_chanwise():
        results = row(route.ours)(*tensors)
    torch.testing.assert_close(results, row(route.stock)(*tensors))


@table(
    forward_mode=dual,
    double_backward=penalty_gradients,
    per_image_gradients=per_image_gradients,
)
def test_derivatives_under_enable(row, device):
    """PyTorch's formulas also make convolutions that are not depthwise."""
    tensors, function = operands(device), row(strided(F.conv1d))
    with cw.enabled(), counting() as calls:
        results = function(*tensors)
    assert calls.keys() - {"torch"}
    torch.testing.assert_close(results, function(*tensors))


@own_routes
@table(
    compiled=lambda route, _: torch.compile(dual(route.ours), fullgraph=True, backend="aot_eager"),
    exported=lambda route, tensors: dual(exported(route, tensors)),
)
def test_forward_mode_in_a_captured_program(route, row, device):
    torch.compiler.reset()
    tensors = tuple(tensor.detach() for tensor in operands(device))
    with on_chanwise():
        tangent = row(route, tensors)(*tensors)
    torch.testing.assert_close(tangent, dual(route.stock)(*tensors))


@own_routes
def test_compiled_function_transforms(route, device):
    torch.compiler.reset()
    tensors = [tensor.detach() for tensor in operands(device)]
    with on_chanwise():
        results = torch.compile(per_image_gradients(route.ours), fullgraph=True, backend="aot_eager")(*tensors)
    torch.testing.assert_close(results, per_image_gradients(route.stock)(*tensors))


@table(
    compiled=lambda route, _: torch.compile(route.ours, fullgraph=True, backend="aot_eager"),
    exported=exported,
)
def test_autocast_reaches_a_captured_program(row, device):
    torch.compiler.reset()
    tensors = operands(device, dtype=torch.float32)
    program = row(ROUTES["fused"], tensors)
    with torch.autocast(device, torch.bfloat16):
        y = program(*tensors)
    assert y.dtype == torch.bfloat16 and torch.equal(y, fused(*(tensor.bfloat16() for tensor in tensors)))


@table(reverse=per_image_gradients, forward=dual)
def test_a_layer_that_opts_out_of_autocast_has_exact_derivatives(row, device):
    tensors, function = operands(device, dtype=torch.float32), row(torch.autocast(device, enabled=False)(fused))
    with torch.autocast(device, torch.bfloat16):
        results = function(*tensors)
    torch.testing.assert_close(results, function(*tensors), rtol=0, atol=0)


@every_route
def test_meta_tensors(route):
    tensors, want = operands("meta"), route.stock(*operands("cpu"))
    with route.context():
        results = value_and_gradients(route.ours, tensors, torch.empty_like(want, device="meta"))
    assert [(result.shape, result.is_meta) for result in results] == [(t.shape, True) for t in (want, *tensors)]


@own_routes
def test_a_meta_weight_with_a_real_input_raises(route, device):
    x, w, bias = operands(device)
    with pytest.raises(ValueError, match=f"different devices: {device}.* and meta"):
        route.ours(x, w.to("meta"), bias)


def norm_samples(x):
    """Only compiled code calls these, and no saved program."""
    weight, moments = torch.rand(3).to(x).requires_grad_(), torch.rand(4, 3).to(x)
    samples = {}
    for name, count in (("_batch_norm", 1), ("_batch_norm_pair", 2)):
        for suffix, training in (("", False), ("_update", True)):
            norms = [
                (x, *(torch.rand(3).to(x) for _ in range(2)), weight, None, training, 0.1, 1e-5) for _ in range(count)
            ]
            samples[name + suffix] = *sum(norms, ()), x, "silu", training
        norm = x.detach(), moments, weight.detach(), True
        samples[name + "_grad"] = x.detach(), None, None, *norm * count, "silu", 1
    w, window = torch.rand(3, 1, 3, 3).to(x).requires_grad_(), [1, 1, 1, 1, 0] * 2
    for suffix, training in (("", False), ("_update", True)):
        norms = [
            (*(torch.rand(3).to(x) for _ in range(2)), weight, None, training, 0.1, 1e-5, "silu") for _ in range(2)
        ]
        samples["_depthwise_block" + suffix] = x, w, None, *sum(norms, ()), window, training, True, "", "", False
    image, norm = x.detach(), (moments, weight.detach(), True, "silu")
    samples["_depthwise_block_grad"] = image, image, w.detach(), None, image, *norm * 2, window, True, "", "", False
    samples["_batch_norm_again"] = image, moments, "silu"
    for suffix, training in (("", False), ("_update", True)):
        first, *sides = [
            (torch.rand(3).to(x), torch.rand(3).to(x), weight, None, training, 0.1, 1e-5) for _ in range(3)
        ]
        branches = sum(((w, None, window, *side) for side in sides), ())
        samples["_depthwise_branches" + suffix] = x, *first, "silu", *branches, "gelu", False
    branch = w.detach(), window, True, False, image, *norm[:3]
    samples["_depthwise_branches_grad"] = image, image, image, *norm, *branch * 2, "gelu", True
    schemas = {name: str(getattr(torch.ops.chanwise, name).default._schema) for name in samples}
    return {schemas[name].removeprefix("chanwise::"): arguments for name, arguments in samples.items()}


def layer_norm_and_gate_samples(x):
    weight, half = torch.rand(3).to(x).requires_grad_(), x[:1].detach()
    factors, image, parameter = torch.rand(3, 1, 1).to(x).requires_grad_(), x.detach(), weight.detach()
    return {
        "_layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, int dim, str dtype) -> Tensor": (
            (x, weight, None, 1e-5, 1, str(x.dtype).removeprefix("torch."))
        ),
        "_layer_norm_grad(Tensor x, Tensor? weight, Tensor? bias, Tensor dy, float eps, int dim, bool of_weight) "
        "-> (Tensor, Tensor, Tensor)": (image, parameter, parameter, image, 1e-5, 1, False),
        "_gate(Tensor a, Tensor b, Tensor? residual, str activation) -> Tensor": (factors, x, x, "silu"),
        "_gate_grad(Tensor a, Tensor b, Tensor dy, str activation) -> (Tensor, Tensor)": (
            (factors.detach(), image, image, "silu")
        ),
        "_glu(Tensor x, str activation, int dim, bool gate_first) -> Tensor": (x, "gelu", 0, True),
        "_glu_grad(Tensor x, Tensor dy, str activation, int dim, bool gate_first) -> Tensor": (
            image,
            half,
            "gelu",
            0,
            True,
        ),
    }


def lookup_samples(a, b):
    """From images of 2x3x4x5, with two levels and a radius of 1."""
    pyramid = cw.correlation_pyramid(b.detach(), 2).requires_grad_()
    shapes = (2, 2, 4, 5), (2, 18, 4, 5), (2, 1, 6, 4, 5)
    coords, dy, volume = ((3 * torch.rand(shape)).to(a).requires_grad_() for shape in shapes)
    places, of_volume = (
        one.detach()[:, :channels].clone().requires_grad_() for one, channels in ((coords, 1), (dy, 6))
    )
    tensors = "Tensor a, Tensor pyramid, Tensor coords"
    settings = "SymInt[] second, int levels, int radius, bool normalize, bool stereo, bool channels_last, bool widens"
    chosen = [4, 5], 2, 1, True, False, True, False
    return {
        "_correlation_pyramid(Tensor b, int levels, bool stereo) -> Tensor": (b, 2, False),
        "_correlation_pyramid_grad(Tensor dy, SymInt[] size, bool channels_last, int levels, bool stereo) -> Tensor": (
            *(pyramid, [4, 5]),
            *(True, 2, False),
        ),
        f"_correlation_lookup({tensors}, {settings}) -> Tensor": (a, pyramid, coords, *chosen),
        f"_correlation_lookup_grad({tensors}, Tensor dy, {settings}, bool of_a, bool of_pyramid, bool of_coords) "
        "-> (Tensor, Tensor, Tensor)": (a, pyramid, coords, dy, *chosen, True, True, True),
        "_volume_lookup(Tensor volume, Tensor coords, int levels, int radius) -> Tensor": (volume, places, 2, 1),
        "_volume_lookup_grad(Tensor volume, Tensor coords, Tensor dy, int levels, int radius, bool of_volume, "
        "bool of_coords) -> (Tensor, Tensor)": (volume, places, of_volume, 2, 1, True, True),
        "_run(Tensor[] inputs, Tensor(a!)[] outputs, str recipe, SymInt[]? numbers) -> ()": (
            *([a.detach(), b.detach()], [torch.zeros_like(a)]),
            *("gate input@0 gate@1 output@2", None),
        ),
    }


def operator_samples(device):
    """By the operator's schema, which saved programs rely on."""
    x, w, bias = operands(device)
    x = channels_last(x.detach()).requires_grad_()
    y, states, taps = (torch.randn_like(tensor, requires_grad=True) for tensor in (x, x[..., :3], w[:, 0]))
    same = None, None, [1, 1, -1, -1, 0], "zeros"
    form = "Tensor? input_labels, Tensor? output_labels, SymInt[] window, str form"
    a, b = (channels_last(torch.randn(2, 3, 4, 5).to(x)).requires_grad_() for _ in range(2))
    volume, windows = (torch.randn(shape).to(x).requires_grad_() for shape in ((2, 3, 2, 4, 5), (2, 3, 3, 4, 2, 2)))
    comparison = [3, 2, *[1] * 8, 0, 0], False, True
    steps = "SymInt[] stride, SymInt[] dilation, SymInt[] padding, bool by_position"
    padding = "SymInt[] before, SymInt[] after, str mode, float value"
    inputs = [tensor.detach() for tensor in (x, taps, y, bias, states)]
    new = [torch.zeros_like(tensor) for tensor in (x, taps, bias, states)]
    image, factors, tiled, plain = (
        a.detach(),
        torch.rand(3).to(x),
        torch.randn(1, 2, 1, 3, 1, 1, 4).to(x),
        [1] * 4 + [0] * 4,
    )
    gates = "Tensor? input_gate, Tensor? output_gate"
    causal_operands = "Tensor x, Tensor w, Tensor? bias, Tensor? initial_states, Tensor? seq_idx, Tensor? cu_seqlens"
    return {
        "_pack(Tensor[] tensors, SymInt[]? offsets) -> Tensor": ([factors, tiled], [0, 3, 4, 28]),
        "_unpack_into(Tensor buffer, Tensor(a!)[] tensors, SymInt[]? offsets) -> ()": (
            (torch.randn(27).to(x), [factors.clone(), tiled.clone()], None)
        ),
        f"_depthwise_conv(Tensor x, Tensor w, Tensor? bias, Tensor? residual, {form}, "
        "str activation, float alpha, float beta, float gamma, bool derivative) -> Tensor": (
            (x, w, bias, y, *same, "silu", 0.5, 2.0, 3.0, False)
        ),
        f"_depthwise_conv_grad_input(Tensor dy, Tensor w, Tensor x, {form}) -> Tensor": ((y, w, x.detach(), *same)),
        f"_depthwise_conv_grad_weight(Tensor x, Tensor dy, Tensor w, {form}, bool with_bias) -> (Tensor, Tensor)": (
            x,
            y,
            w.detach(),
            *same,
            True,
        ),
        f"_depthwise_conv_gradients(Tensor x, Tensor dy, Tensor w, {form}, bool with_bias) "
        "-> (Tensor, Tensor, Tensor)": (x.detach(), y.detach(), w.detach(), *same, True),
        f"_causal_conv({causal_operands}, str activation, bool with_final_states) -> (Tensor, Tensor)": (
            (x, taps, bias, states, None, None, "silu", True)
        ),
        f"_causal_conv_grad({causal_operands}, Tensor dy, Tensor? dfinal_states, str activation) "
        "-> (Tensor, Tensor, Tensor, Tensor)": (x, taps, bias.detach(), states, None, None, y, None, "identity"),
        "_causal_conv_into(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, "
        "Tensor(b!)? final_states, Tensor? seq_idx, Tensor? cu_seqlens, str activation) -> ()": (
            (*inputs[:2], new[0], *inputs[3:], new[3], None, None, "silu")
        ),
        "_causal_conv_grad_into(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, "
        "Tensor? dfinal_states, Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, "
        "Tensor(c!)? dbias, Tensor(d!)? dinitial_states, str activation) -> ()": (
            *inputs,
            None,
            None,
            None,
            *new,
            "silu",
        ),
        "_causal_conv_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
        "Tensor? state_indices, str activation) -> Tensor": (*inputs[:2], *inputs[3:], None, None, "silu"),
        f"_causal_conv1d({causal_operands}, {gates}, Tensor? residual, str activation, bool with_final_states, "
        "int dilation, bool adds_input, bool joined) -> (Tensor, Tensor)": (
            (
                torch.stack([x, y, x], 2).detach().requires_grad_(),
                taps,
                bias,
                *[None] * 5,
                y,
                "silu",
                True,
                2,
                False,
                True,
            )
        ),
        f"_causal_conv1d_grad({causal_operands}, {gates}, Tensor dy, Tensor? dfinal_states, str activation, "
        "int dilation, bool adds_input, bool joined) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)": (
            (*inputs[:2], *[None] * 4, *[inputs[2]] * 3, None, "silu", 2, True, False)
        ),
        "_causal_conv1d_into(Tensor x, Tensor w, Tensor(a!) y, Tensor? bias, Tensor? initial_states, "
        f"Tensor(b!)? final_states, Tensor? seq_idx, Tensor? cu_seqlens, {gates}, Tensor? residual, str activation, "
        "int dilation, bool adds_input) -> ()": (*inputs[:2], new[0], *[None] * 5, *[inputs[2]] * 3, "silu", 2, False),
        "_causal_conv1d_grad_into(Tensor x, Tensor w, Tensor dy, Tensor? bias, Tensor? initial_states, "
        "Tensor? dfinal_states, Tensor? seq_idx, Tensor? cu_seqlens, Tensor(a!) dx, Tensor(b!) dw, "
        f"Tensor(c!)? dbias, Tensor(d!)? dinitial_states, {gates}, Tensor(e!)? dinput_gate, Tensor(f!)? doutput_gate, "
        "str activation, int dilation, bool adds_input) -> ()": (
            (*inputs, None, None, None, *new, inputs[2], None, new[0].clone(), None, "silu", 1, True)
        ),
        "_causal_conv1d_update(Tensor x, Tensor w, Tensor? bias, Tensor(a!) state, Tensor? cache_seqlens, "
        "Tensor? state_indices, str activation, int dilation=1, Tensor? input_gate=None, Tensor? output_gate=None, "
        "Tensor? residual=None) -> Tensor": (*inputs[:2], *inputs[3:], None, None, "silu", 1, inputs[2]),
        "_correlation(Tensor a, Tensor b, SymInt[] pairs, bool difference, bool mean) -> Tensor": (a, b, *comparison),
        "_correlation_grad(Tensor a, Tensor b, Tensor dy, SymInt[] pairs, bool difference, bool mean, bool of_a, "
        "bool of_b) -> (Tensor, Tensor)": (a, b, volume, *comparison, True, False),
        f"_sliding_window(Tensor x, SymInt[] window, {steps}) -> Tensor": (a, [2, 2], [1, 1], [1, 1], [0, 0], True),
        f"_sliding_window_transpose(Tensor y, SymInt[] size, {steps}) -> Tensor": (
            windows,
            [4, 5],
            [1, 1],
            [1, 1],
            [0, 0],
            False,
        ),
        f"_pad(Tensor x, {padding}) -> Tensor": (a, [0, 0, 1, 2], [0, 0, -1, 0], "constant", 2.0),
        f"_pad_grad(Tensor dy, {padding}) -> Tensor": (a, [0, 0, 1, 0], [0, 0, 0, 1], "reflect", 0.0),
        "_local_share(Tensor x, Tensor w, Tensor? y, int written, SymInt[] steps, bool mirrored) -> Tensor": (
            a,
            tiled,
            None,
            2,
            plain,
            True,
        ),
        "_fused_wgrad(Tensor x, Tensor dy, Tensor scale, Tensor bias, Tensor? dw0, SymInt[] kernel, SymInt[] steps, "
        "float alpha, float beta, bool in_float32) -> Tensor": (
            image,
            image,
            factors,
            factors,
            None,
            [1, 1],
            plain,
            2.0,
            0.0,
            False,
        ),
        **norm_samples(a),
        **lookup_samples(a, b),
        **layer_norm_and_gate_samples(a),
        "_quantized_conv(Tensor x, Tensor w, Tensor? residual, Tensor? padding_values, Tensor? affine, "
        "Tensor? rounded_affine, Tensor? output_affine, SymInt[] window, str padding_mode, str activation, "
        "str dtype, bool channels_last) -> Tensor": (
            *(a.char(), a[:, :, :2, :2].char(), *[None] * 5),
            *([1, 1, 0, 1, 0] * 2, "zeros", "identity", "int32", True),
        ),
        "_quantized_depthwise(Tensor x, Tensor w, Tensor? bias, Tensor? residual, Tensor? w_scales, "
        "SymInt[] window, str form, str activation, float x_scale, float w_scale, float residual_scale, "
        "float y_scale, bool gives_sums) -> Tensor": (
            x.char(),
            w.char(),
            None,
            None,
            None,
            *same[2:],
            "identity",
            1.0,
            1.0,
            1.0,
            1.0,
            True,
        ),
    }


def test_every_operator_keeps_its_schema_and_passes_opcheck(device):
    checked = set()
    for schema, arguments in operator_samples(device).items():
        operator = getattr(torch.ops.chanwise, schema.partition("(")[0]).default
        assert str(operator._schema) == f"chanwise::{schema}"
        torch.library.opcheck(operator, arguments)
        checked.add(operator.name())
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("chanwise::")}
    assert checked == {name for name in defined if "_error_of" not in name}  # those only fetch a message


@needs_cuda
@every_route
def test_a_side_stream(route):
    """The input is complete only once the stream gets to it."""
    x, w, bias = operands("cuda", dtype=torch.float32)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    dy = torch.randn_like(route.stock(x, w, bias))
    with route.context(), on_chanwise():
        want = value_and_gradients(route.ours, (x, w, bias), dy)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            results = value_and_gradients(route.ours, (late.copy_(x.detach()), w, bias), dy)
    stream.synchronize()
    assert all(map(torch.equal, results, want))


def capture_from_a_cold_start():
    for route in ROUTES.values():
        tensors = [tensor.detach() for tensor in operands("cuda", dtype=torch.float32)]
        dy, graph = torch.randn_like(route.stock(*tensors)), torch.cuda.CUDAGraph()
        step = partial(value_and_gradients, route.ours, tensors, dy)
        with route.context(), on_chanwise():
            with torch.cuda.graph(graph):
                results = step()
            tensors[0].normal_()
            graph.replay()
            assert all(map(torch.equal, results, step()))


@needs_cuda
def test_cuda_graphs_from_a_cold_start(tmp_path):
    result = run_python(__file__, CHANWISE_CACHE_DIR=str(tmp_path))
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    capture_from_a_cold_start()


class InPlace(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, state):
        self.function(state)
        return state + 1


@pytest.mark.parametrize("form", ["eager", "exported", "compiled"])
@table(
    update=lambda state: causal_conv1d_update(2 * state[..., 0], state, state[0] + 1),
    unpack_into=lambda state: cw.unpack_into(2 * state.flatten(), [state]),
)
def test_autograd_notices_an_in_place_operator(row, form, device):
    program, state = InPlace(row), torch.ones(2, 4, 3, device=device)
    if form == "exported":
        program = reloaded(torch.export, torch.export.export(program, (state.clone(),))).module()
    elif form == "compiled":
        torch.compiler.reset()
        program = torch.compile(program, fullgraph=True, backend="aot_eager")
    loss = (torch.ones_like(state, requires_grad=True) * state).sum()
    program(state)
    assert (state[..., -1] == 2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
