"""Writes results into the manual, between `<!-- generated: NAME -->` and `<!-- end -->`, and draws the plot."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from chanwise import _core
from chanwise._bench.cases import passes_of
from chanwise._bench.machines import Rates
from chanwise._options.problem_line import fields_of

from _tables import rows
from _tables.results import Result, Results

ROOT = Path(__file__).resolve().parents[2]
PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
PLOT = "docs/training.svg"

_MARKS = "¹²³⁴⁵⁶⁷⁸⁹"
_COLOURS = {"eager": "#b4b9c0", "compile": "#7d858f", "chanwise": "#1f77b4", "compile+chanwise": "#0b4775"}


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


class _Table:
    """The results of one table. Those from another setup than most of the page's get a footnote."""

    def __init__(self, results: Results, name: str) -> None:
        self._cells = {cell[1:]: result for cell, result in results.items() if cell[0] == name}
        self._setups = [_usual_setup(results)]

    def has(self, row: str) -> bool:
        return (row, "chanwise") in self._cells

    def figure(self, row: str, column: str, name: str) -> float | None:
        return self._cells[row, column].figures.get(name) if (row, column) in self._cells else None

    def cell(self, row: str, column: str, *names: str) -> str:
        figures = [value for name in names if (value := self.figure(row, column, name)) is not None]
        return " / ".join(map(_number, figures)) + self._mark(self._cells[row, column]) if figures else ""

    def _mark(self, result: Result) -> str:
        if result.setup not in self._setups:
            self._setups.append(result.setup)
        index = self._setups.index(result.setup)
        return _MARKS[index - 1] if index else ""

    def text(self, labels: Sequence[str], titles: Iterable[str], body: Iterable[Sequence[str]]) -> str:
        titles = list(titles)
        lines = [[*labels, *titles], ["---"] * len(labels) + ["---:"] * len(titles), *body]
        table = "\n".join(f"| {' | '.join(line)} |".replace("  ", " ") for line in lines)
        return "\n\n".join([table, *(f"{mark} {note}." for mark, note in zip(_MARKS, self._setups[1:], strict=False))])


def _usual_setup(results: Results) -> str:
    return Counter(results[cell].setup for cell in sorted(results)).most_common(1)[0][0]


def _rates(results: Results) -> Rates:
    return Rates(**results["layers", "rates", ""].figures)


def _input(line: str) -> str:
    fields = fields_of(_core.parse_problem(line))
    return f"{fields['input']}, {fields['dtype']}, channels-{fields.get('layout', 'first')}"


def _setup(results: Results) -> str:
    rates = _rates(results)
    return (
        f"Measured on: {_usual_setup(results)}. That GPU streams {rates.bytes / 1e6:.2f} TB/s, and multiplies 16-bit "
        f"matrices at {2 * rates.multiply_adds / 1e6:.0f} TFLOP/s."
    )


def _training(results: Results) -> str:
    table = _Table(results, "training")

    def memory(row: str) -> str:
        sizes = [table.figure(row, column, "GiB") for column in ("eager", "chanwise")]
        return "" if None in sizes else " → ".join(f"{size:.1f}" for size in sizes)

    body = (
        [name, str(batch), *(table.cell(name, column, "ms") for column in rows.TRAINING), memory(name)]
        for name, _, batch in rows.NETWORKS
        if table.has(name)
    )
    return table.text(["Network"], ["Batch", *rows.TRAINING.values(), "Peak memory, GiB"], body)


def _inference(results: Results) -> str:
    table = _Table(results, "inference")
    names = filter(table.has, (network.name for network in rows.NETWORKS))
    body = (
        [name, str(rows.INFERENCE_BATCH), *(table.cell(name, column, "ms") for column in rows.INFERENCE)]
        for name in names
    )
    return table.text(["Network"], ["Batch", *rows.INFERENCE.values()], body)


def _layers(results: Results) -> str:
    table, body = _Table(results, "layers"), []
    for line in filter(table.has, rows.LAYERS):
        problem = _core.parse_problem(line)
        times = (table.cell(line, column, "forward", "grad_input", "grad_weight") for column in rows.CONVOLUTIONS)
        floor = _number(_rates(results).floor_us(problem, on_gpu=True))
        body.append([rows.LAYERS[line], _input(line), fields_of(problem)["filter"], *times, floor])
    return table.text(["Network", "Input", "Filter"], [*rows.CONVOLUTIONS.values(), "Floor"], body)


