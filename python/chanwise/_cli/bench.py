"""`chanwise bench`"""

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import Any

from chanwise import _core
from chanwise._bench import report
from chanwise._bench.cases import SUITES, Case, cases_of, suite
from chanwise._bench.machines import machine_for
from chanwise._bench.measure import Bench, Result
from chanwise._cli import common
from chanwise._terminal import with_progress

_SUMMARY = "check and time layers, beside PyTorch and the hardware's limit"
_EXAMPLES = """
  chanwise bench --quick
  chanwise bench "depthwise input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16 layout=last"
  chanwise bench --suite large --json
  chanwise bench --model timm:convnext_tiny --batch 32
  chanwise bench --plot sweep.png

With nothing named, it times the depthwise layers of real networks. The floor is the time to stream the bytes
through memory once or, if that is longer, to do the multiply-adds at the rate of a large matrix product."""

_PICTURES = (".png", ".svg", ".pdf")


def add_to(commands: Any) -> None:
    parser = common.add_report(commands, "bench", _SUMMARY, _EXAMPLES, _run)
    common.add_problems(parser)
    parser.add_argument("--suite", action="append", default=[], type=str.lower, choices=SUITES, help="built-in cases")
    parser.add_argument("--quick", action="append_const", dest="suite", const="quick", help="short for --suite quick")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw time against filter size, of --suite sweep unless other cases are named",
    )
    common.add_device(parser)
    common.add_split(parser)
    model = parser.add_argument_group("a model's layers")
    model.add_argument("--model", metavar="timm:NAME", help="the model; no weights are fetched")
    model.add_argument("--batch", type=int, help="default: 64 on a GPU, 4 on the CPU")
    model.add_argument(
        "--dtype",
        choices=("float16", "bfloat16", "float32", "float64"),
        help="default: bfloat16 on a GPU, float32 on the CPU",
    )
    model.add_argument("--layout", choices=("first", "last"), help="where the channels are (default: last)")


def _run(options: argparse.Namespace) -> int:
    gpu = common.gpu_of(options)
    if options.plot is not None:
        _check_plot(options.plot)
    cases = _cases_of(options, gpu is not None)

    bench = Bench(machine_for(gpu), options.split)
    if not options.json:
        print(report.heading(bench), flush=True)
    rows = [(case, bench.measure_all(case)) for case in with_progress(cases, "Checking and timing")]
    if options.json:
        for case, results in rows:
            for result in results:
                _print_json(bench, case, result)
    else:
        report.print_table(rows, with_peer=bench.peer is not None)
    if options.plot is not None:
        from chanwise._bench.plot import figure_of

        figure_of(rows, bench.machine.name).savefig(options.plot)

    wrong = [result for _, results in rows for result in results if result.times is None]
    for result in wrong:
        print(f"chanwise: wrong result from {result.algorithm}: {_core.problem_line(result.problem)}", file=sys.stderr)
    return 1 if wrong else 0


def _cases_of(options: argparse.Namespace, on_gpu: bool) -> list[Case]:
    problems = common.problems_of(options, required=False)
    for problem in problems:
        if any(0 in view.shape for _, view, _ in list(_core.operands(problem).values())[:3]):
            raise common.UsageError(f"there is nothing to time in: {_core.problem_line(problem)}")
    cases = [*cases_of(problems), *(case for name in options.suite for case in suite(name, on_gpu))]
    if options.model is not None:
        if cases:
            raise common.UsageError("--model goes with no other cases")
        return _model_cases(options, on_gpu)
    if (options.batch, options.dtype, options.layout) != (None, None, None):
        raise common.UsageError("--batch, --dtype and --layout go with --model; a problem line has its own fields")
    return cases or suite("layers" if options.plot is None else "sweep", on_gpu)


def _model_cases(options: argparse.Namespace, on_gpu: bool) -> list[Case]:
    source, _, name = options.model.partition(":")
    if source != "timm":
        raise common.UsageError(f"--model must be timm:NAME, but is {options.model}")
    if options.batch is not None and options.batch < 1:
        raise common.UsageError("--batch must be at least 1")
    _require("timm", "--model", "timm")
    from chanwise._bench.layers import timm_layers

    try:
        return timm_layers(
            name,
            options.batch or (64 if on_gpu else 4),
            options.dtype or ("bfloat16" if on_gpu else "float32"),
            options.layout or "last",
        )
    except ValueError as error:
        raise common.UsageError(error) from None


def _check_plot(path: Path) -> None:
    """Before the timing, which may take minutes."""
    if path.suffix.lower() not in _PICTURES:
        raise common.UsageError(f"--plot must end in one of {', '.join(_PICTURES)}, but is {path}")
    if not path.parent.is_dir():
        raise common.UsageError(f"--plot is in a folder that does not exist: {path.parent}")
    _require("matplotlib", "--plot", '"chanwise[plot]"')


def _require(module: str, option: str, package: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise RuntimeError(f"{option} needs {module}: pip install {package}")


def _print_json(bench: Bench, case: Case, result: Result) -> None:
    times = result.times
    common.print_json(
        device=bench.machine.name,
        name=case.name,
        count=case.count or 1,
        problem=_core.problem_line(result.problem),
        algorithm=result.algorithm,
        right=times is not None,
        time_us=times and times.ours_us,
        floor_us=times and times.floor_us,
        torch_us=times and times.peer_us,
    )
