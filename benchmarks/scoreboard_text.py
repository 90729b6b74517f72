"""A scoreboard run as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from scoreboard_score import SIDES, Run, Score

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


def sections(scores: Iterable[Score]) -> dict[str, list[Score]]:
    found: dict[str, list[Score]] = {}
    for s in scores:
        title = "4-bit weights" if s.family == "gemm" and not s.in_mean else _SECTIONS.get(s.family, s.family)
        found.setdefault(title, []).append(s)
    return found


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(' '.join(cell.replace('|', '/').split()) for cell in cells)} |"


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}"


def _ratio(s: Score, side: str) -> str:
    if (ratio := s.ratio(side)) is None:
        return "-"
    if side in s.void:
        return f"{ratio:.2f} (void)"
    if s.falls_short(side):  # A miss must not be rounded up to its target.
        return f"**{ratio:.{2 if round(ratio, 2) < s.targets[side] else 3}f}**"
    return f"{ratio:.2f}"


def row_line(s: Score) -> str:
    cells = [s.row, s.best_peer or "not measured", _time(s.us.get(s.best_peer or ""))]
    for side in SIDES:
        cells += [f"`{s.kernels[side]}`" if side in s.kernels else "-", _time(s.us.get(side)), _ratio(s, side)]
    return _line([*cells, str(s.targets.get("own", "-"))])


def table(scores: Sequence[Score]) -> str:
    head = "| Row | Best peer | us | Selected kernel | us | Ratio | Own kernel | us | Ratio | Own target |"
    return "\n".join([head, "|---|---|--:|---|--:|--:|---|--:|--:|--:|", *map(row_line, scores)])


def sweep_table(s: Score) -> str:
    """Fastest first."""
    peer = f" ({s.best_peer}: {_time(s.us.get(s.best_peer))} us)" if s.best_peer else ""
    lines = [f"Launches of {s.row}{peer}", "", "| Kernel | Launch | us |", "|---|---|--:|"]
    for each in sorted(s.sweep, key=lambda each: (each.us is None, each.us or 0)):
        config = "default" if each.config is None else ", ".join(f"{key}={value}" for key, value in each.config.items())
        lines.append(_line([f"`{each.kernel}`", config, each.reason if each.us is None else f"{each.us:.2f}"]))
    return "\n".join(lines)


def hardware(run: Run) -> str:
    return ", ".join([run.device, *(f"{name} {version}".strip() for name, version in run.versions.items())])


def mean_line(run: Run, side: str) -> str:
    """Only a run in which every row counts gets the words "Geometric mean"."""
    if not (count := len(run.mean_rows)):
        return f"No mean, {side}: the file does not say which rows it needs"
    rows = f"the {count} {'rows at other shapes' if run.other_shapes else 'core rows'}"
    unverified = "" if run.verified else ", unverified"
    if (mean := run.mean(side)) is not None:
        target = f" (target {run.target}, {'met' if mean >= run.target else 'missed'})" if side == "own" else ""
        return f"Geometric mean of {rows}, {side}{unverified}: {mean:.3f}{target}"
    ratios = run.counted(side)
    partial = f" The other {len(ratios)} alone give {statistics.geometric_mean(ratios):.2f}." if ratios else ""
    return f"No mean of {rows}, {side}{unverified}: {count - len(ratios)} not run or void.{partial}"


def markdown(run: Run) -> str:
    parts = [f"{hardware(run)}. Medians of {run.samples or 'its'} samples, from `{run.command}`."]
    if not run.finished:
        parts.append("**This run did not finish.**")
    parts.append("\n".join(f"- {mean_line(run, side)}" for side in reversed(SIDES)))
    if any(s.falls_short(side) for s in run.rows for side in SIDES):
        parts.append("A ratio in bold falls short of its target.")
    for title, scores in sections(run.rows).items():
        parts += [f"### {title}", table(scores)]
        if remarks := [f"- {s.row}: {' '.join(text.split())}" for s in scores for text in (*s.notes, *s.problems)]:
            parts.append("\n".join(remarks))
        parts += [sweep_table(s) for s in scores if s.sweep]
    return "\n\n".join(parts)
