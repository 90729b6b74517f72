"""Finding kernels between which only the order of registration would decide."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec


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
