"""`tskernel bench`: check and time the kernel that each call of an op selects."""

from __future__ import annotations

import argparse
import math
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs

from tokenspeed_kernel.benchmark.compare import (
    DEFAULT_THRESHOLD,
    Change,
    Comparison,
    Verdict,
    call_key,
    compare_results,
    confirm_slowdowns,
    updated_baseline,
)
from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.measure import Usage, Workload, check_recorded_shape
from tokenspeed_kernel.benchmark.report import (
    by_key,
    case_label,
    check_mark,
    fastest_first,
    figure,
    grouped,
    number,
    printable,
    remarks,
    shape_key,
    shape_label,
    timing_line,
)
from tokenspeed_kernel.benchmark.result import (
    BenchmarkResult,
    check_exportable,
    export_results,
    import_results,
    same_file,
)
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.cli.options import (
    chosen_kernels,
    chosen_platform,
    named_kernel,
    running_device,
)
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, split_shapes, tell, wrap
from tokenspeed_kernel.cli.workloads import engine_workloads, standard_workloads
from tokenspeed_kernel.numerics.definition import find_definition
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, misfits
from tokenspeed_kernel.report.breakdown import LEFT_OUT, Breakdown, breakdowns
from tokenspeed_kernel.selection.files import plain
from tokenspeed_kernel.signature import parse_signature

_SECONDS_PER_CASE = 0.4
_MOST_BATCHES = 3
_MOST_PARTS = 15
_MOST_LISTED = 20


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
    for index, result in enumerate(old, 1):
        check_recorded_shape(result.shape_params, f"{args.compare}, result {index}")
    return old


def _cases(args: argparse.Namespace, old: Sequence[BenchmarkResult]) -> tuple[list[Workload], list[KernelSpec]]:
    """The calls to time, and the kernels to time beside each selected one."""
    kernel = named_kernel(args)
    rivals = [kernel] if kernel else chosen_kernels(args) if args.all_kernels else []
    if (workloads := engine_workloads(args)) is not None:
        return workloads, rivals
    if old and not (args.target or args.op or args.format or args.shapes):
        device = chosen_platform(args).device_name
        workloads, named = recorded_workloads([result for result in old if result.device == device])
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
    if not any(result.device == platform.device_name for result in old):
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


def recorded_workloads(results: Sequence[BenchmarkResult]) -> tuple[list[Workload], list[KernelSpec]]:
    """The calls that gave these results, and the kernels to time beside the selected ones."""
    workloads = []
    for group in grouped(results, lambda result: (call_key(result), _usage(result))):
        try:
            workloads.append(_recorded_workload(group[0]))
        except (ValueError, TypeError) as error:
            warnings.warn(printable(f"cannot run {case_label(group[0])} again: {error}"), stacklevel=1)
    names = {result.kernel_name for result in results if not result.selected}
    return workloads, [spec for spec in KernelRegistry.get().list_kernels() if spec.name in names]


def _usage(result: BenchmarkResult) -> Usage:
    return Usage(**{name: getattr(result, name) for name in attrs.fields_dict(Usage)})


def _recorded_workload(result: BenchmarkResult) -> Workload:
    op = find_definition(result.op_family, result.op_mode)
    if op is None or op.generator is None:
        raise ValueError("no such op is defined")
    if not result.signature:
        raise ValueError("its format is not recorded")
    workload = Workload(op, parse_signature(result.signature), result.shape_params, usage=_usage(result))
    op.traits(workload.signature, result.shape_params)
    stored = {str(tensor.storage_dtype): tensor.storage_dtype for _, tensor in workload.signature.roles}
    return attrs.evolve(workload, dtype=stored.get(result.dtype, workload.dtype))


class Calls:
    """Workloads by the call that they make, so that a call is timed once however many places make it."""

    def __init__(self, workloads: Sequence[Workload], platform: PlatformInfo) -> None:
        self._groups = by_key(workloads, lambda workload: call_key(workload.blank_result(None, platform)))

    def measure(self, runner: BenchmarkRunner, rivals: Sequence[KernelSpec]) -> list[BenchmarkResult]:
        """A result for each call and kernel."""
        return runner.benchmark_selected([group[0] for group in self._groups.values()], rivals=rivals)

    def measure_again(self, runner: BenchmarkRunner, results: Sequence[BenchmarkResult]) -> list[BenchmarkResult]:
        """New results that include one for each of these."""
        workloads = {key: self._groups[key][0] for key in map(call_key, results)}
        names = {result.kernel_name for result in results if not result.selected}
        rivals = [spec for spec in KernelRegistry.get().list_kernels() if spec.name in names]
        return runner.benchmark_selected(list(workloads.values()), rivals=rivals)

    def for_each_usage(self, results: Sequence[BenchmarkResult]) -> list[BenchmarkResult]:
        """A copy of each result for each place that makes its call. Repeats of one place have their calls added."""
        copies = []
        for result in results:
            calls: Counter[Usage] = Counter()
            for workload in self._groups[call_key(result)]:
                calls[attrs.evolve(workload.usage, calls=0)] += workload.usage.calls
            for usage, count in calls.items():
                copies.append(attrs.evolve(result, **attrs.asdict(attrs.evolve(usage, calls=count))))
        return copies


def result_blocks(results: Sequence[BenchmarkResult], mark_selected: bool) -> list[str]:
    """A call that a model makes in several places has one row."""
    distinct = [group[0] for group in grouped(results, lambda result: (call_key(result), result.kernel_name))]
    blocks = [_section(section, mark_selected) for section in grouped(distinct, _section_key)]
    return [*blocks, "* the selected kernel"] if mark_selected and results else blocks


