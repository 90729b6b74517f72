"""The process's environment: its on/off variables, and its installed packages, which are not imported."""

from __future__ import annotations

import importlib.util
import os
import warnings
from pathlib import Path


def env_flag(variable: str, *, default: bool = False) -> bool:
    """A yes or a no, in any case. Blank is the default, and so is anything else, with a warning."""
    value = os.environ.get(variable, "").strip()
    if value.lower() in ("1", "true", "yes", "y", "on"):
        return True
    if value.lower() in ("0", "false", "no", "n", "off"):
        return False
    if value:
        warnings.warn(f"{variable}={value!r} is taken as {'on' if default else 'off'}: set it to 1 or 0", stacklevel=2)
    return default


def package_folders(module: str) -> list[Path]:
    """Those of the module's top-level package: finding a submodule would import its parent."""
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):  # ValueError: sys.modules holds a stand-in that has no spec.
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def version_of(*distributions: str) -> str:
    """That of the first one that is installed, or ""."""
    from importlib import metadata  # Slow to import, and rarely needed.

    for distribution in distributions:
        try:
            return metadata.version(distribution) or ""
        except metadata.PackageNotFoundError:
            continue
    return ""
