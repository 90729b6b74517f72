"""The block that ends `tskernel verify`, to paste into a bug report. It names no host, user or device serial."""

from __future__ import annotations

import contextlib
import platform as host
from collections.abc import Iterable, Sequence
from importlib import metadata

import torch

from tokenspeed_kernel.cli._output import counted, wrap
from tokenspeed_kernel.numerics.harness.results import CheckResult, Status
from tokenspeed_kernel.platform import PlatformInfo, installed_libraries, library_failures
from tokenspeed_kernel.platform.libraries import LIBRARIES
from tokenspeed_kernel.plugins import list_plugins
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection.files import without_home

_LABEL_WIDTH = 11
_LONGEST_REASON = 240


def summary(
    command: str, platform: PlatformInfo, unproven: Iterable[KernelSpec], results: Sequence[CheckResult]
) -> str:
    """`unproven` are the kernels that had no record here before the run."""
    checks: dict[str, list[CheckResult]] = {}
    for result in results:
        if result.status is not Status.SKIPPED:
            checks.setdefault(result.kernel, []).append(result)
    failures = {name: [each for each in found if each.status is not Status.PASSED] for name, found in checks.items()}
    passed = [name for name, found in failures.items() if not found]
    first_passes = [spec.name for spec in unproven if spec.name in passed]
    interpreted = "runtime:triton_interpreter" in platform.features
    fields = [
        ("Command", command),
        ("Device", f"{platform.device_name} ({platform.target}{', Triton interpreted' * interpreted})"),
        ("Software", ", ".join(_software())),
        *(("Not loaded", f"{name}: {_brief(reason)}") for name, reason in library_failures().items()),
        ("Passed", f"{len(passed)} of {counted(len(checks), 'kernel')}, on {counted(_total(checks), 'case')} in all"),
        *([("First pass", ", ".join(first_passes))] if first_passes and not platform.is_cpu else []),
        *(("Failed", _failure(found, len(checks[name]))) for name, found in failures.items() if found),
    ]
    lines = [wrap(f"{label:<{_LABEL_WIDTH}}{text}", hanging=_LABEL_WIDTH) for label, text in fields]
    return "\n".join(["Summary for a bug report:", "```", *lines, "```"])


def _total(checks: dict[str, list[CheckResult]]) -> int:
    return sum(map(len, checks.values()))


def _failure(failures: list[CheckResult], cases: int) -> str:
    first, share = failures[0], f"{len(failures)} of {cases}"
    return f"{first.kernel} on {share}, first {first.format} {first.case.label}: {_brief(first.reason)}"


def _brief(text: str) -> str:
    return " ".join(without_home(text).split())[:_LONGEST_REASON]


def _software() -> list[str]:
    own = []
    for name in "tskernel", "tskernel-ops":
        with contextlib.suppress(metadata.PackageNotFoundError):
            own.append(f"{name} {metadata.version(name)}")
    toolkits = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    libraries = {name: version for name, version in installed_libraries().items() if not LIBRARIES[name].part_of}
    return [
        *own,
        f"Python {host.python_version()}",
        f"torch {torch.__version__}",
        *(f"{name} {version}" for name, version in toolkits.items() if version),
        *(f"{name} {version}".strip() for name, version in libraries.items()),
        *(f"{plugin.name} {plugin.version}" for plugin in list_plugins()),
    ]
