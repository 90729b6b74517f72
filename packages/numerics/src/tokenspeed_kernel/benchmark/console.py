"""Plain-text tables, and progress on stderr: a bar on a terminal, an occasional line in a log."""

from __future__ import annotations

import contextlib
import io
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from tokenspeed_kernel.selection.files import printable, printable_lines

_SECONDS_BETWEEN_LINES = 2.0


def format_table(
    headers: Sequence[str],
    rows: Sequence[Sequence[str]],
    *,
    right: Collection[str] = (),
    prose: Collection[str] = (),
    width: int = 80,
) -> str:
    """Lays `rows` out within `width` if that can be done without cutting anything, and wider if not.

    Only the columns named in `prose` wrap, and only between words. Those in `right` are aligned right.
    """
    rows = [list(map(printable_lines, row)) for row in rows]
    columns = dict(zip(headers, zip(headers, *rows, strict=True), strict=True))
    natural = {
        header: max(cell_len(line) for cell in cells for line in cell.split("\n")) for header, cells in columns.items()
    }
    widths = dict(natural)
    for header in prose:
        widths[header] = max(cell_len(word) for cell in columns[header] for word in cell.split())
    gaps = len(headers) - 1
    gap = 2 if sum(widths.values()) + 2 * gaps <= width else 1
    for header in sorted(prose, key=natural.__getitem__):
        widths[header] = min(natural[header], widths[header] + max(0, width - sum(widths.values()) - gap * gaps))

    table = Table.grid(padding=(0, gap, 0, 0))
    for header in headers:
        table.add_column(width=widths[header], justify="right" if header in right else "left", overflow="fold")
    for row in (headers, ["-" * widths[header] for header in headers], *rows):
        table.add_row(*map(Text, row))  # Text, so that brackets in a name are not taken for markup.
    output = io.StringIO()
    # The height is given because rich ignores a lone width when TERM is "dumb".
    Console(file=output, width=sum(widths.values()) + gap * len(headers), height=1, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


@contextlib.contextmanager
def progress() -> Iterator[Callable[[int, int, str], None]]:
    """Yields `update(done, total, label)`."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _line_printer()
        return
    columns = BarColumn(12), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A refresh thread would take the interpreter from the calls being timed.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total, label: bar.update(
            task, completed=done, total=total, description=printable(label), refresh=True
        )


def _line_printer() -> Callable[[int, int, str], None]:
    due = time.monotonic()

    def update(done: int, total: int, label: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            print(f"[{done}/{total}] {printable(label)}", file=sys.stderr, flush=True)
            due = time.monotonic() + _SECONDS_BETWEEN_LINES

    return update
