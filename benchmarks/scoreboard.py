"""Time tskernel beside the fastest public kernels, in one run on one NVIDIA GPU.

A ratio is the best peer's time over ours, so above 1 we are faster. "Selected" is what the public op runs. "Own" is
the best kernel that this project wrote. Each is verified before it is timed. The exit status is 1 if a row is wrong,
misses its target or could not be measured.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import attrs
import torch
from rich.console import Console
from rich.progress import track

import scoreboard_gemm
from scoreboard_row import Operands, Row
from tokenspeed_kernel.benchmark.timing import GraphTimer, cold_calls
from tokenspeed_kernel.numerics.check import check_kernel
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.results import Status
from tokenspeed_kernel.platform import current_platform, installed_libraries
from tokenspeed_kernel.registry import load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

ROWS = scoreboard_gemm.rows()


@attrs.define
class Score:
    row: str
    kernels: dict[str, str] = attrs.Factory(dict)  # "selected" and "own"
    us: dict[str, float] = attrs.Factory(dict)  # those two, and each peer
    best_peer: str | None = None
    problems: list[str] = attrs.Factory(list)

    def ratio(self, side: str) -> float:
        assert self.best_peer is not None
        return self.us[self.best_peer] / self.us[side]


def time_side_by_side(
    row: Row, contenders: dict[str, Callable[[Operands], object]], moved: int, samples: int
) -> dict[str, float]:
    """Median microseconds. The contenders take turns in a rotating order, so clock and heat drift hit all alike."""
    copies = cold_calls(row.operands, moved, current_platform())
    timers = [(name, GraphTimer([partial(run, x) for x in copies])) for name, run in contenders.items()]
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(samples):
        first = turn % len(timers)
        for name, timer in timers[first:] + timers[:first]:
            times[name].append(timer.sample())
    return {name: statistics.median(values) for name, values in times.items()}


def call_ours(row: Row, override: str | None, operands: Operands) -> object:
    return row.ours(**operands, override=override)


def measure(row: Row, samples: int) -> Score:
    score = Score(row.name)
    family, mode = row.op.split(".")
    definition = get_definition(family, mode)
    contenders = dict(row.peers)
    for side, override in ("selected", None), ("own", row.own_solution):
        traits = definition.traits(row.signature, row.shape)
        kernel = select_kernel(family, mode, row.signature, traits=traits, override=override)
        check = check_kernel(kernel.spec, row.signature, Case(row.shape))
        if check.status is not Status.PASSED:
            score.problems.append(f"{kernel.name} {check.status}: {check.reason}")
        score.kernels[side] = kernel.name
        contenders[side] = partial(call_ours, row, override)

    cost = definition.cost(row.signature, row.shape)
    assert cost is not None
    score.us = time_side_by_side(row, contenders, cost.bytes, samples)
    score.best_peer = min(row.peers, key=score.us.__getitem__)
    for side, target in ("selected", row.selected_target), ("own", row.own_target):
        if target is not None and score.ratio(side) < target:
            score.problems.append(f"{side} reaches {score.ratio(side):.3f}, under its target of {target}")
    return score


def markdown(scores: Sequence[Score]) -> str:
    lines = [
        "| Row | Best peer | us | Selected kernel | us | Ratio | Own, us | Ratio |",
        "|---|---|--:|---|--:|--:|--:|--:|",
    ]
    for s in scores:
        cells = ["not measured"] + ["-"] * 6
        if s.best_peer is not None:
            cells = [s.best_peer, f"{s.us[s.best_peer]:.1f}", f"`{s.kernels['selected']}`"]
            for side in "selected", "own":
                cells += [f"{s.us[side]:.1f}", f"{s.ratio(side):.2f}"]
        lines.append(f"| {' | '.join([s.row, *cells])} |")
    if measured := [s.ratio("selected") for s in scores if s.best_peer is not None]:
        lines += ["", f"Geometric mean, selected, over {len(measured)} rows: {statistics.geometric_mean(measured):.2f}"]
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only rows whose name holds this text, such as fp8-block")
    parser.add_argument("--samples", type=int, default=36, help="graph replays for each contender (default: 36)")
    parser.add_argument("--export", type=Path, metavar="FILE", help="also write every time as JSON")
    args = parser.parse_args(argv)
    rows = [row for row in ROWS if args.match in row.name]
    if not rows:
        parser.error(f"no row's name holds {args.match!r}; they look like {ROWS[0].name!r}")
    if args.samples < 1:
        parser.error("--samples must be at least 1")
    platform = current_platform()
    if not platform.is_nvidia:
        parser.error(f"the peers need an NVIDIA GPU, and this is {platform.device_name}; try `tskernel bench`")

    load_builtin_kernels()
    torch.manual_seed(0)
    scores = []
    for row in track(rows, "Timing", console=Console(stderr=True), transient=True):
        try:
            scores.append(measure(row, args.samples))
        except Exception as error:  # one broken peer must not cost the other rows
            scores.append(Score(row.name, problems=[f"{type(error).__name__}: {error}"]))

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
