"""Matching a config's patterns of module names. A regular expression can take for ever, so a child process does it."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from fnmatch import translate

MOST_SECONDS = 5


def first_matches(patterns: Sequence[str], modules: Sequence[str]) -> list[int]:
    """For each module, the position of the first pattern that matches it, or else the number of patterns.

    A pattern is a regular expression after "re:", or else whole parts of the dotted name, with `*` for anything.
    """
    plain: dict[str, int] = {}
    wild: list[tuple[int, str]] = []
    for position, pattern in enumerate(patterns):
        if pattern.startswith("re:") or "*" in pattern:
            wild.append((position, pattern))
        else:
            plain.setdefault(pattern, position)
    found = [min(plain.get(run, len(patterns)) for run in _runs(module)) for module in modules]
    return list(map(min, found, _in_a_child(wild, modules, len(patterns)))) if wild else found


def _runs(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end)]


def _in_a_child(patterns: Sequence[tuple[int, str]], modules: Sequence[str], default: int) -> list[int]:
    command, request = [sys.executable, "-I", "-S", __file__], json.dumps([patterns, modules, default]).encode()
    try:
        child = subprocess.run(command, input=request, capture_output=True, timeout=MOST_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise ValueError(
            f"the patterns in quantization_config take more than the limit of {MOST_SECONDS} s to match; "
            "simplify them, or give the format with --weights"
        ) from None
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"quantization_config has a bad pattern: {reason:.300}") from None
    return list(json.loads(child.stdout))


def _match(patterns: Sequence[tuple[int, str]], modules: Sequence[str], default: int) -> list[int]:
    found: dict[str, int] = {}
    for position, pattern in patterns:
        is_regex = pattern.startswith("re:")
        try:
            match = re.compile(pattern[3:] if is_regex else translate(f"*.{pattern}.*")).match
        except re.error as error:
            sys.exit(f"{pattern!r:.100}, {error}")
        needed = "" if is_regex else re.split(r"[*?[]", pattern)[0].strip(".")  # a much quicker test
        found = {
            name: position for name in modules if needed in name and match(name if is_regex else f".{name}.")
        } | found
    return [found.get(name, default) for name in modules]


if __name__ == "__main__":
    import signal

    if hasattr(signal, "alarm"):  # in case the parent is killed
        signal.alarm(2 * MOST_SECONDS)
    json.dump(_match(*json.load(sys.stdin)), sys.stdout)
