"""`fuse` and `prepare_qat` keep the model that the user wrote: its code runs, and gives what it gave."""

import collections
import copy
import functools
import importlib
import itertools
import random
import sys
import types

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.torch.quantization import Int8Conv, QatConv, calibrating
from small_layers import Branches, C, Net, assert_same, bn, dw, dw_bn, image, pointwise, steps, trained
from support import table
from torch import nn
from torch.utils.checkpoint import checkpoint


def model_of(forward, **methods):
    """With `f`, which is a convolution, a norm and a ReLU; with another `conv` and `norm`; and with a branch `g`."""
    model = type("Model", (nn.Module,), {"forward": forward, **methods})()
    model.f, model.conv, model.norm, model.g = nn.Sequential(dw(), bn(), nn.ReLU()), dw(), bn(), dw_bn(1)
    model.is_on, model.count, model.mask, model.extra, model.frames = True, 2, None, None, collections.deque(maxlen=2)
    return trained(model)


def prepared_for(model, call):
    prepared = cw.prepare_qat(model)
    with calibrating(prepared):
        call(prepared)
    return prepared


def assert_near(found, expected):
    """Each rounding adds under a percent, and a norm in the wrong place tens of percent."""
    assert (found - expected).norm() <= 0.05 * expected.norm()


def in_place_on_an_alias(self, x):
    y = self.conv(x)
    alias = y
    alias += 1
    return self.norm(y)


def partial_sums(self, x):
    y = self.conv(x)
    first = y.clone()
    y += self.g(x)
    return y * first


def stored(self, x):
    self.last = y = self.conv(x)
    return self.norm(y) + self.last


def halves(self, x):
    left, right = torch.cat([x, x.cos()], 1).chunk(2, 1)
    return self.conv(left) + self.g(right)


def late_closure(self, x):
    def tap():
        return y

    y = self.conv(x)
    return self.norm(y) + tap()


def listed(self, x):
    outputs = [x]
    for layer in self.f:
        outputs.append(layer(outputs[-1]))
    return torch.cat(outputs)


def layers_in_a_list(self, x):
    layers = []
    layers.append(self.f)
    return self.f(x) + layers[x.ndim - 4][0](x)


def carried(self, x):
    y = total = x
    for _ in range(x.ndim - 2):
        total = total + y
        y = self.conv(x)
        x = self.norm(y)
    return total + x


def early_exit(self, x):
    for index, layer in enumerate(self.f):
        x = layer(x)
        if index == x.ndim - 4:
            break
    return x


def recovered(self, x):
    try:
        y = self.conv(x)
        x.view(7, -1)
        y = self.norm(y)
    except RuntimeError:
        pass
    return y


def without_gradients(self, x):
    with torch.no_grad():
        y = self.f(x)
    return self.norm(self.conv(y))


def generated(self, x):
    def outputs():
        yield self.f[0](x)
        yield self.f(x)

    return sum(outputs())


def bound_later(self, x):
    def tap():
        return layer(x)

    layer = self.conv
    return self.norm(self.conv(x)) + tap()


def delayed(self, x):
    new = old = older = oldest = x
    for _ in range(x.ndim):
        oldest, older, old = older, old, new
        new = self.conv(x)
        y = self.norm(new)
    return y + oldest


def by_locals(self, x):
    y = self.conv(x)
    return self.norm(y) + locals()["y"]


def with_batch_statistics(self, x):
    self.f.train()
    y = self.f(x)
    self.f.eval()
    return y


class Convolving(torch.autograd.Function):
    @staticmethod
    def forward(_, x, block):
        return block[0](x)


def through_an_attribute(self, x):
    self.frames.append(self.f)
    return self.f(x) + self.frames.pop()[0](x)


def first_of(block, x):
    return block[0](x)


