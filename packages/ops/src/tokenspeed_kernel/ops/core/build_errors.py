"""Telling a kernel that Triton cannot build from any other failure, and saying why in one line."""

from __future__ import annotations

import traceback

_LONGEST = 400
# Triton's own errors, by name: importing them would import Triton.
_BUILD_ERRORS = {"CompilationError", "OutOfResources", "PTXASError"}
_COMPILER = "triton.compiler.compiler"


def is_build_error(error: BaseException) -> bool:
    """Whether Triton raised it while compiling or loading a kernel. A full disk or memory does not count."""
    if isinstance(error, OSError | MemoryError):
        return False
    if any(kind.__name__ in _BUILD_ERRORS and kind.__module__.startswith("triton.") for kind in type(error).__mro__):
        return True
    # A failed pass is a plain RuntimeError, and hashing a kernel that names a missing function an AttributeError.
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        in ((_COMPILER, "compile"), ("triton.runtime.jit", "cache_key"))
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )


def describe_build_error(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes through. The innermost says what is wrong."""
    while type(error).__name__ == "CompilationError" and error.__cause__ is not None:
        error = error.__cause__
    text = " ".join(str(getattr(error, "error_message", None) or error).split())
    return f"{type(error).__name__}: {text}"[:_LONGEST]
