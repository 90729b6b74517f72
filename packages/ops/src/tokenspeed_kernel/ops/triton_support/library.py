"""Triton, where it is installed. Kernel modules import and register without it, and selection passes them over."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenspeed_kernel.ops.triton_support.watching import watched
from tokenspeed_kernel.platform import LibraryUnavailableError, installed_libraries, load_library

triton: Any = None
if "triton" in installed_libraries():
    with suppress(LibraryUnavailableError):
        triton = load_library("triton")
tl: Any = triton and triton.language

# Triton settles this as each kernel is defined.
INTERPRETED: bool = bool(triton and triton.knobs.runtime.interpret)

_defined: dict[tuple[str, str], Any] = {}


def jit(*, varying: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named in `varying` change from call to call, and never cause a new compile."""
    if triton is None:
        return lambda function: function

    def decorate(function: Callable[..., Any]) -> Any:
        _defined[function.__module__, function.__qualname__] = kernel = triton.jit(do_not_specialize=varying)(function)
        return watched(with_fp_fusion(kernel))

    return decorate


def with_fp_fusion(kernel: Any) -> Any:
    """The kernels are verified and tuned with fused multiply-adds. Triton 3.9 warns that its default will change."""
    if not INTERPRETED and "TRITON_DEFAULT_FP_FUSION" not in os.environ:
        kernel.run = functools.partial(kernel.run, enable_fp_fusion=True)
    return kernel


def settle_cache_keys() -> None:
    """Give each kernel the same key to Triton's disk cache in every process.

    Triton 3.6 hashes the global constants of a kernel's helpers only if it has hashed those helpers before. Left alone,
    a key depends on which kernel ran first, and a process compiles again what another has cached.
    """
    for name in sorted(_defined):
        with suppress(Exception):  # Its own launch reports what is wrong with it.
            _defined[name].cache_key  # noqa: B018
