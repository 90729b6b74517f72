"""A user's files: reading JSON within limits, replacing a file whole, locks, and text that is safe to show or share.

What is made in a folder is open to all the users who may write that folder.
"""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import os
import re
import stat
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import attrs

Record = TypeVar("Record", bound=attrs.AttrsInstance)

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


def load_record(
    record: type[Record], data: Any, /, *, ignore_unknown: bool = False, **nested: Callable[[Any], Any]
) -> Record:
    """An attrs record from a JSON object, checked by its validators. `nested` loads the fields that hold records.

    Raises a ValueError that says what is wrong.
    """
    if not isinstance(data, Mapping):
        raise ValueError(f"expected an object, found {data!r:.60}")
    known = attrs.fields_dict(record)
    if missing := [name for name, field in known.items() if field.default is attrs.NOTHING and name not in data]:
        raise ValueError(f"{missing[0]!r} is missing")
    if not ignore_unknown and (unknown := data.keys() - known.keys()):
        raise ValueError(f"{min(unknown)!r:.60} is not one of {', '.join(known)}")
    try:
        return record(
            **{name: nested[name](data[name]) if name in nested else data[name] for name in known if name in data}
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error.args[0]:.200}") from None


def load_records(record: type[Record], items: list[Any], label: str) -> list[Record]:
    """Unknown fields, which a later release may have written, are ignored. An error starts with `label`."""
    loaded = []
    for number, item in enumerate(items, 1):
        try:
            loaded.append(load_record(record, item, ignore_unknown=True))
        except ValueError as error:
            raise ValueError(f"{label} {number}: {error}") from None
    return loaded


def plain(value: object, nonfinite: Callable[[object], str | None] = lambda number: None) -> Any:
    """As strict JSON: tuples become lists, dtypes and the like text, and NaN and infinities what `nonfinite` gives."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else nonfinite(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, nonfinite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, nonfinite) for item in value]
    return str(value)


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


def brief(text: str, limit: int) -> str:
    """The start of a reason, on one line and fit to be shared."""
    return " ".join(without_home(text).split())[:limit]


def _escaped(text: str, kept: str = "") -> str:
    return text if text.isprintable() else "".join(c if c.isprintable() or c in kept else ascii(c)[1:-1] for c in text)


def printable(text: str, limit: int = 400) -> str:
    """Text from a file as one line that is safe to show: controls and lone surrogates become escapes."""
    return _escaped(text if len(text) <= limit else text[: limit - 3] + "...")


def printable_lines(text: str) -> str:
    """A whole message or report, in which only line feeds and tabs are left to the terminal."""
    return "\n".join(_escaped(line, kept="\t") for line in text.split("\n"))


_POLL_SECONDS = 0.05
_ACCESS_LIST = "system.posix_acl_access"


def share(descriptor: int, folder: Path) -> None:
    """Open a new file or folder to the other writers of the `folder` that holds it, who could replace it anyway."""
    outer, own = folder.stat(), os.fstat(descriptor)
    if not (bits := _shared_bits(outer)):
        return
    with contextlib.suppress(OSError):  # Some file systems have no owners or modes.
        if not outer.st_mode & stat.S_IWOTH:
            os.fchown(descriptor, -1, outer.st_gid)
        os.fchmod(descriptor, stat.S_IMODE(own.st_mode) | bits & (0o777 if stat.S_ISDIR(own.st_mode) else 0o666))


def _shared_bits(folder: os.stat_result) -> int:
    if os.name != "posix" or folder.st_mode & stat.S_ISVTX:  # As in /tmp, where each user's files are their own.
        return 0
    return 0o077 if folder.st_mode & stat.S_IWOTH else 0o070 if folder.st_mode & stat.S_IWGRP else 0


def keep_access(descriptor: int, replaced: Path) -> None:
    """Give a new file the permissions of the one that it replaces and, if this user may, its group and owner."""
    if os.name == "posix":
        old = replaced.stat()
        with contextlib.suppress(OSError):
            os.fchown(descriptor, -1, old.st_gid)
            os.fchown(descriptor, old.st_uid, -1)
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        if hasattr(os, "getxattr"):
            with contextlib.suppress(OSError):  # Most files have no such list.
                os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(replaced, _ACCESS_LIST))


def swap_in(data: bytes, target: Path, partial: Path, *, shared: bool) -> None:
    """Write `partial` and rename it, so that a reader sees the old file or the new one, with the same permissions.

    If there is no old one, `shared` opens the new one to the folder's other writers.
    """
    replaces = target.exists()
    try:
        with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600 if replaces else 0o666)) as file:
            if replaces:
                keep_access(file.fileno(), target)
            elif shared:
                share(file.fileno(), target.parent)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    if not folder.exists():
        make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            _share_path(folder)


def _share_path(path: Path) -> None:
    if _shared_bits(path.parent.stat()):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            share(descriptor, path.parent)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path, seconds: float) -> Iterator[None]:
    """Hold the lock file at `path`, whoever made it. Raises OSError, also after waiting for so many `seconds`."""
    import filelock

    make_folder(path.parent)
    with contextlib.ExitStack() as stack:
        try:
            mode = 0o644 | _shared_bits(path.parent.stat()) & 0o666
            stack.enter_context(filelock.FileLock(path, timeout=seconds, mode=mode))
            _share_path(path)
        except PermissionError:
            if os.name != "posix" or not path.is_file():
                raise
            _lock_read_only(stack.enter_context(path.open("rb")).fileno(), path, seconds)
        yield


def _lock_read_only(descriptor: int, path: Path, seconds: float) -> None:
    """filelock opens its file for writing, which the `flock` behind it does not need."""
    import fcntl

    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_POLL_SECONDS)
    raise TimeoutError(f"another process holds {path}")
