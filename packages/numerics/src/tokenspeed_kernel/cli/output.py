"""What a command hands back, and how its text is laid out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import sys
import textwrap
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import attrs

from tokenspeed_kernel.benchmark.console import format_table
from tokenspeed_kernel.benchmark.report import shape_label
from tokenspeed_kernel.selection.files import printable_lines


@attrs.frozen
class Outcome:
    """The same answer as text and as JSON data. A `failure` is printed on stderr and makes the exit status 1."""

    text: str
    data: object
    failure: str | None = None


def width() -> int:
    """The terminal's width, or 80 in a pipe."""
    return shutil.get_terminal_size().columns


def wrap(text: str, indent: int = 0, hanging: int = 2) -> str:
    """Breaks each line between words only, so that names stay whole."""
    wrapper = textwrap.TextWrapper(
        width(), " " * indent, " " * (indent + hanging), break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, printable_lines(text).splitlines()))


def fitted_table(headers: Sequence[str], rows: Sequence[Sequence[str]], **columns: Collection[str]) -> str:
    return format_table(headers, rows, **columns, width=width())


def split_shapes(shapes: Sequence[Mapping[str, object]]) -> tuple[list[str], str]:
    """The keys in which `shapes` differ, and a label for what they have in common."""
    keys = dict.fromkeys(key for shape in shapes for key in shape)
    varying = [key for key in keys if any(shape.get(key) != shapes[0].get(key) for shape in shapes)]
    return varying, shape_label({key: value for key, value in shapes[0].items() if key not in varying})


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def tell(message: str) -> None:
    """On stderr. A message may quote a file."""
    print(printable_lines(message), file=sys.stderr)


def exit_status(program: str, run: Callable[[], int]) -> int:
    """For a shell, where bad input is one line on stderr rather than a traceback."""
    try:
        return run()
    except BrokenPipeError:
        discard_stdout()
        return 1  # The run is unfinished, so it is not a pass.
    except (ValueError, OSError) as error:
        tell(f"{program}: error: {error}")
        return 2
    except KeyboardInterrupt:
        tell(f"{program}: interrupted")
        return 130


def discard_stdout() -> None:
    """For when the reader, say `head`, has seen enough. This keeps the flush at exit quiet."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@contextlib.contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Keeps what plugins, compilers and C libraries print out of stdout, and gives warnings one line each."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            yield
    finally:
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
