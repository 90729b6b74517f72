"""The record of which kernels have passed their checks: the user's file, and those that vendor packages ship.

A verification holds for one kernel's code, on one architecture, with one version of each library behind it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal
from weakref import WeakKeyDictionary

import attrs
from attrs.validators import deep_mapping, in_, instance_of

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.plugins import list_plugins
from tokenspeed_kernel.registry import KernelEvidence, KernelRegistry, KernelSpec, Shown
from tokenspeed_kernel.selection.files import load_record, locked, without_home
from tokenspeed_kernel.selection.fingerprint import libraries_of, library_versions, source_digest
from tokenspeed_kernel.selection.log import warn_once
from tokenspeed_kernel.selection.store import StoredFile, stored_path
from tokenspeed_kernel.signature import FormatSignature

_TEXT = instance_of(str)

Outcome = Literal["passed", "failed", "unbuildable"]


def _setting(kernel: str, chip: str, versions: Mapping[str, str]) -> Hashable:
    return kernel, chip, frozenset(versions.items())


@attrs.frozen(kw_only=True)
class Verification:
    kernel: str = attrs.field(validator=_TEXT)
    source: str = attrs.field(validator=_TEXT)
    """A digest of the kernel's code, and of the calls that it accepts."""
    chip: str = attrs.field(validator=_TEXT)
    versions: Mapping[str, str] = attrs.field(validator=deep_mapping(_TEXT, _TEXT, instance_of(dict)))
    """Of the libraries that build or hold the kernel."""
    signature: str = attrs.field(default="", validator=_TEXT)
    """Empty for every one that the kernel has."""
    call: str = attrs.field(default="", validator=_TEXT)
    """Empty for every case of the op's definition."""
    outcome: Outcome = attrs.field(validator=in_(("passed", "failed", "unbuildable")))
    reason: str = attrs.field(default="", validator=_TEXT, converter=without_home)
    cases: int = attrs.field(default=1, validator=instance_of(int))
    date: str = attrs.field(default="", validator=_TEXT)

    @cached_property
    def setting(self) -> Hashable:
        return _setting(self.kernel, self.chip, self.versions)

    @cached_property
    def key(self) -> Hashable:
        """A record holds one verification for each."""
        return self.setting, self.source, self.signature, self.call

    def over(self, older: Verification | None) -> Verification:
        return self

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self, filter=lambda field, value: value != field.default)

    @cached_property
    def json(self) -> str:
        return f" {json.dumps(self.to_dict())}"

    @classmethod
    def from_dict(cls, data: Any) -> Verification:
        """Raises a ValueError that says what is wrong."""
        return load_record(cls, data)


RECORD_FILE_ENV_VAR = "TOKENSPEED_KERNEL_RECORD_FILE"

# A vendor library may compile for minutes in another process's check.
_PATIENCE_SECONDS = 900


class RecordFileError(ValueError):
    """A record cannot be read or written. It is left as it is."""


class RecordFile(StoredFile[Verification]):
    NAME, ITEM, VERSION = "record", "verification", 1
    ENTRY, ERROR = Verification, RecordFileError


class _Record:
    """The user's file as last read, with what could not be written to it."""

    def __init__(self, path: Path) -> None:
        self.file = RecordFile(path)
        self.entries: dict[Hashable, Verification] = {}
        self.unsaved: dict[Hashable, Verification] = {}
        self.refresh()

    def refresh(self) -> None:
        try:
            self.entries = self.file.read() | self.unsaved
        except RecordFileError as error:
            warn_once(f"{error}. It is ignored, and will not be overwritten: repair, move or delete it.", key=self)
            self.entries = dict(self.unsaved)


@functools.lru_cache(maxsize=1)
def _record_at(variable: str) -> _Record:
    return _Record(stored_path(variable, "verified.json"))


def _own() -> _Record:
    return _record_at(os.environ.get(RECORD_FILE_ENV_VAR, "").strip())


def current_record_file() -> RecordFile:
    return _own().file


@functools.cache
def _shipped() -> dict[Hashable, Verification]:
    return {entry.key: entry for entry in RecordFile.read_shipped("RECORDS")}


def is_installed_kernel(spec: KernelSpec) -> bool:
    """A built-in or a plugin's, which another process has too. What a program registers is known to it alone."""
    return KernelRegistry.get().is_builtin(spec.name) or any(spec.name in each.kernel_names for each in list_plugins())


_identities: WeakKeyDictionary[KernelRegistry, dict[str, tuple[KernelSpec, dict[str, Any]]]] = WeakKeyDictionary()


def identity_of(spec: KernelSpec) -> dict[str, Any]:
    """A verification's `kernel`, `source` and `versions`. They are taken once, as the loaded code does not change."""
    known = _identities.setdefault(KernelRegistry.get(), {})
    if spec.name not in known or known[spec.name][0] is not spec:
        versions = {name: library_versions().get(name, "") for name in sorted(libraries_of(spec) or {"torch"})}
        versions |= {each.name: each.version for each in list_plugins() if spec.name in each.kernel_names}
        known[spec.name] = spec, {"kernel": spec.name, "source": _source_of(spec), "versions": versions}
    return known[spec.name][1]


