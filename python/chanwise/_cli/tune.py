"""`chanwise tune`"""

import argparse
from typing import Any

from chanwise import _core
from chanwise._cli import common
from chanwise._tune import count_gpus, tune_one

_SUMMARY = "time the candidate kernels for some layers on a GPU, and save the fastest"
_EXAMPLES = """
  chanwise tune "depthwise input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16"
  CHANWISE_LOG=1 python train.py 2> log.txt; chanwise tune --file log.txt

Every later run on this model of GPU uses the winners."""


def add_to(commands: Any) -> None:
    parser = common.add_report(commands, "tune", _SUMMARY, _EXAMPLES, _run)
    common.add_problems(parser)
    common.add_gpu(parser, "the first")
    parser.add_argument("--dry-run", action="store_true", help="only print the problems; this needs no GPU")


def _run(options: argparse.Namespace) -> int:
    problems = common.problems_of(options)
    if options.dry_run:
        for line in problems.lines:
            common.print_json(problem=line) if options.json else print(line)
        return 0
    count_gpus()
    gpu = common.gpu_of(options) or 0
    for problem in problems:
        tuned = tune_one(problem, gpu)
        if options.json:
            common.print_json(**tuned._asdict())
        else:
            print(
                f"{tuned.untuned_us:8.1f} -> {tuned.time_us:8.1f} us  {tuned.algorithm:8}  {tuned.problem}", flush=True
            )
    if not options.json:
        print(f"Saved in {_core.tuning_file(gpu)}")
    return 0
