"""The benchmark's results as a picture of time against filter size."""

import itertools
import math
from collections import defaultdict

from matplotlib.figure import Figure

from chanwise._bench.measure import Rows, Times
from chanwise._words import line_of, pass_of, words_of

_CURVES = (("PyTorch", "peer_us", "tab:orange"), ("chanwise", "ours_us", "tab:blue"), ("floor", "floor_us", "gray"))


def figure_of(rows: Rows, machine: str) -> Figure:
    """A panel for each pass. Cases that differ only in filter and padding are joined by a line."""
    panels: dict[str, dict[str, dict[int, Times]]] = defaultdict(lambda: defaultdict(dict))
    filters = {}  # by their number of taps
    for case, results in rows:
        words = words_of(case.problems[0])
        swept = next((key for key in ("filter", "patch", "window") if key in words), "filter")
        taps = math.prod(map(int, words.get(swept, "1").split("x")))
        filters[taps] = words.get(swept, "1")
        family = line_of({key: value for key, value in words.items() if key not in (swept, "padding", "pass")})
        for result in results:
            if result.times is not None:
                panels[pass_of(result.problem)][family][taps] = result.times

    columns = max(len(panels), 1)
    figure = Figure(figsize=(2 + 4 * columns, 4.5), layout="constrained")
    all_axes = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for axes, (title, families) in zip(all_axes, panels.items(), strict=False):
        axes.set(title=title, xscale="log", yscale="log", xlabel="filter")
        axes.set_xticks(list(filters), list(filters.values()), rotation=45)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        for points, marker in zip(families.values(), itertools.cycle("os^vD"), strict=False):
            for label, field, colour in _CURVES:
                if curve := [(taps, time) for taps in sorted(points) if (time := getattr(points[taps], field))]:
                    axes.plot(*zip(*curve, strict=True), color=colour, marker=marker, label=label)
    all_axes[0].set_ylabel("microseconds")
    curves = {str(line.get_label()): line for axes in all_axes for line in axes.lines}
    all_axes[0].legend(curves.values(), curves.keys())
    names = {family for families in panels.values() for family in families}
    figure.suptitle(machine + (f": {names.pop()}" if len(names) == 1 else ""))
    return figure