@table(
    sliced=lambda self, x: self.f(x) + self.f[:1](x),
    sliced_by_a_value=lambda self, x: self.f(x) + self.f[: x.ndim - 3](x),
    indexed=lambda self, x: self.f(x) + self.f[x.ndim - 4](x),
    by_name=lambda self, x: self.norm(self.conv(x)) + getattr(self, "conv" if x.ndim == 4 else "g")(x),
    by_path=lambda self, x: self.f(x) + self.get_submodule("f.0")(x),
    by_dict=lambda self, x: self.f(x) + self.f._modules["0"](x),
    by_children=lambda self, x: self.f(x) + next(self.f.children())(x),
    by_modules=lambda self, x: self.f(x) + sum(one(x) for one in self.modules() if isinstance(one, nn.Conv2d)),
    by_itertools=lambda self, x: self.f(x) + functools.reduce(lambda y, f: f(y), itertools.islice(self.f, 1), x),
    by_a_function=lambda self, x: self.f(x) + first_of(self.f, x),
    by_a_partial=lambda self, x: self.f(x) + functools.partial(first_of, self.f)(x),
    by_forward=lambda self, x: self.f(x) + self.f[0].forward(x),
    by_class=lambda self, x: self.f(x) * sum(isinstance(one, nn.BatchNorm2d) for one in self.f),
    checkpointed=lambda self, x: self.f(x) + checkpoint(self.f[0], x, use_reentrant=False),
    weight=lambda self, x: self.f(x) + F.conv2d(x, self.f[0].weight, padding=1, groups=C),
    bias=lambda self, x: self.f(x) + self.f[1].bias.sum(),
    parameters=lambda self, x: self.f(x) + sum(one.sum() for one in self.f.parameters()),
    named_parameter=lambda self, x: self.f(x) + self.get_parameter("f.0.weight").sum(),
    lent_weight=lambda self, x: self.f(x) + torch.func.functional_call(self.g, {"0.bias": x.new_ones(C)}, x),
    by_attribute=lambda self, x: self.f(x) * sum(hasattr(one, "running_mean") for one in self.f.modules()),
    type_of_a_weight=lambda self, x: self.f(x.to(self.f[0].weight.dtype)),
    first_parameter=lambda self, x: self.f(x.to(next(self.f.parameters()).dtype)),
    first_buffer=lambda self, x: self.f(x.to(next(iter(self.f.buffers())).device)),
    by_autograd=lambda self, x: self.f(x) + Convolving.apply(x, self.f),
    shared_norm=lambda self, x: self.norm(self.conv(x)) + self.norm(x.cos()),
    shared_conv=lambda self, x: self.norm(self.conv(x)) * self.conv(x.cos()),
    shared_branch=lambda self, x: (self.conv(x) + self.g(x)) * self.g(x.cos()),
    shared_activation=lambda self, x: self.f(x) + self.f[2](x),
    same_branch_twice=lambda self, x: self.g(x) + self.g(x) + self.conv(x),
    one_path_of_two=lambda self, x: self.conv(x) if x.ndim == 4 else self.norm(self.conv(x)),
    **{
        function.__name__: function
        for function in (
            *(in_place_on_an_alias, partial_sums, stored, halves, late_closure, listed, layers_in_a_list, carried),
            *(early_exit, recovered, without_gradients, generated, bound_later, delayed, by_locals),
            *(with_batch_statistics, through_an_attribute),
        )
    },
)
@pytest.mark.filterwarnings("ignore:these layers")
@torch.no_grad()
def test_code_that_uses_a_layer_in_another_way(row):
    model, x = model_of(row), image()
    fused = cw.fuse(model)
    assert_same(fused, model, x)
    with torch.enable_grad():
        torch.testing.assert_close(fused(x), model(x))
    prepared = prepared_for(model, lambda one: one(x))
    assert_near(prepared(x), model(x))
    assert_near(cw.convert(prepared)(x), model(x))


@table(
    conv_alone=lambda self, x: self.conv(x),
    up_to=lambda self, x, depth=1: self.f[:depth](x),
    filters=lambda self, x: self.conv.weight * 2,
    statistics=lambda self, x: self.f[1].running_mean,
    one_branch=lambda self, x: self.g(x),
)
@torch.no_grad()
def test_another_method(row):
    model, x = model_of(lambda self, x: self.f(self.norm(self.conv(x)) + self.g(x)), other=row), image()
    fused = cw.fuse(model)
    assert_same(fused.other, model.other, x)
    assert_same(fused, model, x)
    assert "norm" not in steps(fused, x)
    assert_near(prepared_for(model, lambda one: (one(x), one.other(x))).other(x), model.other(x))


class Tap:
    def __init__(self, block=None):
        self.block = block

    def __call__(self, *arguments):
        return self.block[0](*arguments) if self.block else self.hook(*arguments)

    def hook(self, model, inputs, y):
        return y + model.f[0](*inputs)


def keeps_a_result(self, x):
    self.last = F.conv2d(x, self.f[0].weight, padding=1, groups=C)


