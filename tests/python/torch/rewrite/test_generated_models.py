"""Random programs with branches, default arguments, state and shared layers, against their fused and prepared forms."""

import copy
import linecache
import random

import chanwise.torch as cw
import pytest
import torch
import torch.nn.functional as F
from chanwise.torch.quantization import calibrating
from chanwise.torch.quantization._grouping import replace
from small_layers import C, bn, dw, dw_bn, image, pointwise, steps, trained
from torch import nn

SEEDS = range(60)
VARIABLES = ("x", "y", "z")
LAYERS = {
    "conv": (dw, lambda: dw(1), lambda: dw(bias=False), pointwise, lambda: nn.Conv2d(C, C, 3, padding=1)),
    "norm": (bn, lambda: bn(affine=False)),
    "act": (nn.ReLU, lambda: nn.ReLU(inplace=True), nn.SiLU, nn.ReLU6, nn.Hardswish, nn.Identity),
    "block": (
        dw_bn,
        lambda: dw_bn(1),
        lambda: nn.Sequential(dw(), bn(), nn.ReLU()),
        lambda: nn.Sequential(pointwise(), bn()),
    ),
}
EXPRESSIONS = (
    *["{norm}({conv}({v}))", "{act}({norm}({conv}({v})))", "{block}({v})", "{block}({v}) + {block}({v})"] * 2,
    *("{conv}({v})", "{norm}({v})", "{act}({v})", "{v}", "F.relu({block}({v}) + {w})", "{v} + {w}"),
    *("{norm}({conv}({v}) + {v})", "{block}({v}) + {norm}({v})", "sum(one({v}) for one in ({block}, {conv}))"),
    *("{block}[:self.count]({v})", "{block}[0]({v})", "{v} * {conv}.weight.mean()", "{v} * self.gain"),
    *("{norm}({v}) if {test} else {v}", "{block}({v} if other is None else other)", "self.helper({v})"),
)
STATEMENTS = (
    *["{v} = {expression}"] * 6,
    *("{v} += {block}({w})", "{v} = {w}.mul_(0.5)", "self.memory = {v}", "{v} = {v} + self.memory"),
    "self.calls += 1",
)
TESTS = ("self.flag", "option", "other is None", "self.calls % 2", "x.shape[0] > 1", "not self.flag and option")
HEADERS = ("if {test}:", "if {test}:", "for _ in range(self.count):", "for _ in range(2):")


class Writer:
    """Fills in a template. A layer is usually a new one, and sometimes one that is used already."""

    def __init__(self, seed):
        self.random, self.layers = random.Random(seed), {}

    def text(self, choices):
        template = self.random.choice(choices)
        while (start := template.find("{")) >= 0:
            name = template[start + 1 : template.index("}")]
            value = self.word(name)
            template = template.replace(f"{{{name}}}", value, -1 if name in "vw" else 1)
        return template

    def word(self, kind):
        if kind not in LAYERS:
            return self.text({"expression": EXPRESSIONS, "test": TESTS}.get(kind, VARIABLES))
        known = [name for name in self.layers if name.startswith(kind)]
        if known and self.random.random() < 0.15:
            return f"self.{self.random.choice(known)}"
        self.layers[name := f"{kind}{len(self.layers)}"] = self.random.choice(LAYERS[kind])()
        return f"self.{name}"

    def lines(self, count, depth):
        for _ in range(count):
            if depth < 4 and self.random.random() < 0.2:
                yield "    " * depth + (header := self.text(HEADERS))
                yield from self.lines(2, depth + 1)
                if header.startswith("if") and self.random.random() < 0.2:
                    yield "    " * (depth + 1) + self.text(["return {v}"])
            else:
                yield "    " * depth + self.text(STATEMENTS)


def generated(seed):
    torch.manual_seed(seed)
    writer = Writer(seed)
    lines = [
        "class Model(nn.Module):",
        "    def helper(self, x, other=None, option=False):",
        writer.text(["        return {norm}({conv}(x))", "        return {conv}(x)", "        return {block}(x)"]),
        "    def forward(self, x, other=None, option=True):",
        "        y, z = x.cos(), x.sin()",
        *writer.lines(writer.random.randint(2, 6), 2),
        writer.text(["        return {v} + {w}.flip(1)", "        return {expression}"]),
    ]
    source, name, namespace = "\n".join(lines) + "\n", f"<model {seed}>", {"nn": nn, "F": F, "__name__": __name__}
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    exec(compile(source, name, "exec"), namespace)
    model = namespace["Model"]()
    for attribute, value in (writer.layers | {"flag": True, "count": 2, "gain": 0.5, "calls": 0, "memory": 0}).items():
        setattr(model, attribute, value)
    return trained(model), source


def history(model):
    """The results of several calls, between which attributes change, and what became of the arguments."""
    generator, results = torch.Generator().manual_seed(0), []
    vars(model).update(flag=True, count=2, gain=0.5, calls=0, memory=0)
    for change in ({}, {}, {"flag": False}, {"count": 1}, {"gain": 2.0, "flag": True}):
        vars(model).update(change)
        x, other = torch.randn(2, 2, C, 6, 5, dtype=torch.float64, generator=generator)
        for call in (lambda x: model(x), lambda x: model(x, other.clone(), False), model.helper):  # noqa: B023
            results += [call(given := x.clone()).clone(), given]
    return results


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_a_generated_model(seed):
    model, source = generated(seed)
    fused, prepared, expected = (
        cw.fuse(model, image()),
        cw.prepare_qat(model, observer="min_max"),
        history(copy.deepcopy(model)),
    )
    assert type(fused) is type(prepared) is type(model)
    torch.testing.assert_close(history(fused), expected, msg=lambda words: f"{words}\n{source}")

    # Without its rounding, the prepared model is exact too.
    unrounded = replace(copy.deepcopy(prepared), lambda layer, _: layer._in_floats())
    torch.testing.assert_close(history(unrounded), expected, msg=lambda words: f"{words}\n{source}")
    with calibrating(prepared):
        history(prepared)
    for found, right in zip(history(prepared), expected, strict=True):
        assert (found - right).norm() <= 0.05 * right.norm(), source


@torch.no_grad()
def test_the_generated_models_give_fuse_work():
    """Or the test above could pass with nothing joined."""
    before = after = 0
    for seed in SEEDS[:20]:
        model = generated(seed)[0]
        before, after = (
            before + steps(model, image()).count("norm"),
            after + steps(cw.fuse(model), image()).count("norm"),
        )
    assert after < before / 2
