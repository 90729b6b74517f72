"""Choosing an output file that no other process is using."""

from __future__ import annotations

import itertools
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID", "LOCAL_RANK")
_RESERVED = b"\n"
_RUN_STARTED_NS = time.time_ns()

# (pid, file) -> its modification time when that process last wrote it.
_written: dict[tuple[int, Path], int] = {}


def expand(template: str | os.PathLike[str]) -> Path:
    """An absolute path, with ``{rank}``, ``{pid}`` and ``~`` filled in."""
    text = os.fspath(template)
    if not text.strip():
        raise ValueError("The output path is empty: give a file name")
    text = text.replace("{rank}", _rank()).replace("{pid}", str(os.getpid()))
    return Path(os.path.expanduser(text)).absolute()


def claim(wanted: Path, *, replace_earlier_run: bool, is_same_kind: Callable[[Path], bool] = lambda path: True) -> Path:
    """Reserve ``wanted``. If it is another process's or of another kind, warn and reserve ``<stem>.<n><suffix>``."""
    wanted.parent.mkdir(parents=True, exist_ok=True)
    numbered = (wanted.with_name(f"{wanted.stem}.{n}{wanted.suffix}") for n in itertools.count(1))
    free = (path for path in itertools.chain([wanted], numbered) if is_same_kind(path))
    path = next(path for path in free if _reserve(path, replace_earlier_run))
    if not is_same_kind(wanted):
        warnings.warn(f"{wanted} is another kind of file, so this process writes {path.name}.", stacklevel=2)
    elif path != wanted:
        warnings.warn(
            f"{wanted} holds another process's output, so this one writes {path.name}. "
            "Put {rank} or {pid} in the name to give each process its own file.",
            stacklevel=2,
        )
    return path


def settle(path: Path) -> None:
    """After writing a claimed file, or giving up: remember it as ours, or remove an unused reservation."""
    with suppress(OSError):
        status = path.stat()
        if status.st_size == len(_RESERVED) and path.read_bytes() == _RESERVED:
            path.unlink()
        else:
            _written[os.getpid(), path] = status.st_mtime_ns


def _reserve(path: Path, replace_earlier_run: bool) -> bool:
    if path.exists() and not (path.is_file() or path.is_dir()):  # A pipe or a device cannot be overwritten.
        return True
    with path.open("ab", buffering=0) as file:
        # Ranks reach this point together. The file is locked, not a lock file, so that nothing is left behind.
        with suppress(ImportError, OSError):  # Windows and some network file systems have no such lock.
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
        status = os.fstat(file.fileno())
        if status.st_size == 0:
            file.write(_RESERVED)
            return True
        ours = _written.get((os.getpid(), path)) == status.st_mtime_ns
        if ours or (replace_earlier_run and status.st_mtime_ns < _RUN_STARTED_NS):
            os.utime(path)
            return True
        return False


def _rank() -> str:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return next((rank for name in _RANK_VARIABLES if (rank := os.environ.get(name, "").strip())), "0")