def freezing(self, mode=True):
    nn.Module.train(self, mode)
    self.f[1].weight.requires_grad = False
    self.last = self.conv.weight.detach().sum()
    return self


def alone(self, x):
    return self.f[0](x)


def having(forward, make):
    model = model_of(forward)
    model.other = make(model)
    return model


def with_hook(hook):
    model = model_of(lambda self, x: self.f(x), other=lambda self, x: self(x))
    model.register_forward_hook(hook)
    return model


def whole(self, x):
    return self.f(x)


def executed():
    """Its class takes itself for one of Python's own."""
    exec(
        "class Model(Module):\n forward = whole\n other = alone",
        names := {"Module": nn.Module, "whole": whole, "alone": alone},
    )
    model = names["Model"]()
    model.f = dw_bn()
    return trained(model)


@table(
    executed=executed,
    own_items=lambda: model_of(whole, other=lambda self, x: self[0](x), __getitem__=lambda self, i: self.f[i]),
    an_object=lambda: having(lambda self, x: self.f(x) + self.other(x), lambda m: Tap(m.f)),
    a_partial=lambda: having(lambda self, x: self.f(x) + self.other(x), lambda m: functools.partial(first_of, m.f)),
    own_method=lambda: having(whole, lambda m: types.MethodType(alone, m)),
    partial_method=lambda: model_of(whole, other=functools.partialmethod(alone)),
    cached_method=lambda: model_of(whole, other=functools.lru_cache(alone)),
    hook_object=lambda: with_hook(Tap()),
    hook_method=lambda: with_hook(Tap().hook),
    hook_partial=lambda: with_hook(functools.partial(Tap.hook, None)),
    kept_result=lambda: model_of(whole, other=keeps_a_result),
    train=lambda: model_of(lambda self, x: self.f(self.norm(self.conv(x))), train=freezing, other=lambda *_: None),
)
@pytest.mark.filterwarnings("ignore:these layers")
@torch.no_grad()
def test_code_outside_plain_methods(row):
    def results(one):
        other = one.other(x)
        return torch.cat([one(x).flatten(), (one.last if other is None else other).flatten()])

    model, x = row(), image()
    torch.testing.assert_close(results(cw.fuse(model).eval()), results(model))
    assert_near(results(cw.convert(prepared_for(model, results))), results(model))


