"""Print a results file of `scoreboard.py --json` as the tables of docs/performance.md, and draw it. Needs no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from scoreboard_chart import draw
from scoreboard_file import ResultsFileError, read_run
from scoreboard_text import markdown


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, metavar="FILE")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, into an .svg or .png file")
    args = parser.parse_args(argv)
    if args.chart and args.chart.suffix.lower() not in (".svg", ".png"):
        parser.error(f"--chart must end in .svg or .png, got {args.chart}")
    try:
        run = read_run(args.results)
        if not run.rows:
            parser.error(f"{args.results} holds no rows: its run ended before the first")
        if args.chart:
            draw(run, args.chart)
    except ResultsFileError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"cannot write {args.chart}: {error.strerror}")
    print(markdown(run))


if __name__ == "__main__":
    main()
