"""Check and time the kernel that each call of an op selects."""

from __future__ import annotations

import argparse

from tokenspeed_kernel.benchmark.config import BenchmarkConfig
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.benchmark.progress import progress
from tokenspeed_kernel.benchmark.report import (
    check_mark,
    fastest_first,
    grouped,
    number,
    remarks,
    shape_key,
    timing_line,
)
from tokenspeed_kernel.benchmark.result import BenchmarkResult, check_exportable, export_results
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.benchmark.tables import format_table
from tokenspeed_kernel.cli._options import (
    add_case_options,
    add_target,
    by_op,
    chosen_formats,
    chosen_kernels,
    chosen_platform,
    chosen_shapes,
    chosen_variants,
    named_kernel,
    running_device,
)
from tokenspeed_kernel.cli._output import Outcome, counted, split_shapes, width, wrap
from tokenspeed_kernel.registry import misfits

_SECONDS_PER_CASE = 0.4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "an op or a family (default: every op); a kernel is timed beside the selected one")
    add_case_options(parser)
    parser.add_argument("--all-kernels", action="store_true", help="time every kernel that fits, not only the selected")
    parser.add_argument("--no-verify", action="store_false", dest="verify", help="only time")
    parser.add_argument("--export", metavar="PATH", help="also write the results as JSON")


def run(args: argparse.Namespace) -> Outcome:
    runner = BenchmarkRunner(
        BenchmarkConfig(verify=args.verify, max_seconds=_SECONDS_PER_CASE), device=running_device(args)
    )
    kernel, workloads = named_kernel(args), _workloads(args)
    if kernel and (unmet := misfits(kernel, platform=chosen_platform(args))):
        reasons = "; ".join(misfit.message for misfit in unmet)
        return Outcome(
            f"Platform: {chosen_platform(args).device_name}", [], f"{kernel.name} cannot run here: {reasons}"
        )
    if args.export:
        check_exportable(args.export)
    rivals = [kernel] if kernel else chosen_kernels(args) if args.all_kernels else []
    with progress() as runner.on_progress:
        results = runner.benchmark_selected(workloads, rivals=rivals)
    if args.export:
        export_results(results, args.export)

    blocks = [f"Platform: {chosen_platform(args).device_name}\n{timing_line(results)}".strip()]
    blocks += [_section(section, bool(rivals)) for section in grouped(results, _section_key)]
    if rivals and results:
        blocks.append("* the selected kernel")

    failure = None
    if failed := sum(result.failed for result in results):
        failure = f"{failed} of {counted(len(results), 'case')} failed"
    elif kernel and not any(result.kernel_name == kernel.name for result in results):
        failure = f"{kernel.name} fits none of these cases; `tskernel explain {kernel.family}.{kernel.mode}` says why"
    elif not results:
        failure = "nothing was timed"
    elif args.verify and all(result.numerics_passed is None for result in results):
        failure = "nothing was checked; --no-verify accepts times without a check"
    return Outcome("\n\n".join(blocks), [result.to_dict() for result in results], failure)


def _workloads(args: argparse.Namespace) -> list[Workload]:
    platform, kernel = chosen_platform(args), named_kernel(args)
    named = [op for op, _ in by_op(chosen_kernels(args))]
    ops = [op for op in named if op.generator]
    if named and not ops:
        raise ValueError(f"{named[0].name} has no input generator to time it with; register its definition")
    formats, shapes = chosen_formats(args, ops, platform), chosen_shapes(args, ops)
    workloads = []
    for op in ops:
        signatures = formats[op.name]
        if kernel and not args.format:
            own = sorted(kernel.format_signatures, key=str)
            signatures = [signature for signature in signatures if signature in own] or own
        for signature in signatures:
            for shape in op.in_variants(shapes or op.benchmark_shapes(platform), chosen_variants(args, op)):
                op.traits(signature, shape)  # Refuses a bad shape before anything has been timed.
                workloads.append(Workload(op, signature, shape))
    return workloads


def _section_key(result: BenchmarkResult) -> tuple[str, ...]:
    """Shapes share a table if they differ only in their integer sizes."""
    entries = (key if isinstance(value, int) else f"{key}={value}" for key, value in result.shape_params.items())
    return result.op_family, result.op_mode, result.signature, *sorted(entries)


def _section(results: list[BenchmarkResult], mark_selected: bool) -> str:
    """What the whole section shares goes into its heading, which leaves the table room for long names."""
    first = results[0]
    varying, fixed = split_shapes([result.shape_params for result in results])
    rows = []
    for same_shape in grouped(results, shape_key):
        for result in fastest_first(same_shape):
            sizes = [str(result.shape_params[key]) for key in varying]
            name = (result.kernel_name or "none") + (" *" if mark_selected and result.selected else "")
            figures = map(_figure, (result.median_latency_us, result.tflops, result.bandwidth_gb_s))
            rows.append([*sizes, name, check_mark(result), *figures, number(result.ceiling_share, ".0%")])
    numeric = ["us", "TFLOP/s", "GB/s", "Peak"]
    table = format_table([*varying, "Kernel", "Check", *numeric], rows, right=[*varying, *numeric], width=width())
    heading = ", ".join(filter(None, (f"{first.op_family}.{first.op_mode}", first.format_name, fixed)))
    return "\n".join([wrap(heading), table, *(wrap(line, hanging=4) for line in remarks(results))])


def _figure(value: float | None) -> str:
    """Three significant digits where five decimals allow, and no exponent, whether on a laptop or a B200."""
    decimals = sum((value or 0) < 10.0**power for power in range(-2, 3))
    return number(value, f".{decimals}f")
