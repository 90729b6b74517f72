"""Running one plugin as a transaction on the registry."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib.metadata import EntryPoint

from tokenspeed_kernel.registry._providers import kernel_modules, listed_as
from tokenspeed_kernel.registry._records import recorded
from tokenspeed_kernel.registry._registration import Registration
from tokenspeed_kernel.registry._registry import Change, Journal, KernelRegistry, active_journal

# By entry point (name, value): the modules that registered kernels when it first imported them. They will not run
# again, so a later run, after a reset or a rollback, replays them.
_imported_by: dict[tuple[str, str], list[str]] = {}


def run_plugin(entry_point: EntryPoint, earlier: Iterable[Registration]) -> list[Registration]:
    """Load and call the entry point, and return its registrations. If it raises, they are undone first.

    ``earlier`` is what a previous run registered, which this one may replace without a warning.
    """
    builtin_modules, _ = kernel_modules()
    already_imported = set(sys.modules)
    known = _imported_by.setdefault((entry_point.name, entry_point.value), [])
    journal = Journal(renewable=set(earlier))
    token = active_journal.set(journal)
    try:
        register = entry_point.load()
        if not callable(register):
            raise TypeError(f"{entry_point.value!r} is not callable; name a function, as in 'my_package:register'")
        records = recorded()
        related = [module for module in sorted(records) if _is_related(module, entry_point)]
        replayed = [
            registration
            for module in dict.fromkeys(known + related)
            if module in already_imported and not listed_as(module, builtin_modules)
            for registration in records.get(module, ())
        ]
        for registration in replayed:
            if not is_registered(registration):
                KernelRegistry.get()._add(registration)
        register()
    except BaseException:
        for change in reversed(_own_changes(journal, builtin_modules)):
            change.undo()
        raise
    finally:
        active_journal.reset(token)
        made = [change.after.registration for change in _own_changes(journal, builtin_modules) if change.after]
        for module in (registration.module for registration in made):
            if module is not None and module not in already_imported and module not in known:
                known.append(module)
    return replayed + made


def is_registered(registration: Registration) -> bool:
    """Whether the kernel's name still refers to this very registration."""
    entry = KernelRegistry.get()._entries.get(registration.spec.name)
    return entry is not None and entry.registration is registration


def _own_changes(journal: Journal, builtin_modules: list[str]) -> list[Change]:
    """A built-in module that the plugin happened to import first is not the plugin's."""
    return [
        change
        for change in journal.changes
        if change.after is None or not listed_as(change.after.registration.module, builtin_modules)
    ]


def _is_related(module: str, entry_point: EntryPoint) -> bool:
    """Whether ``module`` is the entry point's own, inside it or a package around it."""
    target = entry_point.value.partition(":")[0].strip()
    return bool(listed_as(module, [target]) or listed_as(target, [module]))
