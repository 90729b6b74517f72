"""The process's platforms: one detected per device, unless an override stands in for all of them.

A kernel library is imported on first use, and drops out of every platform if that fails.
"""

from __future__ import annotations

import importlib
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, ClassVar

import attrs

from tokenspeed_kernel.platform import detection
from tokenspeed_kernel.platform.info import PlatformInfo
from tokenspeed_kernel.platform.libraries import LIBRARIES, failure_reason, failures, feature_failure

if TYPE_CHECKING:
    import torch

_DEVICE = re.compile(r"(cpu|meta|cuda)(?::(\d+))?")

_lock = threading.RLock()
# Keyed by "cpu", by "cuda:<index>", and by None for the default device.
_detected: dict[str | None, PlatformInfo] = {}


class Platform:
    """The platform that selection uses when it is given none."""

    generation: ClassVar[int] = 0
    """Grows whenever a choice made from an earlier platform may be stale."""

    _override: ClassVar[PlatformInfo | None] = None

    @classmethod
    def get(cls) -> PlatformInfo:
        """The override, else the GPU that was current at the first call, else the CPU."""
        return Platform._override or _detected.get(None) or _detect_default()

    @classmethod
    def override(cls, platform: PlatformInfo) -> None:
        """Answer with this platform for every device, in every thread, until ``reset()``."""
        if not isinstance(platform, PlatformInfo):
            raise TypeError(f"expected a PlatformInfo, such as builtin_platform('h100'), got {platform!r}")
        with changing_platforms():
            Platform._override = platform

    @classmethod
    def reset(cls) -> None:
        """Forget the override, everything detected, and library failures."""
        with changing_platforms():
            Platform._override = None
            _detected.clear()
            failures.clear()


def current_platform() -> PlatformInfo:
    """The same as ``Platform.get()``."""
    return Platform.get()


def platform_for_device(device: torch.device | str | None) -> PlatformInfo:
    """The platform of a torch device, or ``Platform.get()`` for None. CPU and meta devices never touch CUDA."""
    if device is None:
        return Platform.get()
    name = str(device)
    if known := Platform._override or _detected.get(name):
        return known
    match = _DEVICE.fullmatch(name)
    if match is None:
        raise ValueError(f"Unsupported device {device!r}: use 'cpu', 'meta', 'cuda' or 'cuda:<index>' (on ROCm too)")
    if match[1] != "cuda":
        return _detect(None)
    return _detect(detection.current_gpu() if match[2] is None else int(match[2]))


@contextmanager
def changing_platforms() -> Iterator[None]:
    """Hold off detection during a change, then drop failed libraries and announce it."""
    with _lock:
        yield
        for key, platform in _detected.items():
            failed = {name for name in platform.runtime_features if feature_failure(name) is not None}
            if failed:
                _detected[key] = attrs.evolve(platform, runtime_features=platform.runtime_features - failed)
        # Last, so that whoever sees the new number also sees the change.
        Platform.generation += 1


def _detect(gpu: int | None) -> PlatformInfo:
    key = "cpu" if gpu is None else f"cuda:{gpu}"
    with _lock:
        if key not in _detected:
            _detected[key] = PlatformInfo.detect_cpu() if gpu is None else PlatformInfo.detect(gpu)
        return _detected[key]


def _detect_default() -> PlatformInfo:
    with _lock:
        if None not in _detected:
            _detected[None] = _detect(detection.current_gpu() if detection.gpu_available() else None)
        return _detected[None]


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
