"""Triton, where it is installed. Kernel modules import and register without it, and selection passes them over."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenspeed_kernel.platform import LibraryUnavailableError, installed_libraries, load_library

triton: Any = None
if "triton" in installed_libraries():
    with suppress(LibraryUnavailableError):
        triton = load_library("triton")
tl: Any = triton and triton.language

# Triton settles this as each kernel is defined.
INTERPRETED: bool = bool(triton and triton.knobs.runtime.interpret)


def jit(*, varying: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`. Arguments named in `varying` change from call to call, and never cause a new compile."""
    if triton is None:
        return lambda function: function
    decorator: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=varying)
    return decorator
