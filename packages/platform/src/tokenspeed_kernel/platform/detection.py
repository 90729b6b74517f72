"""The fields of a real device's `PlatformInfo`. The AMD path has only met mocked device properties."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from platform import machine
from typing import Any

from tokenspeed_kernel.platform import topology
from tokenspeed_kernel.platform.arch import ArchVersion, amd_features, block_shared_memory, nvidia_features, parse_gfx
from tokenspeed_kernel.platform.datasheets import find_datasheet
from tokenspeed_kernel.platform.environment import env_flag
from tokenspeed_kernel.platform.libraries import failure_reason, is_installed, library_features

_CPUINFO = Path("/proc/cpuinfo")


def gpu_available() -> bool:
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":  # A broken torch must not pass for a machine without a GPU.
            raise
        return False
    return torch.cuda.is_available()


def current_gpu() -> int:
    _require_gpu()
    import torch

    return torch.cuda.current_device()


def gpu_fields(index: int | None) -> dict[str, Any]:
    """Those of one GPU or, with None, the current one. Allocates nothing and leaves the current device alone."""
    _require_gpu()
    import torch

    index = torch.cuda.current_device() if index is None else index
    count = torch.cuda.device_count()
    if index >= count:
        raise ValueError(f"There is no device cuda:{index}: torch sees {count} GPU(s), numbered from 0")
    devices = [torch.cuda.get_device_properties(number) for number in range(count)]
    properties = devices[index]

    if torch.version.hip:
        vendor = "amd"
        arch, stepping = parse_gfx(properties.gcnArchName)
        sm_features = amd_features(arch, stepping)
        # A workgroup may take a compute unit's whole LDS, so the two limits are one number.
        shared = block_shared_memory(vendor, arch, getattr(properties, "shared_memory_per_block", 64 << 10))
    else:
        vendor = "nvidia"
        arch = ArchVersion(properties.major, properties.minor)
        sm_features = nvidia_features(arch)
        shared = properties.shared_memory_per_multiprocessor

    addresses = [topology.pci_address(device) for device in devices]
    interconnect = topology.probe_interconnect(vendor, addresses)
    libraries = library_features(vendor, arch, properties.name, properties.multi_processor_count)
    runtime_features = {"runtime:cuda_graph", *libraries, *topology.comms_features(interconnect)}
    if "lib:triton" in runtime_features and env_flag("TRITON_INTERPRET"):
        runtime_features.add("runtime:triton_interpreter")
    return {
        "vendor": vendor,
        "arch_version": arch,
        "device_name": properties.name,
        "device_count": count,
        "total_memory": properties.total_memory,
        "memory_bandwidth": _memory_bandwidth(vendor, properties),
        "sm_count": properties.multi_processor_count,
        "max_threads_per_sm": properties.max_threads_per_multi_processor,
        "max_shared_memory_per_sm": shared,
        "sm_features": sm_features,
        "runtime_features": runtime_features,
        "interconnect": interconnect,
        "numa_cpu_affinity": topology.local_cpus(addresses[index]),
        "l2_cache_size": getattr(properties, "L2_cache_size", 0),
    }


def cpu_fields() -> dict[str, Any]:
    interpreted = env_flag("TRITON_INTERPRET") and failure_reason("triton") is None and is_installed("triton")
    return {
        "vendor": "cpu",
        "arch_version": ArchVersion(0, 0),
        "device_name": _cpu_name(),
        "device_count": 1,
        "total_memory": _host_memory(),
        "memory_bandwidth": None,
        "sm_count": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        "max_threads_per_sm": 1,
        "max_shared_memory_per_sm": 0,
        "sm_features": {"tensor_core:f16", "tensor_core:f8"} if interpreted else (),
        "runtime_features": {"lib:triton", "runtime:triton_interpreter"} if interpreted else (),
    }


def _require_gpu() -> None:
    if not gpu_available():
        raise RuntimeError(
            "GPU detection requires an NVIDIA CUDA or AMD ROCm GPU, and a build of torch that sees it. "
            "Without one, use platform_for_device('cpu'), or simulate one with builtin_platform(name)."
        )


def _memory_bandwidth(vendor: str, properties: Any) -> float | None:
    if sheet := find_datasheet(properties.name, properties.multi_processor_count):
        return sheet.memory_bandwidth
    if vendor != "nvidia":
        return None
    # CUDA gives the bus in bits, and in kHz a clock at which data moves twice a cycle. HIP's clock has no such rule.
    khz, bits = getattr(properties, "memory_clock_rate", 0), getattr(properties, "memory_bus_width", 0)
    return round(2 * khz * bits / 8 / 1e6, 1) or None


def _cpu_name() -> str:
    with suppress(OSError), _CPUINFO.open(errors="replace") as lines:
        for line in lines:
            key, _, model = line.partition(":")
            if key.strip() == "model name":
                return f"CPU ({' '.join(model.split())})"
    return f"CPU ({machine() or 'unknown'})"


def _host_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, OSError, ValueError):  # Windows has no sysconf.
        return 0