class Frozen(nn.Module):
    """Its epsilon is no attribute."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(C) / 100)

    def forward(self, x):
        scale = self.weight * (self.running_var + 1e-3).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)


@table(
    branches=lambda: model_of(lambda self, x: self.f(self.norm(self.conv(x)) + self.g(x))),
    residual=lambda: model_of(lambda self, x: self.f(x + self.conv(x))),
    residual_without_norms=lambda: trained(Net(lambda m, x: x + m.conv(x), conv=dw(bias=False))),
    frozen=lambda: trained(nn.Sequential(dw(), Frozen())),
)
def test_unfused_weights_are_folded_as_they_load(row):
    model, fused = row(), cw.fuse(row())
    fused.load_state_dict(model.state_dict())
    assert_same(fused, model, image())


def test_what_a_folded_norm_would_miss_is_refused():
    model = model_of(lambda self, x: self.f(self.norm(self.conv(x)) + self.g(x)))
    fused, state = cw.fuse(model), model.state_dict()
    for part in (dict(model.named_parameters()), {key: state[key] for key in state if key.startswith("g.")}):
        with pytest.raises(ValueError, match="has only some of what fuse folds into conv"):
            fused.load_state_dict(part, strict=False)
    with pytest.raises(RuntimeError, match=r"1\.weight belongs to a BatchNorm2d"):
        copy.deepcopy(fused).f.load_state_dict(model.f.state_dict(), strict=False)
    with pytest.raises(AttributeError, match="set its eps before"):
        fused.norm.eps = 0.5
    assert_same(fused, model, image())


def flagged(self, x):
    y = self.conv(x)
    if self.is_on:
        y = self.norm(y)
    if self.mask is not None:
        y = y * self.mask
    for _ in range(self.count):
        y = y + self.g(x)
    return y.relu()


def with_a_slot(self, x):
    y = self.conv(x)
    if self.extra is not None:
        y = self.extra(y)
    return self.norm(y).relu()


def with_a_reader(self, x):
    y = self.conv(x)
    z = self.norm(y).relu()
    return z if self.extra is None else z + self.extra(y)


@table(
    flag=(flagged, lambda m: setattr(m, "is_on", False)),
    number=(flagged, lambda m: setattr(m, "count", 1)),
    tensor=(flagged, lambda m: setattr(m, "mask", torch.arange(8.0))),
    epsilon=(flagged, lambda m: setattr(m.norm, "eps", 0.5)),
    weight=(flagged, lambda m: m.conv.weight.mul_(2)),
    dtype=(flagged, lambda m: m.float().double()),
    new_reader=(with_a_reader, lambda m: setattr(m, "extra", nn.Tanh())),
    new_layer=(with_a_slot, lambda m: setattr(m, "extra", nn.Tanh())),
    activation=(lambda self, x: self.f(x), lambda m: m.f.__setitem__(2, nn.Tanh())),
    appended=(lambda self, x: self.f(x), lambda m: m.f.append(nn.Tanh())),
    padding=(lambda self, x: self.f(x), lambda m: setattr(m.f[0], "padding", (2, 2))),
    forward=(lambda self, x: self.f(x), lambda m: setattr(m.f[2], "forward", torch.tanh)),
    hook=(lambda self, x: self.f(x), lambda m: m.f[1].register_forward_hook(lambda _, __, y: -y)),
    pre_hook=(lambda self, x: self.f(x), lambda m: m.f[2].register_forward_pre_hook(lambda _, x: -x[0])),
    block_hook=(lambda self, x: self.f(x) + x, lambda m: m.f.register_forward_hook(lambda _, __, y: -y)),
)
@torch.no_grad()
def test_a_change_after_fusing(row):
    model, x = model_of(row[0]), image()
    fused = cw.fuse(model)
    assert not {"norm", "relu"} & set(steps(fused, x))
    for one in (model, fused):
        row[1](one)
    torch.testing.assert_close(fused(x), model(x), rtol=1e-5, atol=1e-5)


def test_a_compiled_model_follows_its_attributes():
    model = model_of(lambda self, x: (self.conv(x) + x if self.is_on else self.conv(x)).relu())
    fused = cw.fuse(model)
    compiled = torch.compile(fused, backend="eager")
    for model.is_on in (True, False):
        fused.is_on = model.is_on
        assert_same(compiled, model, image())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def after_a_child(self, x):
    x = self.counter(x)
    return (self.conv(x) + x).relu() if self.counter.calls % 2 else self.conv(x).relu()


def streaming(self, x):
    self.frames.append(self.f(x))
    return sum(self.frames)


def dropping(self, x):
    return x if random.random() < 0.5 else x + self.f(x)


@table(child=after_a_child, streaming=streaming, random=dropping)
def test_state_and_randomness(row):
    model = model_of(row)
    model.counter = Counting()
    fused = cw.fuse(model, image())
    with torch.no_grad():
        for seed in range(6):
            x, outputs = image(), []
            for one in (fused, model):
                random.seed(seed)
                outputs.append(one(x))
            torch.testing.assert_close(*outputs)


def optional(self, x, other=None, *, norm=True):
    y = self.conv(x)
    y = self.norm(y) if norm else y
    return F.relu(y + self.g(x if other is None else other))


def test_default_arguments():
    model, x = model_of(optional), image()
    fused = cw.fuse(model)
    assert steps(fused, x) == ["3x3 relu"]
    with torch.no_grad():
        for arguments, keywords in (((x,), {}), ((x, x.cos()), {}), ((x,), {"norm": False}), ((), {"x": x})):
            torch.testing.assert_close(fused(*arguments, **keywords), model(*arguments, **keywords))


def test_a_part_may_later_get_different_tensors():
    inner = model_of(lambda self, x, y: self.conv(x) + self.g(y))
    model, x = Net(lambda m, x: m.inner(x, x), inner=inner), image()
    assert_same(cw.fuse(model).inner, inner, x, x.cos())


def test_straight_code_needs_no_source():
    """As at Python's prompt."""
    source = "def f(m, x):\n y = m.norm(m.conv(x))\n y += m.g(x)\n return F.relu(y, inplace=True) * 2 - m.f[0](x)"
    exec(source, namespace := {"F": F})
    model = model_of(namespace["f"])
    fused = cw.fuse(model)
    assert_same(fused, model, image())
    if sys.version_info[:2] in ((3, 11), (3, 12)):  # others have instructions that are not known
        assert steps(fused, image()) == ["3x3 relu", "mul", "conv", "sub"]


