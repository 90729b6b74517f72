"""Plain-text tables for reports and commands."""

from __future__ import annotations

import io
from collections.abc import Collection, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenspeed_kernel.selection.files import printable_lines

__all__ = ["format_table"]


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