def _section_key(result: BenchmarkResult) -> tuple[str, ...]:
    """Shapes share a table if they differ only in their integer sizes."""
    entries = (key if isinstance(value, int) else f"{key}={value}" for key, value in result.shape_params.items())
    return result.op_family, result.op_mode, result.signature, *sorted(entries)


def _heading(results: Sequence[BenchmarkResult]) -> tuple[list[str], str]:
    """The sizes that vary, and what the whole section shares, which leaves the table room for long names."""
    varying, fixed = split_shapes([result.shape_params for result in results])
    return varying, wrap(", ".join(filter(None, (results[0].op, results[0].format_name, fixed))))


def _section(results: list[BenchmarkResult], mark_selected: bool) -> str:
    varying, heading = _heading(results)
    rows, configs = [], dict[str, int]()
    for same_shape in grouped(results, shape_key):
        for result in fastest_first(same_shape):
            sizes = [str(result.shape_params[key]) for key in varying]
            name = (result.kernel_name or "none") + (" *" if mark_selected and result.selected else "")
            if result.launch_config:
                name += f" [{configs.setdefault(shape_label(result.launch_config), len(configs) + 1)}]"
            figures = map(figure, (result.median_latency_us, result.tflops, result.bandwidth_gb_s))
            rows.append([*sizes, name, check_mark(result), *figures, number(result.ceiling_share, ".0%")])
    numeric = ["us", "TFLOP/s", "GB/s", "Peak"]
    table = fitted_table([*varying, "Kernel", "Check", *numeric], rows, right=[*varying, *numeric])
    notes = [*(f"  [{mark}] tuned: {config}" for config, mark in configs.items()), *remarks(results)]
    return "\n".join([heading, table, *(wrap(line, hanging=4) for line in notes)])


def breakdown_blocks(results: Sequence[BenchmarkResult]) -> list[str]:
    """Decode steps and captures. A prefill is shown only if there is neither."""
    found = breakdowns(results)
    shown = [breakdown for breakdown in found if breakdown.phase != "prefill"] or found
    return [*map(_breakdown, shown), wrap(LEFT_OUT, hanging=0)] if shown else []


def _breakdown(breakdown: Breakdown) -> str:
    """The smallest batch size, a middle one and the largest."""
    batches, parts = breakdown.batches, list(breakdown.times_us)
    if len(batches) > _MOST_BATCHES:
        batches = [batches[0], batches[len(batches) // 2], batches[-1]]
    rows = [
        [printable(part, 60), *("{} {:>4}".format(*breakdown.cell(part, batch)) for batch in batches)]
        for part in parts[:_MOST_PARTS]
    ]
    if rest := parts[_MOST_PARTS:]:
        rows.append([counted(len(rest), "more part"), *("" for _ in batches)])
    rows.append(["Sum", *(f"{breakdown.total(batch)} 100%" for batch in batches)])
    headers = [f"{breakdown.batch_label(batch)}, us" for batch in batches]
    table = fitted_table(["Part", *headers], rows, right=headers)
    return f"{wrap(printable(f'Where the time of {breakdown.subject} goes'))}\n{table}"


def comparison_blocks(comparison: Comparison, baseline: str, threshold: float) -> list[str]:
    """A table of the cases that changed, those that could not be compared, and a count of all."""
    blocks = [wrap(f"Compared with {printable(baseline, 4096)}, at a threshold of {threshold * 100:g}%")]
    changed = [change for change in comparison.compared if _is_notable(change)]
    by_result = {id(change.new): change for change in changed}
    for section in grouped((change.new for change in changed), _section_key):
        blocks.append(_changes([by_result[id(result)] for result in section]))
    skipped = [change for change in comparison.changes if change.verdict is Verdict.INCOMPARABLE]
    blocks += _listed("Not compared", [f"{_described(change.new)}: {change.obstacle}" for change in skipped])
    devices = {result.device for result in (*comparison.only_old, *comparison.only_new)}
    for title, results in ("Only in the old run", comparison.only_old), ("Only in this run", comparison.only_new):
        blocks += _listed(title, [_described(result, with_device=len(devices) > 1) for result in results])
    if counts := Counter(change.verdict for change in comparison.compared):
        verdicts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])
        blocks.append(wrap(f"{counted(counts.total(), 'case')} compared: {verdicts}"))
    return blocks


def _is_notable(change: Change) -> bool:
    return change.verdict not in (Verdict.SAME, Verdict.NOISY) or change.looks_slower or _switched(change)


def _switched(change: Change) -> bool:
    return change.old.kernel_name != change.new.kernel_name


def _changes(changes: list[Change]) -> str:
    varying, heading = _heading([change.new for change in changes])
    rows = []
    for change in changes:
        name = change.new.kernel_name or "none"
        if _switched(change):
            name += f"\nwas {printable(change.old.kernel_name, 60) or 'none'}"
        times = [check_mark(run) if run.failed else figure(run.median_latency_us) for run in (change.old, change.new)]
        verdict = change.verdict.upper() if change.is_regression else str(change.verdict)
        sizes = [str(change.new.shape_params[key]) for key in varying]
        rows.append([*sizes, name, *times, number(change.slowdown, "+.1%"), number(change.noise, ".1%"), verdict])
    numeric = ["Old us", "New us", "Change", "Noise"]
    table = fitted_table([*varying, "Kernel", *numeric, "Verdict"], rows, right=[*varying, *numeric])
    return f"{heading}\n{table}"


def _described(result: BenchmarkResult, with_device: bool = False) -> str:
    return f"{case_label(result)}, {result.kernel_name or 'no kernel'}" + (f" on {result.device}" * with_device)


def _listed(title: str, lines: list[str]) -> list[str]:
    shown = lines[:_MOST_LISTED] + ([f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else [])
    return ["\n".join([f"{title}:", *(wrap(printable(line), indent=2) for line in shown)])] if lines else []
