"""Names that users type: enum values, and suggestions for misspelt ones."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from enum import Enum
from typing import TypeVar

E = TypeVar("E", bound=Enum)


def near_names(name: str, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """Up to three known names that resemble `name`, nearest first."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    return [by_folded[match] for match in difflib.get_close_matches(name.lower()[:200], by_folded, 3, cutoff)]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, with its leading space; empty when nothing is near."""
    near = near_names(name, known)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def to_member(enum: type[E], value: object, noun: str) -> E:
    """A member of `enum`, from itself or from its value in any case."""
    if isinstance(value, enum):
        return value
    choices = [member.value for member in enum]
    if not isinstance(value, str):
        raise TypeError(f"{noun} must be a {enum.__name__} or one of {', '.join(choices)}; got {value!r}")
    if value.strip().lower() not in choices:
        raise ValueError(f"Unknown {noun} {value!r}; use one of {', '.join(choices)}.{did_you_mean(value, choices)}")
    return enum(value.strip().lower())


def require_name(value: object, noun: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{noun} must be a string; got {value!r}")
    if not value.strip():
        raise ValueError(f"{noun} must not be empty")
    return value
