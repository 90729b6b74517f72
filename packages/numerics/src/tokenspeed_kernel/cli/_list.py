"""List the kernels, whether each can run on the device, and what has been shown of it there."""

from __future__ import annotations

import argparse
from typing import Any

from tokenspeed_kernel.benchmark.tables import format_table
from tokenspeed_kernel.cli._options import (
    add_target,
    by_op,
    chosen_kernels,
    chosen_platform,
    named_kernel,
    platform_label,
)
from tokenspeed_kernel.cli._output import Outcome, width, wrap
from tokenspeed_kernel.numerics.definition import OpDefinition
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, Shown, describe_kernel, misfits

_COLUMNS = "Kernel", "Pri", "Runs", "Evidence", "Formats"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "only this op or family; a kernel's name shows all that it declares")


def run(args: argparse.Namespace) -> Outcome:
    platform = chosen_platform(args)
    blocks, data = [f"Platform: {platform_label(args)}"], []
    for op, kernels in by_op(chosen_kernels(args)):
        records = [_record(spec, op, platform) for spec in kernels]
        data += records
        rows = [
            [s.name, str(s.priority), "yes" if r["eligible"] else "no", _shown(s, platform), " ".join(r["formats"])]
            for s, r in zip(kernels, records, strict=True)
        ]
        table = format_table(_COLUMNS, rows, right=["Pri"], prose=["Evidence", "Formats"], width=width())
        reasons = [wrap(f"{r['name']}: {'; '.join(r['unmet'])}", 2) for r in records if r["unmet"]]
        blocks.append("\n".join([op.name, table, *reasons]))
    if kernel := named_kernel(args):
        blocks.append(wrap(describe_kernel(kernel.name), hanging=4))
    return Outcome("\n\n".join(blocks), data)


def _shown(spec: KernelSpec, platform: PlatformInfo) -> str:
    """All of it for a GPU's architecture. For a CPU, the strongest that any architecture has."""
    if spec.solution == "reference":
        return "-"
    if not platform.is_cpu:
        return " ".join(spec.evidence.get(platform.target, ["-"]))
    for kind in Shown:
        if targets := [target for target, shown in spec.evidence.items() if kind in shown]:
            return " ".join([kind, *targets]) if kind is Shown.RAN else kind
    return "-"


def _record(spec: KernelSpec, op: OpDefinition, platform: PlatformInfo) -> dict[str, Any]:
    unmet = [misfit.message for misfit in misfits(spec, platform=platform)]
    return {
        "name": spec.name,
        "op": op.name,
        "solution": spec.solution,
        "priority": int(spec.priority),
        "formats": sorted(map(op.format_name, spec.format_signatures)),
        "signatures": sorted(map(str, spec.format_signatures)),
        "features": sorted(spec.features),
        "tags": sorted(spec.tags),
        "traits": {name: sorted(map(str, values)) for name, values in sorted(spec.traits.items())},
        "requires": str(spec.capability),
        "evidence": {target: list(map(str, shown)) for target, shown in spec.evidence.items()},
        "eligible": not unmet,
        "unmet": unmet,
    }
