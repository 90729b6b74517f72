"""Values and names as they appear in JSON and in error messages."""

import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

__all__ = ["did_you_mean", "plain"]


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of an error message: the names nearest to `name`, or nothing if none is near."""
    by_folded = {entry.lower(): entry for entry in known}
    near = [by_folded[match] for match in difflib.get_close_matches(name.lower(), by_folded)]
    return f"; did you mean {' or '.join(near)}?" if near else ""


def plain(value: object) -> Any:
    """A strict JSON value: NaN and infinities become None, tuples lists, and dtypes and the like their text."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value)
