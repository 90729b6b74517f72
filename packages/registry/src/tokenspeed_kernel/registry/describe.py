"""A kernel's declaration as text."""

from __future__ import annotations

from tokenspeed_kernel.registry.fit import show_values
from tokenspeed_kernel.registry.kernel_registry import KernelRegistry
from tokenspeed_kernel.registry.registration import callable_name
from tokenspeed_kernel.registry.spec import PRIORITIES, Priority
from tokenspeed_kernel.signature import SignatureSet, did_you_mean


def describe_kernel(name: str) -> str:
    """One labelled line per field of the kernel's spec. For an unknown name, a line that says so."""
    registry = KernelRegistry.get()
    spec = registry.get_by_name(name)
    if spec is None:
        return f"Kernel {name!r} not found.{did_you_mean(str(name), (each.name for each in registry.list_kernels()))}"
    fields = {
        "Operator": f"{spec.family}.{spec.mode}",
        "Solution": spec.solution,
        "Priority": f"{spec.priority} ({_band(spec.priority)})",
        "Format signatures": "; ".join(map(str, SignatureSet(spec.format_signatures))),
        "Platform": str(spec.capability),
        "Features": ", ".join(sorted(spec.features)),
        "Traits": ", ".join(f"{trait}={show_values(spec.traits[trait])}" for trait in sorted(spec.traits)),
        "Tags": ", ".join(sorted(spec.tags)),
        "Evidence": "; ".join(f"{target} {', '.join(shown)}" for target, shown in spec.evidence.items()),
        "Weight preprocessor": "" if spec.weight_preprocessor is None else callable_name(spec.weight_preprocessor),
    }
    return "\n".join([f"Kernel: {spec.name}", *(f"  {label}: {text or 'none'}" for label, text in fields.items())])


def _band(priority: int) -> str:
    if priority not in PRIORITIES:
        return f"outside 0-{PRIORITIES[-1]}"
    band = max(band for band in Priority if band <= priority)
    return band.name if priority == band else f"{band.name}+{priority - band}"
