"""The benchmark's results as text."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from rich import box
from rich.table import Column, Table
from rich.text import Text

from chanwise._bench.measure import Bench, Rows, Times
from chanwise._options.problem_line import pass_of
from chanwise._terminal import print_wide


def heading(bench: Bench) -> str:
    return (
        f"{bench.machine.name}: streams {bench.rates.bytes / 1e3:,.0f} GB/s, "
        f"multiplies matrices at {2 * bench.rates.multiply_adds / 1e6:.4g} TFLOP/s ({bench.rates.source})"
        + ("" if bench.peer is None else f"; compared with {bench.peer.name}")
    )


def print_table(rows: Rows, with_peer: bool) -> None:
    """One row for each case, with a line for each of its passes."""
    titles = ["time", "floor", "/ floor", *(["PyTorch", "speed-up"] if with_peer else [])]
    grid = Table(
        Column("case", overflow="fold", max_width=40),
        Column("pass", no_wrap=True),
        Column("algorithm", no_wrap=True),
        *(Column(title, justify="right", no_wrap=True) for title in titles),
        box=box.HORIZONTALS,
        show_lines=True,
        padding=(0, 1, 0, 0),
        caption="Times are in microseconds.",
    )
    for case, results in rows:
        lines = [[pass_of(result.problem), result.algorithm, *_figures(result.times)] for result in results]
        grid.add_row(Text(case.label), *map("\n".join, zip(*(line[: 2 + len(titles)] for line in lines), strict=True)))
    if timed := [one.times for case, results in rows for one in results * (case.count or 1) if one.times is not None]:
        is_model = rows[0][0].count is not None
        summary = _figures(_combined(timed, sum if is_model else geometric_mean))
        grid.add_row("all layers" if is_model else "geometric mean", "", "", *summary[: len(titles)], style="bold")
    print_wide(grid)


def _figures(times: Times | None) -> list[str]:
    if times is None:
        return ["[red]WRONG[/]", "", "", "", ""]
    figures = [_number(times.ours_us), _number(times.floor_us), _ratio(times.ours_us / times.floor_us)]
    if times.peer_us is None:
        return [*figures, "", ""]
    return [*figures, _number(times.peer_us), _ratio(times.peer_us / times.ours_us)]


def _combined(timed: list[Times], combine: Callable[[Sequence[float]], float]) -> Times:
    peers = [times.peer_us for times in timed if times.peer_us is not None]
    return Times(
        ours_us=combine([times.ours_us for times in timed]),
        floor_us=combine([times.floor_us for times in timed]),
        peer_us=combine(peers) if len(peers) == len(timed) else None,
    )


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _ratio(value: float) -> str:
    return _number(value) + "x"
