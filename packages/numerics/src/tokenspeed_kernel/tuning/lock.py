"""One thread tunes at a time, because two would each measure the other."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from tokenspeed_kernel.selection import CannotTune

_PATIENCE_SECONDS = 10.0

_lock = threading.RLock()
_overdue = False


@contextlib.contextmanager
def my_turn(*, patient: bool) -> Iterator[None]:
    """A thread that is not `patient` gives up in the end: the kernel being tuned may be waiting for it."""
    global _overdue
    lock = _lock
    if not lock.acquire(timeout=-1 if patient else 0 if _overdue else _PATIENCE_SECONDS):
        _overdue = True
        raise CannotTune("another thread is tuning", for_now=True)
    try:
        yield
    finally:
        _overdue = False
        lock.release()


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
