"""Where a call can be replayed, and the few things that a replay asks of PyTorch and Triton."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.triton_support.library import INTERPRETED, triton
from tokenspeed_kernel.platform import Platform

VARIABLE = "TOKENSPEED_KERNEL_REPLAY"
TRITON_VERSION: tuple[int, ...] = tuple(map(int, triton.__version__.split(".")[:2])) if triton else ()
# These specialise a kernel on no more of a tensor than its dtype and 16-byte alignment. AMD's backend also looks at the
# size of its storage.
_OLDEST, _NEWEST = (3, 6), (3, 9)


class Gpu(NamedTuple):
    """Code that Inductor generates uses the same private functions, which skip PyTorch's dispatcher."""

    holds: Callable[[torch.Tensor, int], bool]
    current_device: Callable[[], int]
    empty: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


class Host(NamedTuple):
    gpu: Gpu
    device: int
    generation: int
    current_stream: Callable[[int], int]
    is_unchanged: Callable[[], bool]
    """Whether the driver, device and platform are still these, and nothing wants to see each launch."""


def current_host() -> Host | None:
    """None if calls must go through Triton for now. Its driver has started if a launcher has run."""
    if INTERPRETED or not _OLDEST <= TRITON_VERSION <= _NEWEST:
        return None
    driver = getattr(triton.runtime.driver, "_active", None)
    if driver is None or (gpu := _gpu(driver)) is None:
        return None
    host = _host(driver, gpu, gpu.current_device(), Platform.generation)
    return host if host.is_unchanged() else None


def is_switched_off() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() in ("0", "false", "no", "off")


def _gpu(driver: object) -> Gpu | None:
    kind = type(driver)
    return _cuda() if (kind.__module__, kind.__name__) == ("triton.backends.nvidia.driver", "CudaDriver") else None


@functools.cache
def _cuda() -> Gpu | None:
    try:
        guards: Any = torch._C._dynamo.guards
        guards.TensorGuards  # noqa: B018
        return Gpu(_is_on, torch._C._cuda_getDevice, guards._empty_strided_cuda)
    except AttributeError:
        return None


def _is_on(tensor: torch.Tensor, device: int) -> bool:
    return tensor.is_cuda and tensor.get_device() == device


@functools.lru_cache(maxsize=64)
def _host(driver: Any, gpu: Gpu, device: int, generation: int) -> Host:
    drivers, runtime, compilation = triton.runtime.driver, triton.knobs.runtime, triton.knobs.compilation
    current_device, dispatch_modes = gpu.current_device, torch._C._len_torch_dispatch_stack

    def is_unchanged() -> bool:
        return not (
            getattr(runtime.launch_enter_hook, "calls", True)
            or getattr(runtime.launch_exit_hook, "calls", True)
            or runtime.debug
            or runtime.add_stages_inspection_hook
            or compilation.instrumentation_mode
            or drivers._active is not driver
            or Platform.generation != generation
            or dispatch_modes()
            or current_device() != device
        )

    return Host(gpu, device, generation, driver.get_current_stream, is_unchanged)