def test_a_decorated_forward():
    def decorated(function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            return 2 * function(*arguments, **keywords)

        return wrapper

    model = model_of(decorated(torch.no_grad()(lambda self, x: self.norm(self.conv(self.f(x))))))
    fused = cw.fuse(model)
    assert_same(fused, model, image())
    assert [name for name, _ in fused.named_parameters()] == [
        f"{one}.{name}" for one in ("f.0", "conv", "g.0") for name in ("weight", "bias")
    ]


def test_tied_weights():
    model = model_of(lambda self, x: self.norm(self.conv(self.f(x))))
    model.conv.weight = model.f[0].weight
    assert_same(cw.fuse(model), model, image())


def test_a_part_that_ends_in_a_convolution_keeps_its_result():
    model, x = trained(nn.Sequential(nn.Sequential(dw(), pointwise()), bn())), image()
    fused = cw.fuse(model)
    assert_same(fused[0], model[0], x)
    assert steps(fused, x) == ["conv", "conv"]


def test_features_by_name():
    extraction = pytest.importorskip("torchvision.models.feature_extraction")
    model = trained(nn.Sequential(nn.Sequential(dw(), bn(), nn.ReLU()), Branches([dw_bn(), dw_bn(1)]), nn.ReLU()))
    found, expected = (extraction.create_feature_extractor(one, ["0.1", "0", "1"]) for one in (cw.fuse(model), model))
    assert_same(found, expected, image())


def test_code_without_its_source_keeps_running(tmp_path, monkeypatch):
    """The file on disk is no longer what was imported."""
    (path := tmp_path / "edited.py").write_text("def body(m, x):\n    return m.f(x) + m.f[0](x) if x.ndim else x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    model = model_of(importlib.import_module("edited").body)
    path.write_text("def body(m, x):\n    return m.f(x) if x.ndim else x\n")
    fused = cw.fuse(model)
    assert_same(fused, model, image())
    assert steps(fused, image()) == ["3x3 relu", "conv", "add"]


# Groups for quantisation


def groups_of(model):
    layers = [one for one in cw.prepare_qat(model).modules() if isinstance(one, QatConv)]
    return {one.name: (one.norm is not None, one.activation) for one in layers}


def looped(self, x):
    for layer in self.f:
        x = layer(x)
    return x if x.sum() > 0 else F.hardswish(self.norm(self.conv(x)))


@table(
    loop=(looped, {"f.0": (True, "relu"), "conv": (True, "identity")}),
    clamp=(lambda self, x: self.norm(self.conv(x)).clamp(0, 6), {"conv": (True, "relu6")}),
    other_clamp=(lambda self, x: self.conv(x).clamp(max=0, min=6), {"conv": (False, "identity")}),
    called_twice=(lambda self, x: self.f(self.f(x)), {"f.0": (True, "relu")}),
    flag=(flagged, {"conv": (False, "identity"), "g.0": (True, "identity")}),
    shared_activation=(lambda self, x: self.f[2](self.conv(self.f(x)) + x), {"f.0": (True, "relu")}),
)
def test_what_joins_a_quantised_layer(row):
    assert groups_of(model_of(row[0])).items() >= row[1].items()


def test_a_merged_layer_takes_the_activation_after_its_sum():
    fused, x = cw.fuse(trained(nn.Sequential(Branches([dw_bn(1), dw_bn(), bn()]), nn.Hardswish()))), image()
    assert groups_of(fused) == {"0.1.0": (False, "hswish")}
    int8 = cw.convert(prepared_for(fused, lambda one: one(x)))
    assert_near(int8(x), fused(x))
    assert steps(int8, x) == steps(int8[0][1], x)


def test_the_code_of_a_prepared_model_still_freezes_its_norm():
    def train(self, mode=True):
        nn.Module.train(self, mode)
        self.norm.eval()
        self.norm.momentum = 0.5
        for parameter in self.norm.parameters():
            parameter.requires_grad = False
        return self

    prepared = cw.prepare_qat(model_of(lambda self, x: self.norm(self.conv(x)), train=train)).train()
    norm = prepared.conv.norm
    assert (norm.training, norm.momentum, norm.weight.requires_grad, norm.bias.requires_grad) == (False, 0.5, 0, 0)
    assert prepared.norm.running_var is norm.running_var and prepared.conv.training


@table(
    by_class=lambda self: [one.eval() for one in self.f.children() if isinstance(one, nn.BatchNorm2d)],
    from_all=lambda self: [one.eval() for one in self.f.modules() if isinstance(one, nn.BatchNorm2d)],
    convolution=lambda self: self.f[0].eval().requires_grad_(False),
)
def test_a_prepared_model_freezes_the_same_norms(row):
    def train(self, mode=True):
        nn.Module.train(self, mode)
        row(self)
        return self

    def freeze(self):
        row(self)

    def modes(model):
        return [(one.training, one.weight.requires_grad) for one in model.f.modules() if type(one) is nn.BatchNorm2d]

    for methods in ({"train": train, "freeze": lambda _: None}, {"freeze": freeze}):
        model = model_of(whole, **methods)
        prepared = cw.prepare_qat(model)
        for one in (model, prepared):
            one.train().freeze()
        assert modes(prepared) == modes(model)
        assert (prepared.f[0].norm is not None) == ("modules" in row.__code__.co_names)


def test_a_prepared_model_keeps_its_checkpoints():
    model = model_of(lambda self, x: checkpoint(self.f, x, use_reentrant=False)).train()
    prepared, x, sizes = cw.prepare_qat(model), image().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.nbytes) or one, lambda one: one):
        y = prepared(x)
    y.sum().backward()
    assert sum(sizes) <= x.nbytes and prepared.f[0].norm is not None


