"""The selection layer's log, and warnings that are given only once."""

from __future__ import annotations

import logging
import os
import sys
import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection.files import printable_lines

logger = logging.getLogger("tokenspeed_kernel.selection")

_MAX_REMEMBERED = 4096
_lock = threading.Lock()
_warned: WeakKeyDictionary[KernelRegistry, dict[Hashable, None]] = WeakKeyDictionary()


def warn(message: str) -> None:
    """A message may quote a file."""
    logger.warning("%s", printable_lines(message))


def warn_once(message: str, key: Hashable | None = None) -> None:
    """Log a warning, unless one with this key (by default, this text) was logged since the last registry reset."""
    key = message if key is None else key
    with _lock:
        warned = _warned.setdefault(KernelRegistry.get(), {})
        if key in warned:
            return
        if len(warned) >= _MAX_REMEMBERED:
            del warned[next(iter(warned))]
        warned[key] = None
    warn(message)


def log_verbose(message: str) -> None:
    """Log at INFO whatever the logger's level, since the user asked for it, without configuring logging for them."""
    if not os.environ.get("TOKENSPEED_KERNEL_VERBOSE"):
        return
    if logger.hasHandlers():
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, "%s", (message,), None))
    else:
        print(f"{logger.name}: {message}", file=sys.stderr)
