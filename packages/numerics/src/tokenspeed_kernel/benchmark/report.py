"""Benchmark results as text."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from tokenspeed_kernel.benchmark.console import format_table
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.selection.files import plain, printable_lines
from tokenspeed_kernel.selection.files import printable as printable

__all__ = ["format_report"]

Item = TypeVar("Item")
Key = TypeVar("Key")

_TIMING = {
    "cuda_graph": "CUDA-graph replay, cold L2",
    "cuda_events": "CUDA events with launch gaps, cold L2",
    "wall_clock": "wall clock",
}


def format_report(results: Iterable[BenchmarkResult], *, group_by: str = "shape") -> str:
    """A section per op, format and platform, and in it a table per shape: fastest first, failed kernels last."""
    if group_by != "shape":
        raise ValueError(f"Unsupported group_by {group_by!r}: only 'shape' is supported")
    blocks = []
    for section in grouped(results, _heading):
        blocks.append(f"{_heading(section[0])}\n{timing_line(section)}".strip())
        for same_shape in grouped(section, shape_key):
            blocks.append(
                "\n".join(
                    [f"Shape: {shape_label(same_shape[0].shape_params)}", _table(same_shape), *remarks(same_shape)]
                )
            )
    return printable_lines("\n\n".join(blocks)) or "No benchmark results."


def _heading(result: BenchmarkResult) -> str:
    device = f" ({result.device_name})" if result.device_name else ""
    return f"Op: {result.op}  Format: {result.format}  Platform: {result.platform_arch}{device}"


def _table(results: Sequence[BenchmarkResult]) -> str:
    extra = list(dict.fromkeys(rank for r in results for rank in r.percentiles_us if rank not in ("50", "90", "99")))
    numeric = [*(f"p{rank} (us)" for rank in ("50", "90", "99", *extra)), "TFLOPs", "GB/s", "Peak"]
    rows = []
    for result in fastest_first(results):
        latencies = [result.median_latency_us, result.p90_latency_us, result.p99_latency_us]
        latencies += [result.percentiles_us.get(rank, math.inf) for rank in extra]
        rates = number(result.tflops, ".2f"), number(result.bandwidth_gb_s, ".1f"), number(result.ceiling_share, ".0%")
        rows.append([result.kernel_name, *(number(us, ".2f") for us in latencies), *rates, check_mark(result)])
    return format_table(["Kernel", *numeric, "Check"], rows, right=numeric)


def by_key(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    return list(by_key(items, key).values())


def fastest_first(results: Iterable[BenchmarkResult]) -> list[BenchmarkResult]:
    return sorted(results, key=lambda result: (result.failed, result.median_latency_us))


def shape_key(result: BenchmarkResult) -> str:
    return json.dumps(plain(result.shape_params), sort_keys=True)


def shape_label(shape: Mapping[str, object]) -> str:
    return " ".join(f"{key}={value}" for key, value in shape.items())


def number(value: float | None, spec: str) -> str:
    return "-" if value is None or not math.isfinite(value) else format(value, spec)


def figure(value: float | None) -> str:
    """Three significant digits where five decimals allow, and no exponent, whether on a laptop or a B200."""
    decimals = sum((value or 0) < 10.0**power for power in range(-2, 3)) if value else 0
    return number(value, f".{decimals}f")


def case_label(result: BenchmarkResult) -> str:
    return f"{result.op} {result.format} {shape_label(result.shape_params)}".strip()


def check_mark(result: BenchmarkResult) -> str:
    return "ERROR" if result.error is not None else {True: "ok", False: "WRONG", None: "-"}[result.numerics_passed]


def timing_methods(results: Iterable[BenchmarkResult]) -> str:
    return "; ".join(dict.fromkeys(_TIMING.get(result.timing, result.timing) for result in results if result.timing))


def timing_line(results: Iterable[BenchmarkResult]) -> str:
    return f"Timing: {methods}" if (methods := timing_methods(results)) else ""


def remarks(results: Iterable[BenchmarkResult]) -> list[str]:
    """Why each kernel raised, was wrong, went unchecked or was not captured. Repeats are left out."""
    lines = (
        f"  {result.kernel_name or 'selection'}: {remark}"
        for result in results
        if (remark := result.error or result.note)
    )
    return list(dict.fromkeys(lines))
