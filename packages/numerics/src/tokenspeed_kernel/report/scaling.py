"""Time against batch size: the results that differ in nothing else, as a line for each kernel."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from tokenspeed_kernel.benchmark.report import figure, shape_label
from tokenspeed_kernel.benchmark.result import BenchmarkResult
from tokenspeed_kernel.numerics.harness.text import plain
from tokenspeed_kernel.report.series import Point, Series, plottable

_BATCH_KEYS = ("M", "tokens", "total_tokens", "num_tokens", "batch", "batch_size")
_LENGTH_KEYS = ("seq_len", "q_len", "kv_len", "max_seqlen_q", "max_seqlen_k")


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
