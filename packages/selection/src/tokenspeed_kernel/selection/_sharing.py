"""Files and locks for several users: what is made in a folder is open to those who may write the folder."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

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
