"""Blocks that the tests of the fusion rules share, and how they run one."""

import functools

import torch
import torch.nn.functional as F
from rewritten import C, Program, assert_same, shaken

INVERTED = "batch norm + relu6 + depthwise + batch norm + silu"


def run(code, device="cpu", rank=2, layout=torch.clone, dtype=torch.float64, **options):
    shape = {1: (3, C, 50), 2: (3, C, 9, 10), 3: (2, C, 4, 5, 6)}[rank]
    x, r = (layout(torch.randn(shape, device=device, dtype=dtype)) for _ in range(2))
    return assert_same(shaken(Program(code, rank)).to(device, dtype), x, r, **options)


def autocast(device):
    """With a tolerance of a few roundings to bfloat16, for programs without kinks."""
    context = functools.partial(torch.autocast, device, torch.bfloat16)
    return {"device": device, "dtype": torch.float32, "context": context, "tolerance": 4 * 2**-7}


def inverted(m, x, r):
    return F.silu(m.b(m.dw(F.relu6(m.a(x), inplace=True))))


def replknet(m, x, r):
    u = m.a(x).relu()
    return F.gelu(m.b(m.dw(u)) + m.frozen(m.wide(u)))


def excited(m, x, r):
    y = F.silu(m.a(m.dw(x)))
    return y * m.pw(y.mean((2, 3), keepdim=True)).sigmoid()


def convnext(m, x, r):
    y = m.linear(m.ln(m.dw(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
    return y.mul(m.gain.reshape(1, -1, 1, 1)) + r


def halves(m, x, r):
    a, b = m.twice(x).chunk(2, 1)
    return F.gelu(a) * b


def lfm2(m, x, r):
    before, after, value = m.thrice(x).chunk(3, 1)
    return after * m.causal(before * value)[..., : x.shape[-1]]
