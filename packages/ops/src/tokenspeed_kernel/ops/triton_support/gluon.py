"""Gluon, where it is installed. The kernels' modules import without it.

Its API is experimental, so a module that uses it is imported by a kernel's first call. What a release has moved then
fails that call, and not the discovery of kernels.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from tokenspeed_kernel.ops.triton_support import INTERPRETED
from tokenspeed_kernel.ops.triton_support.library import triton, with_fp_fusion
from tokenspeed_kernel.ops.triton_support.watching import watched
from tokenspeed_kernel.platform import LibraryUnavailableError, installed_libraries, load_library, mark_library_failed

gluon: Any = None
if triton is not None and "gluon" in installed_libraries():
    with suppress(LibraryUnavailableError):
        gluon = load_library("gluon")
gl: Any = getattr(gluon, "language", None)
_DEFINED = gl is not None and hasattr(gluon, "jit")


def jit(*, varying: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """`gluon.jit`. Arguments named in `varying` change from call to call, and never cause a new compile."""
    if not _DEFINED:
        return lambda function: function
    return lambda function: watched(with_fp_fusion(gluon.jit(do_not_specialize=varying)(function)))


def constexpr_function(function: Callable[..., Any]) -> Any:
    """Plain Python that a kernel calls while it is compiled."""
    return gluon.constexpr_function(function) if _DEFINED else function


def require_gluon() -> None:
    """If Gluon cannot launch anything, take its kernels out of the running and raise `LibraryUnavailableError`."""
    load_library("gluon")
    if not _DEFINED:
        _give_up("it lacks `jit` or `language`")
    if INTERPRETED:
        _give_up("it does not run in Triton's interpreter")


def _give_up(reason: str) -> NoReturn:
    mark_library_failed("gluon", reason)
    raise LibraryUnavailableError("gluon", reason)
