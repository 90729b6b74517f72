"""The one flag that ops test on their fast path."""

from __future__ import annotations

import os
import threading


class Instrumentation:
    """``active`` is true exactly while profiling or shape capture is on."""

    __slots__ = ("_users", "active", "lock")

    def __init__(self) -> None:
        self.active = False
        self._users: set[str] = set()
        # Guards all profiling and capture state. Reentrant, so that a signal handler can stop either.
        self.lock = threading.RLock()

    def set(self, user: str, on: bool) -> None:
        with self.lock:
            (self._users.add if on else self._users.discard)(user)
            self.active = bool(self._users)


instrumentation = Instrumentation()

if hasattr(os, "register_at_fork"):  # Another thread may have held the lock at the fork.
    os.register_at_fork(after_in_child=lambda: setattr(instrumentation, "lock", threading.RLock()))
