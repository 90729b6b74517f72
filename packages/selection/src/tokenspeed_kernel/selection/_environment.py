"""What a measurement holds for: a device, and the libraries' versions."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from tokenspeed_kernel.platform import PlatformInfo, installed_libraries
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.registry import KernelSpec


def device_key(platform: PlatformInfo) -> str:
    """The number of SMs tells a partition from the whole card. A CPU's cores vary with each process's affinity."""
    if platform.is_cpu:
        return platform.device_name + (" (interpreter)" if "runtime:triton_interpreter" in platform.features else "")
    return f"{platform.device_name} {architecture_key(platform)}, {platform.sm_count} SMs)"


def architecture_key(platform: PlatformInfo) -> str:
    """The part of `device_key` that the GPUs of one architecture share."""
    return f"({platform.vendor} {platform.arch}"


@functools.cache
def library_versions() -> Mapping[str, str]:
    """Those of torch and of the kernel libraries, none of which is imported."""
    from importlib import metadata  # Slow to import.

    versions = {name: version for name, version in installed_libraries().items() if LIBRARIES[name].part_of is None}
    try:
        return {"torch": metadata.version("torch"), **versions}
    except metadata.PackageNotFoundError:
        return versions


def versions_agree(measured: Mapping[str, str]) -> bool:
    """A library that only one side has does not count: its kernels are simply absent on the other."""
    return all(measured.get(name, version) == version for name, version in library_versions().items())


def libraries_of(spec: KernelSpec) -> set[str]:
    names = {feature.removeprefix("lib:") for feature in spec.capability.required_features} & LIBRARIES.keys()
    return {LIBRARIES[name].part_of or name for name in names}
