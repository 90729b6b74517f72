"""The tuning file. Readers take no lock, because a writer only ever swaps in a whole new file."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path

from tokenspeed_kernel.selection._measurement import Measurement

TUNING_FILE_ENV_VAR = "TOKENSPEED_KERNEL_TUNING_FILE"
FORMAT_VERSION = 1

_LOCK_SECONDS = 120

Measurements = dict[Hashable, Measurement]


class TuningFileError(ValueError):
    """A tuning file cannot be read or written. It is left as it is."""


def tuning_path(path: str | os.PathLike[str] | None = None) -> Path:
    """`path`, else the environment's, else the one in the user's cache folder."""
    if given := os.environ.get(TUNING_FILE_ENV_VAR, "").strip() if path is None else os.fspath(path):
        return Path(os.path.expanduser(os.path.expandvars(given))).absolute()
    import platformdirs

    return platformdirs.user_cache_path("tokenspeed-kernel") / "tuning.json"


class TuningFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: tuple[bytes, Measurements] = b"", {}

    def read(self) -> Measurements:
        """A missing or blank file has none. The same object comes back for as long as the contents are the same."""
        try:
            if self.path.exists() and not self.path.is_file():  # Opening a pipe would block.
                raise TuningFileError(f"The tuning file {self.path} is not a regular file")
            data = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            data = b""
        except OSError as error:
            raise TuningFileError(f"The tuning file {self.path} cannot be read: {error.strerror}") from None
        if data != self._last[0]:
            self._last = data, self._parse(data) if data.strip() else {}
        return self._last[1]

    def add(self, measurements: Iterable[Measurement]) -> None:
        """Merge them with what the file holds now."""
        with self._locked() as target:
            merged = dict(self.read())
            for new in measurements:
                merged[new.key] = new.over(merged.get(new.key))
            data = self.text(merged.values()).encode()
            # Only the lock's holder uses this name, so a killed writer leaves one stray file at most.
            partial = target.with_name(f".{target.name}.partial")
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, partial)
            partial.replace(target)
            self._last = data, merged

    def check_writable(self) -> None:
        self.read()
        with self._locked() as target:
            if not os.access(target.parent, os.W_OK):
                raise PermissionError(f"{target.parent} is read-only")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Path]:
        import filelock

        try:
            target = self.path.resolve()  # so that a link stays one, and all its names share a lock
            if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
                raise PermissionError("it is not a writable file")
            target.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(f"{target}.lock", timeout=_LOCK_SECONDS):
                yield target
        except OSError as error:
            raise TuningFileError(f"The tuning file {self.path} cannot be written: {error}") from None

    def _parse(self, data: bytes) -> Measurements:
        damaged = f"The tuning file {self.path} is damaged"
        try:
            content = json.loads(data)  # Bytes, so that a BOM and UTF-16 are detected.
        except (ValueError, RecursionError) as error:
            raise TuningFileError(f"{damaged}: {error}") from None
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is int and version > FORMAT_VERSION:
            raise TuningFileError(
                f"The tuning file {self.path} has format version {version}, from a newer release; "
                f"this one reads version {FORMAT_VERSION}"
            )
        if version != FORMAT_VERSION or content.keys() != {"version", "measurements"}:
            raise TuningFileError(f'{damaged}: expected {{"version": {FORMAT_VERSION}, "measurements": [...]}}')
        if not isinstance(content["measurements"], list):
            raise TuningFileError(f"{damaged}: 'measurements' must be an array")
        found: Measurements = {}
        for number, record in enumerate(content["measurements"], 1):
            try:
                measurement = Measurement.from_dict(record)
            except ValueError as error:
                raise TuningFileError(f"{damaged}: in measurement {number}, {error}") from None
            found[measurement.key] = measurement.over(found.get(measurement.key))
        return found

    @staticmethod
    def text(measurements: Iterable[Measurement]) -> str:
        body = ",\n".join(measurement.json for measurement in measurements)
        return f'{{"version": {FORMAT_VERSION}, "measurements": [\n{body}\n]}}\n'
