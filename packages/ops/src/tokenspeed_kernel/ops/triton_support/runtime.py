"""Where Triton kernels can run, and how they start."""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager

import torch

from tokenspeed_kernel.ops.core.kernel import COMPILED, kernel
from tokenspeed_kernel.ops.tensors import on_device_of
from tokenspeed_kernel.ops.triton_support.library import INTERPRETED, jit, settle_cache_keys, tl, triton
from tokenspeed_kernel.platform import (
    CapabilityRequirement,
    LibraryUnavailableError,
    PlatformInfo,
    mark_library_failed,
    platform_for_device,
)

TRITON = CapabilityRequirement(required_features=frozenset({"lib:triton"}))
FP8_TRITON = CapabilityRequirement(required_features=frozenset({"lib:triton", "tensor_core:f8"}))

triton_kernel = functools.partial(kernel, solution="triton", on=TRITON, shown=COMPILED)


def launching(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """The context in which to launch a kernel on this tensor."""
    if INTERPRETED:
        from tokenspeed_kernel.ops.triton_support.interpreter import corrected

        return corrected()
    _start_driver()
    return on_device_of(tensor)


@functools.cache
def _start_driver() -> None:
    """Triton imports anywhere, but builds its driver with the host's C compiler, which slim images leave out."""
    try:
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:
        reason = f"its driver did not start: {error}"
        mark_library_failed("triton", reason)
        raise LibraryUnavailableError("triton", reason) from error
    settle_cache_keys()


def has_pdl(platform: PlatformInfo) -> bool:
    """Whether a kernel can be launched while the one before it still runs (programmatic dependent launch)."""
    return platform.is_hopper_plus and not INTERPRETED


def ptx_version(platform: PlatformInfo) -> int:
    """The architecture that inline PTX may assume, such as 90. It is 0 where there is no PTX."""
    arch = platform.arch_version
    return 10 * arch.major + arch.minor if platform.is_nvidia and not INTERPRETED else 0


def waves(warps: int, platform: PlatformInfo) -> int:
    """The `num_warps` that gives the threads of this many warps of 32, so that each thread's loads keep their width."""
    return max(warps // 2, 1) if platform.is_amd and platform.arch_version.major == 9 else warps


class Chain:
    """The launches of one call, each of which starts while the one before it drains, where the GPU allows that.

    The first follows a kernel of the caller's, so it starts early only with `enable_pdl`.
    """

    def __init__(self, platform: PlatformInfo, enable_pdl: bool) -> None:
        self.platform, self._pdl, self._early = platform, has_pdl(platform), enable_pdl

    def next(self, early: bool = True) -> dict[str, bool]:
        """The keywords of the next launch, whose kernel begins with `if PDL: pdl_start()`.

        Programs that start early crowd onto the SMs that come free first, so a kernel bound by arithmetic should not.
        """
        early, self._early = early and self._early and self._pdl, True
        return {"PDL": True, "launch_pdl": True} if early else {"PDL": self._pdl}


def early(tensor: torch.Tensor, enable_pdl: bool, warps: int = 4) -> dict[str, int]:
    """`Chain.next` for a call that has one launch, with the threads of this many `warps` of 32."""
    platform = platform_for_device(tensor.device)
    return {"num_warps": waves(warps, platform), **Chain(platform, enable_pdl).next()}


@jit()
def prefetch(lines: tl.tensor) -> None:
    """Start moving the cache lines at these addresses into L2. NVIDIA only."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@jit()
def pdl_start() -> None:
    """Wait until the previous kernel's writes are visible, then let the next launch begin. Call it before any load."""
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
