"""Seeded programs in which the layers of blocks mix with views, in-place updates and changes of mode.

For more seeds: PYTHONPATH=tests/python python tests/python/torch/accelerate/test_fusion_programs.py cpu 0 1000
"""

import copy
import random
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from rewritten import C, Program, assert_same, observe, shaken
from support import channels_last

# Each gives a tensor of the inputs' shape. {x} is mostly the latest value, so that chains form, and {r} is any.
NORMS = ["m.a({x})", "m.b({x})", "m.c({x})", "m.d({x})", "m.bare({x})", "m.frozen({x})"]
CONVOLUTIONS = ["m.dw({x})", "m.large({x})", "m.pw({x})", "m.valid(F.pad({x}, (3, 0) * RANK))"]
ACTIVATIONS = ["{x}.relu()", "F.silu({x})", "F.gelu({x})", "F.relu6({x}, True)", "F.silu({x}, True)", "{x}.sigmoid()"]
SUMS = ["{x} + {r}", "{r} + {x}", "{x}.add_({r})", "{r}.add_({x})", "{x} + m.b({r})", "m.c({r}) + {x}", "0 + {x}"]
GATES = [
    "{x} * {r}",
    "F.silu({x}) * {r}",
    "{r} * {x}.sigmoid()",
    "{x} * m.pw({x}.mean(PIXELS, keepdim=True)).sigmoid()",
    "{r} + {x} * m.gain.view(-1, *[1] * RANK)",
    "F.glu(m.twice({x}), 1)",
    "(h := m.twice({x}).chunk(2, 1))[1] * F.gelu(h[0])",
]
OTHERS = ["m.ln({x}.movedim(1, -1)).movedim(-1, 1)", "{x}[:]", "{x}.contiguous()", "{x}.to({x}.dtype)", "{x}.detach()"]
SIGNALS = ["m.causal({x})[..., :-2] * {r}", "{r} + m.dilated({x})[..., :-4]", "m.causal({x} * {r})[..., :-2] * {x}"]
STATEMENTS = ["{r}.mul_(0.5)", "{x}.relu_()", "{r}[:, 0] = 1", "seen.append({x})", "seen.append(m.a.running_var * 1)"]
FOLLOWERS = {
    id(NORMS): [ACTIVATIONS, ACTIVATIONS, SUMS, SUMS, CONVOLUTIONS],
    id(CONVOLUTIONS): [NORMS, NORMS, NORMS, ACTIVATIONS, GATES, OTHERS],
    id(SUMS): [ACTIVATIONS, ACTIVATIONS, SUMS, NORMS],
}


def draw_source(rng, rank):
    lines, names, kind = ["def code(m, x, r):", "seen = []"], ["r", "x"], None
    for index in range(rng.randint(4, 10)):
        anything = [NORMS, NORMS, CONVOLUTIONS, CONVOLUTIONS, GATES, OTHERS, *[SIGNALS] * 2 * (rank == 1)]
        kind = rng.choice(FOLLOWERS.get(id(kind), anything))
        x = names[-1] if rng.random() < 0.85 else rng.choice(names)
        guard = "with torch.no_grad(): " * (rng.random() < 0.04)
        lines.append(f"{guard}v{index} = {rng.choice(kind).format(x=x, r=rng.choice(names))}")
        names.append(f"v{index}")
        if rng.random() < 0.2:
            lines.append(rng.choice(STATEMENTS).format(x=names[-1], r=rng.choice(names)))
    return "\n    ".join([*lines, f"return {names[-1]}, seen"])


def draw_working_program(seed, device):
    """Draws again while PyTorch itself refuses it, as it does many in-place updates."""
    rng = random.Random(seed)
    while True:
        rank = rng.choice([1, 2, 2])
        source = draw_source(rng, rank)
        scope = {"torch": torch, "F": F, "RANK": rank, "PIXELS": tuple(range(2, rank + 2))}
        exec(source, scope)
        torch.manual_seed(seed)
        program = shaken(Program(scope["code"], rank)).to(device, torch.float64)
        if rank == 2 and rng.random() < 0.3:
            program.to(memory_format=torch.channels_last)
        shape = (3, C, 50) if rank == 1 else (3, C, 7, 8)
        layouts = [rng.choice([torch.clone, channels_last])] * 2 + [torch.clone, channels_last]
        inputs = [rng.choice(layouts)(torch.randn(shape, dtype=torch.float64, device=device)) for _ in range(2)]
        afterwards = rng.choice([None, None, lambda y, _: y[0].mul_(2), lambda _, given: given[1].mul_(2)])
        try:
            twin = copy.deepcopy(program)
            observe(twin, twin, inputs, afterwards=afterwards)
        except RuntimeError:
            continue
        return source, program, inputs, afterwards


def check(seeds, device):
    words = Counter()
    for seed in seeds:
        source, program, inputs, afterwards = draw_working_program(seed, device)
        try:
            kinds = assert_same(program, *inputs, afterwards=afterwards).fused
        except Exception as error:
            raise AssertionError(f"seed {seed}, input strides {[one.stride() for one in inputs]}:\n{source}") from error
        words.update(word for kind in kinds for word in kind.split(" + "))
    return words


@pytest.mark.parametrize("first", [0, 60])
def test_random_programs(first, device):
    words = check(range(first, first + 60), device)
    assert words.keys() >= {"batch norm", "depthwise", "residual", "branch", "gate", "gated halves", "layer norm"}


if __name__ == "__main__":
    print(check(range(int(sys.argv[2]), int(sys.argv[3])), sys.argv[1]))
