"""Running rows in a process that can be replaced.

After an illegal access, every later CUDA call of that process fails, and a kernel that waits on the wrong barrier never
returns. Neither may cost more than its own row.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Generic, TypeVar

Result = TypeVar("Result")

_SECONDS_TO_EXIT = 10


class WorkerLost(RuntimeError):
    """The process died or ran out of time."""


def _serve(connection: Connection, job: Callable[[str], object]) -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            connection.send(job(connection.recv()))


class Worker(Generic[Result]):
    """Calls `job`, which must be picklable, in one process for as long as that lasts, and then in a new one."""

    def __init__(self, job: Callable[[str], Result], timeout: float) -> None:
        self._job, self._timeout = job, timeout
        self._running: tuple[BaseProcess, Connection] | None = None

    def __call__(self, task: str) -> Result:
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(task)
            if connection.poll(self._timeout):
                result: Result = connection.recv()
                return result
        except (EOFError, OSError):
            self.close()
            raise WorkerLost(f"its process ended with status {process.exitcode}") from None
        self.close(wait=0)
        raise WorkerLost(f"it was stopped after {self._timeout:g} s")

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._job))
        process.start()
        theirs.close()
        return process, ours

    def close(self, wait: float = _SECONDS_TO_EXIT) -> None:
        """End the process. A later call starts another."""
        if self._running is not None:
            (process, connection), self._running = self._running, None
            connection.close()
            process.join(wait)
            process.kill()
            process.join()
