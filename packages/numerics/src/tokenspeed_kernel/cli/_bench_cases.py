"""Which calls `tskernel bench` times, and timing each of them once."""

from __future__ import annotations

import argparse
import warnings
from collections import Counter
from collections.abc import Sequence

import attrs

from tokenspeed_kernel.benchmark.compare import call_key
from tokenspeed_kernel.benchmark.measure import Usage, Workload
from tokenspeed_kernel.benchmark.report import case_label, grouped, printable
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.cli._options import (
    by_op,
    chosen_formats,
    chosen_kernels,
    chosen_platform,
    chosen_shapes,
    chosen_variants,
    named_kernel,
)
from tokenspeed_kernel.cli._workload import chosen_workloads
from tokenspeed_kernel.numerics.definition import find_definition
from tokenspeed_kernel.numerics.harness.check import case_misfits, main_dtype
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.signature import parse_signature


def engine_workloads(args: argparse.Namespace) -> list[Workload] | None:
    """The calls of `--model` or `--shapes-file` that are of the target's op, and that a named kernel takes."""
    source = "--model" if args.model is not None else "--shapes-file" if args.shapes_file else None
    if source and (args.shapes or args.format):
        hint = "; --weights and --kv-dtype change a model's formats" if args.model and args.format else ""
        raise ValueError(
            f"{'--format' if args.format else '--shape'} cannot be used with {source}, which sets it{hint}"
        )
    platform, ops = chosen_platform(args), {op.name for op, _ in by_op(chosen_kernels(args))}
    workloads = chosen_workloads(args, platform)
    if workloads is None or not (target := args.target or args.op):
        return workloads
    kept = [workload for workload in workloads if workload.definition.name in ops]
    if not kept:
        made = ", ".join(sorted({workload.definition.name for workload in workloads}))
        raise ValueError(f"{source} makes no call that {target} could take; its ops are {made}")
    if kernel := named_kernel(args):
        return [
            workload
            for workload in kept
            if workload.signature in kernel.format_signatures
            and not case_misfits(kernel, workload.signature, workload.case, platform)
        ]
    return kept


def standard_workloads(args: argparse.Namespace) -> list[Workload]:
    """The target's ops in the formats and shapes that were given, or else in their usual ones."""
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
            listed = op.in_variants(shapes or op.benchmark_shapes(platform), chosen_variants(args, op))
            for shape in op.shapes_for(kernel, listed) if kernel else listed:
                op.traits(signature, shape)  # Refuses a bad shape before anything has been timed.
                workloads.append(Workload(op, signature, shape))
    return workloads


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
    if result.signature:
        signatures = [parse_signature(result.signature)]
    else:  # From a release that recorded only a dtype.
        spec = KernelRegistry.get().get_by_name(result.kernel_name)
        offered = spec.format_signatures if spec else ()
        signatures = [signature for signature in offered if str(main_dtype(signature)) == result.dtype]
        plain = [s for s in signatures if all(str(tensor.storage_dtype) == result.dtype for _, tensor in s.roles)]
        signatures = plain or signatures
    if len(signatures) != 1:
        raise ValueError("its format is not recorded")
    op.traits(signatures[0], result.shape_params)
    workload = Workload(op, signatures[0], result.shape_params, usage=_usage(result))
    stored = {str(tensor.storage_dtype): tensor.storage_dtype for _, tensor in workload.signature.roles}
    return attrs.evolve(workload, dtype=stored.get(result.dtype, workload.dtype))


class Calls:
    """Workloads by the call that they make, so that a call is timed once however many places make it."""

    def __init__(self, workloads: Sequence[Workload], platform: PlatformInfo) -> None:
        self._groups: dict[tuple[str, str, str], list[Workload]] = {}
        for workload in workloads:
            self._groups.setdefault(call_key(workload.blank_result(None, platform)), []).append(workload)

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
