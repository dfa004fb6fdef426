"""The benchmark's results as a picture of time against filter size."""

import itertools
import math
from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from chanwise._bench.measure import Rows, Times
from chanwise._options.problem_line import fields_of, line_of, pass_of

_CURVES = (("PyTorch", "peer_us", "tab:orange"), ("chanwise", "ours_us", "tab:blue"))


def figure_of(rows: Rows, machine: str) -> Figure:
    """A panel for each pass. Cases that differ only in filter and padding are joined by a line."""
    panels: dict[str, dict[str, dict[int, Times]]] = defaultdict(lambda: defaultdict(dict))
    filters = {}  # by their number of taps
    for case, results in rows:
        fields = fields_of(case.problems[0])
        swept = next((key for key in ("filter", "patch", "window") if key in fields), "filter")
        taps = math.prod(map(int, fields.get(swept, "1").split("x")))
        filters[taps] = fields.get(swept, "1")
        family = line_of({key: value for key, value in fields.items() if key not in (swept, "padding", "pass")})
        for result in results:
            if result.times is not None:
                panels[pass_of(result.problem)][family][taps] = result.times

    columns = max(len(panels), 1)
    figure = Figure(figsize=(3 + 2.5 * columns, 3.2), layout="constrained")
    all_axes = figure.subplots(1, columns, sharey=True, squeeze=False)[0]
    for axes, (title, families) in zip(all_axes, panels.items(), strict=False):
        axes.set(title=title, xscale="log", yscale="log", xlabel="filter")
        axes.set_xticks(list(filters), list(filters.values()), rotation=40, ha="right", rotation_mode="anchor")
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.margins(x=0.14, y=0.15)  # room for the times
        for points, marker in zip(families.values(), itertools.cycle("os^vD"), strict=False):
            _draw(axes, points, marker, with_times=len(families) == 1)
    all_axes[0].set_ylabel("microseconds")
    all_axes[0].yaxis.set_major_formatter("{x:,.10g}")
    curves = {str(line.get_label()): line for axes in all_axes for line in axes.lines}
    figure.legend(curves.values(), curves.keys(), loc="outside right center", frameon=False)
    names = {family for families in panels.values() for family in families}
    figure.suptitle(machine + (f": {names.pop()}" if len(names) == 1 else ""), wrap=True)
    return figure


def _draw(axes: Axes, points: dict[int, Times], marker: str, with_times: bool) -> None:
    """One family's curves. With times, each curve has that of its largest filter written above it."""
    sizes = sorted(points)
    for label, field, colour in _CURVES:
        if curve := [(taps, time) for taps in sizes if (time := getattr(points[taps], field))]:
            axes.plot(*zip(*curve, strict=True), color=colour, marker=marker, label=label)
            if with_times:
                time = curve[-1][1]
                text = f"{time:,.0f}" if time >= 10 else f"{time:.2g}"
                axes.annotate(text, curve[-1], (0, 6), textcoords="offset points", ha="center", color=colour)
    floors = [points[taps].floor_us for taps in sizes]
    axes.plot(sizes, floors, color="gray", linestyle="dashed", marker=".", label="floor", zorder=1.9)
