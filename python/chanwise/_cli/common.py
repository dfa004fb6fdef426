"""What the commands share: their help, their errors, and the arguments that name problems and GPUs."""

import argparse
import json
import re
import signal
import sys
from collections.abc import Callable
from typing import Any

from chanwise import _core
from chanwise._cli import interrupt
from chanwise._problem_list import ProblemList, read_list

_LONGEST_QUOTED = 1000


class UsageError(Exception):
    """A mistake in the command line, or in a file that it names."""


def add_parser(commands: Any, name: str, summary: str, examples: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"examples:{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def add_report(
    commands: Any, name: str, summary: str, examples: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    """A command that prints results, and whose failures are messages rather than tracebacks."""
    parser = add_parser(commands, name, summary, examples)
    parser.add_argument("--json", action="store_true", help="print each result as one line of JSON")

    def run_or_explain(options: argparse.Namespace) -> int:
        try:
            with interrupt.interruptible():
                return run(options)
        except UsageError as error:
            parser.exit(2, f"{parser.prog}: error: {error}\n")
        except (RuntimeError, MemoryError, OSError) as error:
            print(f"chanwise: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            sys.stderr.write(interrupt.MESSAGE)
            return 128 + signal.SIGINT

    parser.set_defaults(run=run_or_explain)
    return parser


def add_problems(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "lines",
        metavar="LINE",
        nargs="*",
        help="a problem line, which describes one layer, in quotes. Without pass= it means all passes",
    )
    parser.add_argument("--file", action="append", default=[], help="a file of problem lines, or a CHANWISE_LOG log")


def problems_of(options: argparse.Namespace, required: bool = True) -> ProblemList:
    """Each one once. It is empty only if neither a line nor a file is given."""
    try:
        texts = [*(("", line) for line in options.lines), *((f"{path}: ", read_list(path)) for path in options.file)]
    except (ValueError, OSError) as error:
        raise UsageError(error) from None
    problems = ProblemList(dict.fromkeys(line for source, text in texts for line in _parse(source, text)))
    if not problems and (required or texts):
        raise UsageError("no problem was given: give a LINE, or a --file that holds one")
    return problems


def _parse(source: str, text: str) -> list[str]:
    text = text.encode(errors="replace").decode()  # an argument may hold any bytes
    try:
        return _core.problem_lines(text)
    except ValueError as error:
        raise UsageError(f"{source}{error}{_pointer(text, str(error))}") from None


def _pointer(text: str, message: str) -> str:
    """The line that the parser's message is about, with the word that it quotes, or else the key it names, marked."""
    number, cause = re.findall(r"^(?:line (\d+): )?(.*)", message, re.DOTALL)[0]
    line = " ".join(re.split(r"\r\n?|\n", text)[int(number or 1) - 1].removeprefix("\ufeff").split())
    if len(line) > _LONGEST_QUOTED:
        return ""
    quoted = re.match(r"'(\S+)':", cause)
    word = re.escape(quoted[1]) if quoted else re.escape(cause.split()[0]) + r"=\S*"
    found = re.search(rf"(?<!\S){word}(?!\S)", line, re.IGNORECASE)
    return f"\n  {line}" + (f"\n  {' ' * found.start()}{'^' * len(found[0])}" if found else "")


def add_gpu(parser: Any, default: str = "the first, or else the CPU") -> None:
    parser.add_argument("--gpu", type=int, metavar="INDEX", help=f"the GPU to use (default: {default})")


def add_device(parser: argparse.ArgumentParser) -> Any:
    """Returns the group of options, of which at most one may be given."""
    group = parser.add_mutually_exclusive_group()
    add_gpu(group)
    group.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    return group


def gpu_of(options: argparse.Namespace) -> int | None:
    """None is the CPU."""
    count = 0 if getattr(options, "cpu", False) else _core.gpu_count()
    if options.gpu is None:
        return 0 if count > 0 else None
    if not 0 <= options.gpu < count:
        raise UsageError(f"there is no GPU {options.gpu}: this process sees {count}. `chanwise doctor` tells more.")
    return int(options.gpu)


def add_card(parser: Any) -> None:
    names = [card.name for card in _core.known_cards()]
    parser.add_argument(
        "--card",
        type=str.lower,
        choices=names,
        metavar="NAME",
        help=f"a model of GPU, which need not be present: {', '.join(names)}",
    )


def card_of(options: argparse.Namespace) -> _core.Gpu | None:
    """None is the CPU."""
    if options.card is not None:
        return next(card for card in _core.known_cards() if card.name == options.card)
    gpu = gpu_of(options)
    return None if gpu is None else _core.describe_gpu(gpu)


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", action="store_true", help="allow float32 on tensor cores, as PyTorch's default does")


def print_json(**fields: Any) -> None:
    print(json.dumps(fields, allow_nan=False), flush=True)
