"""The overrides in force: finding and loading the file, and noticing overrides that match no operator."""

from __future__ import annotations

import atexit
import difflib
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs

from tokenspeed_kernel.platform import env_flag
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection.log import warn
from tokenspeed_kernel.selection.overrides_parser import ConfigEntry, parse_file
from tokenspeed_kernel.selection.scope import current_scope
from tokenspeed_kernel.signature import did_you_mean, near_names

Operator = tuple[str, str]

_VARIABLE = re.compile(r"TOKENSPEED_KERNEL_OVERRIDES?_(?!FILE$|STRICT$)(.+)", re.IGNORECASE)


def override_variable(family: str, mode: str) -> str:
    return f"TOKENSPEED_KERNEL_OVERRIDE_{family}_{mode}".upper()


@attrs.frozen
class Mention:
    """`operator` is in lower case. A variable's has an underscore for its dot, and its `location` is its name."""

    operator: str
    location: str
    is_variable: bool = False

    def names_any(self, known: Iterable[Operator]) -> bool:
        if self.is_variable:
            return any(override_variable(*each) == self.location for each in known)
        return any(".".join(each) == self.operator for each in known)

    def problem(self, known: Iterable[Operator]) -> str:
        if self.is_variable:
            names = {"_".join(each): override_variable(*each) for each in sorted(known)}
            hint = "".join(f" Did you mean {names[near]}?" for near in near_names(self.operator, names)[:1])
            return f"{self.location[:120]}: this is the variable of no registered operator, so it has no effect.{hint}"
        hint = did_you_mean(self.operator, sorted(map(".".join, known)))
        return (
            f"{self.location}: no kernel is registered for the operator {self.operator[:80]!r}, "
            f"so this override has no effect.{hint}"
        )


def in_file(entries: Mapping[Operator, ConfigEntry]) -> list[Mention]:
    return [Mention(".".join(operator), entry.location) for operator, entry in entries.items()]


def outside_the_file() -> Iterator[Mention]:
    """Those that bear on this thread or task now."""
    for operator in current_scope().overrides:
        yield Mention(".".join(operator), "kernel_override()")
    for name in list(os.environ):
        if (match := _VARIABLE.fullmatch(name)) and os.environ.get(name, "").strip():
            yield Mention(match[1].lower(), name, is_variable=True)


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
        strict = env_flag("TOKENSPEED_KERNEL_OVERRIDES_STRICT")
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
# certain. So one that looks like a typo for a registered operator is reported at once, and the others at exit.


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
        and any(is_typo(each.operator, ".".join(other), builtins_loaded=loaded) for other in known)
    }


def is_typo(typed: str, known: str, *, builtins_loaded: bool) -> bool:
    """Tells a mistyped operator (gemm.mmm, atention.decode) from a sibling of `known` (gemm.bmm, quantization.fp4)."""
    typed_words, known_words = re.findall(r"[^\W_]+", typed), re.findall(r"[^\W_]+", known)
    if len({re.sub(r"([a-z])\1+", r"\1", "".join(words)) for words in (typed_words, known_words)}) == 1:
        return True  # They differ only in separators and doubled letters.
    pairs = [pair for pair in itertools.zip_longest(typed_words, known_words, fillvalue="") if pair[0] != pair[1]]
    if len(pairs) > 1 or re.findall(r"\d", typed) != re.findall(r"\d", known):
        return False
    wrong, right = pairs[0]
    opcodes = difflib.SequenceMatcher(None, wrong, right).get_opcodes()
    edits = sum(max(i2 - i1, j2 - j1) for tag, i1, i2, j1, j2 in opcodes if tag != "equal")
    # Siblings differ by one letter only in the short words of a mode: mm and bmm, mha and mla, topk and topp.
    # Those are judged once the built-in kernels, which bring such siblings with them, are all there.
    shortest = 2 if builtins_loaded else 4 if typed_words[:1] != known_words[:1] else 5
    return len(right) >= shortest and (edits == 1 or sorted(wrong) == sorted(right))


def _registered_operators() -> set[tuple[str, str]]:
    return {(family.lower(), mode.lower()) for family, mode in KernelRegistry.get().list_operators()}