def _operators(results: Results) -> str:
    table, body = _Table(results, "operators"), []
    for row in filter(table.has, rows.OPERATOR_LINES):
        line = rows.OPERATOR_LINES[row]
        floor = sum(_rates(results).floor_us(problem, on_gpu=True) for problem in _forward_and_backward(line))
        body.append([row, _input(line), *(table.cell(row, column, "us") for column in rows.OPERATORS), _number(floor)])
    return table.text(["Operator", "Input"], [*rows.OPERATORS.values(), "Floor"], body)


def _forward_and_backward(line: str) -> Sequence[_core.Problem]:
    """With both gradients in one pass, where the operator has that."""
    forward, *_, last = _core.parse_problems(line)
    return [forward, last] if fields_of(last)["pass"] == "backward" else passes_of(line)


def _overhead(results: Results) -> str:
    table = _Table(results, "overhead")
    body = (
        [title, *(table.cell(row, column, "forward", "both") for column in rows.CONVOLUTIONS)]
        for row, title in rows.OVERHEAD.items()
    )
    return table.text(["Call"], rows.CONVOLUTIONS.values(), body)


def _steps(results: Results) -> dict[rows.Network, dict[str, float]]:
    """The training steps that the plot shows, in milliseconds. They are all from one setup, to be comparable."""
    usual = {cell: result for cell, result in results.items() if result.setup == _usual_setup(results)}
    steps = {
        network: {
            column: usual[cell].figures["ms"]
            for column in rows.TRAINING
            if (cell := ("training", network.name, column)) in usual
        }
        for network in rows.NETWORKS
    }
    return {network: times for network, times in steps.items() if {"eager", "chanwise"} <= times.keys()}


def _plot(results: Results) -> str:
    gains = (f"{one.name} {times['eager'] / times['chanwise']:.1f}" for one, times in _steps(results).items())
    return f"![How many times as fast a training step is with cw.accelerate: {', '.join(gains)}.]({PLOT})"


_BLOCKS: dict[str, Callable[[Results], str]] = {
    block.__name__.removeprefix("_"): block
    for block in (_setup, _training, _inference, _layers, _operators, _overhead, _plot)
}


def filled(text: str, results: Results) -> str:
    def block(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n\n{_BLOCKS[match[1]](results)}\n\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->.*?<!-- end -->", block, text, flags=re.DOTALL)


def draw(results: Results, path: Path = ROOT / PLOT) -> None:
    """A panel for each network, as their times differ tenfold."""
    import matplotlib
    from matplotlib.figure import Figure

    steps = _steps(results)
    columns = [column for column in rows.TRAINING if any(column in times for times in steps.values())]
    figure = Figure(figsize=(11, 1.3 + 0.35 * len(columns)), layout="constrained")
    panels = figure.subplots(1, len(steps), sharey=True, squeeze=False)[0]
    for axes, (network, times) in zip(panels, steps.items(), strict=True):
        bars = axes.barh(list(map(columns.index, times)), times.values(), 0.75, color=list(map(_COLOURS.get, times)))
        gains = {column: f", {times['eager'] / time:.1f}x" * (column != "eager") for column, time in times.items()}
        axes.bar_label(bars, [f"{time:.0f} ms{gains[column]}" for column, time in times.items()], padding=3, size=9)
        axes.set_title(f"{network.name}\nbatch {network.batch}", loc="left", size=10)
        axes.set(xlim=(0, 1.7 * max(times.values())), xticks=[])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    panels[0].set_yticks(range(len(columns)), [rows.TRAINING[column].replace("`", "") for column in columns])
    panels[0].invert_yaxis()
    figure.supxlabel(f"Time of a training step under bfloat16 autocast. {_usual_setup(results)}.", size=9)
    with matplotlib.rc_context({"svg.hashsalt": "chanwise"}):  # the same results give the same file
        figure.savefig(path, metadata={"Date": None})
