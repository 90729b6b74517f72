"""Finding plugins by their entry points, and keeping track of what became of each."""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import threading
import warnings
import weakref

import attrs

from tokenspeed_kernel import plugins
from tokenspeed_kernel.plugins._run import is_registered, run_plugin
from tokenspeed_kernel.plugins._ties import tie_warnings
from tokenspeed_kernel.registry._registration import Origin, Registration
from tokenspeed_kernel.registry._registry import LOCK, KernelRegistry, active_journal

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
        found = sorted(plugins._entry_points(ENTRY_POINT_GROUP), key=lambda point: (point.name, _distribution(point)))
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
