"""`chanwise tune`"""

import argparse
import json
from typing import Any

from chanwise import _core
from chanwise._tune import count_gpus, read_problems, tune_one

_SUMMARY = "time the candidate schedules of problems on a GPU, and save the winners"
_EXAMPLES = """examples:
  chanwise tune "depthwise input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16"
  CHANWISE_LOG=1 python train.py 2> log.txt; chanwise tune --file log.txt

Every later run on this kind of card uses the winners."""


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "tune", help=_SUMMARY, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "lines", metavar="LINE", nargs="*", help="a problem line, in quotes; without pass= it means all three passes"
    )
    parser.add_argument("--file", action="append", default=[], help="a file of problem lines, or a CHANWISE_LOG log")
    parser.add_argument("--gpu", type=int, default=0, help="the index of the GPU (default: 0)")
    parser.add_argument("--dry-run", action="store_true", help="only print the problems; this needs no GPU")
    parser.add_argument("--json", action="store_true", help="print each result as one line of JSON")
    parser.set_defaults(run=lambda options: _run(options, parser))


def _run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    try:
        given = [*map(_core.parse_problems, options.lines), *map(read_problems, options.file)]
    except (ValueError, OSError) as error:
        parser.error(str(error))
    problems = {_core.problem_line(problem): problem for some in given for problem in some}
    if not problems:
        parser.error("there is no problem to tune: give a LINE, or a --file that holds one")
    if options.dry_run:
        print(*problems, sep="\n")
        return 0
    if not 0 <= options.gpu < (count := count_gpus()):
        parser.error(f"--gpu must be from 0 to {count - 1}")

    for problem in problems.values():
        tuned = tune_one(problem, options.gpu)
        row = f"{tuned.untuned_us:8.1f} -> {tuned.time_us:8.1f} us  {tuned.algorithm:8}  {tuned.problem}"
        print(json.dumps(tuned._asdict()) if options.json else row, flush=True)
    if not options.json:
        print(f"Saved in {_core.tuning_file(options.gpu)}")
    return 0
