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
EXPORTS = re.compile(r"^if TYPE_CHECKING:\n(.*\n)*?}$", re.MULTILINE)
FAMILY_ONLY = {"kernel_scope", "debug_attention"}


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


def root_exports() -> tuple[Path, str]:
    path = PACKAGES / "ops/src/tokenspeed_kernel/__init__.py"
    homes = {"NoKernelFoundError": "selection"}
    for file in sorted(path.parent.glob("ops/*/__init__.py")):
        exported = getattr(importlib.import_module(f"tokenspeed_kernel.ops.{file.parent.name}"), "__all__", ())
        if "kernel_scope" in exported:  # which marks an op family
            homes |= {name: f"ops.{file.parent.name}" for name in exported if name not in FAMILY_ONLY}
    lines = ["if TYPE_CHECKING:"]
    for home, name in sorted((home, name) for name, home in homes.items()):
        lines.append(f"    from tokenspeed_kernel.{home} import {name} as {name}")
    lines += ["", "# Exports load on first use, so that importing a low layer does not import torch.", "_HOMES = {"]
    lines += [*(f'    "{name}": "{home}",' for name, home in sorted(homes.items())), "}"]
    return path, EXPORTS.sub("\n".join(lines), path.read_text(), count=1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    only_check = parser.parse_args().check
    stale = [(path, text) for path, text in (*providers(), root_exports()) if path.read_text() != text]
    for path, text in stale:
        print(f"{path.relative_to(PACKAGES.parent)} {'is stale' if only_check else 'was rewritten'}")
        if not only_check:
            path.write_text(text)
    return int(only_check and bool(stale))


if __name__ == "__main__":
    sys.exit(main())
