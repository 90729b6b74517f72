"""What each imported module registered. A module runs once, but registries come and go."""

from __future__ import annotations

from tokenspeed_kernel.registry._registration import Origin, Registration
from tokenspeed_kernel.registry._registry import LOCK

_records: dict[str, tuple[Origin, dict[str, Registration]]] = {}


def record(registration: Registration) -> Registration | None:
    """Remember a registration. Returns the one that the same execution of its module made under that name."""
    origin = registration.origin
    if origin is None:
        return None
    with LOCK:
        if origin.module not in _records or _records[origin.module][0].execution is not origin.execution:
            _records[origin.module] = (origin, {})
        by_name = _records[origin.module][1]
        earlier = by_name.pop(registration.spec.name, None)
        by_name[registration.spec.name] = registration
        return earlier


def recorded() -> dict[str, list[Registration]]:
    """The registrations of each module that is still imported, in call order."""
    with LOCK:
        return {module: list(by_name.values()) for module, (origin, by_name) in _records.items() if origin.is_live()}