def test_code_may_ask_a_quantised_convolution_for_its_type_and_options():
    files = pytest.importorskip("safetensors.torch")

    def body(m, x):
        return m.a(x.to(m.a.weight.dtype)) + m.b(x)[:, : m.b.out_channels] * m.b.kernel_size[0]

    model, x = trained(Net(body, a=dw(), b=dw())), image()
    prepared = prepared_for(model, lambda one: one(x))
    files.save(prepared.state_dict())
    int8 = cw.quantization.load(model, files.load(files.save(cw.convert(prepared).state_dict())))
    assert isinstance(int8.a.quantized, Int8Conv) and isinstance(int8.b, Int8Conv)
    assert_near(int8(x), model(x))


@table(depthwise=(3, 2, 1, C), even=(4, 1, 1, 1), dilated=(3, 2, 2, 1), sparse=(1, 3, 1, 1))
def test_tensorflows_same_padding_is_quantised(row):
    conv = pytest.importorskip("timm.layers").Conv2dSame(C, C, *row[:2], dilation=row[2], groups=row[3])
    model, images = trained(nn.Sequential(conv, bn(), nn.ReLU())), [image(), image(shape=(2, C, 8, 7))]
    assert groups_of(model) == {"0": (True, "relu")}
    int8 = cw.convert(prepared_for(model, lambda one: list(map(one, images))))
    for x in images:
        assert_near(int8(x), model(x))


def test_an_old_state_keeps_same_padding_in_floating_point():
    conv = pytest.importorskip("timm.layers").Conv2dSame(C, C, 3, 2)
    model, x = trained(nn.Sequential(conv, bn(), nn.ReLU(), pointwise())), image()
    observed = {"min": torch.tensor(-4.0), "max": torch.tensor(4.0), "batches": torch.tensor(1)}
    state = model.state_dict() | {
        f"3.{one}_observer.{key}": observed[key] for one in ("input", "residual", "output") for key in observed
    }
    prepared = cw.prepare_qat(model)
    prepared.load_state_dict(state)
    assert_same(cw.convert(prepared)[:3], model[:3], x)


def test_a_batch_of_nan_does_not_widen_later_ranges():
    model, x = trained(nn.Sequential(dw(bias=False), dw(bias=False))), image() / 1000
    assert_near(prepared_for(model, lambda one: (one(x), one(x * torch.nan)))(x), model(x))


def test_a_layer_that_never_ran_stays_in_floating_point():
    model, x = model_of(lambda self, x: self.f(x) if self.is_on else self.g(x)), image()
    with pytest.warns(UserWarning, match=r"no data, and stay in floating point: conv, g\.0"):
        state = cw.convert(prepared_for(model, lambda one: one(x))).state_dict()
    int8 = cw.quantization.load(model_of(model.forward.__func__), state)
    assert isinstance(int8.f[0], Int8Conv)
    int8.is_on = model.is_on = False
    assert_same(int8, model, x)
