"""Which kernel libraries are installed, found from their files without importing them."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

import attrs

from tokenspeed_kernel.platform.arch import ArchVersion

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
    return {name: _version(library) for name, library in LIBRARIES.items() if is_installed(name)}


def is_installed(name: str, arch: ArchVersion | None = None) -> bool:
    """Whether the library is ready to use, on this architecture or (with None) on any."""
    library = LIBRARIES[name]
    if not any(os.path.isfile(folder / library.marker) for folder in _package_folders(library.module)):
        return False
    if name == "flashinfer_moe":
        return env_is_on(BUILD_FLASHINFER_MOE_ENV_VAR) or _flashinfer_moe_is_built(arch)
    if name == "flashinfer_fp4":
        return env_is_on(BUILD_FLASHINFER_FP4_ENV_VAR) or _flashinfer_fp4_is_built(arch)
    return True


def library_features(vendor: str, arch: ArchVersion) -> frozenset[str]:
    """The ``lib:`` features of a real GPU."""
    return frozenset(
        f"lib:{name}"
        for name, library in LIBRARIES.items()
        if library.runs_on(vendor, arch) and failure_reason(name) is None and is_installed(name, arch)
    )


def env_is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "y", "on")


def _package_folders(module: str) -> list[Path]:
    # Only the top-level name is looked up, because finding a submodule imports its parent.
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):  # ValueError: sys.modules holds a stand-in that has no spec.
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _version(library: Library) -> str:
    from importlib import metadata  # Slow to import, and rarely needed.

    for distribution in library.distributions:
        try:
            return metadata.version(distribution) or ""
        except metadata.PackageNotFoundError:
            continue
    return ""


def _flashinfer_moe_is_built(arch: ArchVersion | None) -> bool:
    if arch is None:
        return _flashinfer_has_built("fused_moe_*")
    if arch.major == 10:
        # Even once built, the TensorRT-LLM module downloads its cubins unless their package is installed.
        modules = f"fused_moe_10{arch.minor}", "fused_moe_trtllm_sm100"
        return bool(_package_folders("flashinfer_cubin")) and _flashinfer_has_built(*modules)
    shared_build = {11: "100", 12: "120"}.get(arch.major)
    return _flashinfer_has_built(f"fused_moe_{shared_build or f'{arch.major}{arch.minor}'}")


def _flashinfer_fp4_is_built(arch: ArchVersion | None) -> bool:
    if arch is None:
        return _flashinfer_has_built("fp4_gemm_cutlass*")
    suffix = "_sm120" if arch.major == 12 else "_sm103" if arch.minor == 3 else ""
    return _flashinfer_has_built(f"fp4_gemm_cutlass{suffix}")


def _flashinfer_has_built(*patterns: str) -> bool:
    """Look for modules where FlashInfer does: in its wheels, then in its compile cache."""
    base = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or os.path.expanduser("~"))
    try:
        folders = [folder / "jit_cache" for folder in _package_folders("flashinfer_jit_cache")]
        folders += [folder / "data" / "aot" for folder in _package_folders("flashinfer")]
        folders += (base / ".cache" / "flashinfer" / _version(LIBRARIES["flashinfer"])).glob("*/cached_ops")
        return all(any(any(folder.glob(f"{name}/{name}.so")) for folder in folders) for name in patterns)
    except OSError:
        return False
