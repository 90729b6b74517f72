"""The measurements that this process goes by: the tuning file's, and those that vendor packages ship."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from tokenspeed_kernel.registry import KernelRegistry, provided
from tokenspeed_kernel.selection._log import warn_once
from tokenspeed_kernel.selection._measurement import Measurement
from tokenspeed_kernel.selection._store import Measurements, TuningFile, TuningFileError, tuning_path

Index = dict[tuple[str, str], list[Measurement]]
"""By op and signature."""


def _index(measurements: Iterable[Measurement]) -> Index:
    index: Index = {}
    for measurement in measurements:
        index.setdefault((measurement.op, measurement.signature), []).append(measurement)
    return index


class Store:
    """A tuning file as last read, with the measurements that could not be written to it."""

    def __init__(self, path: Path) -> None:
        self.file = TuningFile(path)
        self.index: Index = {}
        self.origin = str(path)
        self._saved: Measurements = {}
        self._unsaved: Measurements = {}
        self._agreed = False
        self._lock = threading.RLock()
        self.refresh()

    def refresh(self) -> None:
        """Take in what other processes have added."""
        with self._lock:
            try:
                saved = self.file.read()
            except TuningFileError as error:
                warn_once(f"{error}. It is ignored, and will not be overwritten: repair, move or delete it.")
                saved = self._saved
            if saved is not self._saved:
                self._saved = saved
                self._reindex()

    def add(self, measurement: Measurement, *, strict: bool) -> None:
        with self._lock:
            if any(trial.status == "timed" for trial in measurement.trials):
                try:
                    self.file.add([measurement])
                except TuningFileError as error:
                    if strict:
                        raise
                    warn_once(f"{error}. What this process measures will be lost when it ends.")
                else:
                    self._unsaved.pop(measurement.key, None)
                    self.refresh()
                    return
            self._unsaved[measurement.key] = measurement.over(self._unsaved.get(measurement.key))
            self._reindex()

    def settle(self, measurements: Iterable[Measurement]) -> None:
        """Go by exactly these from now on, whatever happens to the file."""
        with self._lock:
            self._agreed, self.index, self.origin = True, _index(measurements), "the ranks' agreement"

    def _reindex(self) -> None:
        if not self._agreed:
            unsaved = {key: new.over(self._saved.get(key)) for key, new in self._unsaved.items()}
            self.index = _index((self._saved | unsaved).values())


_chosen: Path | None = None
_store: Store | None = None


def current_store() -> Store:
    global _store
    path, store = current_tuning_file(), _store
    if store is None or store.file.path != path:
        store = _store = Store(path)
    return store


def current_tuning_file() -> Path:
    return _chosen or tuning_path()


def load_tuning_file(path: str | os.PathLike[str] | None = None) -> Path:
    """Read a tuning file now, and store into it from here on. None goes back to the default. Returns the path."""
    global _chosen, _store
    found = tuning_path(path)
    _chosen, _store = None if path is None else found, Store(found)
    KernelRegistry.get().clear_cache()
    return found


@functools.cache
def shipped() -> Index:
    measurements: list[Measurement] = []
    for path in provided("MEASUREMENTS"):
        try:
            measurements += TuningFile(Path(path)).read().values()
        except TuningFileError as error:
            warn_once(f"{error}. Its defaults are ignored: reinstall the package that ships it.")
    return _index(measurements)


def _forget_locks() -> None:
    if _store is not None:
        _store._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)
