"""`tskernel verify`: check kernels against their op's reference, on ordinary and awkward inputs."""

from __future__ import annotations

import argparse
import collections
import platform as host
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.report import by_key
from tokenspeed_kernel.cli.options import (
    by_op,
    chosen_formats,
    chosen_kernels,
    chosen_platform,
    chosen_shapes,
    chosen_variants,
    format_names,
    named_kernel,
    running_device,
)
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, wrap
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.numerics.verify import record_kernel, verdict, verify_kernels
from tokenspeed_kernel.platform import PlatformInfo, installed_libraries, library_failures
from tokenspeed_kernel.platform.environment import version_of
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.plugins import list_plugins
from tokenspeed_kernel.registry import KernelSpec, misfits
from tokenspeed_kernel.selection.files import brief
from tokenspeed_kernel.selection.verification_record import Verification, current_record_file, is_verified
from tokenspeed_kernel.signature import FormatSignature

_FAILURES_SHOWN = 5
_COLUMNS = "Kernel", "Passed", "Failed", "Skipped", "Error/bound"
_LABEL_WIDTH = 11
_LONGEST_REASON = 240


def run(args: argparse.Namespace) -> Outcome:
    device, platform = running_device(args), chosen_platform(args)
    kernels = chosen_kernels(args)
    if args.record:
        _require_recordable(args, platform)
        kernels = [spec for spec in kernels if spec.solution != "reference"] or kernels
    ops = [op for op, _ in by_op(kernels)]
    formats, shapes = chosen_formats(args, ops, platform), chosen_shapes(args, ops)
    for shape in ops[0].in_variants(shapes, chosen_variants(args, ops[0])) if shapes else ():
        for signature in formats[ops[0].name]:
            ops[0].traits(signature, shape)  # A bad shape is the user's error, not each kernel's.

    def wanted(spec: KernelSpec, signature: FormatSignature) -> bool:
        return not args.format or signature in formats[f"{spec.family}.{spec.mode}"]

    # Taken before the run, so that a kernel whose library fails to load during it is shown as failed.
    foreign = {spec.name for spec in kernels if misfits(spec, platform=platform)}
    unproven = [spec for spec in kernels if spec.solution != "reference" and not is_verified(spec, platform)]
    recorded: list[Verification] = []

    def record(spec: KernelSpec, results: list[CheckResult]) -> None:
        recorded.extend(record_kernel(spec, platform, results))

    with progress() as update:
        results = verify_kernels(
            kernels,
            signatures=wanted,
            shapes=shapes,
            variants=format_names(args),
            device=device,
            progress=lambda done, total, result: update(done, total, f"{result.kernel} {result.format}"),
            processes=args.jobs,
            finished=record if args.record else None,
        )

    # A kernel that was asked for by name is always shown, with the reason why it cannot run.
    hidden = set() if args.verbose or named_kernel(args) else foreign
    shown = [result for result in results if result.kernel not in hidden]
    counts = _Tally.of(shown)
    closing = [f"{counts.passed} passed, {counts.failed} failed, {counts.skipped} skipped."]
    if hidden:
        closing.append(f"Not checked: {counted(len(hidden), 'kernel')} that cannot run here; `tskernel list` says why.")
    if foreign and platform.is_cpu and "triton" in installed_libraries() and "lib:triton" not in platform.features:
        closing.append("With TRITON_INTERPRET=1 the portable Triton kernels are checked on the CPU.")
    if args.record:
        closing.append(
            f"Recorded {counted(len({each.kernel for each in recorded}), 'kernel')} in {current_record_file().path}"
        )
    blocks = [f"Platform: {platform.device_name}", *_sections(shown, args.verbose), "\n".join(closing)]
    blocks.append(_summary(_command(args), platform, unproven, shown))

    failure = f"{counted(counts.failed, 'case')} failed" if counts.failed else "; ".join(verdict(results)) or None
    return Outcome("\n\n".join(blocks), [result.to_dict() for result in results], failure)


def _require_recordable(args: argparse.Namespace, platform: PlatformInfo) -> None:
    if args.format or args.shapes:
        raise ValueError("--record stands for all of a kernel's cases, so it takes no --format or --shape")
    if platform.is_cpu or "runtime:triton_interpreter" in platform.features:
        raise ValueError("--record needs a GPU, and TRITON_INTERPRET unset: it says that a kernel ran on that chip")
    current_record_file().check_writable()


def _command(args: argparse.Namespace) -> str:
    words = ["tskernel", "verify", *filter(None, [args.target or args.op])]
    for flag, values in ("--format", args.format), ("--shape", args.shapes), ("--platform", [args.platform]):
        words += [word for value in values or () if value for word in (flag, value)]
    return shlex.join(words)


