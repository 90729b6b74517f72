"""A scoreboard run as Markdown, and as a chart with each row's ratios on a log axis."""

from __future__ import annotations

import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from scoreboard.results import BEHIND, SIDES, Change, Run, Score

# The headings of docs/performance.md, by op family.
_SECTIONS = {
    "gemm": "GEMM",
    "attention": "Attention",
    "moe": "Mixture of experts",
    "layernorm": "Norms and activations",
    "activation": "Norms and activations",
    "sampling": "Sampling",
    "step": "A whole decode step",
}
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


def sections(scores: Iterable[Score]) -> dict[str, list[Score]]:
    found: dict[str, list[Score]] = {}
    for s in scores:
        found.setdefault(_SECTIONS.get(s.family, s.family), []).append(s)
    return found


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"


def _table(headings: Sequence[str], lines: Iterable[str]) -> str:
    """A heading that ends in a colon is that of a column of numbers."""
    rule = "|".join("--:" if heading.endswith(":") else "---" for heading in headings)
    return "\n".join([_line(heading.removesuffix(":") for heading in headings), f"|{rule}|", *lines])


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}"


def _kernel(s: Score, side: str) -> str:
    return f"`{s.kernels[side]}`" if side in s.kernels else "-"


def _ratio(s: Score, side: str) -> str:
    if (ratio := s.ratio(side)) is None:
        return "-"
    if side in s.void:
        return f"{ratio:.2f} (void)"
    if s.falls_short(side):  # A miss must not be rounded up to its target.
        return f"**{ratio:.{2 if round(ratio, 2) < s.targets.get(side, BEHIND) else 3}f}**"
    return f"{ratio:.2f}"


def _cells(s: Score, run: Run) -> list[tuple[str, str]]:
    """Each with its heading."""
    cells = [("Row", s.row)]
    if run.with_peers:
        cells += [("Best peer", s.best_peer or "not measured"), ("us:", _time(s.us.get(s.best_peer or "")))]
    for side in run.sides():
        cells += [(f"{side.capitalize()} kernel", _kernel(s, side)), ("us:", _time(s.us.get(side)))]
        cells += [("Ratio:", _ratio(s, side))] if run.with_peers else []
    if any("own" in each.targets for each in run.rows):  # only in files of version 1
        cells.append(("Own target:", str(s.targets.get("own", "-"))))
    return cells


def row_line(s: Score, run: Run) -> str:
    return _line(cell for _, cell in _cells(s, run))


def sweep_table(s: Score) -> str:
    """Fastest first."""
    peer = f" ({s.best_peer}: {_time(s.us.get(s.best_peer))} us)" if s.best_peer else ""
    lines = []
    for each in sorted(s.sweep, key=lambda each: (each.us is None, each.us or 0)):
        config = "default" if each.config is None else ", ".join(f"{key}={value}" for key, value in each.config.items())
        lines.append(_line([f"`{each.kernel}`", config, each.reason if each.us is None else f"{each.us:.2f}"]))
    return f"Launches of {s.row}{peer}\n\n{_table(['Kernel', 'Launch', 'us:'], lines)}"


def hardware(run: Run) -> str:
    return ", ".join([run.device, *(f"{name} {version}".strip() for name, version in run.versions.items())])


def _origin(run: Run) -> str:
    return f"{hardware(run)}. Medians of {run.samples} samples, from `{run.command}`."


def mean_line(run: Run, side: str) -> str:
    """Only a run in which every row counts gets the words "Geometric mean"."""
    if not run.with_peers:
        return f"No mean, {side}: the run has no peers"
    count = len(run.mean_rows)
    rows = f"the {count} {'rows at other shapes' if run.other_shapes else 'core rows'}"
    unverified = "" if run.verified else ", unverified"
    lacking = sum(bool(s.missing_peers or s.failed_peers) for s in run.in_mean())
    if (mean := run.mean(side)) is not None:
        caveat = f", with a peer lacking in {lacking} of them" if lacking else ""
        return f"Geometric mean of {rows}, {side}{unverified}: {mean:.3f}{caveat}"
    ratios = run.counted(side)
    partial = f" The other {len(ratios)} alone give {statistics.geometric_mean(ratios):.2f}." if ratios else ""
    return f"No mean of {rows}, {side}{unverified}: {count - len(ratios)} not run, void or without a peer.{partial}"


