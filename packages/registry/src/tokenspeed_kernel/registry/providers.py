"""What the installed packages provide: the modules that hold the built-in kernels, and what serves tuning."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
from collections.abc import Container
from typing import Any

NAMESPACE = "tokenspeed_kernel.providers"


def _providers() -> list[str]:
    try:
        namespace = importlib.import_module(NAMESPACE)
    except ModuleNotFoundError:
        return []
    return sorted(info.name for info in pkgutil.iter_modules(namespace.__path__, f"{NAMESPACE}."))


def provided(name: str) -> list[Any]:
    """The items of every provider's tuple of this name, in provider-name order."""
    items: list[Any] = []
    for provider in _providers():
        with contextlib.suppress(Exception):  # Loading the kernels reports a broken provider.
            items += getattr(importlib.import_module(provider), name, ())
    return items


def kernel_modules() -> tuple[list[str], dict[str, Exception]]:
    """The modules that the providers list, in provider-name order, and the providers that could not be read.

    This imports, so the caller must not hold the registry's lock.
    """
    modules: list[str] = []
    failures: dict[str, Exception] = {}
    for provider in _providers():
        try:
            listed = importlib.import_module(provider).KERNEL_MODULES
            if not isinstance(listed, tuple | list) or not all(isinstance(name, str) for name in listed):
                raise TypeError(f"KERNEL_MODULES must be a tuple of module names; got {listed!r}")
        except Exception as error:
            failures[provider] = error
        else:
            modules += listed
    return list(dict.fromkeys(modules)), failures


def listed_as(module: str | None, listed: Container[str]) -> str | None:
    """``module`` if it is listed, else the nearest listed package that contains it, else None."""
    while module and module not in listed:
        module = module.rpartition(".")[0]
    return module or None
