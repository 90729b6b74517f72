"""What the charts draw: results as points under a device's roofline, and as lines of time against batch size."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from tokenspeed_kernel.benchmark.compare import call_key
from tokenspeed_kernel.benchmark.report import by_key, case_label, figure, grouped, shape_label
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.platform.datasheets import find_datasheet
from tokenspeed_kernel.selection.files import plain

COLOURS = (
    "#2f6db5",
    "#e8833a",
    "#2a9d6f",
    "#8a5fc2",
    "#d4568f",
    "#36b3cc",
    "#c9a814",
    "#8c5a3c",
    "#86b83f",
    "#27345c",
    "#f0a9a0",
    "#9aa3af",
)
# As matplotlib names a marker, and as the legend prints it.
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"))
# The finest of these that gives no more groups than there are colours is used.
_GROUPINGS: tuple[Callable[[BenchmarkResult], str], ...] = (
    lambda result: result.kernel_name,
    lambda result: result.op,
    lambda result: result.op_family,
)
_BATCH_KEYS = ("M", "tokens", "total_tokens", "num_tokens", "batch", "batch_size")
_LENGTH_KEYS = ("seq_len", "q_len", "kv_len", "max_seqlen_q", "max_seqlen_k")


def plottable(value: float) -> bool:
    """Whether a logarithmic axis has room for it. NaN is not."""
    return 1e-12 <= value <= 1e15


@attrs.frozen
class Point:
    x: float
    y: float
    tip: tuple[str, ...]
    """The lines that show under the pointer."""
    hollow: bool = False


@attrs.frozen
class Series:
    """Colours and markers repeat at different periods, so the first 60 styles all differ."""

    label: str
    style: int
    points: list[Point]

    @property
    def colour(self) -> str:
        return COLOURS[self.style % len(COLOURS)]

    @property
    def marker(self) -> str:
        return _MARKERS[self.style % len(_MARKERS)][0]

    @property
    def glyph(self) -> str:
        return _MARKERS[self.style % len(_MARKERS)][1]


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
    groups = sorted(by_key(located, lambda pair: name(pair[0])).items())
    series = [Series(label, style, [point for _, point in pairs]) for style, (label, pairs) in enumerate(groups)]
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


@attrs.frozen
class Sweep:
    op: str
    format: str
    geometry: str
    usage: str
    axis: str
    """One of this module's own words, never a file's."""
    series: list[Series]
    """x is the batch size, and y the median in microseconds."""
    failed: int


class _Entry(NamedTuple):
    file: str
    size: int
    result: BenchmarkResult


def sweeps(runs: Mapping[str, Sequence[BenchmarkResult]]) -> list[Sweep]:
    """Those with times at two batch sizes or more, from one device's results by file."""
    groups: dict[tuple[str, ...], tuple[str, list[_Entry]]] = {}
    styles: dict[str, dict[str, int]] = {}  # By op, so that a kernel looks the same in each of its charts.
    for file, results in runs.items():
        for result in results:
            axis, size, geometry = _split(result)
            if plottable(size):
                usage = ", ".join(filter(None, (result.source, result.phase, result.part))) if result.batch > 0 else ""
                key = result.op, result.format, usage, axis, json.dumps(plain(geometry), sort_keys=True)
                groups.setdefault(key, (shape_label(geometry), []))[1].append(_Entry(file, size, result))
    found = []
    for (op, format_name, usage, axis, _), (label, entries) in groups.items():
        timed = [entry for entry in entries if entry.result.timed]
        if len({entry.size for entry in timed}) > 1:
            failed = sum(entry.result.failed for entry in entries)
            found.append(Sweep(op, format_name, label, usage, axis, _lines(timed, styles.setdefault(op, {})), failed))
    return found


def _split(result: BenchmarkResult) -> tuple[str, int, dict[str, Any]]:
    """The axis's name, the place on it or else 0, and the rest of the shape."""
    rest = dict(result.shape_params)
    key = next((key for key in _BATCH_KEYS if type(rest.get(key)) is int), "")
    size = rest.pop(key, 0) if key else 0
    if result.batch <= 0:
        return key, size, rest
    if result.phase != "prefill":
        return "batch", result.batch, rest
    return "tokens", result.batch, {k: v for k, v in rest.items() if not (k in _LENGTH_KEYS and v == result.batch)}


def _lines(entries: list[_Entry], styles: dict[str, int]) -> list[Series]:
    """Files that time the same point get a line each. Within a file, the latest time of a point is drawn."""
    by_file = {(entry.file, entry.result.kernel_name, entry.size) for entry in entries}
    overlap = len(by_file) > len({key[1:] for key in by_file})
    lines: dict[str, dict[int, Point]] = {}
    for file, size, result in sorted(entries, key=lambda entry: entry.result.timestamp):
        label = f"{result.kernel_name} ({file})" if overlap else result.kernel_name
        tip = label, f"{figure(result.median_latency_us)} µs at {size}"
        lines.setdefault(label, {})[size] = Point(size, result.median_latency_us, tip, result.selected is False)
    return [
        Series(label, styles.setdefault(label, len(styles)), [points[size] for size in sorted(points)])
        for label, points in sorted(lines.items())
    ]
