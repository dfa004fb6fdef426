"""Runs a program as it is and with the fusion rules applied, and compares all that a caller can see."""

import contextlib
import copy
from unittest import mock

import torch
from chanwise.torch._accelerate.rules import gates, rewrite
from support import counting
from torch import nn
from torch.utils._pytree import tree_leaves

C = 8


def at_any_size():
    """Fuses the gates and layer norms of a test's small tensors, too."""
    return mock.patch.object(gates, "_LEAST_ALONE", 0)


class Program(nn.Module):
    """Layers for a function `code(m, x, r)` to use. `x` and `r` are images, or signals if `rank` is 1."""

    def __init__(self, code, rank=2):
        super().__init__()
        conv, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
        self.code = code
        self.a, self.b, self.c, self.d = (norm(C) for _ in range(4))
        self.bare, self.frozen = norm(C, affine=False, track_running_stats=False), norm(C).eval()
        self.dw, self.large = conv(C, C, 3, padding=1, groups=C), conv(C, C, 7, padding="same", groups=C, bias=False)
        self.strided, self.valid = conv(C, C, 3, 2, groups=C, bias=False), conv(C, C, 4, groups=C)
        self.causal, self.dilated = conv(C, C, 3, padding=2, groups=C), conv(C, C, 3, padding=4, dilation=2, groups=C)
        self.pw, self.twice, self.thrice = conv(C, C, 1), conv(C, 2 * C, 3, padding=1, groups=C), conv(C, 3 * C, 1)
        self.wide = conv(C, C, 9, padding=4, groups=C)
        self.ln, self.linear = nn.LayerNorm(C), nn.Linear(C, C)
        self.gain, self.shift = nn.Parameter(torch.ones(C)), nn.Parameter(torch.ones(C))

    def forward(self, x, r):
        return self.code(self, x, r)


class Rewritten:
    """Calls a module through its rewritten Dynamo graphs, and keeps what the rules decided."""

    def __init__(self, module, inductor=False, then="eager", **options):
        torch.compiler.reset()
        self.inductor, self.then, self.decisions, self.graphs = inductor, then, [], []
        self.call = torch.compile(lambda *inputs: module(*inputs), backend=self.backend, **options)

    def backend(self, graph, examples):
        guards = torch._guards.TracingContext.get().fake_mode.shape_env.guards
        count = len(guards)
        with at_any_size():
            self.decisions += rewrite(graph, inductor=self.inductor)
        assert not guards[count:]
        assert "unknown" not in [one.kind for one in self.decisions], self.decisions
        graph.graph.lint()
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend(self.then)(graph, examples)

    @property
    def fused(self):
        return [one.kind for one in self.decisions if one.reason is None]

    @property
    def reasons(self):
        return "; ".join(one.reason for one in self.decisions if one.reason)


def observe(module, call, inputs, context=contextlib.nullcontext, afterwards=None):
    """The results, the inputs as they are left, the gradients and the buffers, each by name."""
    torch.manual_seed(1)
    leaves = [one.detach().requires_grad_(one.is_floating_point()) for one in inputs]
    given = [one.clone() for one in leaves]
    with context():
        results = [one for one in tree_leaves(call(*given)) if isinstance(one, torch.Tensor)]
    if afterwards:
        afterwards(results, given)
    seen = {f"result {i}": one for i, one in enumerate(results)} | {f"input {i}": one for i, one in enumerate(given)}
    memory = [one.untyped_storage().data_ptr() for one in seen.values()]
    layouts = {name: (one.dtype, one.requires_grad, _strides(one)) for name, one in seen.items()}
    layouts["shared memory"] = [memory.index(one) for one in memory]
    wanted = {f"input {i}": one for i, one in enumerate(leaves)} | dict(module.named_parameters())
    wanted = {name: one for name, one in wanted.items() if one.requires_grad}
    if results := [one for one in results if one.requires_grad]:
        weights = [torch.randn(one.shape).bfloat16().to(one) for one in results]
        gradients = torch.autograd.grad(results, list(wanted.values()), weights, allow_unused=True)
        seen |= {f"gradient of {name}": one for name, one in zip(wanted, gradients, strict=True) if one is not None}
    seen |= dict(module.named_buffers())
    return {name: one.detach().double() for name, one in seen.items()}, layouts


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_alike(observed, expected, tolerance=1e-9):
    """The default tolerance is for float64, in which rounding hides no mistake. It is relative to a tensor's norm."""
    (got, layouts), (wanted, wanted_layouts) = observed, expected
    assert layouts == wanted_layouts and got.keys() == wanted.keys()
    # A bias before a norm has a gradient of nothing but rounding errors, whose size follows the other gradients.
    floor = max((one.norm() / one.numel() ** 0.5 for name, one in wanted.items() if "gradient" in name), default=0)
    for name, one in wanted.items():
        scale = one.norm() + (floor * one.numel() ** 0.5 if "gradient" in name else 0)
        assert got[name].shape == one.shape and (got[name] - one).norm() <= tolerance * scale, name


def assert_same(module, *inputs, tolerance=1e-9, context=contextlib.nullcontext, afterwards=None, **options):
    twin = copy.deepcopy(module)
    rewritten = Rewritten(twin, **options)
    with counting() as rewritten.calls:
        observed = observe(twin, rewritten.call, inputs, context, afterwards)
    assert_alike(observed, observe(module, module, inputs, context, afterwards), tolerance)
    assert bool(rewritten.calls) == bool(rewritten.fused), rewritten.calls
    return rewritten


def shaken(module):
    """With no weight or statistic left at the 0 or 1 that would hide it."""
    with torch.no_grad():
        for name, one in (*module.named_parameters(), *module.named_buffers()):
            if one.is_floating_point() and one.ndim == 1:
                one.uniform_(*((-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return module
