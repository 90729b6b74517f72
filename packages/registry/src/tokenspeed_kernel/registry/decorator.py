"""What a kernel's module uses: the decorator that declares a kernel, and stand-ins for a backend that is missing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry.kernel_registry import KernelRegistry, registering_origin
from tokenspeed_kernel.registry.loading import being_loaded, record
from tokenspeed_kernel.registry.providers import listed_as
from tokenspeed_kernel.registry.registration import Registration
from tokenspeed_kernel.registry.spec import PRIORITIES, DeclaredEvidence, KernelSpec, LaunchConfigs
from tokenspeed_kernel.signature import FormatSignature

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


def register_kernel(
    family: str,
    mode: str,
    *,
    name: str | None = None,
    features: str | Iterable[str] | None = None,
    solution: str,
    capability: CapabilityRequirement | None = None,
    signatures: FormatSignature | Iterable[FormatSignature],
    traits: Mapping[str, Any] | None = None,
    priority: int = 10,
    tags: str | Iterable[str] | None = None,
    weight_preprocessor: Callable[..., Any] | None = None,
    launch_configs: LaunchConfigs | None = None,
    evidence: DeclaredEvidence | None = None,
) -> Callable[[_Kernel], _Kernel]:
    """Register the decorated callable as a kernel of ``family.mode``, and hand it back unchanged.

    The name defaults to ``<solution>_<family>_<mode>``. The other arguments are the fields of ``KernelSpec``.
    """
    spec = KernelSpec(
        name=f"{solution}_{family}_{mode}" if name is None else name,
        family=family,
        mode=mode,
        features=features,
        solution=solution,
        capability=capability,
        format_signatures=signatures,
        traits=traits,
        priority=priority,
        tags=tags,
        weight_preprocessor=weight_preprocessor,
        launch_configs=launch_configs,
        evidence=evidence,
    )
    if spec.priority not in PRIORITIES:
        raise ValueError(f"priority must be in [0, {PRIORITIES[-1]}], such as Priority.PERFORMANT + 1; got {priority}")

    def decorate(impl: _Kernel) -> _Kernel:
        registration = Registration(spec, impl, registering_origin())
        earlier = record(registration)
        if not listed_as(registration.module, being_loaded.get()):
            KernelRegistry.get()._add(registration)
        elif earlier is not None and registration.displaces(earlier):
            warnings.warn(registration.replacement_warning(earlier), stacklevel=2)
        return impl

    return decorate


def error_fn(*args: Any, **kwargs: Any) -> NoReturn:
    """Takes the place of a missing backend's function, and fails when called."""
    raise RuntimeError(
        "Kernel implementation not found: its backend is not installed. Install it or use another kernel"
    )


class ErrorClass:
    """Takes the place of a missing backend's class, and fails when instantiated."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        error_fn()
