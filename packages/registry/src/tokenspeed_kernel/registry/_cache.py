"""The bounded store of selections."""

from __future__ import annotations

from typing import Any

Key = tuple[Any, ...]

MAX_ENTRIES = 8192


class SelectionCache:
    """Values under keys that start with (family, mode), oldest out first. Writers hold the registry's lock."""

    def __init__(self) -> None:
        # Read without the lock, so it is only ever changed in place.
        self.values: dict[Key, Any] = {}
        self._keys_by_operator: dict[Key, set[Key]] = {}

    def put(self, key: Key, value: Any) -> None:
        if not isinstance(key, tuple) or len(key) < 2:
            raise TypeError(f"a cache key must be a tuple that starts with (family, mode); got {key!r}")
        self.values[key] = value
        self._keys_by_operator.setdefault(key[:2], set()).add(key)
        if len(self.values) > MAX_ENTRIES:
            oldest = next(iter(self.values))
            del self.values[oldest]
            siblings = self._keys_by_operator.get(oldest[:2], set())
            siblings.discard(oldest)
            if not siblings:
                self._keys_by_operator.pop(oldest[:2], None)

    def drop(self, family: str, mode: str | None) -> None:
        operators = [(family, mode)] if mode is not None else [op for op in self._keys_by_operator if op[0] == family]
        for operator in operators:
            for key in self._keys_by_operator.pop(operator, ()):
                self.values.pop(key, None)

    def clear(self) -> None:
        self.values.clear()
        self._keys_by_operator.clear()
