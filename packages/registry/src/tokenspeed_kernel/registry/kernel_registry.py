"""The table of registered kernels, and the bounded cache of the selections made among them."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar

import attrs

from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry.fit import Withdrawal, misfits, withdrawals
from tokenspeed_kernel.registry.providers import kernel_modules, listed_as
from tokenspeed_kernel.registry.registration import Origin, Registration
from tokenspeed_kernel.registry.spec import KernelSpec, name_set
from tokenspeed_kernel.signature import FormatSignature

Key = tuple[Any, ...]

MAX_ENTRIES = 8192


# Guards all registry state. Modules take it while they are being imported, so it is never held across an import,
# nor across a warning, whose handler may import.
LOCK = threading.RLock()
_order = itertools.count()


@attrs.frozen(eq=False)
class Entry:
    """A registration and its place in the registration order."""

    registration: Registration
    order: int = attrs.field(factory=lambda: next(_order))


@attrs.frozen
class Change:
    """What a name referred to before and after it was registered or unregistered."""

    registry: KernelRegistry
    name: str
    before: Entry | None
    after: Entry | None

    def undo(self) -> None:
        """Put back what was there, or the built-in that has since been kept out. A later change by others stands."""
        with LOCK:
            if self.registry._entries.get(self.name) is self.after:
                self.registry._store(self.name, self.before or self.registry._shadowed.pop(self.name, None))


@attrs.frozen
class Journal:
    """The changes made in one context, so that they can be attributed and undone."""

    changes: list[Change] = attrs.field(factory=list)
    # Registrations that are expected to be made afresh, so that replacing them gives no warning.
    renewable: set[Registration] = attrs.field(factory=set)
    # The module being imported when the journal was opened. It only set the changes off, and they are not its own.
    opener: Origin | None = attrs.field(factory=Origin.of_caller)


active_journal: ContextVar[Journal | None] = ContextVar("kernel_registry_journal", default=None)


def registering_origin() -> Origin | None:
    """The module to which a registration made now belongs."""
    origin, journal = Origin.of_caller(), active_journal.get()
    if origin and journal and journal.opener and origin.execution is journal.opener.execution:
        return None
    return origin


class KernelRegistry:
    """Every registered kernel, and the selections made among them. Safe to use from any thread."""

    _instance: ClassVar[KernelRegistry | None] = None
    # Bumped after any change that may make a selection stale, once the affected cache entries are gone.
    generation: ClassVar[int] = 0

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._operators: dict[tuple[str, str], dict[str, Entry]] = {}
        # Oldest first. It is read without the lock, so it is only ever changed in place.
        self._selection_cache: dict[Key, Any] = {}
        # The built-ins as last loaded (None before that), and those whose names someone else had taken.
        self._builtins: list[Registration] | None = None
        self._shadowed: dict[str, Entry] = {}

    @classmethod
    def get(cls) -> KernelRegistry:
        """The process's registry."""
        instance = KernelRegistry._instance
        if instance is None:
            with LOCK:
                instance = KernelRegistry._instance = KernelRegistry._instance or cls()
        return instance

    @classmethod
    def reset(cls) -> None:
        """Forget everything: the next ``get()`` gives a new, empty registry."""
        with LOCK:
            old, KernelRegistry._instance = KernelRegistry._instance, None
            if old is not None:
                old._selection_cache.clear()
            withdrawals.clear()
            KernelRegistry.generation += 1

    @property
    def builtins_loaded(self) -> bool:
        """Whether ``load_builtin_kernels`` has finished on this registry, and it has not been emptied since."""
        return self._builtins is not None and (bool(self._entries) or not self._builtins)

    def register(self, spec: KernelSpec, impl: Callable[..., Any]) -> None:
        """Add a kernel. One of the same name is replaced, with a warning unless it is the same kernel again."""
        self._add(Registration(spec, impl, registering_origin()))

    def _add(self, new: Registration) -> None:
        name = new.spec.name
        journal = active_journal.get()
        builtin_modules: list[str] | None = None
        while True:
            with LOCK:
                before = self._entries.get(name)
                old = None if before is None else before.registration
                # Who is built in matters only when two modules want one name, and finding out needs imports.
                if old is None or new.module in (None, old.module) or builtin_modules is not None:
                    listed = builtin_modules or ()
                    if old is not None and listed_as(new.module, listed) and not listed_as(old.module, listed):
                        self._shadowed[name] = Entry(new)
                        return
                    self._change(name, Entry(new))
                    break
            builtin_modules, _ = kernel_modules()
        if old is not None and new.displaces(old) and not (journal and old in journal.renewable):
            warnings.warn(new.replacement_warning(old), stacklevel=3)

    def _unregister(self, name: str) -> None:
        with LOCK:
            if name in self._entries:
                self._change(name, None)

    def _change(self, name: str, entry: Entry | None) -> None:
        if (journal := active_journal.get()) is not None:
            journal.changes.append(Change(self, name, self._entries.get(name), entry))
        self._store(name, entry)

    def _store(self, name: str, entry: Entry | None) -> None:
        """Point ``name`` at ``entry``, or at nothing. The caller holds the lock."""
        old = self._entries.get(name)
        if entry is None:
            self._entries.pop(name, None)
        else:
            self._entries[name] = entry
        if old is not None:
            operator = (old.registration.spec.family, old.registration.spec.mode)
            del self._operators[operator][name]
            self._drop_selections(*operator)
        if entry is not None:
            operator = (entry.registration.spec.family, entry.registration.spec.mode)
            self._operators.setdefault(operator, {})[name] = entry
            self._drop_selections(*operator)
        KernelRegistry.generation += 1

    def withdraw(
        self,
        spec: KernelSpec,
        platform: PlatformInfo,
        format_signature: FormatSignature,
        reason: str,
        *,
        traits: Mapping[str, Any] | None = None,
        solution: str | None = None,
    ) -> None:
        """Make a kernel misfit this signature on this architecture until a reset: with any traits, or with these.

        With `solution`, only for the selections that ask for it, or for none if it is "".
        """
        traits = None if traits is None else dict(traits)
        withdrawal = Withdrawal(spec, platform.target, format_signature, traits, solution, reason)
        with LOCK:
            withdrawals[spec.name] = (*withdrawals.get(spec.name, ()), withdrawal)
            self.invalidate(spec.family, spec.mode)

    def get_by_name(self, name: str) -> KernelSpec | None:
        entry = self._entries.get(name)
        return None if entry is None else entry.registration.spec

    def get_impl(self, name: str) -> Callable[..., Any] | None:
        entry = self._entries.get(name)
        return None if entry is None else entry.registration.impl

    def is_builtin(self, name: str) -> bool:
        """Whether the kernel of this name is one that a provider lists."""
        entry = self._entries.get(name)
        return entry is not None and entry.registration in (self._builtins or ())

    def get_for_operator(
        self,
        family: str,
        mode: str,
        *,
        features: str | Iterable[str] | None = None,
        platform: PlatformInfo | None = None,
        format_signature: FormatSignature | None = None,
        tags: str | Iterable[str] | None = None,
        solution: str | None = None,
    ) -> list[KernelSpec]:
        """The operator's kernels that pass the filters: highest priority first, ties in registration order."""
        specs = self.list_kernels(family, mode)
        features, tags = name_set(features, "features"), name_set(tags, "tags")
        return [
            spec
            for spec in sorted(specs, key=lambda spec: -spec.priority)
            if not misfits(
                spec,
                platform=platform,
                format_signature=format_signature,
                features=features,
                solution=solution,
                tags=tags,
            )
        ]

    def list_operators(self) -> list[tuple[str, str]]:
        """Each (family, mode) that has a kernel, in the order of their first registrations."""
        return list(dict.fromkeys((spec.family, spec.mode) for spec in self.list_kernels()))

    def list_kernels(self, family: str | None = None, mode: str | None = None) -> list[KernelSpec]:
        """Kernels in registration order."""
        with LOCK:
            entries = self._entries if family is None or mode is None else self._operators.get((family, mode), {})
            specs = [entry.registration.spec for entry in sorted(entries.values(), key=lambda entry: entry.order)]
        return [spec for spec in specs if family in (None, spec.family) and mode in (None, spec.mode)]

    def list_solutions(self, family: str, mode: str) -> list[str]:
        """The operator's distinct solutions, the one with the highest priority first."""
        return list(dict.fromkeys(spec.solution for spec in self.get_for_operator(family, mode)))

    def cache_get(self, key: Key) -> Any:
        """The cached selection, or None."""
        return self._selection_cache.get(key)

    def cache_put(self, key: Key, selected_kernel: Any, *, generation: int | None = None) -> None:
        """Cache a selection, unless ``generation``, as read before ranking, shows that it may be stale already."""
        if not isinstance(key, tuple) or len(key) < 2:
            raise TypeError(f"a cache key must be a tuple that starts with (family, mode); got {key!r}")
        with LOCK:
            if generation is None or generation == KernelRegistry.generation:
                self._selection_cache[key] = selected_kernel
                if len(self._selection_cache) > MAX_ENTRIES:
                    del self._selection_cache[next(iter(self._selection_cache))]

    def _drop_selections(self, family: str, mode: str | None) -> None:
        for key in [key for key in self._selection_cache if key[0] == family and mode in (None, key[1])]:
            del self._selection_cache[key]

    def invalidate(self, family: str, mode: str | None = None) -> None:
        """Drop the cached selections of one operator, or of a whole family."""
        with LOCK:
            self._drop_selections(family, mode)
            KernelRegistry.generation += 1

    def clear_cache(self) -> None:
        """Drop every cached selection."""
        with LOCK:
            self._selection_cache.clear()
            KernelRegistry.generation += 1
