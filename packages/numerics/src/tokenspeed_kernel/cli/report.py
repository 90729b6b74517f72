"""`tskernel report`: write results files as one self-contained HTML page."""

from __future__ import annotations

import argparse
from pathlib import Path

from tokenspeed_kernel.benchmark.report import printable
from tokenspeed_kernel.benchmark.result import import_results, same_file
from tokenspeed_kernel.cli.output import Outcome, counted
from tokenspeed_kernel.report import write_report


def run(args: argparse.Namespace) -> Outcome:
    if args.platform is not None:
        raise ValueError("--platform does not apply: a results file names its own devices")
    paths = list({Path(path).expanduser().resolve(): Path(path).expanduser() for path in args.results}.values())
    # A page gets passed around, so it names folders only where the files' names alone would be the same.
    distinct = len({path.name for path in paths}) == len(paths)
    runs = {path.name if distinct else str(path): import_results(path) for path in paths}

    page = args.output or str(paths[0].with_suffix(".html") if paths[0].is_file() else "report.html")
    if any(same_file(page, path) for path in paths):
        raise ValueError(f"the page would replace the results file {page}; give another path with -o")
    if Path(page).suffix.lower() == ".json":
        raise ValueError(f"-o names the HTML page, but {page} looks like a results file")
    write_report(runs, page)

    results = [result for results in runs.values() for result in results]
    failed = sum(result.failed for result in results)
    summary = counted(len(results), "result") + (f", of which {failed} failed" if failed else "")
    return Outcome(
        f"Wrote {printable(page, 4096)}: {summary}", {"page": page, "results": len(results), "failed": failed}
    )
