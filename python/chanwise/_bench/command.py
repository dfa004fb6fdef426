"""`chanwise bench`"""

import argparse
from typing import Any

from rich.console import Console
from rich.progress import track

from chanwise import _core
from chanwise._bench import report
from chanwise._bench.cases import Case, case_of, suite
from chanwise._bench.machines import Cpu, Gpu
from chanwise._bench.measure import Bench

_SUMMARY = "check and time depthwise convolutions, beside the floor and PyTorch"
_EXAMPLES = """examples:
  chanwise bench --quick
  chanwise bench "depthwise input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16 layout=last"

The floor is the time to move the bytes once at the machine's copy rate or, if that is longer,
to do the multiply-adds at its matrix rate. It runs on the first GPU, or else on the CPU."""


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "bench", help=_SUMMARY, epilog=_EXAMPLES, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "cases",
        metavar="LINE",
        nargs="*",
        type=_case_argument,
        help="a problem line, in quotes; without pass= it means all three passes (default: layers of real networks)",
    )
    parser.add_argument("--quick", action="store_true", help="time only a few of the default layers")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    # A pipe has no width, and rich's guess of 80 columns would squeeze the table.
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    errors = Console(stderr=True, highlight=False, soft_wrap=True)

    on_gpu = _core.gpu_count() > 0
    bench = Bench(Gpu(0) if on_gpu else Cpu())
    console.print(report.heading(bench), markup=False, soft_wrap=True)
    cases: list[Case] = options.cases or suite(on_gpu, options.quick)
    progress = track(cases, "Checking and timing", console=errors, transient=True, disable=not errors.is_terminal)
    rows = [(case.label, [bench.measure(problem) for problem in case.problems]) for case in progress]
    console.print(report.table(rows, with_peer=bench.peer is not None))

    wrong = [result for _, results in rows for result in results if result.times is None]
    for result in wrong:
        errors.print(f"chanwise: wrong result from {result.algorithm}: {_core.problem_line(result.problem)}")
    return 1 if wrong else 0


def _case_argument(line: str) -> Case:
    try:
        return case_of(line)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
