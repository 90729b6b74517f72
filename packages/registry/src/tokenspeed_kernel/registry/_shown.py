"""What has been shown of a kernel on each GPU architecture."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Iterator, Mapping

_TARGET = re.compile(r"sm_\d{2,3}|gfx\d{1,2}[0-9a-f][0-9a-fx]")


class Shown(enum.StrEnum):
    """The kinds of evidence, strongest first. Only the first says anything about races or a miscompile."""

    RAN = "ran"
    """It ran on this architecture and passed its op's checks."""
    INTERPRETED = "interpreted"
    """Its logic passed those checks in Triton's interpreter, on a CPU."""
    COMPILED = "compiled"
    """`tskernel compile` builds its launches for this architecture."""
    CALL_CHECKED = "call-checked"
    """Its call binds to the library's signature, and a stand-in for the library gives the right answer."""


DeclaredEvidence = Mapping[str, str | Iterable[str]]


def _kinds(target: str, kinds: str | Iterable[str]) -> tuple[Shown, ...]:
    if not isinstance(target, str) or not _TARGET.fullmatch(target):
        raise ValueError(f"evidence is given by architecture, such as 'sm_90' or 'gfx942'; got {target!r}")
    given = list(kinds) if isinstance(kinds, Iterable) and not isinstance(kinds, str) else [kinds]
    if unknown := [kind for kind in given if kind not in list(Shown)]:
        raise ValueError(f"unknown evidence {unknown[0]!r} for {target}: use {', '.join(Shown)}")
    return tuple(kind for kind in Shown if kind in given)


class KernelEvidence(Mapping[str, tuple[Shown, ...]]):
    """For each architecture, such as "sm_90", what has been shown there, strongest first. Read-only."""

    def __init__(self, declared: DeclaredEvidence | None = None) -> None:
        if declared is not None and not isinstance(declared, Mapping):
            raise TypeError(f"evidence must be a mapping, such as {{'sm_90': 'ran'}}; got {declared!r}")
        kinds = {target: _kinds(target, given) for target, given in (declared or {}).items()}
        self._kinds = {target: shown for target, shown in kinds.items() if shown}

    def __getitem__(self, target: str) -> tuple[Shown, ...]:
        return self._kinds[target]

    def __iter__(self) -> Iterator[str]:
        return iter(self._kinds)

    def __len__(self) -> int:
        return len(self._kinds)

    def __repr__(self) -> str:
        return repr({target: [kind.value for kind in kinds] for target, kinds in self._kinds.items()})