def family_ratios(run: Run, side: str) -> dict[str, dict[str, float]]:
    """By section and then by row, what counts towards a mean."""
    found = {
        title: {s.row: ratio for s in scores if (ratio := s.counted(side)) is not None}
        for title, scores in sections(run.in_mean()).items()
    }
    return {title: ratios for title, ratios in found.items() if ratios}


def _summary(families: Mapping[str, Mapping[str, float]], heading: str) -> str:
    everything = {row: ratio for ratios in families.values() for row, ratio in ratios.items()}
    lines = []
    for title, ratios in {**families, **({"All": everything} if len(families) > 1 else {})}.items():
        worst, mean = min(ratios, key=ratios.__getitem__), statistics.geometric_mean(ratios.values())
        behind = sum(ratio < BEHIND for ratio in ratios.values())
        lines.append(_line([title, str(len(ratios)), f"{mean:.3f}", str(behind), worst, f"{ratios[worst]:.3f}"]))
    return _table(["Family", "Rows:", f"{heading}:", f"Under {BEHIND}:", "Worst row", "Ratio:"], lines)


def markdown(run: Run, peers_from: Run | None = None) -> str:
    parts = [_origin(run)]
    if peers_from:
        parts.append(f"Each peer has its better time of that run and this one, on the same card: {_origin(peers_from)}")
    if not run.finished:
        parts.append("**This run did not finish.**")
    if not run.plain_install:
        parts.append("In this run, selection could also choose the kernels of the vendor libraries.")
    if missing := sorted({peer for s in run.rows for peer in s.missing_peers}):
        how = "`benchmarks/fetch_peers.py` and the `flashinfer` and `deep-gemm` extras bring them"
        parts.append(f"**These peers are not installed:** {', '.join(missing)}. {how}.")
    parts.append("\n".join(f"- {mean_line(run, side)}" for side in run.sides()))
    for side in run.sides():
        if families := family_ratios(run, side):
            parts.append(_summary(families, f"Geometric mean, {side}"))
    if any(s.falls_short(side) for s in run.rows for side in run.sides()):
        parts.append(f"A ratio in bold is under {BEHIND}, or under its target if it has one.")
    for title, scores in sections(run.rows).items():
        headings = [heading for heading, _ in _cells(scores[0], run)]
        parts += [f"### {title}", _table(headings, (row_line(s, run) for s in scores))]
        remarks = [f"- {s.row}: {' '.join(text.split())}" for s in scores for text in (*s.notes, *s.complaints())]
        parts += ["\n".join(remarks)] if remarks else []
        parts += [sweep_table(s) for s in scores if s.sweep]
    return "\n\n".join(parts)


def comparison(old: Run, new: Run, changes: Sequence[Change]) -> str:
    """Our side in two runs, row by row. A decode step is listed, and is in no mean."""
    speeds = {change.new.row: change.speed for change in changes}
    parts = [f"- Old: {_origin(old)}\n- New: {_origin(new)}", "A ratio is our old time over our new one."]
    if families := sections(change.new for change in changes if change.new.family != "step"):
        ratios = {title: {s.row: speeds[s.row] for s in scores} for title, scores in families.items()}
        parts.append(_summary(ratios, "Geometric mean"))
    if left_out := [row for row in dict.fromkeys(s.row for s in (*old.rows, *new.rows)) if row not in speeds]:
        parts.append(f"**Void or absent in a run, and so left out:** {', '.join(left_out)}.")
    lines = []
    for change in changes:
        sides = [cell for s in (change.old, change.new) for cell in (_kernel(s, "selected"), _time(s.us["selected"]))]
        lines.append(_line([change.new.row, *sides, f"{change.speed:.3f}"]))
    return "\n\n".join([*parts, _table(["Row", "Old kernel", "us:", "New kernel", "us:", "Ratio:"], lines)])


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
