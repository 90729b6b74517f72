"""Progress on stderr: a bar on a terminal, an occasional line in a log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from tokenspeed_kernel.selection.files import printable

__all__ = ["progress"]

_SECONDS_BETWEEN_LINES = 2.0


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
