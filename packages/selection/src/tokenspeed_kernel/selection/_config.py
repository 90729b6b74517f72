"""The overrides file that is in force: finding it, loading it and noticing overrides that match no operator."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

import attrs

from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection._config_parser import ConfigEntry, parse_file
from tokenspeed_kernel.selection._log import warn
from tokenspeed_kernel.selection._mentions import Mention, in_file, outside_the_file
from tokenspeed_kernel.selection._names import near_names
from tokenspeed_kernel.selection._scope import current_scope
from tokenspeed_kernel.selection._slips import is_slip

_DEFAULT_PATH = "~/.config/tokenspeed-kernel/overrides.yaml"
_MAX_REPORTED = 20


class OverridesFileError(ValueError):
    """In strict mode, a problem with the overrides file, or a misspelt operator. The message has a line for each."""


@attrs.define(eq=False)
class _Config:
    entries: Mapping[tuple[str, str], ConfigEntry] = attrs.field(factory=dict)
    strict: bool = False
    # Each mention so far. True once its operator has been seen in the registry, or it has been reported.
    settled: dict[Mention, bool] = attrs.field(factory=dict)
    checked: object = None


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
        misspelt = _misspelt(config, in_file(entries))
        problems += misspelt.values()
        if strict and problems:
            raise OverridesFileError("\n".join(_abridged(problems)))
        config.settled |= dict.fromkeys(misspelt, True)
        if problems and not entries and _config is not None and _config.entries:
            problems[-1] += " The overrides loaded before stay in force."
        else:
            _install(config)
    for problem in _abridged(problems):
        warn(problem)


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
    if _config is None:
        atexit.register(_report_unmatched_at_exit)
    _config = config
    KernelRegistry.get().clear_cache()


def _abridged(problems: list[str]) -> list[str]:
    hidden = len(problems) - _MAX_REPORTED
    if hidden <= 1:
        return problems
    return [*problems[: _MAX_REPORTED - 1], f"... and {hidden} more problems in the overrides file.", problems[-1]]


# An override for an operator that has no kernel is either misspelt or early, and only the end of the process tells for
# certain. So one that looks like a slip for a registered operator is reported at once, and the others at exit.


def report_misspelt_operators() -> None:
    """Called for each selection that is not remembered, and so soon after every change to the registry or the scope."""
    config, moment = _config, (KernelRegistry.generation, current_scope(), len(os.environ))
    if config is None or config.checked == moment:
        return
    with _lock:
        misspelt = _misspelt(config, [*in_file(config.entries), *outside_the_file()])
        if config.strict and misspelt:
            raise OverridesFileError("\n".join(_abridged(list(misspelt.values()))))
        config.settled |= dict.fromkeys(misspelt, True)
        config.checked = moment
    for problem in _abridged(list(misspelt.values())):
        warn(problem)


def unmatched_entry_notes(family: str, mode: str) -> list[str]:
    """For an explanation: the overrides that name no registered operator and may have been meant for this one."""
    near = [
        mention
        for mention in (*in_file(load_config_if_unread().entries), *outside_the_file())
        if mention.operator.startswith((f"{family}.", f"{family}_"))
        or near_names(mention.operator, [f"{family}.{mode}"], 0.8)
    ]
    known = _registered_operators() if near else set()
    return [mention.problem(known) for mention in near if not mention.names_any(known)]


def _report_unmatched_at_exit() -> None:
    if _config is None or not (known := _registered_operators()):
        return
    settled = dict.fromkeys(outside_the_file(), False) | _config.settled
    problems = [each.problem(known) for each, done in settled.items() if not done and not each.names_any(known)]
    for problem in _abridged(problems):
        warn(problem)


def _misspelt(config: _Config, mentions: Iterable[Mention]) -> dict[Mention, str]:
    if not (unsettled := [each for each in mentions if not config.settled.setdefault(each, False)]):
        return {}
    # In this order, because another thread may be loading the built-in kernels.
    loaded = KernelRegistry.get().builtins_loaded
    known = _registered_operators()
    config.settled |= {each: each.names_any(known) for each in unsettled}
    return {
        each: each.problem(known)
        for each in unsettled
        if not config.settled[each]
        and any(is_slip(each.operator, ".".join(other), builtins_loaded=loaded) for other in known)
    }


def _registered_operators() -> set[tuple[str, str]]:
    return {(family.lower(), mode.lower()) for family, mode in KernelRegistry.get().list_operators()}
