"""Running jobs in a process that can be replaced.

After an illegal access, every later CUDA call of that process fails, and a kernel that waits on the wrong barrier never
returns. The process announces whose turn it is, so that the row can be run again without that contender.
"""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

Result = TypeVar("Result")

_SECONDS_TO_EXIT = 10
_NAME_BYTES = 256

_announced: Any = None  # in a worker, memory that it shares with its parent


class WorkerLost(RuntimeError):
    """The process died or ran out of time. A job raises this to ask for a new process."""

    culprit = ""
    """The contender whose turn it was, if any."""


def announce(contender: str) -> None:
    """Say whose turn it is, or with "" that it is nobody's. Outside a worker this does nothing."""
    if _announced is not None:
        _announced.value = contender.encode()[: _NAME_BYTES - 1]


def _serve(connection: Connection, announced: Any) -> None:
    global _announced
    _announced = announced
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            job = connection.recv()
            announce("")
            try:
                connection.send(job())
            except WorkerLost as error:
                connection.send(error)


class Worker:
    """Calls jobs, which must be picklable, in one process for as long as that lasts, and then in a new one."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._announced: Any = self._context.RawArray("c", _NAME_BYTES)
        self._running: tuple[BaseProcess, Connection] | None = None

    def __call__(self, job: Callable[[], Result]) -> Result:
        process, connection = self._running = self._running or self._start()
        try:
            connection.send(job)
            is_ready = connection.poll(self._timeout)
            answer = connection.recv() if is_ready else WorkerLost(f"it was stopped after {self._timeout:g} s")
        except (EOFError, OSError):
            process.join(_SECONDS_TO_EXIT)
            answer = WorkerLost(f"its process ended with status {process.exitcode}")
        if isinstance(answer, WorkerLost):
            answer.culprit = self._announced.value.decode(errors="replace")
            self.close()
            raise answer
        return cast(Result, answer)

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = self._context.Pipe()
        self._announced.value = b""
        process = self._context.Process(target=_serve, args=(theirs, self._announced))
        process.start()
        theirs.close()
        return process, ours

    def kill(self) -> None:
        """Make the call that another thread is waiting in fail, without waiting for the process to go."""
        if running := self._running:
            running[0].kill()

    def close(self) -> None:
        """End the process, which holds nothing that needs saving. A later call starts another."""
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()
