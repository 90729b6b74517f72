"""Check and time the kernel that each call of an op selects."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from typing import Any

from tokenspeed_kernel.benchmark.compare import (
    DEFAULT_THRESHOLD,
    Comparison,
    call_key,
    compare_results,
    confirm_slowdowns,
    ran_on,
    updated_baseline,
)
from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.measure import Workload, check_recorded_shape
from tokenspeed_kernel.benchmark.progress import progress
from tokenspeed_kernel.benchmark.report import printable, timing_line
from tokenspeed_kernel.benchmark.result import (
    BenchmarkResult,
    check_exportable,
    export_results,
    import_results,
    same_file,
)
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.cli._bench_cases import Calls, engine_workloads, recorded_workloads, standard_workloads
from tokenspeed_kernel.cli._bench_text import breakdown_blocks, comparison_blocks, result_blocks
from tokenspeed_kernel.cli._options import (
    add_case_options,
    add_target,
    chosen_kernels,
    chosen_platform,
    named_kernel,
    running_device,
)
from tokenspeed_kernel.cli._output import Outcome, counted, tell
from tokenspeed_kernel.cli._workload import add_workload_options
from tokenspeed_kernel.numerics.harness.text import plain
from tokenspeed_kernel.registry import KernelSpec, misfits

_SECONDS_PER_CASE = 0.4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "an op or a family (default: every op); a kernel is timed beside the selected one")
    add_case_options(parser)
    parser.add_argument("--all-kernels", action="store_true", help="time every kernel that fits, not only the selected")
    parser.add_argument("--no-verify", action="store_false", dest="verify", help="only time")
    parser.add_argument("--export", metavar="PATH", help="also write the results as JSON")
    parser.add_argument(
        "--compare", metavar="OLD", help="fail on a regression from this results file; alone, runs the file's cases"
    )
    parser.add_argument(
        "--threshold",
        metavar="PERCENT",
        help=f"the slow-down that --compare allows (default: {DEFAULT_THRESHOLD:.0%}%)",
    )
    add_workload_options(parser)


def run(args: argparse.Namespace) -> Outcome:
    runner = BenchmarkRunner(
        BenchmarkConfig(verify=args.verify, max_seconds=_SECONDS_PER_CASE), device=running_device(args)
    )
    platform, kernel = chosen_platform(args), named_kernel(args)
    threshold, old = _threshold(args), _baseline(args)
    workloads, rivals = _cases(args, old)
    heading = f"Platform: {platform.device_name}"
    if kernel and (unmet := misfits(kernel, platform=platform)):
        return Outcome(heading, [], f"{kernel.name} cannot run here: {'; '.join(misfit.message for misfit in unmet)}")
    _check_export(args)
    if old and not workloads and not kernel:
        return Outcome(heading, [], _nothing_compared(args, old))

    calls = Calls(workloads, platform)
    with progress() as runner.on_progress:
        measured = calls.measure(runner, rivals)
        if old:
            measured = confirm_slowdowns(
                old, measured, lambda slower: calls.measure_again(runner, slower), threshold=threshold
            )
    results = calls.for_each_usage(measured)
    blocks = [f"{heading}\n{timing_line(results)}".strip(), *result_blocks(results, bool(rivals))]
    blocks += breakdown_blocks(results)
    failure, records = _failure(args, measured), [result.to_dict() for result in results]

    if old:
        comparison = compare_results(old, results, threshold=threshold)
        changes = comparison_blocks(comparison, args.compare, threshold)
        blocks += changes
        if args.json:
            tell("\n\n".join(changes))
        _annotate(records, results, comparison)
        failure = "; ".join(filter(None, (_comparison_failure(args, old, comparison), failure))) or None
    if old and args.export and same_file(args.export, args.compare):
        if failure:
            failure += f". {args.compare} is unchanged; to accept these results, export them without --compare"
        else:
            export_results(updated_baseline(old, results), args.export)
    elif args.export:
        export_results(results, args.export)
    return Outcome("\n\n".join(blocks), records, failure)


def _threshold(args: argparse.Namespace) -> float:
    if args.threshold is None:
        return DEFAULT_THRESHOLD
    if args.compare is None:
        raise ValueError("--threshold needs --compare")
    text = args.threshold.strip()
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError(f"--threshold must be a percentage such as 5 or 2.5%, got {text!r}")
    if 0 < percent < 1 and not text.endswith("%"):
        raise ValueError(f"--threshold {text} is ambiguous: write {percent * 100:g}% or {text}%")
    return percent / 100


def _baseline(args: argparse.Namespace) -> list[BenchmarkResult]:
    """Empty only without `--compare`."""
    if args.compare is None:
        return []
    if not (old := import_results(args.compare)):
        raise ValueError(f"{args.compare} holds no results to compare with")
    for number, result in enumerate(old, 1):
        check_recorded_shape(result.shape_params, f"{args.compare}, result {number}")
    return old


def _cases(args: argparse.Namespace, old: Sequence[BenchmarkResult]) -> tuple[list[Workload], list[KernelSpec]]:
    """The calls to time, and the kernels to time beside each selected one."""
    kernel = named_kernel(args)
    rivals = [kernel] if kernel else chosen_kernels(args) if args.all_kernels else []
    if (workloads := engine_workloads(args)) is not None:
        return workloads, rivals
    if old and not (args.target or args.op or args.format or args.shapes):
        workloads, named = recorded_workloads([result for result in old if ran_on(result, chosen_platform(args))])
        return workloads, rivals or named
    return standard_workloads(args), rivals


def _check_export(args: argparse.Namespace) -> None:
    if args.export:
        for path in filter(None, [args.model, *(args.shapes_file or ())]):
            if same_file(args.export, path):
                raise ValueError(f"--export would replace {path}, which this command reads; give another path")
        check_exportable(args.export)


def _failure(args: argparse.Namespace, results: Sequence[BenchmarkResult]) -> str | None:
    kernel = named_kernel(args)
    if failed := sum(result.failed for result in results):
        return f"{failed} of {counted(len(results), 'case')} failed"
    if kernel and not any(result.kernel_name == kernel.name for result in results):
        return f"{kernel.name} fits none of these cases; `tskernel explain {kernel.family}.{kernel.mode}` says why"
    if not results:
        return "nothing was timed"
    if args.verify and all(result.numerics_passed is None for result in results):
        return "nothing was checked; --no-verify accepts times without a check"
    return None


def _comparison_failure(args: argparse.Namespace, old: Sequence[BenchmarkResult], comparison: Comparison) -> str | None:
    if comparison.regressions:
        return f"{counted(len(comparison.regressions), 'regression')} in {counted(len(comparison.compared), 'case')}"
    if comparison.compared:
        return None
    return _nothing_compared(args, old, comparison.changes[0].obstacle if comparison.changes else None)


def _nothing_compared(args: argparse.Namespace, old: Sequence[BenchmarkResult], reason: str | None = None) -> str:
    platform = chosen_platform(args)
    if not any(ran_on(result, platform) for result in old):
        devices = ", ".join(dict.fromkeys(result.device for result in old))
        reason = f"{args.compare} is from {devices}, and this is {platform.device_name}"
    return printable(f"nothing could be compared: {reason or f'no case of {args.compare} was run'}", 4096)


def _annotate(records: list[dict[str, Any]], results: Sequence[BenchmarkResult], comparison: Comparison) -> None:
    """Adds a field for scripts, which `import_results` ignores."""
    changes = {(call_key(change.new), change.new.kernel_name): change for change in comparison.changes}
    for record, result in zip(records, results, strict=True):
        change = changes.get((call_key(result), result.kernel_name))
        record["comparison"] = change and {
            "verdict": change.verdict.value,
            "old_kernel_name": change.old.kernel_name,
            "old_median_latency_us": plain(change.old.median_latency_us),
            "slowdown": change.slowdown,
            "noise": plain(change.noise),
        }
