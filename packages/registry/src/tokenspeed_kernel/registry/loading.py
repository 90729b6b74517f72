"""Loading the built-in kernels. A module runs once but registries come and go, so its registrations are recorded."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Sequence
from contextvars import ContextVar

from tokenspeed_kernel.registry.kernel_registry import LOCK, Entry, KernelRegistry
from tokenspeed_kernel.registry.providers import kernel_modules, listed_as
from tokenspeed_kernel.registry.registration import Origin, Registration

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


# The modules that this thread is importing on behalf of load_builtin_kernels. They only record their kernels, so
# that the registry gets them in one step and never sees those of a module that fails half way.
being_loaded: ContextVar[Sequence[str]] = ContextVar("kernel_modules_being_loaded", default=())


def load_builtin_kernels() -> None:
    """Register the kernels of every provider, once per registry. Names that are already taken are left alone.

    A provider or kernel module that cannot be imported is skipped with a warning.
    """
    if KernelRegistry.get().builtins_loaded or being_loaded.get():
        return
    # No lock is held while importing: a thread that is importing a kernel module needs it to register.
    modules, failures = kernel_modules()
    token = being_loaded.set(modules)
    try:
        for module in modules:
            try:
                importlib.import_module(module)
            except Exception as error:
                failures[module] = error
    finally:
        being_loaded.reset(token)

    with LOCK:
        registry = KernelRegistry.get()
        builtins = _in_stable_order(modules, failures)
        was_loaded = registry.builtins_loaded
        # Another thread may have finished first. It has seen less only if an import cycle handed it a partial module.
        if was_loaded and registry._builtins == builtins:
            return
        _remove_leftovers(registry, modules, failures)
        problems = _install(registry, builtins, modules)
    if not was_loaded:
        problems += [
            f"Skipping the built-in kernels of {module}, which failed to load: {type(error).__name__}: {error}"
            for module, error in failures.items()
        ]
        for problem in problems:
            warnings.warn(problem, stacklevel=2)


def _in_stable_order(modules: list[str], failures: dict[str, Exception]) -> list[Registration]:
    """By listed module, then by submodule name, then in call order: the order of imports plays no part."""
    records = recorded()
    placed = [
        (modules.index(listed), module)
        for module in records
        if (listed := listed_as(module, modules)) is not None and listed not in failures
    ]
    return [registration for _, module in sorted(placed) for registration in records[module]]


def _remove_leftovers(registry: KernelRegistry, modules: list[str], failures: dict[str, Exception]) -> None:
    """A built-in module that someone imported directly may have registered a few kernels and then failed."""
    for name, entry in list(registry._entries.items()):
        origin = entry.registration.origin
        if origin and (listed := listed_as(origin.module, modules)) and (listed in failures or not origin.is_live()):
            registry._store(name, None)


def _install(registry: KernelRegistry, builtins: list[Registration], modules: list[str]) -> list[str]:
    """Put ``builtins`` into the registry, and return a warning for each name that two of them share."""
    clashes = []
    chosen: dict[str, Registration] = {}
    for registration in builtins:
        name = registration.spec.name
        if name in chosen and registration.displaces(chosen[name]):
            clashes.append(registration.replacement_warning(chosen[name]))
        chosen[name] = registration
    for name, registration in chosen.items():
        holder = registry._entries.get(name)
        if holder is None or listed_as(holder.registration.module, modules):
            registry._store(name, Entry(registration))
        else:
            registry._shadowed[name] = Entry(registration)
    registry._builtins = builtins
    return clashes
