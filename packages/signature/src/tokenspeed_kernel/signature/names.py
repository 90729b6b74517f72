"""Suggestions for a misspelt name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def near_names(name: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Up to three known names that resemble `name`, nearest first."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    return [by_folded[match] for match in difflib.get_close_matches(name.lower()[:200], by_folded, 3, cutoff)]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space; empty when nothing is near."""
    near = near_names(name, known)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
