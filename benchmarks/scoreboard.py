"""Time tskernel beside the fastest public kernels, in one run on one NVIDIA GPU.

A ratio is the best peer's time over ours, so above 1 we are faster. "Selected" is what the public op runs. "Own" is
the best kernel that this project wrote. Each is verified before it is timed. The exit status is 1 if a row is wrong,
misses its target or could not be measured. Rows whose peers need a missing library are left out, unless all do.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import attrs
import torch
from rich.console import Console
from rich.progress import track

import scoreboard_attention
import scoreboard_gemm
import scoreboard_moe
import scoreboard_pointwise
import scoreboard_sampling
import scoreboard_step
from scoreboard_measure import SIDES, CustomRow, Score, measure
from scoreboard_row import Row
from tokenspeed_kernel.platform import current_platform, installed_libraries
from tokenspeed_kernel.registry import load_builtin_kernels

FAMILIES: dict[str, Sequence[Row | CustomRow]] = {
    "gemm": scoreboard_gemm.rows(),
    "attention": scoreboard_attention.rows(),
    "moe": scoreboard_moe.rows(),
    "pointwise": scoreboard_pointwise.rows(),
    "sampling": scoreboard_sampling.rows(),
    "step": scoreboard_step.rows(),
}
ROWS = [row for rows in FAMILIES.values() for row in rows]


def _cell(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def _line(s: Score) -> str:
    cells = [s.best_peer, _cell(s.us[s.best_peer], 1)] if s.best_peer else ["not measured", "-"]
    cells.append(f"`{s.kernels['selected']}`" if "selected" in s.kernels else "-")
    for side in SIDES:
        cells += [_cell(s.us.get(side), 1), _cell(s.ratio(side), 2)]
    return f"| {' | '.join([s.row, *cells])} |"


def markdown(scores: Sequence[Score]) -> str:
    lines = [
        "| Row | Best peer | us | Selected kernel | us | Ratio | Own, us | Ratio |",
        "|---|---|--:|---|--:|--:|--:|--:|",
        *map(_line, scores),
    ]
    if measured := [ratio for s in scores if s.in_mean and (ratio := s.ratio("selected")) is not None]:
        lines += ["", f"Geometric mean, selected, over {len(measured)} rows: {statistics.geometric_mean(measured):.2f}"]
    return "\n".join(lines)


def with_peers(rows: Sequence[Row | CustomRow], installed: Collection[str]) -> list[Row | CustomRow]:
    """The rows whose peers can run. If none can, all of them: they still time our side, and say what is missing."""
    kept = [row for row in rows if all(name in installed for name in row.needs)]
    if 0 < len(kept) < len(rows):
        missing = sorted({name for row in rows for name in row.needs if name not in installed})
        extras = " or ".join(f"`{name.replace('_', '-')}`" for name in missing)
        print(f"Leaving out {len(rows) - len(kept)} rows, whose peers need the {extras} extra.", file=sys.stderr)
    return kept or list(rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only rows whose name holds this text, such as fp8-block")
    parser.add_argument("--family", choices=FAMILIES, help="only the rows of this op family")
    parser.add_argument("--no-verify", action="store_true", help="skip the check of our kernels against the reference")
    parser.add_argument("--samples", type=int, default=36, help="graph replays for each contender (default: 36)")
    parser.add_argument("--export", type=Path, metavar="FILE", help="also write every time as JSON")
    args = parser.parse_args(argv)
    candidates = FAMILIES.get(args.family, ROWS)
    rows = [row for row in candidates if args.match in row.name]
    if not rows:
        parser.error(f"no row's name holds {args.match!r}; they look like {candidates[0].name!r}")
    if args.samples < 1:
        parser.error("--samples must be at least 1")
    platform = current_platform()
    if not platform.is_nvidia:
        parser.error(f"the peers need an NVIDIA GPU, and this is {platform.device_name}; try `tskernel bench`")
    rows = with_peers(rows, installed_libraries())

    load_builtin_kernels()
    torch.manual_seed(0)
    scores = []
    for row in track(rows, "Timing", console=Console(stderr=True), transient=True):
        try:
            scores.append(measure(row, args.samples, verify=not args.no_verify))
        except Exception as error:  # one broken row must not cost the others
            scores.append(Score(row.name, problems=[f"{type(error).__name__}: {error}"]))
        print("; ".join([_line(scores[-1]), *scores[-1].problems]), file=sys.stderr, flush=True)

    versions = {"torch": str(torch.__version__), **installed_libraries()}
    print(f"{platform.device_name}, {', '.join(f'{name} {version}' for name, version in versions.items())}\n")
    print(markdown(scores))
    if args.export:
        report = {"device": platform.device_name, "versions": versions, "rows": [attrs.asdict(s) for s in scores]}
        args.export.parent.mkdir(parents=True, exist_ok=True)
        args.export.write_text(json.dumps(report, indent=2) + "\n")
    problems = [f"{score.row}: {problem}" for score in scores for problem in score.problems]
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
