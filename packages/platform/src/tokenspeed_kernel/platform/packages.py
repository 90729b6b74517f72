"""Looking at installed packages without importing them."""

from __future__ import annotations

import importlib.util
from pathlib import Path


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
