"""Whether FlashInfer would find a module already built. This follows the search in its `jit/env.py`, 0.6.13 to 0.7."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tokenspeed_kernel.platform.arch import ArchVersion
from tokenspeed_kernel.platform.environment import package_folders, version_of

_PROVIDERS = "flashinfer.jit_cache.providers"
_BINARY_TARGET = re.compile(r"(?:sm_?)?(\d+)(\d)([af]?)")
_H20_SMS = 78


def moe_is_built(arch: ArchVersion | None, device_name: str = "", sm_count: int = 0) -> bool:
    """On this chip or, with None, on any."""
    if arch is None:
        return _is_built("fused_moe_*", None)
    if arch.major == 9:
        return _hopper_moe_is_built(arch, device_name, sm_count)
    if arch.major == 10:
        cutlass = "fused_moe_100" if arch.minor == 7 else f"fused_moe_10{arch.minor}"
        trtllm = "fused_moe_trtllm_sm107" if arch.minor == 7 else "fused_moe_trtllm_sm100"
        # Even once built, the TensorRT-LLM module downloads its cubins unless their package serves them.
        return _has_cubins() and _is_built(cutlass, arch) and _is_built(trtllm, arch)
    shared_build = {11: "100", 12: "120"}.get(arch.major)
    return _is_built(f"fused_moe_{shared_build or f'{arch.major}{arch.minor}'}", arch)


def fp4_is_built(arch: ArchVersion | None) -> bool:
    if arch is None:
        return _is_built("fp4_gemm_cutlass*", None)
    suffix = "_sm120" if arch.major == 12 else "_sm103" if arch.minor == 3 else ""
    return _is_built(f"fp4_gemm_cutlass{suffix}", arch)


def _hopper_moe_is_built(arch: ArchVersion, device_name: str, sm_count: int) -> bool:
    """Later releases build modules of their own for two cards. An H100 makes do with a wheel's generic one."""
    generic, h20, h100 = "fused_moe_90", "fused_moe_90_h20_prebuilt_d", "fused_moe_90_h100_prebuilt_d"
    if not os.environ.get("FLASHINFER_DISABLE_JIT"):
        if sm_count == _H20_SMS and _knows(h20):
            return _is_built(h20, arch)
        if (device_name, sm_count) == ("NVIDIA H100 80GB HBM3", 132) and _knows(h100):
            return _is_built(h100, arch) or _is_built(generic, arch, shipped=True)
    return _is_built(generic, arch)


def _knows(module: str) -> bool:
    try:
        return any(module.encode() in (at / "jit/fused_moe.py").read_bytes() for at in package_folders("flashinfer"))
    except OSError:
        return False


def _has_cubins() -> bool:
    # In later releases than 0.6.13 the variable outranks the package, and nothing says that its folder is complete.
    if os.environ.get("FLASHINFER_CUBIN_DIR") and version_of("flashinfer-python") != "0.6.13":
        return False
    return bool(package_folders("flashinfer_cubin")) and _is_current(version_of("flashinfer-cubin"))


def _is_built(pattern: str, arch: ArchVersion | None, *, shipped: bool = False) -> bool:
    """In a wheel or, unless it must be `shipped`, in the compile cache."""
    try:
        folders = [*_wheel_folders(arch), *(() if shipped else _cache_folders(arch))]
        return any(any(folder.glob(f"{pattern}/{pattern}.so")) for folder in folders)
    except OSError:
        return False


def _wheel_folders(arch: ArchVersion | None) -> Iterator[Path]:
    yield from (folder / "data" / "aot" for folder in package_folders("flashinfer"))
    jit_cache, version = package_folders("flashinfer_jit_cache"), version_of("flashinfer-jit-cache")
    if jit_cache and _is_current(version):
        # In 0.6 that package holds the modules. In 0.7 it only finds the providers, one for each architecture.
        yield from (folder / "jit_cache" for folder in jit_cache)
        yield from _provider_folders(arch, version)


def _provider_folders(arch: ArchVersion | None, version: str) -> Iterator[Path]:
    """A provider's entry point would return the manifest that lies beside it."""
    from importlib import metadata  # Slow to import.

    for entry in metadata.entry_points(group=_PROVIDERS):
        for root in package_folders(entry.module):
            folder = root.joinpath(*entry.module.split(".")[1:])
            try:
                manifest = json.loads((folder / "manifest.json").read_bytes())
                matches = manifest["schema_version"] == 1 and (manifest["version"] == version or _any_version_will_do())
                usable = matches and any(_runs_on(target, arch) for target in manifest["cuda_architectures"])
            except (OSError, ValueError, LookupError, TypeError):  # FlashInfer passes over a broken provider too.
                continue
            if usable:
                yield folder / "jit_cache"


def _cache_folders(arch: ArchVersion | None) -> Iterator[Path]:
    """Each is named after the targets that it was built for, such as `89_90a`."""
    base = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or os.path.expanduser("~"))
    for folder in (base / ".cache" / "flashinfer" / version_of("flashinfer-python")).glob("*/cached_ops"):
        if any(_runs_on(target, arch, exactly=True) for target in folder.parent.name.split("_")):
            yield folder


def _runs_on(target: str, arch: ArchVersion | None, *, exactly: bool = False) -> bool:
    """Code for `sm90a` runs on that chip alone. Code for `sm80` or `sm120f` also runs on later minor versions."""
    if arch is None:
        return True
    if (match := _BINARY_TARGET.fullmatch(target)) is None:
        return False
    built = ArchVersion(int(match[1]), int(match[2]))
    return built == arch or (not exactly and match[3] != "a" and built.major == arch.major and built < arch)


def _is_current(version: str) -> bool:
    """FlashInfer uses only companion packages of its own release. Theirs may name a CUDA, as in `0.7.0+cu130`."""
    own = version_of("flashinfer-python")
    return not (version and own) or own in (version, version.partition("+")[0]) or _any_version_will_do()


def _any_version_will_do() -> bool:
    return bool(os.environ.get("FLASHINFER_DISABLE_VERSION_CHECK"))
