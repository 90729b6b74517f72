"""Importing a kernel library on first use, and dropping it from selection if that fails."""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType

from tokenspeed_kernel.platform.current import changing_platforms
from tokenspeed_kernel.platform.libraries import LIBRARIES, failure_reason, failures


class LibraryUnavailableError(RuntimeError):
    """A kernel's library would not load. Selecting again gives a kernel that does not need it."""

    def __init__(self, library: str, reason: str) -> None:
        super().__init__(library, reason)
        self.library = library
        self.reason = reason

    def __str__(self) -> str:
        return f"The library {self.library!r} failed to load ({self.reason}). Install or repair it to use its kernels."


def load_library(name: str) -> ModuleType:
    """Import the library behind ``lib:<name>``. A failed import is recorded and is not tried again."""
    name = name.removeprefix("lib:")
    if (reason := failure_reason(name)) is not None:
        raise LibraryUnavailableError(name, reason)
    try:
        return importlib.import_module(LIBRARIES[name].module if name in LIBRARIES else name)
    except (Exception, SystemExit) as error:  # Vendor libraries assert, dlopen and even exit while importing.
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        mark_library_failed(name, reason)
        raise LibraryUnavailableError(name, reason) from error


def mark_library_failed(name: str, reason: str | BaseException) -> None:
    """Make ``lib:<name>`` count as missing on every platform until ``Platform.reset()``, and warn once."""
    name = name.removeprefix("lib:")
    if name in failures:
        return
    with changing_platforms():
        first = name not in failures
        failures.setdefault(name, str(reason))
    if first:
        message = f"The library {name!r} failed to load, so its kernels will not be selected: {reason}"
        warnings.warn(message, stacklevel=2)
