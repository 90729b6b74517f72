"""Matching a config's patterns of module names. A regular expression can take for ever, so a child process does it."""

from __future__ import annotations

import functools
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from fnmatch import translate
from typing import Literal, NamedTuple

MOST_SECONDS = 5
_NAMES_PER_LIMIT = 20_000  # A model with experts has several times as many.


class Pattern(NamedTuple):
    """Of a dotted name: whole `parts`, with `*` for anything; its last parts; any `substring`; or, from its start, a
    `regex`."""

    kind: Literal["parts", "ending", "substring", "regex"]
    text: str


ANY = Pattern("substring", "")


def first_matches(patterns: Sequence[Pattern], modules: Sequence[str]) -> list[int]:
    """For each module, the position of the first pattern that matches it, or else the number of patterns."""
    last = patterns.index(ANY) if ANY in patterns else len(patterns)
    plain: dict[tuple[str, str], int] = {}
    wild: list[tuple[int, Pattern]] = []
    for position, pattern in enumerate(patterns[:last]):
        if pattern.kind == "ending" or (pattern.kind == "parts" and "*" not in pattern.text):
            plain.setdefault(pattern, position)
        else:
            wild.append((position, pattern))

    def at_the_end(kind: str, name: str) -> int:
        parts = name.split(".")
        return min(plain.get((kind, ".".join(parts[start:])), last) for start in range(len(parts)))

    @functools.cache
    def anywhere(name: str) -> int:
        return min(at_the_end("parts", name), anywhere(name.rpartition(".")[0])) if name else last

    found = [min(anywhere(module), at_the_end("ending", module)) for module in modules]
    return list(map(min, found, _in_a_child(wild, modules, last))) if wild else found


def _in_a_child(patterns: Sequence[tuple[int, Pattern]], modules: Sequence[str], default: int) -> list[int]:
    seconds = MOST_SECONDS * (1 + len(modules) // _NAMES_PER_LIMIT)
    command, request = [sys.executable, "-I", "-S", __file__, str(seconds)], json.dumps([patterns, modules, default])
    try:
        child = subprocess.run(command, input=request.encode(), capture_output=True, timeout=seconds, check=True)
    except subprocess.TimeoutExpired:
        raise ValueError(
            f"the patterns in quantization_config take more than the limit of {seconds} s to match; simplify them"
        ) from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"quantization_config has a bad pattern: {reason:.300}") from None
    return list(json.loads(child.stdout))


def _match(patterns: Sequence[tuple[int, Pattern]], modules: Sequence[str], default: int) -> list[int]:
    found: dict[str, int] = {}
    for position, (kind, text) in patterns:
        if kind == "substring":
            matched = [name for name in modules if text in name]
        elif kind == "parts":
            match = re.compile(translate(f"*.{text}.*")).match
            needed = max(re.split(r"[*?]", text.partition("[")[0]), key=len).strip(".")  # a much quicker test
            matched = [name for name in modules if needed in name and match(f".{name}.")]
        else:
            try:
                matched = list(filter(re.compile(text).match, modules))
            except re.error as error:
                sys.exit(f"{text!r:.100}, {error}")
        for name in matched:
            found.setdefault(name, position)
    return [found.get(name, default) for name in modules]


if __name__ == "__main__":
    import signal

    if hasattr(signal, "alarm"):  # in case the parent is killed
        signal.alarm(round(float(sys.argv[1])) + MOST_SECONDS)
    json.dump(_match(*json.load(sys.stdin)), sys.stdout)
