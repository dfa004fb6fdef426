"""`chanwise precompile`"""

import argparse
from pathlib import Path
from typing import Any

from chanwise import _core
from chanwise._cli import common

_SUMMARY = "compile the kernels for some layers ahead of time, with or without the GPU"
_EXAMPLES = """
  chanwise precompile --card h100 --output kernels --file log.txt
  CHANWISE_CACHE_DIR=kernels CHANWISE_NO_COMPILE=1 ./server

A program that uses the folder needs no compiler for these problems."""

_BATCH = 1024  # each job holds its problem, which takes kilobytes


def add_to(commands: Any) -> None:
    parser = common.add_report(commands, "precompile", _SUMMARY, _EXAMPLES, _run)
    common.add_problems(parser)
    target = parser.add_mutually_exclusive_group()
    common.add_gpu(target, "the first")
    common.add_card(target)
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="the folder to add to (default: the cache)")


def _run(options: argparse.Namespace) -> int:
    problems = common.problems_of(options)
    if (card := common.card_of(options)) is None:
        raise common.UsageError("there is no GPU here, so name one with --card")
    if (folder := options.output or _core.cache_folder()) is None:
        raise common.UsageError("there is no cache, as HOME is not set, so name a folder with --output")
    version = _core.find_compiler(card)[0]
    made: dict[str, Any]
    if card.is_amd:
        driver, made = "HIP 6", {"architecture": card.target, "hiprtc": version}
    else:
        driver, made = (
            f"a driver for CUDA {version.split('.')[0]}",
            {"architecture": card.architecture, "nvrtc": version},
        )

    for start in range(0, len(problems), _BATCH):
        batch = problems[start : start + _BATCH]
        jobs = [_core.start_precompile(problem, card, folder) for problem in batch]
        for line, count in zip(batch.lines, (job.new_kernels() for job in jobs), strict=True):
            if options.json:
                common.print_json(problem=line, **made, new_kernels=count)
            else:
                print(f"{count:2} new  {line}", flush=True)
    if not options.json:
        print(f"Saved in {folder}, for {card.target} and {driver} or newer")
    return 0
