"""A user's files: reading JSON within limits, replacing a file whole, and text that is safe to show or share."""

from __future__ import annotations

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from tokenspeed_kernel.selection._sharing import swap_in

__all__ = [
    "LimitError",
    "check_limits",
    "is_stream",
    "parse_json",
    "printable",
    "printable_lines",
    "read_json",
    "read_limited",
    "without_home",
    "write_atomically",
]

MOST_BYTES = 128_000_000
MOST_VALUES = 10_000_000  # Each takes far more memory than its text.
MOST_DIGITS = 30  # JSON's integers have no limit, and arithmetic with floats has.


class LimitError(ValueError):
    """A file is past a limit. The message does not name it."""


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise LimitError(f"it is larger than the limit of {MOST_BYTES // 10**6} MB")


def check_limits(data: bytes) -> None:
    _check_size(len(data))
    if sum(map(data.count, b",[{")) > MOST_VALUES:
        raise LimitError(f"it holds more than the limit of {MOST_VALUES:,} values")


def read_limited(path: Path) -> bytes:
    with path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        data = file.read(MOST_BYTES + 1)  # A pipe or a device has no size.
    _check_size(len(data))
    return data


def _integer(digits: str) -> int:
    if len(digits) > MOST_DIGITS:
        raise LimitError(f"the number {digits[:MOST_DIGITS]}... is too large: the limit is {MOST_DIGITS} digits")
    return int(digits)


def parse_json(data: bytes) -> Any:
    """Raises ValueError. It takes bytes, so that a BOM and UTF-16 are understood."""
    check_limits(data)
    if not data.strip():
        raise ValueError("it is empty")
    try:
        return json.loads(data, parse_int=_integer)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_json(path: str | os.PathLike[str], kind: str) -> Any:
    """Raises OSError, or a ValueError that names the file and the limit, or else says that it is not `kind`."""
    try:
        return parse_json(read_limited(Path(path).expanduser()))
    except LimitError as error:
        raise ValueError(f"{path} is refused: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} is not {kind}: {error}") from None


def is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def write_atomically(text: str, path: str | os.PathLike[str]) -> None:
    """A reader sees the old file or the new one, which keeps the old one's permissions."""
    target = Path(path).expanduser()
    if is_stream(target):  # A pipe or a device has to be written to, not replaced.
        target.write_text(text, encoding="utf-8")
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    swap_in(text.encode(), target, target.with_name(f".{target.name}.{uuid.uuid4().hex}"), shared=False)


def without_home(text: Any) -> Any:
    """Text for a file that may be shared: the home folder, which names its user, becomes `~`. Other values pass."""
    if not isinstance(text, str) or os.sep not in text:
        return text
    home = os.path.expanduser("~")
    homes = {home.rstrip(os.sep), os.path.realpath(home).rstrip(os.sep)} - {""} if os.path.isabs(home) else set()
    names = "|".join(map(re.escape, sorted(homes, key=len, reverse=True)))
    return re.sub(rf"(?:{names})(?![\w-]|\.\w)", "~", text) if names else text


def _escaped(text: str, kept: str = "") -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def printable(text: str, limit: int = 400) -> str:
    """Text from a file as one line that is safe to show: controls and lone surrogates become escapes."""
    return _escaped(text if len(text) <= limit else text[: limit - 3] + "...")


def printable_lines(text: str) -> str:
    """A whole message or report, in which only line feeds and tabs are left to the terminal."""
    return "\n".join(_escaped(line, kept="\t") for line in text.split("\n"))
