"""What a kernel asks of a platform, and why a platform falls short."""

from __future__ import annotations

from collections.abc import Iterable

import attrs
from attrs.converters import optional

from tokenspeed_kernel.platform.arch import VENDORS, ArchVersion
from tokenspeed_kernel.platform.info import PlatformInfo, name_set, to_arch
from tokenspeed_kernel.platform.libraries import LIBRARIES, failures, feature_failure


def _vendors(names: str | Iterable[str] | None) -> frozenset[str] | None:
    if names is None:
        return None
    vendors = frozenset(name.strip().lower() for name in name_set(names))
    if unknown := vendors - VENDORS:
        raise ValueError(f"unknown vendor {min(unknown)!r}: use {', '.join(sorted(VENDORS))}")
    return vendors


@attrs.frozen
class CapabilityRequirement:
    """The platforms that a kernel runs on. Both bounds are inclusive; no vendors means any vendor."""

    min_arch_version: ArchVersion | None = attrs.field(default=None, converter=optional(to_arch))
    max_arch_version: ArchVersion | None = attrs.field(default=None, converter=optional(to_arch))
    required_features: frozenset[str] = attrs.field(default=frozenset(), converter=name_set)
    vendors: frozenset[str] | None = attrs.field(default=None, converter=_vendors)

    def __attrs_post_init__(self) -> None:
        low, high = self.min_arch_version, self.max_arch_version
        if low is not None and high is not None and low > high:
            raise ValueError(f"min_arch_version {low} is above max_arch_version {high}, so no platform could fit")

    def satisfied_by(self, platform: PlatformInfo) -> bool:
        return not self.unmet(platform)

    def missing_features(self, platform: PlatformInfo) -> frozenset[str]:
        """Required features that the platform lacks. A library that failed to load is missing everywhere."""
        missing = self.required_features - platform.features
        if failures:
            missing |= {name for name in self.required_features if feature_failure(name) is not None}
        return missing

    def unmet(self, platform: PlatformInfo) -> list[str]:
        """Each reason why the platform does not satisfy this requirement."""
        reasons = []
        # Vendors number their chips separately, so another vendor's version says nothing.
        if self.vendors and platform.vendor not in self.vendors:
            reasons.append(f"vendor mismatch: needs {' or '.join(sorted(self.vendors))}, platform is {platform.vendor}")
        elif not self._allows_arch(platform.arch_version):
            reasons.append(f"arch mismatch: needs {self._arch_range()}, platform is {platform.arch}")
        if missing := self.missing_features(platform):
            reasons.append(f"missing features: {', '.join(_with_cause(name, platform) for name in sorted(missing))}")
        return reasons

    def __str__(self) -> str:
        parts = [" or ".join(sorted(self.vendors))] if self.vendors else []
        if self.min_arch_version or self.max_arch_version:
            parts.append(f"arch {self._arch_range()}")
        return ", ".join(parts + sorted(self.required_features)) or "any"

    def _stays_within_gfx9(self) -> bool:
        """AMD's gfx10 and above are another line, not successors, so an open range from gfx9 ends with gfx9."""
        low, amd_only = self.min_arch_version, self.vendors == frozenset({"amd"})
        return amd_only and self.max_arch_version is None and low is not None and low.major == 9

    def _allows_arch(self, arch: ArchVersion) -> bool:
        low, high = self.min_arch_version, self.max_arch_version
        if arch.major > 9 and self._stays_within_gfx9():
            return False
        return (low is None or low <= arch) and (high is None or arch <= high)

    def _arch_range(self) -> str:
        low, high = self.min_arch_version, self.max_arch_version
        if high is None:
            return f"{low} to 9.x" if self._stays_within_gfx9() else f">= {low}"
        if low is None:
            return f"<= {high}"
        return str(low) if low == high else f"{low} to {high}"


def _with_cause(feature: str, platform: PlatformInfo) -> str:
    if (reason := feature_failure(feature)) is not None:
        return f"{feature} (failed to load: {' '.join(reason.split())})"
    library = LIBRARIES.get(feature.removeprefix("lib:"))
    if library is None or platform.vendor not in library.vendors:
        return feature
    if platform.is_nvidia and platform.arch_version.major < library.nvidia_majors.start:
        return f"{feature} (needs compute capability {library.nvidia_majors.start}.0 or later)"
    return f"{feature} (needs {library.distributions[0]} {library.oldest} or later)" if library.oldest else feature
