"""Finding plugins by their entry points, running each as a transaction, and keeping track of what became of it."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from importlib.metadata import EntryPoint

import attrs

from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.registry.kernel_registry import LOCK, Change, Journal, KernelRegistry, active_journal
from tokenspeed_kernel.registry.loading import recorded
from tokenspeed_kernel.registry.providers import kernel_modules, listed_as
from tokenspeed_kernel.registry.registration import Origin, Registration

ENTRY_POINT_GROUP = "tokenspeed_kernel.plugins"
DISABLE_ENV_VAR = "TOKENSPEED_KERNEL_DISABLE_PLUGINS"


@attrs.frozen
class PluginInfo:
    """A loaded plugin: its entry-point name, its distribution, and those of its kernels that are registered now."""

    name: str
    package: str
    version: str
    num_kernels: int
    kernel_names: tuple[str, ...] = ()


@attrs.frozen
class PluginFailure:
    """A plugin that could not be loaded, and why."""

    name: str
    package: str
    version: str
    reason: str


@attrs.frozen
class _State:
    """What discovery has done to one registry, by plugin name."""

    loaded: dict[str, tuple[str, str]] = attrs.field(factory=dict)
    failures: dict[str, list[PluginFailure]] = attrs.field(factory=dict)
    registrations: dict[str, list[Registration]] = attrs.field(factory=dict)

    def info(self, name: str) -> PluginInfo:
        kernels = sorted(
            registration.spec.name for registration in self.registrations[name] if is_registered(registration)
        )
        return PluginInfo(name, *self.loaded[name], len(kernels), tuple(kernels))


_states: weakref.WeakKeyDictionary[KernelRegistry, _State] = weakref.WeakKeyDictionary()
_disabled: set[str] = set()
_discovering = threading.Lock()


def _state() -> _State:
    with LOCK:
        return _states.setdefault(KernelRegistry.get(), _State())


def _entry_points(group: str) -> list[importlib.metadata.EntryPoint]:
    return list(importlib.metadata.entry_points(group=group))


def _distribution(entry_point: importlib.metadata.EntryPoint) -> tuple[str, str]:
    return getattr(entry_point.dist, "name", None) or "", getattr(entry_point.dist, "version", None) or ""


def disabled_names() -> set[str]:
    return _disabled | {name.strip() for name in os.environ.get(DISABLE_ENV_VAR, "").split(",")}


def discover_plugins(*, force: bool = False) -> list[PluginInfo]:
    """Load the installed plugins in name order, and return those that this call loaded.

    A plugin runs once per registry, or again with ``force``. One that fails is rolled back, reported in a warning and
    by ``list_plugin_failures()``, and tried again by the next call.
    """
    # A plugin that calls this must not wait for itself. Nor may a thread wait in the middle of an import, since the
    # thread that is discovering may need that module.
    if active_journal.get() is not None or not _discovering.acquire(blocking=Origin.of_caller() is None):
        return []
    problems: list[str] = []
    loaded = []
    try:
        # Looked up on the package, which is where an engine's tests patch it.
        points = sys.modules["tokenspeed_kernel.plugins"]._entry_points(ENTRY_POINT_GROUP)
        found = sorted(points, key=lambda point: (point.name, _distribution(point)))
        for name, namesakes in itertools.groupby(found, key=lambda point: point.name):
            if name not in disabled_names() and (force or name not in _state().loaded):
                first, *others = namesakes
                if _load(first, others, problems):
                    loaded.append(name)
    finally:
        _discovering.release()
    # Warning only now lets every plugin load even where warnings are errors.
    for problem in problems:
        warnings.warn(problem, stacklevel=2)
    return [info for info in list_plugins() if info.name in loaded]


def _load(
    entry_point: importlib.metadata.EntryPoint, namesakes: list[importlib.metadata.EntryPoint], problems: list[str]
) -> bool:
    name, distribution, state = entry_point.name, _distribution(entry_point), _state()
    taken = f"its entry-point name is also used by {distribution[0] or entry_point.value}; rename or uninstall one"
    failures = [PluginFailure(name, *_distribution(other), taken) for other in namesakes]
    earlier = state.registrations.get(name, [])
    try:
        made = run_plugin(entry_point, earlier)
    except (Exception, SystemExit) as error:
        failures.insert(0, PluginFailure(name, *distribution, f"{type(error).__name__}: {error}"))
        succeeded = False
    else:
        kept = [registration for registration in dict.fromkeys(earlier + made) if is_registered(registration)]
        with LOCK:
            state.registrations[name] = kept
            state.loaded[name] = distribution
        problems += tie_warnings(name, [registration.spec for registration in kept])
        succeeded = True
    with LOCK:
        state.failures[name] = failures
    problems += [
        f"Failed to load kernel plugin {name!r} ({failure.package or 'unknown package'}): {failure.reason}"
        for failure in failures
    ]
    return succeeded


def list_plugins() -> list[PluginInfo]:
    """The plugins loaded into the current registry, in name order."""
    with LOCK:
        state = _state()
        return [state.info(name) for name in sorted(state.loaded)]


def list_plugin_failures() -> list[PluginFailure]:
    """The plugins whose latest attempt to load into the current registry failed, in name order."""
    with LOCK:
        failures = _state().failures
        return [failure for name in sorted(failures) for failure in failures[name]]


def disable_plugin(name: str) -> None:
    """Make later discovery skip a plugin. Kernels that it has registered stay."""
    _disabled.add(name)


def enable_plugin(name: str) -> None:
    """Undo ``disable_plugin``. A name in the environment variable stays disabled."""
    _disabled.discard(name)


def reset_plugins() -> None:
    """Forget which plugins are loaded, failed or disabled. Their kernels stay registered."""
    with LOCK:
        state = _state()
        state.loaded.clear()
        state.failures.clear()
        _disabled.clear()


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


def tie_warnings(plugin: str, specs: Sequence[KernelSpec]) -> Iterator[str]:
    """A message for each kernel of the plugin that ties with a kernel from elsewhere."""
    own = {spec.name for spec in specs}
    for spec in specs:
        rivals = [
            repr(other.name)
            for other in KernelRegistry.get().get_for_operator(spec.family, spec.mode)
            if other.name not in own and other.priority == spec.priority and _overlap(spec, other)
        ]
        if rivals:
            yield (
                f"Kernel {spec.name!r} of plugin {plugin!r} has equal priority ({spec.priority}) with "
                f"{', '.join(rivals)} for {spec.family}.{spec.mode}, so the earlier registration wins. "
                "Change a priority or set an override"
            )


def _overlap(a: KernelSpec, b: KernelSpec) -> bool:
    """Whether one request on one platform could fit both."""
    return (
        bool(a.format_signatures & b.format_signatures)
        and all(a.traits[trait] & b.traits[trait] for trait in a.traits if trait in b.traits)
        and _platforms_overlap(a.capability, b.capability)
    )


def _platforms_overlap(a: CapabilityRequirement, b: CapabilityRequirement) -> bool:
    if a.vendors and b.vendors and not a.vendors & b.vendors:
        return False
    bounds = [(a.min_arch_version, b.max_arch_version), (b.min_arch_version, a.max_arch_version)]
    return all(low is None or high is None or low <= high for low, high in bounds)
