"""Rewrite the support table in docs/hardware.md from the shipped record and the built-in kernels' declarations."""

from __future__ import annotations

import re
from pathlib import Path

from tokenspeed_kernel.platform import TARGETS
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels
from tokenspeed_kernel.selection.verification_record import verifications_of

PAGE = Path(__file__).parents[1] / "docs" / "hardware.md"
_HEADER = "| " + " | ".join(["Solution", *TARGETS, "Kernels"]) + " |"


def support_table() -> str:
    """A row for the kernels of one solution that have the same evidence."""
    load_builtin_kernels()
    registry, rows = KernelRegistry.get(), dict[tuple[str, ...], list[str]]()
    for spec in sorted(registry.list_kernels(), key=lambda spec: spec.name):
        if spec.solution != "reference" and registry.is_builtin(spec.name):
            cells = (_cell(spec, target) for target in TARGETS)
            rows.setdefault((spec.solution, *cells), []).append(f"`{spec.name}`")
    lines = [f"| {' | '.join(cells)} | {', '.join(names)} |" for cells, names in sorted(rows.items(), key=_order)]
    return "\n".join([_HEADER, "|---" * (len(TARGETS) + 2) + "|", *lines])


def _cell(spec: KernelSpec, target: str) -> str:
    versions: dict[str, dict[str, None]] = {}
    for entry in verifications_of(spec, shipped_only=True):
        if (entry.chip, entry.outcome, entry.signature) == (target, "passed", ""):
            for name, version in entry.versions.items():
                versions.setdefault(name, {})[version] = None
    ran = "; ".join(f"{name} {', '.join(found)}" for name, found in versions.items())
    return ", ".join([*([f"ran ({ran})"] if ran else []), *spec.evidence.get(target, ())])


def _order(row: tuple[tuple[str, ...], list[str]]) -> tuple[object, ...]:
    """Our own kernels first, and those for the most chips before the others."""
    (solution, *cells), _ = row
    return solution != "triton", solution != "gluon", solution, cells.count(""), [not cell for cell in cells]


def with_table(page: str) -> str:
    text, found = re.subn(r"^\| Solution \|.*(\n\|.*)*", lambda _: support_table(), page, flags=re.MULTILINE)
    if found != 1:
        raise ValueError(f"{PAGE.name} must have one table whose first column is Solution; it has {found}")
    return text


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text()))
