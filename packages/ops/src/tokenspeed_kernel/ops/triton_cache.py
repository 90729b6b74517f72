"""Triton's disk cache, made to outlast a folder that cannot be written and entries that a crash has emptied.

Triton raises in both cases, which would take its kernels out of selection. A program's own cache manager is left alone.
"""

from __future__ import annotations

import functools
import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from tokenspeed_kernel.ops.triton_support.library import triton

_FileCache: Any = triton.runtime.cache.FileCacheManager if triton else object
# Each binary, by the assembly that it is made from.
_BINARIES = {".ptx": ".cubin", ".amdgcn": ".hsaco"}


class MendingCache(_FileCache):  # type: ignore[misc]
    """One entry. A damaged one is a miss, and one that cannot be written goes to a temporary folder."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override=override, dump=dump)
        except OSError:
            if dump:
                raise
            self._move(key)

    def get_file(self, filename: str) -> str | None:
        path: str | None = super().get_file(filename)
        return path if path and _is_sound(path) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] = super().get_group(filename) or {}
        except (OSError, ValueError):
            return None
        kinds = {Path(name).suffix for name in group}
        is_whole = all(binary in kinds for assembly, binary in _BINARIES.items() if assembly in kinds)
        return group if group and is_whole and all(map(_is_sound, group.values())) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return str(super().put(data, filename, binary))
        except OSError:
            self._move(self.key)
            return str(super().put(data, filename, binary))

    def _move(self, key: str) -> None:
        self.cache_dir = os.path.join(_instead_of(triton.knobs.cache.dir).name, key)
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)


def _is_sound(path: str) -> bool:
    """After a crash a file may be empty, or hold zeros."""
    try:
        with open(path, "rb") as file:
            if path.endswith(".json"):
                json.load(file)
                return True
            return any(file.read(16))
    except (OSError, ValueError):
        return False


@functools.cache
def _instead_of(folder: str) -> tempfile.TemporaryDirectory[str]:
    """It is private to the user, and is removed when the process ends."""
    warnings.warn(
        f"Triton's cache {folder} cannot be written, so this process compiles into a temporary folder. "
        "Set TRITON_CACHE_DIR to a writable one to keep the kernels.",
        stacklevel=1,
    )
    return tempfile.TemporaryDirectory(prefix="tskernel-triton-", ignore_cleanup_errors=True)


if triton and triton.knobs.cache.manager_class is None:
    triton.knobs.cache.manager_class = MendingCache
