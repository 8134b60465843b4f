"""Tables and figures for a terminal, in which users' text is only ever text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from inprocess import _text


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(box=None, pad_edge=False)
    for header in headers:
        grid.add_column(header, overflow="fold")
    for row in rows:
        grid.add_row(*(Text("" if cell is None else _text.one_line(str(cell))) for cell in row))
    console = Console()
    if not console.is_terminal:  # For `grep`, one row is one line.
        console.width = 10_000
    with console.capture() as captured:
        console.print(grid)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
