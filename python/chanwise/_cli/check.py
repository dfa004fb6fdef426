"""`chanwise check`"""

import argparse
import math
from collections.abc import Iterable
from itertools import chain
from typing import Any

from chanwise import _core
from chanwise._bench.machines import machine_for
from chanwise._cli import common

_SUMMARY = "compare every algorithm's results with a float64 reference"
_EXAMPLES = """
  chanwise check
  chanwise check "depthwise input=3x58x29x37 filter=13x13 stride=2 padding=same dtype=float16 layout=last"
  chanwise check --file log.txt
  chanwise check --random 500 --seed 7

Every element is compared, on random data and again on integers with some NaNs and Infs, and the error
is given as a fraction of what the manual allows. The reference is slow, so keep to a few images. Without a
problem, it checks small ones that reach every algorithm."""

_PROBLEMS = """
depthwise input=3x5x29x37 filter=13x13 padding=same bias=yes dtype=float16
depthwise input=2x12x14x14 filter=27x27 padding=same dtype=bfloat16 layout=last
depthwise input=2x24x19x23 filter=3x3 stride=2 padding=same bias=yes activation=hswish residual=yes layout=last
depthwise input=3x24x11x19 filter=7x7 padding=same bias=yes dtype=bfloat16 layout=last
depthwise input=2x3x9x10 filter=4x3 stride=2 transposed=yes multiplier=2 dtype=float64
depthwise input=1x3x7x9x11 filter=3x5x3 padding=1 padding_mode=reflect dilation=1x1x2 dtype=float16
depthwise input=2x6x301 filter=5 padding=2 dtype=bfloat16 input.alignment=2
depthwise input=3x8x18x40 filter=9x9 padding=same bias=yes activation=relu weight_scales=yes output_scale=512 dtype=int8
causal input=2x24x133 filter=4 bias=yes activation=silu initial_states=yes final_states=yes dtype=bfloat16 layout=last
causal input=2x6x133 filter=3 seq_idx=yes
causal input=2x24x133 filter=3 input_gate=yes output_gate=yes dtype=bfloat16 layout=last
causal input=2x6x133 filter=4 dilation=9 adds_input=yes
causal input=2x6x133 filter=21 bias=yes
depthwise input=2x1x90 filter=11 stride=4 multiplier=16 bias=yes
causal_update input=3x24x2 filter=4 slots=5 rows=4 cache_seqlens=yes dtype=float16
depthwise input=2x6x13x16 filter=5x5 padding=same labels=uint8 dtype=float16
correlation input=2x40x13x22 patch=9 mean=yes dtype=float16
correlation input=1x19x12x17 patch=5 patch_dilation=2 window=3 stride=2 padding=1 layout=last
correlation input=1x12x9x14 patch=3x7 padding=-1 measure=difference dtype=bfloat16
correlation input=2x24x5x28 groups=2 patch=1x24 one_sided=yes mean=yes dtype=float16
pyramid input=2x35x13x22 dtype=float16
lookup input=2x40x13x22 dtype=bfloat16 layout=last
lookup input=1x19x5x17 second=5x40 levels=3 radius=2 stereo=yes
volume_lookup input=2x3x21x5x7 levels=3
norm input=3x24x14x14 activation=silu weight=yes running_mean=yes mean=yes dtype=bfloat16 layout=last
norm input=9x24x7x7 activation=silu residual=yes branch=yes
depthwise_block input=4x32x24x24 filter=3x3 padding=1 stride=2 before=relu6 after=relu6 dtype=bfloat16
depthwise_block input=2x30x20x24 filter=3x3 padding=1 bias=yes gate=gelu dtype=bfloat16
depthwise_block input=3x16x200 filter=31 padding=15 gate_before=sigmoid after=silu dtype=float16
layer_norm input=3x96x7x9 weight=yes bias=yes dtype=bfloat16 layout=last weight.dtype=float32
gate input=3x40x9x12 gate=3x40x1x1 residual=yes activation=sigmoid dtype=float16 layout=last
glu input=2x10x9x12 activation=gelu
sliding_window input=2x5x9x12 window=3 padding=1 dilation=1x2 innermost=positions dtype=float16
pad input=2x3x7x9 padding=0x0x2:-1x3 mode=reflect
pad input=5x12 padding=2 value=-3 dtype=int8
local_share input=5x24x6x12 outputs=40 filter=3 tiles=2x3 padding=1 dtype=float16 layout=last
local_share input=2x10x9x9 outputs=6 filter=3 tiles=2 groups=2 stride=2
fused_wgrad input=3x24x9x11 outputs=40 filter=3 padding=1 alpha=0.5 beta=2 dtype=bfloat16 layout=last
fused_wgrad input=2x10x9x7 outputs=12 filter=2x3 stride=2
quantized_conv input=2x24x9x11 outputs=40 filter=3 padding=1 output.dtype=int32 dtype=int8 layout=last
quantized_conv input=2x6x9x11 outputs=6 groups=6 filter=3 affine=yes activation=silu output.dtype=int8
"""


def add_to(commands: Any) -> None:
    parser = common.add_report(commands, "check", _SUMMARY, _EXAMPLES, _run)
    common.add_problems(parser)
    parser.add_argument("--random", type=_count, metavar="COUNT", help="also check so many random problems")
    parser.add_argument("--seed", type=_count, help="which random problems (default: 0)")
    common.add_device(parser)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to {2**32 - 1}, but got {text!r}")
    return int(text)


def _problems(options: argparse.Namespace) -> Iterable[_core.Problem]:
    given = common.problems_of(options, required=False)
    if options.random is None and options.seed is None:
        return given or _core.parse_problems(_PROBLEMS)
    if not options.random:
        raise common.UsageError("random problems need --random with a count of at least 1")
    first = (options.seed or 0) << 32
    return chain(given, map(_core.random_problem, range(first, first + options.random)))


def _findings(problem: _core.Problem, gpu: int | None) -> dict[str, _core.Finding]:
    """The worst of each algorithm that takes the problem."""
    candidates = _core.explain(problem, None if gpu is None else _core.describe_gpu(gpu), True)
    plans = [_core.Plan(problem, gpu, one.algorithm) for one in candidates if not one.refusal]
    trials = [_core.Trial(problem, non_finite=non_finite) for non_finite in (False, True)]
    return {
        plan.algorithm: max(
            (_core.Calls(trial, plan, gpu).check() for trial in trials),
            key=lambda finding: (bool(finding.fault), finding.share_of_bound),
        )
        for plan in plans
    }


def _run(options: argparse.Namespace) -> int:
    problems = _problems(options)
    machine = machine_for(common.gpu_of(options))
    verdicts = []
    for problem in problems:
        line = _core.problem_line(problem)
        for name, finding in _findings(problem, machine.gpu).items():
            verdicts.append(right := not finding.fault)
            error = finding.share_of_bound
            if options.json:
                share = error if math.isfinite(error) else None
                common.print_json(problem=line, algorithm=name, right=right, share_of_bound=share)
            else:
                print(f"{'ok' if right else 'WRONG':6}{error:5.0%}  {name:16}{line}", flush=True)
                if not right:
                    print(f"{'':13}{finding.fault}", flush=True)
    if not options.json:
        print(f"{machine.name}: {sum(verdicts)} of {len(verdicts)} results are right.")
    return 0 if all(verdicts) else 1
