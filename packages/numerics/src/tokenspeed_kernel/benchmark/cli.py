"""`python -m tokenspeed_kernel.benchmark`: times kernels side by side, by storage dtype."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import attrs

from tokenspeed_kernel.benchmark.config import PROTON_CHOICES, BenchmarkConfig
from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.report import format_report
from tokenspeed_kernel.benchmark.result import check_exportable, export_results
from tokenspeed_kernel.benchmark.runner import BenchmarkRunner
from tokenspeed_kernel.cli.command import module_parser
from tokenspeed_kernel.cli.options import module_scope
from tokenspeed_kernel.numerics.definition import dtype_option
from tokenspeed_kernel.platform import current_platform
from tokenspeed_kernel.plugins import discover_plugins
from tokenspeed_kernel.profiling import ProfilingConfig
from tokenspeed_kernel.registry import load_builtin_kernels

__all__ = ["main"]


def _parser() -> argparse.ArgumentParser:
    parser = module_parser("tokenspeed_kernel.benchmark", "Time kernels.", dtype="bf16")
    verify = parser.add_mutually_exclusive_group()
    verify.add_argument("--verify", action="store_true", default=True, help="check each result (the default)")
    verify.add_argument("--no-verify", action="store_false", dest="verify", help="only time")
    parser.add_argument("--warmup-iters", type=int, default=10, metavar="N", help="default: 10")
    parser.add_argument("--bench-iters", type=int, default=100, metavar="N", help="default: 100")
    parser.add_argument("--no-cuda-events", action="store_true", help="use the wall clock, launch cost included")
    parser.add_argument("--export", metavar="PATH", help="write the results as JSON")
    proton = parser.add_argument_group("profiling", "Any of these turns Proton on.")
    proton.add_argument("--proton", action="store_true")
    proton.add_argument("--proton-output", metavar="PATH")
    for name, choices in PROTON_CHOICES.items():
        proton.add_argument(f"--proton-{name.replace('_', '-')}", choices=[c or "none" for c in choices if c != ""])
    return parser


def _proton_config(args: argparse.Namespace) -> ProfilingConfig | None:
    flags = {name: getattr(args, f"proton_{name}") for name in ("output", *PROTON_CHOICES)}
    given = {name: value for name, value in flags.items() if value is not None}
    if not given:
        return None
    given |= {name: None for name in PROTON_CHOICES if given.get(name) == "none"}
    return attrs.evolve(ProfilingConfig(data="trace", hook=None), **given)


def main(argv: Sequence[str] | None = None) -> int:
    """1 if a kernel raised or was wrong, or if every case was skipped. Bad input raises ValueError."""
    args = _parser().parse_args(argv)
    op, shapes = module_scope(args)
    if args.export:
        check_exportable(args.export)
    proton_config = _proton_config(args)
    runner = BenchmarkRunner(
        BenchmarkConfig(
            warmup_iters=args.warmup_iters,
            bench_iters=args.bench_iters,
            verify=args.verify,
            use_cuda_events=not args.no_cuda_events,
            proton_profile=args.proton or proton_config is not None,
            proton_config=proton_config,
        )
    )
    load_builtin_kernels()
    discover_plugins()

    skipped: list[str] = []
    runner.on_skip = skipped.append
    dtype = current_platform().fp8e4m3fn.dtype if args.dtype == "fp8" else dtype_option(args.dtype)
    with progress() as runner.on_progress:
        if args.kernel:
            results = runner.benchmark_kernel(args.kernel, shapes=shapes, dtype=dtype, dtype_role=args.dtype_role)
        elif op:
            results = runner.benchmark_op(*op.split(".", 1), shapes=shapes, dtype=dtype, dtype_role=args.dtype_role)
        else:
            results = runner.benchmark_all(dtype=dtype, dtype_role=args.dtype_role)

    print(format_report(results))
    if args.kernel or not results:
        for reason in skipped:
            print(f"[SKIP] {reason}", file=sys.stderr)
    if args.export:
        export_results(results, args.export)
    return int(any(result.failed for result in results) or (not results and bool(skipped)))
