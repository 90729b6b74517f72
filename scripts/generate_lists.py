#!/usr/bin/env python3
"""Write each provider's list of kernel modules, and the root package's exports. With --check, only say what is stale.

A module is listed if importing it registers a kernel. An entry that is followed by a comment is kept by hand.
"""

from __future__ import annotations

import argparse
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from tokenspeed_kernel.registry import KernelRegistry

PACKAGES = Path(__file__).resolve().parents[1] / "packages"
MODULE_LIST = re.compile(r"^(KERNEL_MODULES.* = \(\n)(.*\n)*?\)$", re.MULTILINE)


def kernel_modules(source: Path) -> list[str]:
    files = [file for folder in ("ops", "numerics") for file in source.glob(f"tokenspeed_kernel/{folder}/**/*.py")]
    names = {".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__") for file in files}
    for name in sorted(names):
        if not name.endswith("__main__"):
            importlib.import_module(name)
    return sorted(names & {entry.registration.module for entry in KernelRegistry.get()._entries.values()})


def providers() -> Iterator[tuple[Path, str]]:
    for path in sorted(PACKAGES.glob("*/src/tokenspeed_kernel/providers/*.py")):
        if found := MODULE_LIST.search(text := path.read_text()):
            kept = [line for line in found[0].splitlines(keepends=True) if "#" in line]
            listed = [f'    "{name}",\n' for name in kernel_modules(path.parents[2])]
            yield path, text.replace(found[0], "".join([found[1], *listed, *kept, ")"]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    only_check = parser.parse_args().check
    stale = [(path, text) for path, text in providers() if path.read_text() != text]
    for path, text in stale:
        print(f"{path.relative_to(PACKAGES.parent)} {'is stale' if only_check else 'was rewritten'}")
        if not only_check:
            path.write_text(text)
    return int(only_check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
