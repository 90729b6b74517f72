"""Which kernel libraries are installed, found from their files without importing them."""

from __future__ import annotations

import os
import re

import attrs

from tokenspeed_kernel.platform import flashinfer_modules
from tokenspeed_kernel.platform.arch import ArchVersion
from tokenspeed_kernel.platform.environment import env_flag, package_folders, version_of

BUILD_FLASHINFER_MOE_ENV_VAR = "TOKENSPEED_KERNEL_BUILD_FLASHINFER_MOE"
BUILD_FLASHINFER_FP4_ENV_VAR = "TOKENSPEED_KERNEL_BUILD_FLASHINFER_FP4"


@attrs.frozen
class Library:
    module: str
    distributions: tuple[str, ...]
    vendors: tuple[str, ...]
    marker: str = "__init__.py"  # A file in the top-level package that tells it from a namesake.
    part_of: str | None = None
    nvidia_majors: range = range(100)
    oldest: str | None = None  # An earlier release, or one of unknown version, does not count.

    def runs_on(self, vendor: str, arch: ArchVersion) -> bool:
        return vendor in self.vendors and (vendor != "nvidia" or arch.major in self.nvidia_majors)


_TRITON = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_FLASHINFER = ("flashinfer-python",)
_SINCE_AMPERE = range(8, 100)

LIBRARIES = {
    "triton": Library("triton", _TRITON, ("nvidia", "amd"), nvidia_majors=_SINCE_AMPERE),
    "gluon": Library(
        "triton.experimental.gluon",
        _TRITON,
        ("nvidia", "amd"),
        marker="experimental/gluon/__init__.py",
        part_of="triton",
        nvidia_majors=_SINCE_AMPERE,
    ),
    "flashinfer": Library("flashinfer", _FLASHINFER, ("nvidia",), nvidia_majors=_SINCE_AMPERE),
    # In earlier releases FlashAttention-3's epilogue arrives at a barrier and then syncs on it, which is a race.
    "flashinfer_fa3": Library(
        "flashinfer", _FLASHINFER, ("nvidia",), part_of="flashinfer", nvidia_majors=range(9, 10), oldest="0.7.7"
    ),
    "flashinfer_moe": Library(
        "flashinfer.fused_moe",
        _FLASHINFER,
        ("nvidia",),
        marker="fused_moe/__init__.py",
        part_of="flashinfer",
        nvidia_majors=_SINCE_AMPERE,
    ),
    "flashinfer_fp4": Library(
        "flashinfer.gemm",
        _FLASHINFER,
        ("nvidia",),
        marker="gemm/__init__.py",
        part_of="flashinfer",
        nvidia_majors=range(10, 13),
    ),
    "deep_gemm": Library("deep_gemm", ("deep-gemm", "sgl-deep-gemm"), ("nvidia",), nvidia_majors=range(9, 11)),
    "deep_ep": Library("deep_ep", ("deep-ep",), ("nvidia",), nvidia_majors=_SINCE_AMPERE),
    # PyPI's `aiter`, a library of async iterators, has the same import name.
    "aiter": Library("aiter", ("amd-aiter", "aiter"), ("amd",), marker="jit/core.py"),
}

# Library name -> why it would not load.
failures: dict[str, str] = {}


def library_failures() -> dict[str, str]:
    """The libraries that failed to load in this process, each with its reason."""
    return dict(failures)


def failure_reason(name: str) -> str | None:
    """Why this library, or the one that it is part of, failed to load."""
    library = LIBRARIES.get(name)
    if name not in failures and library is not None and library.part_of is not None:
        name = library.part_of
    return failures.get(name)


def feature_failure(feature: str) -> str | None:
    """``failure_reason`` for a ``lib:`` feature, and None for any other."""
    return failure_reason(feature.removeprefix("lib:")) if feature.startswith("lib:") else None


def installed_libraries() -> dict[str, str]:
    """The kernel libraries on ``sys.path``, each with its version ("" if unknown). Imports none of them."""
    return {name: version_of(*library.distributions) for name, library in LIBRARIES.items() if is_installed(name)}


def is_installed(name: str, arch: ArchVersion | None = None, device_name: str = "", sm_count: int = 0) -> bool:
    """Whether the library is ready to use, on this GPU or (with None) on any."""
    library = LIBRARIES[name]
    if not any(os.path.isfile(folder / library.marker) for folder in package_folders(library.module)):
        return False
    if library.oldest and _release(version_of(*library.distributions)) < _release(library.oldest):
        return False
    if name == "flashinfer_moe":
        return env_flag(BUILD_FLASHINFER_MOE_ENV_VAR) or flashinfer_modules.moe_is_built(arch, device_name, sm_count)
    if name == "flashinfer_fp4":
        return env_flag(BUILD_FLASHINFER_FP4_ENV_VAR) or flashinfer_modules.fp4_is_built(arch)
    return True


def _release(version: str) -> tuple[tuple[int, ...], bool]:
    """What sorts versions: the numbers, and whether it is final. `0.7.7rc1` comes before `0.7.7`."""
    match = re.match(r"(\d+(?:\.\d+)*)(\.?(?:a|b|rc|dev))?", version)
    return (tuple(map(int, match[1].split("."))), not match[2]) if match else ((), False)


def library_features(vendor: str, arch: ArchVersion, device_name: str = "", sm_count: int = 0) -> frozenset[str]:
    """The ``lib:`` features of a real GPU."""
    return frozenset(
        f"lib:{name}"
        for name, library in LIBRARIES.items()
        if library.runs_on(vendor, arch)
        and failure_reason(name) is None
        and is_installed(name, arch, device_name, sm_count)
    )
