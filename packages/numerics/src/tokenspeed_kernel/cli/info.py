"""`tskernel info`: show the device, its kernel libraries and the plugins."""

from __future__ import annotations

import argparse
import platform as host
from typing import Any

import attrs
import torch

from tokenspeed_kernel.cli.options import chosen_platform, is_simulated, platform_label
from tokenspeed_kernel.cli.output import Outcome, counted, wrap
from tokenspeed_kernel.platform import PlatformInfo, installed_libraries, library_failures
from tokenspeed_kernel.plugins import list_plugin_failures, list_plugins
from tokenspeed_kernel.registry import KernelRegistry, misfits

_MATHS = "fp32", "bf16", "fp16", "fp8"
_LABEL_WIDTH = 15


def run(args: argparse.Namespace) -> Outcome:
    platform = chosen_platform(args)
    kernels = KernelRegistry.get().list_kernels()
    data: dict[str, Any] = {
        "platform": {
            **attrs.asdict(platform, filter=attrs.filters.exclude("arch_version", "sm_features", "runtime_features")),
            "arch": platform.arch,
            "generation": platform.generation_name,
            "max_shared_memory_per_block": platform.max_shared_memory_per_block,
            "peak_tflops": {math: peak for math in _MATHS if (peak := platform.peak_tflops(math))},
            "features": sorted(platform.features),
        },
        "simulated": is_simulated(args),
        "python": host.python_version(),
        "torch": str(torch.__version__),
        "libraries": _libraries(platform, is_simulated(args)),
        "kernels": {
            "registered": len(kernels),
            "eligible": sum(not misfits(spec, platform=platform) for spec in kernels),
        },
        "plugins": [attrs.asdict(plugin) for plugin in list_plugins()],
        "plugin_failures": [attrs.asdict(failure) for failure in list_plugin_failures()],
    }
    plugins = [f"{plugin.name} {plugin.version} ({counted(plugin.num_kernels, 'kernel')})" for plugin in list_plugins()]
    plugins += [f"{failure.name} (failed: {failure.reason})" for failure in list_plugin_failures()]
    fields = {
        "Device": platform_label(args),
        **_hardware(platform, data["platform"]["peak_tflops"]),
        "Features": ", ".join(name for name in sorted(platform.features) if not name.startswith("lib:")),
        "Libraries": ", ".join(_library_text(name, **entry) for name, entry in data["libraries"].items()),
        "Software": f"Python {data['python']}, torch {data['torch']}",
        "Kernels": f"{data['kernels']['eligible']} of {len(kernels)} can run on this device",
        "Plugins": ", ".join(plugins),
    }
    lines = (wrap(f"{label:<{_LABEL_WIDTH}}{value or 'none'}", hanging=_LABEL_WIDTH) for label, value in fields.items())
    return Outcome("\n".join(lines), data)


def _hardware(platform: PlatformInfo, peaks: dict[str, float]) -> dict[str, str]:
    bandwidth = f", {platform.memory_bandwidth:.0f} GB/s" if platform.memory_bandwidth else ""
    memory = f"{platform.total_memory / 2**30:.0f} GiB{bandwidth}" if platform.total_memory else "unknown"
    if platform.is_cpu:
        return {"Memory": memory}
    links = platform.interconnect.topology if platform.interconnect else "links unknown"
    return {
        "Architecture": f"{platform.vendor} {platform.arch} ({platform.generation_name}), {platform.sm_count} SMs",
        "Devices": f"{platform.device_count}, {links}",
        "Memory": memory,
        "L2 cache": f"{platform.l2_cache_size / 2**20:.0f} MiB" if platform.l2_cache_size else "unknown",
        "Shared memory": f"{platform.max_shared_memory_per_block} bytes per block",
        "Peak TFLOP/s": ", ".join(f"{math} {peak:.0f}" for math, peak in peaks.items()) or "unknown",
    }


def _libraries(platform: PlatformInfo, simulated: bool) -> dict[str, dict[str, Any]]:
    usable = {name.removeprefix("lib:") for name in platform.features if name.startswith("lib:")}
    installed, failures = {} if simulated else installed_libraries(), library_failures()
    return {
        name: {"version": installed.get(name) or None, "usable": name in usable, "failure": failures.get(name)}
        for name in sorted({*usable, *installed})
    }


def _library_text(name: str, version: str | None, usable: bool, failure: str | None) -> str:
    state = f"(failed: {failure})" if failure else "" if usable else "(not for this device)"
    return " ".join(filter(None, (name, version, state)))
