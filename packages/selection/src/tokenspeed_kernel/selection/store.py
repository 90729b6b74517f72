"""The files that processes share. Readers take no lock, because a writer only ever swaps in a whole new file."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from tokenspeed_kernel.registry import provided
from tokenspeed_kernel.selection.files import LimitError, check_limits, locked, parse_json, read_limited, swap_in
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.measurement import Measurement

_LOCK_SECONDS = 120

Measurements = dict[Hashable, Measurement]


class TuningFileError(ValueError):
    """A tuning file cannot be read or written. It is left as it is."""


def stored_path(given: str, default_name: str) -> Path:
    """The given path, else a file in the user's cache folder."""
    if given:
        return Path(os.path.expanduser(os.path.expandvars(given))).absolute()
    import platformdirs

    return platformdirs.user_cache_path("tokenspeed-kernel") / default_name


class _Entry(Protocol):
    @property
    def key(self) -> Hashable: ...

    @property
    def json(self) -> str: ...

    def over(self, older: Self | None) -> Self: ...

    @classmethod
    def from_dict(cls, data: Any) -> Self: ...


Entry = TypeVar("Entry", bound=_Entry)


class StoredFile(Generic[Entry]):
    """A JSON file with a format version and a list of entries."""

    NAME: ClassVar[str]
    ITEM: ClassVar[str]
    VERSION: ClassVar[int]
    ERROR: ClassVar[type[ValueError]]
    ENTRY: type[Entry]

    def __init__(self, path: Path) -> None:
        self.path = path
        self._last: tuple[bytes, dict[Hashable, Entry]] = b"", {}

    def read(self) -> dict[Hashable, Entry]:
        """A missing or blank file has none. The same object comes back for as long as the contents are the same."""
        try:
            if self.path.exists() and not self.path.is_file():  # Opening a pipe would block.
                raise self.ERROR(f"The {self.NAME} {self.path} is not a regular file")
            data = read_limited(self.path)
        except (FileNotFoundError, NotADirectoryError):
            data = b""
        except OSError as error:
            raise self.ERROR(f"The {self.NAME} {self.path} cannot be read: {error.strerror}") from None
        except LimitError as error:
            raise self.ERROR(f"The {self.NAME} {self.path} is refused: {error}") from None
        if data != self._last[0]:
            self._last = data, self._parse(data) if data.strip() else {}
        return self._last[1]

    def add(self, entries: Iterable[Entry], dropping: Callable[[Entry], bool] | None = None) -> None:
        """Merge them with what the file holds now."""
        with self._locked() as target:
            merged = {key: old for key, old in self.read().items() if not (dropping and dropping(old))}
            for new in entries:
                merged[new.key] = new.over(merged.get(new.key))
            data = self.text(merged.values()).encode()
            check_limits(data)
            # Only the lock's holder uses this name, so a killed writer leaves one stray file at most.
            partial = target.with_name(f".{target.name}.partial")
            partial.unlink(missing_ok=True)
            swap_in(data, target, partial, shared=True)
            self._last = data, merged

    def check_writable(self) -> None:
        self.read()
        with self._locked() as target:
            if not os.access(target.parent, os.W_OK):
                raise PermissionError(f"{target.parent} is read-only")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Path]:
        try:
            target = self.path.resolve()  # so that a link stays one, and all its names share a lock
            if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
                raise PermissionError(
                    "it is not a file that this user may write; its owner can share it with chmod g+w"
                )
            with locked(Path(f"{target}.lock"), _LOCK_SECONDS):
                yield target
        except (OSError, LimitError) as error:
            raise self.ERROR(f"The {self.NAME} {self.path} cannot be written: {error}") from None

    def _parse(self, data: bytes) -> dict[Hashable, Entry]:
        damaged = f"The {self.NAME} {self.path} is damaged"
        items = f"{self.ITEM}s"
        try:
            content = parse_json(data)
        except ValueError as error:
            raise self.ERROR(f"{damaged}: {error}") from None
        version = content.get("version") if isinstance(content, dict) else None
        if type(version) is int and version > self.VERSION:
            raise self.ERROR(
                f"The {self.NAME} {self.path} has format version {version}, from a newer release; "
                f"this one reads version {self.VERSION}"
            )
        if version != self.VERSION or content.keys() != {"version", items}:
            raise self.ERROR(f'{damaged}: expected {{"version": {self.VERSION}, "{items}": [...]}}')
        if not isinstance(content[items], list):
            raise self.ERROR(f"{damaged}: '{items}' must be an array")
        found: dict[Hashable, Entry] = {}
        for number, record in enumerate(content[items], 1):
            try:
                entry = self.ENTRY.from_dict(record)
            except ValueError as error:
                raise self.ERROR(f"{damaged}: in {self.ITEM} {number}, {error}") from None
            found[entry.key] = entry.over(found.get(entry.key))
        return found

    @classmethod
    def read_shipped(cls, kind: str) -> list[Entry]:
        """The entries of the files that the providers list under this name."""
        entries: list[Entry] = []
        for path in provided(kind):
            try:
                entries += cls(Path(path)).read().values()
            except cls.ERROR as error:
                warn_once(f"{error}. It is ignored: reinstall the package that ships it.")
        return entries

    @classmethod
    def text(cls, entries: Iterable[Entry]) -> str:
        body = ",\n".join(entry.json for entry in entries)
        return f'{{"version": {cls.VERSION}, "{cls.ITEM}s": [\n{body}\n]}}\n'


class TuningFile(StoredFile[Measurement]):
    NAME, ITEM, VERSION = "tuning file", "measurement", 1
    ENTRY, ERROR = Measurement, TuningFileError
