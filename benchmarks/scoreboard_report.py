"""Print a results file of `scoreboard.py --json` as the tables of docs/performance.md, and draw it. Needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from scoreboard.report import comparison, draw, markdown
from scoreboard.results import Run, changes, read_run, with_best_peers


def _read(path: Path) -> Run:
    if not (run := read_run(path)).rows:
        raise ValueError(f"{path} holds no rows: its run ended before the first")
    return run


def _report(args: argparse.Namespace) -> str:
    run = _read(args.results)
    if args.compare:
        old = _read(args.compare)
        return comparison(old, run, changes(old, run))
    if other := args.peers_from and _read(args.peers_from):
        run = with_best_peers(run, other)
    if args.chart:
        if not run.with_peers:
            raise ValueError(f"{args.results} has no peers, and so no ratios to draw; add --peers-from")
        draw(run, args.chart, other)
    return markdown(run, other)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("results", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE", help="also draw the ratios, into an .svg or .png file")
    add("--peers-from", type=Path, metavar="FILE", help="give each peer its time in this run, if that is better")
    add("--compare", type=Path, metavar="OLD", help="instead, set our times against ours in this run")
    args = parser.parse_args(argv)
    if args.chart and args.chart.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--chart must end in .svg or .png, got {args.chart}")
    if args.compare and (args.chart or args.peers_from):
        parser.error("--compare looks at our side alone, so it takes no --chart or --peers-from")
    try:
        text = _report(args)
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot write {args.chart}: {error.strerror}")
    print(text)


if __name__ == "__main__":
    main()
