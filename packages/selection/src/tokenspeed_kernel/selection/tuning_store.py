"""The measurements that this process goes by: the tuning file's, and those that vendor packages ship."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.measurement import Measurement
from tokenspeed_kernel.selection.store import Measurements, TuningFile, TuningFileError, stored_path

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
        self._agreed: Measurements | None = None
        self._wrong: set[tuple[str, ...]] = set()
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
            if self._agreed is not None:  # Tuning has been unfrozen since.
                self.settle([*self._agreed.values(), measurement.over(self._agreed.get(measurement.key))])
            if any(trial.status != "skipped" for trial in measurement.trials):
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
            self._agreed = {measurement.key: measurement for measurement in measurements}
            self.origin = "the ranks' agreement"
            self._go_by(self._agreed)

    def _reindex(self) -> None:
        if self._agreed is None:
            unsaved = {key: new.over(self._saved.get(key)) for key, new in self._unsaved.items()}
            self._go_by(self._saved | unsaved)

    def _go_by(self, measurements: Measurements) -> None:
        """News of a wrong launch also ends the selections that were made for other shapes."""
        self.index = _index(measurements.values())
        wrong: set[tuple[str, ...]] = {
            (each.op, each.signature, each.device, trial.label, each.sources.get(trial.kernel, ""))
            for each in measurements.values()
            for trial in each.trials
            if trial.was_wrong
        }
        news, self._wrong = wrong - self._wrong, wrong
        for family, _, mode in {op.partition(".") for op, *_ in news}:
            KernelRegistry.get().invalidate(family, mode)


_FILE_NAME = "tuning.json"
# So that a relative path does not follow the working directory.
_resolved_once = functools.lru_cache(maxsize=1)(stored_path)
_chosen: Path | None = None
_store: Store | None = None


def current_store() -> Store:
    global _store
    path, store = current_tuning_file(), _store
    if store is None or store.file.path != path:
        store = _store = Store(path)
    return store


def current_tuning_file() -> Path:
    variable = os.environ.get("TOKENSPEED_KERNEL_TUNING_FILE", "").strip()
    return _chosen or (_resolved_once if variable else stored_path)(variable, _FILE_NAME)


def load_tuning_file(path: str | os.PathLike[str] | None = None) -> Path:
    """Read a tuning file now, and store into it from here on. None goes back to the default. Returns the path."""
    global _chosen, _store
    _resolved_once.cache_clear()
    _chosen = None if path is None else stored_path(os.fspath(path), _FILE_NAME)
    _store = Store(found := current_tuning_file())
    KernelRegistry.get().clear_cache()
    return found


@functools.cache
def shipped() -> Index:
    return _index(TuningFile.read_shipped("MEASUREMENTS"))


def _forget_locks() -> None:
    if _store is not None:
        _store._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_locks)
