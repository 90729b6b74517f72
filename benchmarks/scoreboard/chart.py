"""A scoreboard run as a chart: a line for each row, with its ratios on a log axis."""

from __future__ import annotations

import statistics
import textwrap
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scoreboard.results import SIDES, Run, Score
from scoreboard.text import family_ratios, hardware, mean_line, sections

# Mid tones on no background, each with a contrast of 3.5 or more on both a white and a near-black page.
_INK, _MET, _SHORT = "#737d89", "#2f81d6", "#d4630f"
_STYLE: dict[str, Any] = {
    "font.size": 9,
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "svg.fonttype": "none",
    "svg.hashsalt": "scoreboard",  # the same results give the same bytes
    "text.parse_math": False,
}
_MARKS = {
    "Level or ahead": Line2D([], [], linestyle="", marker="o", markersize=6, color=_MET),
    "Behind": Line2D([], [], linestyle="", marker="D", markersize=5.5, color=_SHORT),
    "Family's mean": Line2D([], [], linestyle="", marker="s", markersize=6, color=_INK),
    "Own": Line2D([], [], linestyle="", marker="o", markersize=9.5, fillstyle="none", color=_INK),
}
_TICKS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1, 1.5, 2, 3, 5, 7, 10, 20, 50, 100)
_INCHES_PER_LINE = 0.19


def _mark(axes: Axes, name: str, x: float | None, y: int) -> None:
    if x is not None:
        line = Line2D([x], [y])
        line.update_from(_MARKS[name])
        line.set_transform(axes.transData)
        axes.add_line(line)


def _label(axes: Axes, y: int, name: str, figure: str, color: str = _INK, weight: str = "normal") -> None:
    across = axes.get_yaxis_transform()
    axes.text(-0.01, y, name, transform=across, ha="right", va="center", weight=weight)
    axes.text(1.01, y, figure, transform=across, va="center", color=color, weight=weight)


def _draw_row(axes: Axes, s: Score, y: int) -> None:
    ratio, short = s.sound_ratio("selected"), s.falls_short("selected")
    color = _INK if ratio is None else _SHORT if short else _MET
    axes.axhline(y, color=_INK, linewidth=0.5, alpha=0.2)
    if ratio is not None:
        axes.plot([1, ratio], [y, y], color=color, linewidth=1.5, alpha=0.5)
    _mark(axes, "Own", s.sound_ratio("own"), y)
    _mark(axes, "Behind" if short else "Level or ahead", ratio, y)
    figure = f"{ratio:.2f}" if ratio is not None else "void" if "selected" in s.void else "-"
    _label(axes, y, s.row if s.in_mean else f"{s.row} *", figure, color)


def _figure(run: Run, peers_from: Run | None) -> Figure:
    groups, families = sections(run.rows), family_ratios(run, "selected")
    lines = len(run.rows) + len(groups)
    figure = Figure(figsize=(7, lines * _INCHES_PER_LINE))
    axes, y = figure.add_axes((0, 0, 1, 1), xscale="log"), 0
    for title, scores in groups.items():
        mean = statistics.geometric_mean(families[title].values()) if title in families else None
        _mark(axes, "Family's mean", mean, y)
        _label(axes, y, title, "" if mean is None else f"{mean:.2f}", weight="bold")
        for line, score in enumerate(scores, y + 1):
            _draw_row(axes, score, line)
        y += 1 + len(scores)

    shown = [x for s in run.rows for x in map(s.sound_ratio, SIDES) if x is not None]
    low, high = min([0.8, *shown]) / 1.1, max([1.5, *shown]) * 1.1
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set(xlim=(low, high), ylim=(lines - 0.3, -0.7), yticks=[])
    axes.minorticks_off()
    axes.tick_params(length=0, labeltop=True)
    axes.grid(axis="x", color=_INK, linewidth=0.5, alpha=0.3)
    axes.axvline(1, color=_INK, linewidth=1, zorder=1)
    axes.spines[:].set_visible(False)

    notes = ["The best peer's time over ours. Right of 1, we are faster."]
    notes += ["* Not in the mean."] if not all(s.in_mean for s in run.rows) else []
    about = hardware(run)
    if peers_from:
        changed = [f"{name} {each}" for name, each in peers_from.versions.items() if each != run.versions.get(name)]
        about += f". Each peer at its better time of this run and {', '.join(['another', *changed])}"
    axes.set_xlabel("\n".join([" ".join(notes), *textwrap.wrap(about, 120)]), labelpad=8, linespacing=1.5)
    marks = {name: mark for name, mark in _MARKS.items() if name != "Own" or "own" in run.sides()}
    above = 1 + 0.22 / figure.get_figheight()
    axes.legend(marks.values(), marks, loc="lower center", bbox_to_anchor=(0.5, above), ncols=4, frameon=False)
    axes.set_title(mean_line(run, "selected"), y=1, pad=46, fontsize=10.5, weight="bold")
    return figure


def draw(run: Run, path: Path, peers_from: Run | None = None) -> None:
    """As SVG or PNG, by the file's suffix."""
    with matplotlib.style.context(["default", _STYLE]):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure = _figure(run, peers_from)
        figure.savefig(path, transparent=True, bbox_inches="tight", dpi=120, metadata={"Date": None})