class _Tally(NamedTuple):
    passed: int
    failed: int
    skipped: int
    worst: str

    @classmethod
    def of(cls, checks: list[CheckResult]) -> _Tally:
        counts = collections.Counter(check.status for check in checks)
        worst = max((check.error_share for check in checks if check.error_share is not None), default=None)
        failed = counts[Status.FAILED] + counts[Status.ERROR]
        return cls(counts[Status.PASSED], failed, counts[Status.SKIPPED], "-" if worst is None else f"{worst:.2f}")


def _sections(results: list[CheckResult], verbose: bool) -> Iterator[str]:
    for op, of_op in by_key(results, lambda result: result.op).items():
        by_kernel = by_key(of_op, lambda result: result.kernel)
        rows = [[kernel, *map(str, _Tally.of(checks))] for kernel, checks in by_kernel.items()]
        details = [wrap(line, 2) for checks in by_kernel.values() for line in _details(checks, verbose)]
        yield "\n".join([op, fitted_table(_COLUMNS, rows, right=_COLUMNS[1:]), *details])


def _details(checks: list[CheckResult], verbose: bool) -> list[str]:
    """One kernel's failures, and the formats in which nothing of it was checked."""
    if verbose:
        return list(map(_line, checks))
    failures = [check for check in checks if check.status in (Status.FAILED, Status.ERROR)]
    lines = list(map(_line, failures[:_FAILURES_SHOWN]))
    if len(failures) > _FAILURES_SHOWN:
        lines.append(f"and {len(failures) - _FAILURES_SHOWN} more; --verbose shows them")
    checked = {check.format for check in checks if check.status is not Status.SKIPPED}
    unchecked = {check.format: check.reason for check in reversed(checks) if check.format not in checked}
    for reason in dict.fromkeys(unchecked.values()):
        where = f" in {', '.join(name for name in unchecked if unchecked[name] == reason)}" if checked else ""
        lines.append(f"{checks[0].kernel} was not checked{where}: {reason}")
    return lines


def _line(check: CheckResult) -> str:
    return f"{check.status.upper()} {check.kernel} {check.format} {check.case.label}: {check.reason}".removesuffix(": ")


def _summary(
    command: str, platform: PlatformInfo, unproven: Iterable[KernelSpec], results: Sequence[CheckResult]
) -> str:
    """The closing block, to paste into a bug report. It names no host, user or device serial.

    `unproven` are the kernels that had no record here before the run.
    """
    checked = [result for result in results if result.status is not Status.SKIPPED]
    checks = by_key(checked, lambda result: result.kernel)
    failures = {name: [each for each in found if each.status is not Status.PASSED] for name, found in checks.items()}
    passed = [name for name, found in failures.items() if not found]
    first_passes = [spec.name for spec in unproven if spec.name in passed]
    interpreted = "runtime:triton_interpreter" in platform.features
    fields = [
        ("Command", command),
        ("Device", f"{platform.device_name} ({platform.target}{', Triton interpreted' * interpreted})"),
        ("Software", ", ".join(_software())),
        *(("Not loaded", f"{name}: {brief(reason, _LONGEST_REASON)}") for name, reason in library_failures().items()),
        ("Passed", f"{len(passed)} of {counted(len(checks), 'kernel')}, on {counted(len(checked), 'case')} in all"),
        *([("First pass", ", ".join(first_passes))] if first_passes and not platform.is_cpu else []),
        *(("Failed", _failure(found, len(checks[name]))) for name, found in failures.items() if found),
    ]
    lines = [wrap(f"{label:<{_LABEL_WIDTH}}{text}", hanging=_LABEL_WIDTH) for label, text in fields]
    return "\n".join(["Summary for a bug report:", "```", *lines, "```"])


def _failure(failures: list[CheckResult], cases: int) -> str:
    first, share = failures[0], f"{len(failures)} of {cases}"
    return f"{first.kernel} on {share}, first {first.format} {first.case.label}: {brief(first.reason, _LONGEST_REASON)}"


def _software() -> list[str]:
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    libraries = {name: version for name, version in installed_libraries().items() if not LIBRARIES[name].part_of}
    return [
        *(f"{name} {found}" for name in ("tskernel", "tskernel-ops") if (found := version_of(name))),
        f"Python {host.python_version()}",
        f"torch {torch.__version__}",
        *(f"{name} {version}" for name, version in toolkits.items() if version),
        *(f"{name} {version}".strip() for name, version in libraries.items()),
        *(f"{plugin.name} {plugin.version}" for plugin in list_plugins()),
    ]
