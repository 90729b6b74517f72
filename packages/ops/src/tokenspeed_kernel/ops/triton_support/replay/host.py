"""Where a call can be replayed, and the few things that a replay asks of PyTorch and Triton."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.internals import TorchShortcuts, plain_launch_check, started_driver, torch_shortcuts
from tokenspeed_kernel.ops.triton_support.library import INTERPRETED
from tokenspeed_kernel.platform import Platform

VARIABLE = "TOKENSPEED_KERNEL_REPLAY"


class Gpu(NamedTuple):
    holds: Callable[[torch.Tensor, int], bool]
    shortcuts: TorchShortcuts
    launches_plainly: Callable[[], bool]


class Host(NamedTuple):
    gpu: Gpu
    device: int
    generation: int
    current_stream: Callable[[int], int]
    is_unchanged: Callable[[], bool]
    """Whether the driver, device and platform are still these, and nothing wants to see each launch."""


def current_host() -> Host | None:
    """None if calls must go through Triton for now. Its driver has started if a launcher has run."""
    if INTERPRETED or (driver := started_driver()) is None or (gpu := _gpu(driver)) is None:
        return None
    host = _host(driver, gpu, gpu.shortcuts.current_device(), Platform.generation)
    return host if host.is_unchanged() else None


def is_switched_off() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("0", "false", "no", "off")


@functools.lru_cache(maxsize=8)
def _gpu(driver: Any) -> Gpu | None:
    """NVIDIA's own driver only. AMD's backend also compiles for the size of a tensor's storage."""
    if (type(driver).__module__, type(driver).__name__) != ("triton.backends.nvidia.driver", "CudaDriver"):
        return None
    shortcuts, launches_plainly = torch_shortcuts(), plain_launch_check(driver)
    return Gpu(_is_on, shortcuts, launches_plainly) if shortcuts and launches_plainly else None


def _is_on(tensor: torch.Tensor, device: int) -> bool:
    return tensor.is_cuda and tensor.get_device() == device


@functools.lru_cache(maxsize=64)
def _host(driver: Any, gpu: Gpu, device: int, generation: int) -> Host:
    (current_device, _, dispatch_modes), launches_plainly = gpu.shortcuts, gpu.launches_plainly

    def is_unchanged() -> bool:
        return (
            launches_plainly()
            and Platform.generation == generation
            and not dispatch_modes()
            and current_device() == device
        )

    return Host(gpu, device, generation, driver.get_current_stream, is_unchanged)
