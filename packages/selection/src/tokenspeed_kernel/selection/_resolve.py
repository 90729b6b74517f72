"""Decisions, cached in the registry so that a registration drops the ones it affects."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import attrs

from tokenspeed_kernel.platform import Platform, PlatformInfo, library_failures
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.selection._config import report_misspelt_operators
from tokenspeed_kernel.selection._decision import decide
from tokenspeed_kernel.selection._explanation import Explanation
from tokenspeed_kernel.selection._log import is_verbose, log_verbose
from tokenspeed_kernel.selection._request import Request, _make_cache_key, settings_for
from tokenspeed_kernel.selection._scope import Scope


@attrs.frozen(unsafe_hash=True)
class SelectedKernel:
    """The kernel that selection chose. Calling it calls `impl`, to which a tuned `config` is already bound."""

    name: str
    impl: Callable[..., Any] = attrs.field(hash=False, repr=False)
    spec: KernelSpec = attrs.field(
        default=attrs.Factory(lambda self: KernelSpec(self.name, "unknown", "unknown"), takes_self=True),
        hash=False,
        repr=False,
    )
    config: Mapping[str, Any] | None = attrs.field(default=None, hash=False, repr=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.impl(*args, **kwargs)


@attrs.frozen(eq=False)
class Resolution:
    explanation: Explanation
    kernel: SelectedKernel | None
    provisional: bool = False


_store_lock = threading.Lock()


def resolve(request: Request, platform: PlatformInfo, scope: Scope, variable_value: str | None) -> Resolution:
    """The cached decision, or a fresh one. Failures and provisional answers are returned but not cached."""
    while True:
        # Read before anything that the decision depends on, so that a change made meanwhile is noticed.
        generation, platform_generation = KernelRegistry.generation, Platform.generation
        registry = KernelRegistry.get()
        settings = settings_for(request, scope, variable_value)
        report_misspelt_operators()
        key = (
            *_make_cache_key(
                request.family,
                request.mode,
                request.format_signature,
                platform.fingerprint,
                settings.objective,
                request.features,
                request.traits,
                request.solution,
            ),
            settings,
            request.shape,
            request.kernel,
            frozenset(library_failures()),
        )
        cached: Resolution | None = registry.cache_get(key)
        if cached is not None:
            return cached

        explanation, provisional = decide(registry, request, platform, settings)
        if explanation.selected is None:
            return Resolution(explanation, None)
        spec, config = explanation.candidates[0].spec, explanation.candidates[0].config
        impl = registry.get_impl(spec.name)
        if impl is not None and registry.get_by_name(spec.name) is spec:
            break
        # Another thread replaced or removed the winner in the meantime.

    if config is not None:
        impl = functools.partial(impl, config=MappingProxyType(config))
    resolution = Resolution(explanation, SelectedKernel(spec.name, impl, spec, config), provisional)
    with _store_lock:
        # Threads that decided at once all leave with the first answer, though their tuner's timings may differ.
        first: Resolution | None = registry.cache_get(key)
        if first is not None:
            return first
        if platform_generation == Platform.generation and not provisional:
            registry.cache_put(key, resolution, generation=generation)
    if is_verbose():
        log_verbose(
            f"Selected {spec.name} for {request.family}.{request.mode} ({request.format_signature}) on "
            f"{platform.device_name}, by {explanation.decided_by}, with objective {settings.objective.value}"
        )
    return resolution
