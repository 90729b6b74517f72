"""What `tskernel bench` prints: the times, where a step's time goes, and the changes since an earlier run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tokenspeed_kernel.benchmark.compare import Change, Comparison, Verdict, call_key
from tokenspeed_kernel.benchmark.report import (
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
)
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.benchmark.tables import format_table
from tokenspeed_kernel.cli._output import counted, split_shapes, width, wrap
from tokenspeed_kernel.report.breakdown import LEFT_OUT, Breakdown, breakdowns

_MOST_BATCHES = 3
_MOST_PARTS = 15
_MOST_LISTED = 20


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
    table = format_table([*varying, "Kernel", "Check", *numeric], rows, right=[*varying, *numeric], width=width())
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
    table = format_table(["Part", *headers], rows, right=headers, width=width())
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
    table = format_table([*varying, "Kernel", *numeric, "Verdict"], rows, right=[*varying, *numeric], width=width())
    return f"{heading}\n{table}"


def _described(result: BenchmarkResult, with_device: bool = False) -> str:
    return f"{case_label(result)}, {result.kernel_name or 'no kernel'}" + (f" on {result.device}" * with_device)


def _listed(title: str, lines: list[str]) -> list[str]:
    shown = lines[:_MOST_LISTED] + ([f"and {len(lines) - _MOST_LISTED} more"] if len(lines) > _MOST_LISTED else [])
    return ["\n".join([f"{title}:", *(wrap(printable(line), indent=2) for line in shown)])] if lines else []
