"""What `accelerate` has made of a model."""

from collections.abc import Iterator

from torch import nn

from chanwise.torch._accelerate.graphs import Graph
from chanwise.torch._accelerate.model import forward_of
from chanwise.torch._accelerate.rules import Decision

_OWN_CODE = "forward"


def explain(model: nn.Module) -> list[Decision]:
    """Prints what the latest call of an accelerated model fused, and why not the rest. Returns a row for each block.

    A row has the block's `kind`, the paths of its `layers`, and a `reason`, which is None if it is fused. The kind
    "forward" is a module that ran its own Python, so that nothing was fused across its children.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")
    if rows := list(_rows_of(model, "")):
        _print_table(rows)
    else:
        print("No accelerated module has run: call cw.accelerate(model), and then the model.")
    return rows


def _rows_of(module: nn.Module, path: str) -> Iterator[Decision]:
    def within(name: str) -> str:
        return f"{path}.{name}".strip(".")

    latest = forward.latest if (forward := forward_of(module)) else None
    if isinstance(latest, Graph):
        for decision in latest.decisions:
            yield decision._replace(layers=tuple(map(within, decision.layers)) or (path,))
        return
    if latest is not None:
        yield Decision(_OWN_CODE, (path,), latest.reason)
    for name, child in module.named_children():
        yield from _rows_of(child, within(name))


def _print_table(rows: list[Decision]) -> None:
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    from chanwise._terminal import print_wide

    groups: dict[tuple[str, str | None], list[Decision]] = {}
    for row in rows:
        groups.setdefault((row.kind, row.reason), []).append(row)
    blocks = [row for row in rows if row.kind != _OWN_CODE]
    table = Table(
        "block",
        Column("count", justify="right"),
        Column("first", overflow="fold"),
        "outcome",
        box=box.HORIZONTALS,
        caption=f"{sum(row.reason is None for row in blocks)} of {len(blocks)} blocks run on chanwise.",
    )
    for (kind, reason), same in sorted(groups.items(), key=lambda group: group[0][1] is not None):
        first = ", ".join(layer or "the model" for layer in same[0].layers)
        outcome = "fused" if reason is None else f"runs as written: {reason}"
        table.add_row(kind, str(len(same)), Text(first), Text(outcome))
    print_wide(table)
