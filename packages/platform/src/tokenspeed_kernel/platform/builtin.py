"""Descriptions of well-known devices, so that any machine can answer "what would run on a B200?"."""

from __future__ import annotations

from tokenspeed_kernel.platform.arch import ArchVersion, amd_features, nvidia_features
from tokenspeed_kernel.platform.datasheets import find_datasheet
from tokenspeed_kernel.platform.info import PlatformInfo
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.platform.topology import InterconnectInfo, comms_features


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
    stepping: int = 0,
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
        sm_features=nvidia_features(arch) if vendor == "nvidia" else amd_features(arch, stepping),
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
"""One architecture for each family of generated code. Each has a named built-in platform."""

# Below, the features and the shared memory follow from the architecture. The other sizes are typical at best.
# AMD's chips of one family differ in their stepping, which a platform does not hold. The best known comes first.
_AMD_FAMILIES = {
    ("gfx90a", "gfx908"): _gpu(
        "AMD CDNA and CDNA2", (9, 0), _ALONE, gib=64, sms=104, shared_kib=64, l2_mib=8, stepping=0xA
    ),
    ("gfx1100", "gfx1101", "gfx1102", "gfx1103"): _gpu(
        "AMD RDNA3", (11, 0), _ALONE, gib=24, sms=48, shared_kib=64, l2_mib=6
    ),
    ("gfx1151", "gfx1150", "gfx1152", "gfx1153"): _gpu(
        "AMD RDNA3.5", (11, 5), _ALONE, gib=96, sms=20, shared_kib=64, l2_mib=2
    ),
    ("gfx1201", "gfx1200"): _gpu("AMD RDNA4", (12, 0), _ALONE, gib=16, sms=32, shared_kib=64, l2_mib=8),
    ("gfx1250",): _gpu("AMD gfx1250", (12, 5), _ALONE, gib=432, sms=256, shared_kib=320, l2_mib=4),
}
_OTHER_NVIDIA = (
    _gpu("NVIDIA A10", (8, 6), _ALONE, gib=24, sms=72, shared_kib=100, l2_mib=6, threads=1536),
    _gpu("NVIDIA Jetson AGX Orin", (8, 7), _ALONE, gib=64, sms=16, shared_kib=164, l2_mib=4, threads=1536),
    _gpu("NVIDIA B300", (10, 3), _nvswitch(5), gib=268, sms=148, shared_kib=228, l2_mib=126),
    _gpu("NVIDIA Rubin", (10, 7), _ALONE, gib=288, sms=148, shared_kib=228, l2_mib=126),  # Blackwell's sizes.
    _gpu("NVIDIA Thor", (11, 0), _ALONE, gib=128, sms=20, shared_kib=228, l2_mib=32, threads=1536),
    _gpu("NVIDIA GB10", (12, 1), _ALONE, gib=128, sms=48, shared_kib=100, l2_mib=24, threads=1536),
)
_OTHER_CHIPS = {platform.target: platform for platform in _OTHER_NVIDIA} | {
    chip: platform for chips, platform in _AMD_FAMILIES.items() for chip in chips
}
OTHER_TARGETS = tuple(_OTHER_CHIPS)
"""The other chips that the kernels can be compiled for. Their platforms' sizes are stand-ins."""


def builtin_platform_names() -> list[str]:
    return list(_PLATFORMS)


def builtin_platform(name: str) -> PlatformInfo:
    """A well-known device in its usual server, with all of its vendor's libraries present.

    One of `TARGETS` or `OTHER_TARGETS` stands for a typical device of that architecture.
    """
    platform = (_PLATFORMS | _BY_TARGET | _OTHER_CHIPS).get(name.strip().lower()) if isinstance(name, str) else None
    if platform is None:
        raise ValueError(f"Unknown platform {name!r}: choose from {', '.join(_PLATFORMS)}, or a target such as sm_86")
    return platform
