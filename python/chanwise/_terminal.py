"""Tables and progress bars."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

_Item = TypeVar("_Item")


def print_wide(table: Table) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120  # A pipe has no width, and rich's guess of 80 columns would squeeze the table.
    console.print(table)


def with_progress(items: Iterable[_Item], activity: str) -> Iterable[_Item]:
    """Shows a bar on stderr while they last, if that is a terminal."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield from items
        return
    with Progress(console=console, transient=True) as progress:
        yield from progress.track(items, description=activity)
