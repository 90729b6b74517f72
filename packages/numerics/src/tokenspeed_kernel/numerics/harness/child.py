"""A child process, for work that may crash, hang or leave the GPU unusable.

It is no `multiprocessing` process: that would import the program's main module again, and an engine's workers are
daemons, which may start none.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

Item = TypeVar("Item")

_SECONDS_TO_EXIT = 30


class ChildLost(RuntimeError):
    """The process died with this `status`, or was stopped because it ran out of time."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ChildRaised(RuntimeError):
    """The function raised. The process lives on."""


class Child:
    """Started when it is needed, and again after it is lost. A variable given as None is left out."""

    def __init__(self, variables: Mapping[str, str | None]) -> None:
        self._variables = variables
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(self, function: Callable[..., Iterable[Item]], *args: Any, seconds: float | None = None) -> Iterator[Item]:
        """What a module's function yields there. It has `seconds` for each item."""
        process, connection = self._running = self._running or self._start()
        try:
            connection.send((function, args))
            while connection.poll(seconds):
                kind, value = connection.recv()
                if kind == "end":
                    break
                yield value
            else:
                raise ChildLost(f"it gave no answer within {seconds:g} s")
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)
            reason = f"its process ended with status {process.returncode}: {self._last_words()}"
            self.stop()
            raise ChildLost(reason, process.returncode) from None
        except BaseException:
            self.stop()
            raise
        if value is not None:
            raise ChildRaised(value)

    def kill(self) -> None:
        """With its compilers. A thread that waits in `run` gets `ChildLost`."""
        if (running := self._running) and running[0].returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(running[0].pid, signal.SIGKILL)

    def stop(self) -> None:
        """End the process, and wait until its memory is free."""
        self.kill()
        running, self._running = self._running, None
        if running is not None:
            process, connection = running
            assert process.stdin
            with connection, self._log, process.stdin, contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_EXIT)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        variables = {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **self._variables}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env={name: value for name, value in variables.items() if value is not None},
                start_new_session=True,
            )
        return process, ours

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else "it printed nothing"


def _end_with_the_parent() -> None:
    """Its end closes this pipe. A kernel that hangs would otherwise hold the GPU for ever."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(connection: Connection) -> None:
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    while True:
        function, args = connection.recv()
        try:
            for item in function(*args):
                connection.send(("item", item))
        except Exception as error:
            connection.send(("end", f"{type(error).__name__}: {error}"))
        else:
            connection.send(("end", None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
