"""The places where an override names its operator: the file, the open blocks and the environment."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping

import attrs

from tokenspeed_kernel.selection._config_parser import ConfigEntry
from tokenspeed_kernel.selection._names import did_you_mean, near_names
from tokenspeed_kernel.selection._scope import current_scope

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