def _source_of(spec: KernelSpec) -> str:
    """With what it declares, which may be written in another file: a format that it newly takes has not run."""
    traits = sorted((name, sorted(map(repr, values))) for name, values in spec.traits.items())
    declared = sorted(map(str, spec.format_signatures)), sorted(spec.features), traits
    return hashlib.sha256(f"{source_digest(spec.name)} {declared}".encode(errors="replace")).hexdigest()[:16]


def _chip(platform: PlatformInfo) -> str:
    return platform.target + (" (interpreter)" if "runtime:triton_interpreter" in platform.features else "")


def verification(
    spec: KernelSpec, platform: PlatformInfo, signature: FormatSignature | None, outcome: Outcome, **fields: Any
) -> Verification:
    """Of this kernel as it is installed, made today. None stands for every signature."""
    fields |= {"signature": "" if signature is None else str(signature), "date": datetime.now(UTC).date().isoformat()}
    return Verification(**identity_of(spec), chip=_chip(platform), outcome=outcome, **fields)


def find_verification(
    spec: KernelSpec, platform: PlatformInfo, signature: FormatSignature | None, call: str = ""
) -> Verification | None:
    """What is known of one call or, without one, of all cases. The user's record comes before a shipped one."""
    if not is_installed_kernel(spec):
        return None
    identity = identity_of(spec)  # Building a Verification for its key would take most of a Selector's first get().
    setting = _setting(spec.name, _chip(platform), identity["versions"])
    wanted = [(setting, identity["source"], text, call) for text in (str(signature or ""), "")]
    return next((entries[key] for entries in (_own().entries, _shipped()) for key in wanted if key in entries), None)


def find_failure(spec: KernelSpec, platform: PlatformInfo, signature: FormatSignature) -> Verification | None:
    """Any one call in this format that the kernel's present code has failed here."""
    failed = [each for each in _own().entries.values() if each.kernel == spec.name and each.outcome == "failed"]
    if not failed or not is_installed_kernel(spec):
        return None
    wanted = verification(spec, platform, signature, "failed")
    return next((each for each in failed if each.key == attrs.evolve(wanted, call=each.call).key), None)


def is_verified(spec: KernelSpec, platform: PlatformInfo, signature: FormatSignature | None = None) -> bool:
    """Whether it has passed every case here, by the record or else by its own word."""
    found = find_verification(spec, platform, signature)
    return found.outcome == "passed" if found else spec.has_run_on(platform)


def verifications_of(spec: KernelSpec, *, shipped_only: bool = False) -> list[Verification]:
    """All that `tskernel verify` has recorded of the kernel's present code, on any chip and with any versions."""
    entries = _shipped() if shipped_only else _shipped() | _own().entries
    found = [each for each in entries.values() if each.kernel == spec.name and not each.call]
    current = [each for each in found if each.source == identity_of(spec)["source"]]
    return sorted(current, key=lambda each: (each.chip, sorted(each.versions.items()), each.signature))


def evidence_of(spec: KernelSpec) -> KernelEvidence:
    """What the kernel declares, and a run on each chip where its present code has passed every case."""
    shown = dict(spec.evidence)
    for each in verifications_of(spec):
        if each.outcome == "passed" and not each.signature:
            with contextlib.suppress(ValueError):  # a chip that was named by hand
                shown = dict(KernelEvidence(shown | {each.chip: (Shown.RAN, *shown.get(each.chip, ()))}))
    return KernelEvidence(shown)


def keep_verification(entry: Verification) -> None:
    """Add one call's outcome to the user's record. If that cannot be done, it holds for this process."""
    record = _own()
    try:
        if all(entry.versions.values()):  # With a library of unknown version it would outlive what it speaks of.
            record.file.add([entry])
            return
    except RecordFileError as error:
        warn_once(f"{error}. Each process will check its kernels anew; set {RECORD_FILE_ENV_VAR}.", key=record)
    finally:
        record.refresh()
    record.unsaved[entry.key] = entry
    record.refresh()


def replace_verifications(spec: KernelSpec, platform: PlatformInfo, entries: Sequence[Verification]) -> None:
    """Put these in the place of all that the user's record has of the kernel here. Raises `RecordFileError`."""
    record, setting = _own(), verification(spec, platform, None, "passed").setting
    record.file.add(entries, dropping=lambda each: each.setting == setting)
    record.refresh()


_turn = threading.local()


@contextlib.contextmanager
def turn_to_check(spec: KernelSpec) -> Iterator[None]:
    """One process checks a kernel while the others wait, and then find its outcome in the record."""
    record = _own()
    with contextlib.ExitStack() as stack:
        if not hasattr(_turn, "is_held"):  # A kernel may call other ops.
            with contextlib.suppress(OSError):  # No record can be shared, or its holder takes too long.
                folder = Path(f"{record.file.path.resolve()}.locks")
                name = hashlib.sha256(spec.name.encode(errors="replace")).hexdigest()[:16]
                stack.enter_context(locked(folder / name, _PATIENCE_SECONDS))
            _turn.is_held = True
            stack.callback(delattr, _turn, "is_held")
        record.refresh()
        yield
