"""The record that describes one device."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import attrs

from tokenspeed_kernel.platform import detection, host_memory
from tokenspeed_kernel.platform.arch import ArchVersion, block_shared_memory
from tokenspeed_kernel.platform.datasheets import MATHS, find_datasheet
from tokenspeed_kernel.platform.topology import InterconnectInfo

if TYPE_CHECKING:
    import torch


def name_set(names: str | Iterable[str]) -> frozenset[str]:
    """Names as a frozen set. A bare string is one name, not its letters."""
    if isinstance(names, str):
        return frozenset({names})
    if isinstance(names, Iterable):
        found = frozenset(names)
        if all(isinstance(name, str) for name in found):
            return found
    raise TypeError(f"expected a name or a set of names, such as {{'memory:tma'}}, got {names!r}")


def to_arch(version: ArchVersion | tuple[int, int]) -> ArchVersion:
    if isinstance(version, ArchVersion):
        return version
    if isinstance(version, tuple) and len(version) == 2:
        return ArchVersion(*version)
    raise TypeError(f"expected an architecture such as ArchVersion(9, 0), got {version!r}")


def _vendor(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"vendor must be a name such as 'nvidia', got {name!r}")
    return name.strip().lower()


@attrs.frozen
class Fp8E4M3FnDType:
    """The E4M3 type that a device computes in, and the range to quantize to."""

    dtype: torch.dtype
    max: float
    min: float


@attrs.frozen(cache_hash=True)
class PlatformInfo:
    """One device, real or simulated. Sizes are in bytes; ``memory_bandwidth`` is in GB/s, or None if unknown."""

    vendor: str = attrs.field(converter=_vendor)
    arch_version: ArchVersion = attrs.field(converter=to_arch)
    device_name: str
    device_count: int
    total_memory: int
    memory_bandwidth: float | None
    sm_count: int
    max_threads_per_sm: int
    max_shared_memory_per_sm: int
    sm_features: frozenset[str] = attrs.field(default=frozenset(), converter=name_set)
    runtime_features: frozenset[str] = attrs.field(default=frozenset(), converter=name_set)
    interconnect: InterconnectInfo | None = None
    numa_cpu_affinity: tuple[int, ...] = attrs.field(default=(), converter=tuple[int, ...])
    l2_cache_size: int = 0

    @classmethod
    def detect(cls, index: int | None = None) -> PlatformInfo:
        """Describe one GPU afresh, by default the current one. Raises RuntimeError if there is none."""
        return cls(**detection.gpu_fields(index))

    @classmethod
    def detect_cpu(cls) -> PlatformInfo:
        """Describe the host, without importing torch."""
        return cls(**detection.cpu_fields())

    @cached_property
    def features(self) -> frozenset[str]:
        """Hardware and runtime features together."""
        return self.sm_features | self.runtime_features

    @cached_property
    def fingerprint(self) -> str:
        """A cache key, the same in every process, that differs whenever a kernel choice could."""
        topology = self.interconnect and self.interconnect.topology
        sizes = (self.sm_count, self.max_threads_per_sm, self.max_shared_memory_per_sm, self.l2_cache_size)
        memory = (self.total_memory, float(self.memory_bandwidth or 0))
        parts = (self.vendor, self.arch, self.device_name, self.device_count, topology, *sizes, *memory)
        return "|".join(map(str, (*parts, *sorted(self.features))))

    @property
    def arch(self) -> str:
        return str(self.arch_version)

    @property
    def target(self) -> str:
        """The architecture as a compiler names it, such as "sm_90" or "gfx942"."""
        major, minor = self.arch_version.major, self.arch_version.minor
        if self.is_amd:
            # A version lacks AMD's stepping, so an "x" stands for it unless the family has only one chip in use.
            return {(9, 4): "gfx942", (9, 5): "gfx950"}.get((major, minor), f"gfx{major}{minor:x}x")
        return f"sm_{major}{minor}" if self.is_nvidia else self.vendor

    @property
    def generation_name(self) -> str:
        arch = self.arch_version
        if self.is_nvidia:
            if arch == ArchVersion(8, 9):
                return "Ada Lovelace"
            return {8: "Ampere", 9: "Hopper", 10: "Blackwell"}.get(arch.major, f"SM{arch}")
        if self.is_amd:
            return {(9, 4): "CDNA3", (9, 5): "CDNA4"}.get((arch.major, arch.minor), f"GFX{arch}")
        return "CPU" if self.is_cpu else f"{self.vendor}:{arch}"

    @cached_property
    def max_shared_memory_per_block(self) -> int:
        """The most shared memory that a kernel can be launched with."""
        return block_shared_memory(self.vendor, self.arch_version, self.max_shared_memory_per_sm)

    def peak_tflops(self, math: str) -> float | None:
        """The datasheet's dense rate; None for an unknown card, or one without units for this type."""
        if math not in MATHS:
            raise ValueError(f"unknown math type {math!r}: use one of {', '.join(MATHS)}")
        sheet = find_datasheet(self.device_name, self.sm_count)
        return {"fp32": sheet.fp32, "bf16": sheet.half, "fp16": sheet.half, "fp8": sheet.fp8}[math] if sheet else None

    @property
    def is_cpu(self) -> bool:
        return self.vendor == "cpu"

    @property
    def is_nvidia(self) -> bool:
        return self.vendor == "nvidia"

    @property
    def is_amd(self) -> bool:
        return self.vendor == "amd"

    @property
    def is_ampere(self) -> bool:
        return self.is_nvidia and self.arch_version.major == 8

    @property
    def is_ampere_plus(self) -> bool:
        return self.is_nvidia and self.arch_version.major >= 8

    @property
    def is_hopper(self) -> bool:
        return self.is_nvidia and self.arch_version.major == 9

    @property
    def is_hopper_plus(self) -> bool:
        return self.is_nvidia and self.arch_version.major >= 9

    @property
    def is_blackwell(self) -> bool:
        """Data-centre Blackwell only: 12.x chips have other tensor-core instructions."""
        return self.is_nvidia and self.arch_version.major == 10

    @property
    def is_blackwell_plus(self) -> bool:
        return self.is_nvidia and self.arch_version.major >= 10

    @property
    def is_cdna3(self) -> bool:
        return self.is_cdna3_plus and self.arch_version.minor == 4

    @property
    def is_cdna3_plus(self) -> bool:
        """gfx942 and later gfx9 chips. gfx10 and above have larger numbers, but not CDNA's instructions."""
        return self.is_amd and self.arch_version.major == 9 and self.arch_version.minor >= 4

    @property
    def is_cdna4(self) -> bool:
        return self.is_cdna3_plus and self.arch_version.minor == 5

    @property
    def is_cdna4_plus(self) -> bool:
        return self.is_cdna3_plus and self.arch_version.minor >= 5

    @property
    def is_fp8e4m3fnuz(self) -> bool:
        return self.is_cdna3

    @cached_property
    def fp8e4m3fn(self) -> Fp8E4M3FnDType:
        """This device's E4M3 type. Needs torch."""
        import torch

        if self.is_fp8e4m3fnuz:
            # The type reaches 240. 224 is half of 448, so an e4m3fn tensor converts by doubling its scale.
            return Fp8E4M3FnDType(torch.float8_e4m3fnuz, 224.0, -224.0)
        return Fp8E4M3FnDType(torch.float8_e4m3fn, 448.0, -448.0)

    def register_host_tensor_for_gpu_access(self, tensor: torch.Tensor) -> None:
        """Pin a CPU tensor's storage in place until it is freed. Does nothing where nothing needs pinning."""
        if not self.is_cpu and host_memory.holds_host_data(tensor):
            host_memory.pin(tensor)

    def device_visible_data_ptr(self, tensor: torch.Tensor) -> int:
        """The address at which a kernel sees the tensor. A CPU tensor must have been pinned."""
        if self.is_amd and host_memory.holds_host_data(tensor):
            return host_memory.hip_device_pointer(tensor.data_ptr())
        return tensor.data_ptr()
