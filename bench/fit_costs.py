"""Fits the cost model's weights to a table of timings from `chanwise_sweep`, and says how well they choose.

The fit is least squares on the logarithms of the times. It stresses the differences between the schedules of one
problem, which decide the choice, and holds each weight near its present value unless the timings say otherwise. Every
fourth problem is left out of it, to judge the result.
"""

import argparse
import itertools
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

ROOT = Path(__file__).resolve().parents[1]
TABLE = ROOT / "src/ops/shared/cost_weights.h"
WEIGHT = re.compile(r'\{"([\w.]+)", ([\d.]+)\}')
# The algorithms that a group of weights acts on, where that is not the one of its name.
ALGORITHMS = {"grid": ".*", "gemm": "gemm.*|direct"} | dict.fromkeys(
    ("banded", "banded_gradient", "banded_gram", "banded_pipeline", "banded_planes", "banded_warpgroup"),
    "banded(_split)?",
)
SHARED_ERROR = 0.3  # how much an error counts that all schedules of a problem share
RESTRAINT = 0.5  # how much the logarithm of a weight's change counts, beside one timing's error
STEP = 0.05  # of a logarithm, for a slope


class Timings:
    def __init__(self, path: Path, sweep: Path, card: str) -> None:
        self.rows = [line.split("\t") for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        self.command = [str(sweep), "--replay", card]
        self.times = np.array([float(row[4]) for row in self.rows])
        self.problems = np.unique([row[0] for row in self.rows], return_inverse=True)[1]
        self.is_held_out = self.problems % 4 == 3

    def estimates(self, weights: Vector, algorithms: str = ".*") -> Vector:
        """Their logarithms. Those of other algorithms, and of schedules that are no longer listed, are NaN."""
        wanted = [bool(re.fullmatch(algorithms, row[1])) for row in self.rows]
        rows = "\n".join("\t".join(row) for row in itertools.compress(self.rows, wanted))
        output = subprocess.check_output([*self.command, *map(str, weights)], input=rows, text=True)
        estimates = np.full(len(self.rows), np.nan)
        estimates[wanted] = np.log(np.array(output.split(), float))
        return estimates

    def stressed(self, errors: Vector) -> Vector:
        errors = np.nan_to_num(errors)
        shared = np.bincount(self.problems, errors) / np.bincount(self.problems)
        return (errors - (1 - SHARED_ERROR) * shared[self.problems])[~self.is_held_out]

    def summary(self, estimates: Vector, among: NDArray[np.bool_]) -> str:
        among = among & np.isfinite(estimates)
        groups = [among & (self.problems == problem) for problem in np.unique(self.problems[among])]
        losses = [np.log(self.times[rows][estimates[rows].argmin()] / self.times[rows].min()) for rows in groups]
        error = np.median(np.abs(estimates - np.log(self.times))[among])
        return f"the first choice loses {np.expm1(np.mean(losses)):.1%}, the median error is {np.expm1(error):.1%}"


def improved(timings: Timings, names: list[str], first: Vector, weights: Vector, estimates: Vector) -> Vector:
    """One Gauss-Newton step in the weights' logarithms, which keeps them positive."""

    def slope(index: int) -> Vector:
        group = names[index].partition(".")[0]
        moved = weights * np.exp(STEP * (np.arange(len(names)) == index))
        return timings.stressed((timings.estimates(moved, ALGORITHMS.get(group, group)) - estimates) / STEP)

    with ThreadPoolExecutor() as pool:
        slopes = np.column_stack(list(pool.map(slope, range(len(names)))))
    matrix = np.vstack([slopes, RESTRAINT * np.eye(len(names))])
    errors = np.concatenate([timings.stressed(np.log(timings.times) - estimates), RESTRAINT * np.log(first / weights)])
    return weights * np.exp(np.linalg.lstsq(matrix, errors, rcond=None)[0].clip(-0.7, 0.7))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("timings", nargs="?", type=Path, default=ROOT / "bench/timings-h100.tsv")
    parser.add_argument("--card", default="h100", help="that the timings are from")
    parser.add_argument("--sweep", type=Path, default=ROOT / "build/chanwise_sweep")
    parser.add_argument("--steps", type=int, default=3, help="0 only judges the present weights")
    parser.add_argument("--write", action="store_true", help=f"put the new weights in {TABLE.name}")
    options = parser.parse_args()

    timings, source = Timings(options.timings, options.sweep, options.card), TABLE.read_text()
    table = {name: float(value) for name, value in WEIGHT.findall(source)}
    weights = first = np.array(list(table.values()))
    for step in range(options.steps + 1):
        estimates = timings.estimates(weights)
        print(f"step {step}, fitted problems: {timings.summary(estimates, ~timings.is_held_out)}")
        print(f"step {step}, the others:      {timings.summary(estimates, timings.is_held_out)}", flush=True)
        if step < options.steps:
            weights = improved(timings, list(table), first, weights, estimates)

    fitted = {name: f"{float(f'{value:.3g}'):g}" for name, value in zip(table, weights, strict=True)}
    for name, value in fitted.items():
        if float(value) != table[name]:
            print(f"{name:30} {table[name]:6g} -> {value}")
    if options.write:
        TABLE.write_text(WEIGHT.sub(lambda found: f'{{"{found[1]}", {fitted[found[1]]}}}', source))


if __name__ == "__main__":
    main()
