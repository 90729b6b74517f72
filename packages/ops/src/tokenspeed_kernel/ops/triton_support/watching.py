"""Lets a thread see the launches that it makes of this library's kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class _Watcher(threading.local):
    notify: Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], None] | None = None
    """Called after a launch with the kernel, what it was compiled to, and the arguments and keywords of its `run`."""


watcher = _Watcher()


def watched(kernel: Any) -> Any:
    run = kernel.run

    def run_and_notify(*args: Any, **kwargs: Any) -> Any:
        compiled = run(*args, **kwargs)
        if watcher.notify is not None:
            watcher.notify(kernel, compiled, args, kwargs)
        return compiled

    kernel.run = run_and_notify
    return kernel
