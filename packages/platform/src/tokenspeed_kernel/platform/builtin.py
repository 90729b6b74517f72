"""Descriptions of well-known devices, so that any machine can answer "what would run on a B200?"."""

from __future__ import annotations

from tokenspeed_kernel.platform.arch import ArchVersion, amd_features, nvidia_features
from tokenspeed_kernel.platform.datasheets import find_datasheet
from tokenspeed_kernel.platform.info import InterconnectInfo, PlatformInfo
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.platform.topology import comms_features


def _gpu(
    name: str,
    version: tuple[int, int],
    links: InterconnectInfo,
    *,
    gib: int,
    sms: int,
    shared_kib: int,
    l2_mib: int,
    threads: int = 2048,
) -> PlatformInfo:
    vendor, arch = name.split()[0].lower(), ArchVersion(*version)
    libraries = {f"lib:{key}" for key, library in LIBRARIES.items() if vendor in library.vendors}
    sheet = find_datasheet(name, sms)
    return PlatformInfo(
        vendor=vendor,
        arch_version=arch,
        device_name=name,
        device_count=1 if links.topology == "single_gpu" else 8,
        total_memory=gib << 30,
        memory_bandwidth=None if sheet is None else sheet.memory_bandwidth,
        sm_count=sms,
        max_threads_per_sm=threads,
        max_shared_memory_per_sm=shared_kib << 10,
        sm_features=nvidia_features(arch) if vendor == "nvidia" else amd_features(arch),
        runtime_features={"runtime:cuda_graph", *libraries, *comms_features(links)},
        interconnect=links,
        l2_cache_size=l2_mib << 20,
    )


def _nvswitch(version: int) -> InterconnectInfo:
    return InterconnectInfo("nvswitch", nvlink_version=version, nvswitch_present=True)


_ALONE, _PCIE, _XGMI = map(InterconnectInfo, ("single_gpu", "pcie", "xgmi_full"))

_PLATFORMS = {
    "cpu": PlatformInfo("cpu", ArchVersion(0, 0), "CPU", 1, 0, None, 1, 1, 0),
    "a100": _gpu("NVIDIA A100-SXM4-80GB", (8, 0), _nvswitch(3), gib=80, sms=108, shared_kib=164, l2_mib=40),
    "l40s": _gpu("NVIDIA L40S", (8, 9), _PCIE, gib=48, sms=142, shared_kib=100, l2_mib=96, threads=1536),
    "h100": _gpu("NVIDIA H100 80GB HBM3", (9, 0), _nvswitch(4), gib=80, sms=132, shared_kib=228, l2_mib=50),
    "h200": _gpu("NVIDIA H200", (9, 0), _nvswitch(4), gib=141, sms=132, shared_kib=228, l2_mib=60),
    "b200": _gpu("NVIDIA B200", (10, 0), _nvswitch(5), gib=180, sms=148, shared_kib=228, l2_mib=126),
    "rtx5090": _gpu(
        "NVIDIA GeForce RTX 5090", (12, 0), _ALONE, gib=32, sms=170, shared_kib=100, l2_mib=96, threads=1536
    ),
    "mi300x": _gpu("AMD Instinct MI300X", (9, 4), _XGMI, gib=192, sms=304, shared_kib=64, l2_mib=4),
    "mi355x": _gpu("AMD Instinct MI355X", (9, 5), _XGMI, gib=288, sms=256, shared_kib=160, l2_mib=4),
}

_BY_TARGET = {platform.target: platform for name, platform in _PLATFORMS.items() if name not in ("cpu", "h200")}
TARGETS = tuple(_BY_TARGET)
"""The architectures that have a built-in platform."""


def builtin_platform_names() -> list[str]:
    return list(_PLATFORMS)


def builtin_platform(name: str) -> PlatformInfo:
    """A well-known device in its usual server, with all of its vendor's libraries present.

    One of `TARGETS` stands for its best-known device.
    """
    platform = (_PLATFORMS | _BY_TARGET).get(name.strip().lower()) if isinstance(name, str) else None
    if platform is None:
        raise ValueError(f"Unknown platform {name!r}: choose from {', '.join(_PLATFORMS)}")
    return platform
