"""`tskernel list`: list the kernels, whether each can run on the device, and what has been shown of it there."""

from __future__ import annotations

import argparse
from typing import Any

from tokenspeed_kernel.cli.options import (
    by_op,
    chosen_kernels,
    chosen_platform,
    named_kernel,
    platform_label,
)
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, wrap
from tokenspeed_kernel.numerics.definition import OpDefinition
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec, Shown, describe_kernel, misfits
from tokenspeed_kernel.selection.verification_record import (
    Verification,
    evidence_of,
    find_verification,
    is_verified,
    verifications_of,
)

_COLUMNS = "Kernel", "Pri", "Runs", "Evidence", "Formats"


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
        table = fitted_table(_COLUMNS, rows, right=["Pri"], prose=["Evidence", "Formats"])
        reasons = [wrap(f"{r['name']}: {'; '.join(r['unmet'])}", 2) for r in records if r["unmet"]]
        blocks.append("\n".join([op.name, table, *reasons]))
    if kernel := named_kernel(args):
        lines = [describe_kernel(kernel.name), *(f"  Record: {_line(each)}" for each in verifications_of(kernel))]
        blocks.append(wrap("\n".join(lines), hanging=4))
    return Outcome("\n\n".join(blocks), data)


def _shown(spec: KernelSpec, platform: PlatformInfo) -> str:
    """All of it for a GPU's architecture. For a CPU, the strongest that any architecture has."""
    if spec.solution == "reference":
        return "-"
    evidence = evidence_of(spec)
    if not platform.is_cpu:
        here = [find_verification(spec, platform, signature) for signature in spec.format_signatures]
        words: list[str] = [kind for kind in evidence.get(platform.target, ()) if kind is not Shown.RAN]
        if any(each and each.outcome != "passed" for each in here):
            words.insert(0, "failed")
        elif is_verified(spec, platform):
            words.insert(0, Shown.RAN)
        elif Shown.RAN in evidence.get(platform.target, ()):
            words.insert(0, "other-setup")
        return " ".join(words) or "-"
    for kind in Shown:
        if targets := [target for target, shown in evidence.items() if kind in shown]:
            return " ".join([kind, *targets]) if kind is Shown.RAN else kind
    return "-"


def _line(entry: Verification) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in entry.versions.items())
    what = f"{entry.outcome} on {entry.chip} with {versions}, {counted(entry.cases, 'case')}"
    return "; ".join(filter(None, [what, entry.date, entry.signature, entry.reason]))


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
        "evidence": {target: list(map(str, shown)) for target, shown in evidence_of(spec).items()},
        "records": [each.to_dict() for each in verifications_of(spec)],
        "eligible": not unmet,
        "unmet": unmet,
    }
