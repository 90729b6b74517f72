"""The text of a replay. Straight-line Python takes a fraction of the time of a loop over the arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

MISS = object()
"""What a replay returns, having done nothing, for a call that is not like the recorded one."""

Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Takes the values of all the arguments, positional ones first, and the keywords."""


class Source:
    """The body of a `Replay`. Values stay out of the text, so calls that differ only in size share its bytecode."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: list[object] = []

    def constant(self, value: object) -> str:
        if value is None:
            return "None"
        self._constants.append(value)
        return f"c{len(self._constants) - 1}"

    def add(self, line: str) -> None:
        self._lines.append(line)

    def require(self, conditions: Iterable[str]) -> None:
        self.add(f"if not ({' and '.join(conditions)}): return MISS")

    def build(self) -> Replay:
        return _maker(len(self._constants), "\n        ".join(self._lines))(*self._constants)


def as_tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


@functools.lru_cache(maxsize=512)
def _maker(constants: int, body: str) -> Callable[..., Replay]:
    names = ", ".join(f"c{index}" for index in range(constants))
    text = f"def make({names}):\n    def replay(values, keywords):\n        {body}\n    return replay"
    scope: dict[str, Any] = {"MISS": MISS}
    exec(compile(text, "<tskernel replay>", "exec"), scope)
    maker: Callable[..., Replay] = scope["make"]
    return maker
