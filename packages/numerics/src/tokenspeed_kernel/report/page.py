"""Puts the page together: what each section holds, and the template that lays it out."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from importlib import resources
from pathlib import Path

from tokenspeed_kernel.benchmark import report as text
from tokenspeed_kernel.benchmark.result import BenchmarkResult, check_output
from tokenspeed_kernel.report.breakdown import LEFT_OUT, breakdowns
from tokenspeed_kernel.report.charts import Charts, chart_style, part_colour
from tokenspeed_kernel.report.series import Sweep, roofline, sweeps
from tokenspeed_kernel.selection.files import without_home, write_atomically

Results = Iterable[BenchmarkResult] | Mapping[str, Iterable[BenchmarkResult]]
"""One run's results, or several runs' by name."""

# Each chart takes some tens of milliseconds. The tables hold everything.
_MOST_SWEEPS = 120
_MOST_BREAKDOWNS = 24

# How the pages of every release begin.
_OPENING = (
    b'<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta http-equiv="Content-Security-Policy" '
    b"content=\"default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'\">\n"
)


def render_report(results: Results, *, title: str = "Kernel benchmarks") -> str:
    """The HTML of a page that needs no other file and no script."""
    import jinja2

    named = results if isinstance(results, Mapping) else {"": results}
    runs = {without_home(name): list(run) for name, run in named.items()}
    everything = [result for run in runs.values() for result in run]
    devices = [_device(group, runs) for group in text.grouped(everything, lambda result: result.device)]

    environment = jinja2.Environment(
        autoescape=True, finalize=_shown, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    files = resources.files(__package__)
    template = environment.from_string(files.joinpath("page.html").read_text(encoding="utf-8"))
    with chart_style():
        return template.render(
            title=title,
            style=files.joinpath("page.css").read_text(encoding="utf-8"),
            files=[name for name in runs if name],
            results=everything,
            devices=devices,
            charts=Charts(),
            most_sweeps=max(1, _MOST_SWEEPS // max(1, len(devices))),
            most_breakdowns=max(1, _MOST_BREAKDOWNS // max(1, len(devices))),
            left_out=LEFT_OUT,
            text=text,
            part_colour=part_colour,
            largest=_largest,
            dates=_dates,
            by_op=_by_op,
        )


def write_report(results: Results, path: str | os.PathLike[str], *, title: str = "Kernel benchmarks") -> None:
    """Writes the page of `render_report` atomically. Only such a page is replaced: any other file raises ValueError."""
    check_output(path, "a report", _check_opening)
    write_atomically(render_report(results, title=title), path)


def _check_opening(path: Path) -> None:
    with path.open("rb") as file:
        if not file.read(1024).replace(b"\r\n", b"\n").lstrip().startswith(_OPENING):
            raise ValueError(f"{path} does not open as a report does")


def _device(results: list[BenchmarkResult], runs: Mapping[str, list[BenchmarkResult]]) -> dict[str, object]:
    name = results[0].device
    own = {file: [result for result in run if result.device == name] for file, run in runs.items()}
    # Each with its run's name. Runs are never added up: they may be of one model at different settings.
    steps = [(file, found) for file, run in own.items() for found in breakdowns(run)]
    charts = {"roofline": roofline(results), "sweeps": sweeps(own), "breakdowns": steps}
    return {"name": name, "runs": own, "results": results, **charts}


def _shown(value: object) -> object:
    """Every value passes through here before it is escaped, except what the template marks as safe."""
    return text.printable(value) if isinstance(value, str) and not hasattr(value, "__html__") else value


def _largest(found: Sequence[Sweep], count: int) -> list[Sweep]:
    """The sweeps with the most points, by op and format."""
    ranked = sorted(found, key=lambda sweep: -sum(len(series.points) for series in sweep.series))
    kept = {id(sweep) for sweep in ranked[:count]}
    return sorted((sweep for sweep in found if id(sweep) in kept), key=lambda sweep: (sweep.op, sweep.format))


def _by_op(runs: Mapping[str, list[BenchmarkResult]]) -> dict[str, list[tuple[str, BenchmarkResult]]]:
    rows = [(file, result) for file, results in runs.items() for result in results]
    return dict(sorted(text.by_key(rows, lambda row: row[1].op).items()))


def _dates(results: Iterable[BenchmarkResult]) -> str:
    moments = []
    for result in results:
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(result.timestamp)
            moments.append(moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC))
    if not moments:
        return "not recorded"
    first, last = min(moments), max(moments)
    return f"{first:%Y-%m-%d %H:%M} UTC" if first.date() == last.date() else f"{first:%Y-%m-%d} to {last:%Y-%m-%d}"
