"""Makes the GPU tables of docs/benchmarks.md, and the README's plot.

    python bench/tables.py measure new.jsonl                          # on a GPU; needs timm
    python bench/tables.py measure new.jsonl --only "training ConvNeXt"
    python bench/tables.py render new.jsonl                           # anywhere; needs matplotlib

`measure` compiles in many processes at once, and pauses them all while one is timed. It appends each result to the file
as it arrives, so a run that is cut off keeps what it has. `render` merges such files into bench/results.jsonl, where
the figures that they lack stay as they were, and rewrites the tables and the plot from that.
"""

import argparse
import math
import os
import re
import signal
import sys
from pathlib import Path

# The jobs are forked, which they can be only while this process has not touched CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

from _tables import page, results, scheduler

TABLES = ("training", "inference", "layers", "operators", "overhead")


def measure(options: argparse.Namespace) -> int:
    from _tables import networks, operators
    from _tables.timing import Setup

    setup = Setup.here(options.small)
    if setup.device == "cpu" and not options.small:
        sys.exit("These tables need a GPU. --small tries the script out without one.")
    jobs = [*networks.jobs(setup), *operators.jobs(setup)]
    jobs = [job for job in jobs if job.name.split()[0] in options.tables and re.search(options.only, job.name)]
    if not jobs:
        sys.exit("No job has such a name.")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the jobs end too
    with options.output.open("a") as output:
        missing = scheduler.run(jobs, lambda result: results.append(result, output), options.jobs, options.seconds)
    for job in missing:
        print(f"not measured: {job.name}", file=sys.stderr)
    return 1 if missing else 0


def render(options: argparse.Namespace) -> int:
    merged = results.read(results.STORED, *options.files)
    results.store(merged)
    for path in page.PAGES:
        path.write_text(page.filled(path.read_text(), merged))
    page.draw(merged)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("measure", help="time the tables' cells")
    command.set_defaults(run=measure)
    command.add_argument("output", type=Path, help="the file to append the results to")
    command.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES, help="default: all")
    command.add_argument("--only", default="", metavar="REGEX", help="of a job's name: its table, row and column")
    command.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    command.add_argument(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="how many compile at once (%(default)s). 16 need 80 GB of GPU memory, and 1 needs 16 GB",
    )
    command.add_argument("--small", action="store_true", help="try the script out, on tiny inputs")

    command = commands.add_parser("render", help="rewrite the tables and the plot")
    command.set_defaults(run=render)
    command.add_argument("files", metavar="FILE", nargs="*", type=Path, help="new results")

    options = parser.parse_args()
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
