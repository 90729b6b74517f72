"""GPU architectures: their version numbers, and the facts that follow from the number alone."""

from __future__ import annotations

import re

import attrs

VENDORS = frozenset({"nvidia", "amd", "cpu"})

_NON_NEGATIVE_INT = [attrs.validators.instance_of(int), attrs.validators.ge(0)]


@attrs.frozen(order=True)
class ArchVersion:
    """NVIDIA's compute capability, or the major and minor parts of AMD's gfx number (gfx942 is 9.4)."""

    major: int = attrs.field(validator=_NON_NEGATIVE_INT)
    minor: int = attrs.field(validator=_NON_NEGATIVE_INT)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


# The last two characters are hexadecimal digits, so gfx90a is 9, 0, 10 and gfx1201 is 12, 0, 1.
_GFX = re.compile(r"gfx(\d+)([0-9a-f])([0-9a-f])(?::.*)?")

_NVIDIA_FEATURES_SINCE = {
    ArchVersion(7, 0): {"tensor_core:f16"},
    ArchVersion(8, 0): {"tensor_core:int8", "memory:async_copy"},
    ArchVersion(8, 9): {"tensor_core:f8"},
    ArchVersion(9, 0): {"memory:tma", "compute:cluster"},
    ArchVersion(10, 0): {"tensor_core:f4"},
}

# KiB that one block may opt in to. It does not grow with the version: consumer chips have less.
_NVIDIA_BLOCK_SHARED_KIB = {
    (7, 0): 96,
    (7, 2): 96,
    (7, 5): 64,
    (8, 0): 163,
    (8, 6): 99,
    (8, 7): 163,
    (8, 9): 99,
    (9, 0): 227,
    (10, 0): 227,
    (10, 3): 227,
    (10, 7): 227,  # Its "oversized" mode has more, which no kernel here counts on.
    (11, 0): 227,
    (12, 0): 99,
    (12, 1): 99,
}
_AMD_BLOCK_SHARED_KIB = {(9, 0): 64, (9, 4): 64, (9, 5): 160}


def parse_gfx(name: str) -> tuple[ArchVersion, int]:
    """The version and stepping in an AMD target name such as ``gfx90a:sramecc+:xnack-``."""
    match = _GFX.fullmatch(name.strip().lower())
    if match is None:
        raise ValueError(f"{name!r} is not an AMD target name: expected one such as 'gfx942' or 'gfx90a:xnack-'")
    return ArchVersion(int(match[1]), int(match[2], 16)), int(match[3], 16)


def nvidia_features(arch: ArchVersion) -> frozenset[str]:
    return frozenset(name for since, names in _NVIDIA_FEATURES_SINCE.items() if arch >= since for name in names)


def amd_features(arch: ArchVersion, stepping: int = 0) -> frozenset[str]:
    """Features of an AMD chip. They do not accumulate: gfx10 and later are a separate line from gfx9."""
    if arch.major == 9 and arch.minor >= 5:
        return frozenset({"tensor_core:f16", "tensor_core:f8", "tensor_core:f4", "memory:async_copy"})
    if arch == ArchVersion(9, 4) or arch.major >= 12:
        return frozenset({"tensor_core:f16", "tensor_core:f8"})
    # Of the gfx90x chips, only gfx908 and gfx90a have matrix cores.
    if arch.major == 11 or (arch == ArchVersion(9, 0) and stepping in (0x8, 0xA)):
        return frozenset({"tensor_core:f16"})
    return frozenset()


def block_shared_memory(vendor: str, arch: ArchVersion, per_sm: int) -> int:
    """Bytes of shared memory that one block may use, given the bytes that a whole SM has."""
    table = {"nvidia": _NVIDIA_BLOCK_SHARED_KIB, "amd": _AMD_BLOCK_SHARED_KIB}.get(vendor, {})
    if kib := table.get((arch.major, arch.minor)):
        return kib << 10
    # Since Ampere, CUDA keeps 1 KiB of each block for itself.
    reserved = 1024 if vendor == "nvidia" and arch.major >= 8 else 0
    return max(per_sm - reserved, 0)
