"""One device's results as points under its memory and arithmetic ceilings."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from tokenspeed_kernel.benchmark.compare import call_key
from tokenspeed_kernel.benchmark.report import case_label, figure, grouped
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.platform.datasheets import find_datasheet
from tokenspeed_kernel.report.series import COLOURS, Point, Series, plottable

# The finest of these that gives no more groups than there are colours is used.
_GROUPINGS: tuple[Callable[[BenchmarkResult], str], ...] = (
    lambda result: result.kernel_name,
    lambda result: result.op,
    lambda result: result.op_family,
)


@attrs.frozen
class Roofline:
    series: list[Series]
    """x is FLOPs per byte, and y is TFLOP/s."""
    bandwidth_gb_s: float | None
    peaks: dict[float, str]
    """Each arithmetic ceiling in TFLOP/s, and the kind of math if that is known."""
    without_rates: int
    """The timed results that are no point, because they count no FLOPs or no bytes."""


def roofline(results: Sequence[BenchmarkResult]) -> Roofline:
    # A call that a model makes in several places has a result for each, from one measurement.
    repeats = grouped(results, lambda result: (call_key(result), result.kernel_name, result.median_latency_us))
    timed = [group[0] for group in repeats if group[0].timed]
    located = [(result, point) for result in timed if (point := _point(result))]
    name = next(
        (name for name in _GROUPINGS if len({name(result) for result, _ in located}) <= len(COLOURS)), _GROUPINGS[-1]
    )
    points: dict[str, list[Point]] = {}
    for result, point in located:
        points.setdefault(name(result), []).append(point)
    series = [Series(label, style, points[label]) for style, label in enumerate(sorted(points))]
    return Roofline(series, *_ceilings([result for result, _ in located] or results), len(timed) - len(located))


def _point(result: BenchmarkResult) -> Point | None:
    tflops, bandwidth = result.tflops or 0.0, result.bandwidth_gb_s or 0.0
    if not (plottable(tflops) and plottable(bandwidth)):
        return None
    rates = f"{figure(result.median_latency_us)} µs, {figure(tflops)} TFLOP/s, {figure(bandwidth)} GB/s"
    tip = result.kernel_name, case_label(result), rates
    return Point(tflops * 1e3 / bandwidth, tflops, tip, hollow=result.selected is False)


def _ceilings(results: Sequence[BenchmarkResult]) -> tuple[float | None, dict[float, str]]:
    """Those that the results record. For results that record none, those of the datasheet with the device's name."""
    bandwidths = {peak for result in results if (peak := result.peak_bandwidth_gb_s) and plottable(peak)}
    peaks = {peak for result in results if (peak := result.peak_tflops) and plottable(peak)}
    names: dict[float | None, str] = {}
    if sheet := find_datasheet(results[0].device_name):
        names = {sheet.fp32: "FP32", sheet.half: "16-bit", sheet.fp8: "FP8"}
        bandwidths = bandwidths or {sheet.memory_bandwidth}
        for dtype in {result.dtype for result in results if not peaks or result.peak_bandwidth_gb_s is None}:
            peaks.add(sheet.fp32 if "float32" in dtype else sheet.half)
            if "float8" in dtype and sheet.fp8:
                peaks.add(sheet.fp8)
    return max(bandwidths, default=None), {peak: names.get(peak, "") for peak in sorted(peaks)}
