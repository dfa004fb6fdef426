"""Measured figures, as lines of JSON."""

import contextlib
import json
from pathlib import Path
from typing import NamedTuple, TextIO

STORED = Path(__file__).resolve().parents[1] / "results.jsonl"


class Result(NamedTuple):
    table: str
    row: str
    column: str
    figures: dict[str, float]  # by their unit, or by their pass
    setup: str  # the hardware and the software


Results = dict[tuple[str, str, str], Result]


def append(result: Result, file: TextIO) -> None:
    figures = {name: float(f"{value:.5g}") for name, value in result.figures.items()}
    print(json.dumps(result._replace(figures=figures)._asdict()), file=file, flush=True)


def read(*paths: Path) -> Results:
    """A later result replaces an earlier one of its cell. A line that was cut off is skipped."""
    results = {}
    for line in (line for path in paths for line in path.read_text().splitlines()):
        with contextlib.suppress(json.JSONDecodeError):
            result = Result(**json.loads(line))
            results[result.table, result.row, result.column] = result
    return results


def store(results: Results) -> None:
    with STORED.open("w") as file:
        for cell in sorted(results):
            append(results[cell], file)
