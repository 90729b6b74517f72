"""The overrides file that is in force: finding it, loading it and noticing entries that match no operator."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection._config_parser import ConfigEntry, parse_file
from tokenspeed_kernel.selection._log import logger
from tokenspeed_kernel.selection._names import did_you_mean, near_names
from tokenspeed_kernel.selection._slips import is_slip

_DEFAULT_PATH = "~/.config/tokenspeed-kernel/overrides.yaml"
_MAX_REPORTED = 20


class OverridesFileError(ValueError):
    """In strict mode, a problem with the overrides file. The message has one line per problem."""


@attrs.define(eq=False)
class _Config:
    entries: Mapping[tuple[str, str], ConfigEntry] = attrs.field(factory=dict)
    strict: bool = False
    # The entries whose operator has neither been seen in the registry nor been reported.
    unmatched: set[tuple[str, str]] = attrs.Factory(lambda self: set(self.entries), takes_self=True)
    checked_generation: int | None = None


_lock = threading.RLock()
_config: _Config | None = None  # None until the first load or clear.


def load_config_overrides(path: str | os.PathLike[str] | None = None, *, strict: bool | None = None) -> None:
    """Read the overrides file: `path`, else TOKENSPEED_KERNEL_OVERRIDES_FILE, else the one under ~/.config.

    Each problem is logged once with its line. A file that gives problems and no entry leaves the previous overrides
    in force. With `strict` (by default TOKENSPEED_KERNEL_OVERRIDES_STRICT), any problem raises OverridesFileError
    and nothing changes.
    """
    if strict is None:
        strict = os.environ.get("TOKENSPEED_KERNEL_OVERRIDES_STRICT", "").strip().lower() in ("1", "true", "yes", "on")
    named = os.environ.get("TOKENSPEED_KERNEL_OVERRIDES_FILE", "").strip() if path is None else os.fsdecode(path)
    with _lock:
        entries, problems = _read(named)
        config = _Config(entries, strict)
        misspelt = _misspelt(config)
        problems += misspelt.values()
        if strict and problems:
            raise OverridesFileError("\n".join(_abridged(problems)))
        config.unmatched.difference_update(misspelt)
        if problems and not entries and _config is not None and _config.entries:
            problems[-1] += " The overrides loaded before stay in force."
        else:
            _install(config)
    for problem in _abridged(problems):
        logger.warning("%s", problem)


def clear_config_overrides() -> None:
    """Forget the file's overrides. No file is read again until `load_config_overrides` is called."""
    with _lock:
        _install(_Config())


def load_config_if_unread() -> _Config:
    if _config is None:
        with _lock:
            if _config is None:
                load_config_overrides()
    assert _config is not None
    return _config


def _get_config_override(family: str, mode: str) -> ConfigEntry | None:
    return load_config_if_unread().entries.get((family.lower(), mode.lower()))


def _read(named: str) -> tuple[dict[tuple[str, str], ConfigEntry], list[str]]:
    path = Path(os.path.expanduser(os.path.expandvars(named or _DEFAULT_PATH)))
    if not named and not os.path.lexists(path):
        if os.path.lexists(other := path.with_suffix(".yml")):
            return {}, [f"{other}: is not read; rename it to {path.name}."]
        return {}, []
    return parse_file(path)


def _install(config: _Config) -> None:
    global _config
    if _config is not None and _config.entries:
        atexit.unregister(_report_unmatched_at_exit)
    if config.entries:
        atexit.register(_report_unmatched_at_exit)
    _config = config
    KernelRegistry.get().clear_cache()


def _abridged(problems: list[str]) -> list[str]:
    hidden = len(problems) - _MAX_REPORTED
    if hidden <= 1:
        return problems
    return [*problems[: _MAX_REPORTED - 1], f"... and {hidden} more problems in the overrides file.", problems[-1]]


# An entry for an operator that has no kernel is either misspelt or early, and only the end of the process tells for
# certain. So an entry that looks like a slip for a registered operator is reported at once, and the others at exit.


def report_misspelt_operators() -> None:
    """Called for each selection that is not remembered, and so soon after every change to the registry."""
    config, generation = _config, KernelRegistry.generation
    if config is None or not config.unmatched or config.checked_generation == generation:
        return
    with _lock:
        misspelt = _misspelt(config)
        if config.strict and misspelt:
            raise OverridesFileError("\n".join(_abridged(list(misspelt.values()))))
        config.unmatched.difference_update(misspelt)
        config.checked_generation = generation
    for problem in _abridged(list(misspelt.values())):
        logger.warning("%s", problem)


def unmatched_entry_notes(family: str, mode: str) -> list[str]:
    """For an explanation: the entries that name no registered operator and may have been meant for this one."""
    known = _registered_operators()
    return [
        _unknown_operator(operator, entry, known)
        for operator, entry in load_config_if_unread().entries.items()
        if operator not in known
        and (operator[0] == family or near_names(".".join(operator), [f"{family}.{mode}"], 0.8))
    ]


def _report_unmatched_at_exit() -> None:
    known = _registered_operators()
    if _config is None or not known:
        return
    problems = [
        _unknown_operator(operator, entry, known)
        for operator, entry in _config.entries.items()
        if operator in _config.unmatched and operator not in known
    ]
    for problem in _abridged(problems):
        logger.warning("%s", problem)


def _misspelt(config: _Config) -> dict[tuple[str, str], str]:
    # In this order, because another thread may be loading the built-in kernels.
    loaded = KernelRegistry.get().builtins_loaded
    known = _registered_operators()
    config.unmatched.difference_update(known)
    return {
        operator: _unknown_operator(operator, entry, known)
        for operator, entry in config.entries.items()
        if operator in config.unmatched
        and any(is_slip(".".join(operator), ".".join(other), builtins_loaded=loaded) for other in known)
    }


def _registered_operators() -> set[tuple[str, str]]:
    return {(family.lower(), mode.lower()) for family, mode in KernelRegistry.get().list_operators()}


def _unknown_operator(operator: tuple[str, str], entry: ConfigEntry, known: Iterable[tuple[str, str]]) -> str:
    name = ".".join(operator)
    hint = did_you_mean(name, sorted(map(".".join, known)))
    return (
        f"{entry.location}: no kernel is registered for the operator {name[:80]!r}, so this entry has no effect.{hint}"
    )
