"""The one kind of cache that ops keep."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")

_MOST_ENTRIES = 8192


class PlanCache(dict[Hashable, Value]):
    """It starts again when full, because prefill lengths never stop varying."""

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value
