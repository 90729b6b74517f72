"""A stand-in for Triton's GPU driver. Kernels are compiled and loaded, and their launches do nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tokenspeed_kernel.platform import Platform, PlatformInfo

_MOST_THREADS = 1024
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


def check_grid(name: str, grid: Sequence[int]) -> None:
    """Refuse what CUDA would. AMD's targets are held to the same, as they run the same launchers."""
    if any(size > largest for size, largest in zip(grid, _LARGEST_GRID, strict=False)):
        raise ValueError(f"{name} has the grid {tuple(grid)}, but CUDA allows at most {_LARGEST_GRID}")


class OfflineDriver:
    """`launched` has the metadata of each launch, and `files` each binary's compiler output, by its hash.

    `target` names the chip where the platform stands for several, as AMD's `gfx110x` does.
    """

    def __init__(self, platform: PlatformInfo, target: str | None = None) -> None:
        self.platform, self.target, self.utils = platform, target or platform.target, self
        self.launched: list[Any] = []
        self.files: dict[str, Mapping[str, str]] = {}

    def install(self) -> None:
        """From now on this process sees the platform, and cannot use a real GPU through Triton."""
        Platform.override(self.platform)
        triton.runtime.driver.set_active(self)
        triton.knobs.runtime.kernel_load_start_hook = self._on_load

    def _on_load(self, module: object, function: object, name: str, files: Mapping[str, str], digest: str) -> None:
        self.files[digest] = files

    def get_current_target(self) -> Any:
        if self.platform.is_amd:
            return GPUTarget("hip", self.target, 64 if self.platform.arch_version.major == 9 else 32)
        return GPUTarget("cuda", int(self.target.removeprefix("sm_")), 32)

    def get_current_device(self) -> str:
        """Triton keeps its compiled kernels and limits by device, so each target is a device of its own."""
        return self.target

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_device_properties(self, device: object) -> dict[str, int]:
        platform = self.platform
        return {"max_shared_mem": platform.max_shared_memory_per_block, "multiprocessor_count": platform.sm_count}

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """For `triton.autotune`, which then launches each of its configurations once."""

        def benchmark(call: Callable[[], object], **_: object) -> list[float]:
            call()
            return [1.0] * 3

        return benchmark

    def load_binary(self, name: str, *_: object) -> tuple[str, str, int, int, int]:
        return name, name, 0, 0, _MOST_THREADS

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: object, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, *_: object) -> None:
            check_grid(metadata.name, (x, y, z))
            self.launched.append(metadata)

        return launch
