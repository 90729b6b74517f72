"""Time tskernel beside the fastest public kernels, in one run on one NVIDIA GPU.

A ratio is the best peer's time over ours, so above 1 we are faster. "Selected" is what the public op runs. "Own" is
the fastest of our Triton and Gluon kernels. Each is verified before it is timed. The exit status is 1 if a row is
wrong or could not be measured, or if a row or the mean misses its target. Rows whose peers need a missing library are
left out, unless all do.
"""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import torch

import scoreboard_attention
import scoreboard_gemm
import scoreboard_moe
import scoreboard_pointwise
import scoreboard_sampling
import scoreboard_step
from scoreboard_file import ResultsFileError, write_run
from scoreboard_measure import measure
from scoreboard_own import OWN_SOLUTIONS
from scoreboard_row import CustomRow, Row, blank_score
from scoreboard_score import CORE_ROWS, SIDES, Run, Score
from scoreboard_shapes import parse_row, read_rows
from scoreboard_text import markdown, mean_line, row_line, sweep_table
from scoreboard_worker import Worker, WorkerLost
from tokenspeed_kernel.platform import current_platform, installed_libraries
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

FAMILIES: dict[str, Sequence[Row | CustomRow]] = {
    "gemm": scoreboard_gemm.rows(),
    "attention": scoreboard_attention.rows(),
    "moe": scoreboard_moe.rows(),
    "pointwise": scoreboard_pointwise.rows(),
    "sampling": scoreboard_sampling.rows(),
    "step": scoreboard_step.rows(),
}
ROWS = [row for rows in FAMILIES.values() for row in rows]
CORE = [row for row in ROWS if isinstance(row, Row) and row.in_mean]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument_group("which rows").add_argument
    add("match", nargs="?", default="", help="only rows whose name holds this text, such as fp8-block")
    add("--family", choices=FAMILIES, help="only the rows of this op family")
    add("--core", action="store_true", help=f"only the {CORE_ROWS} rows of the geometric mean")
    add("--shape", action="append", default=[], help="instead, a row such as 'mm bf16 8x5120x5120'; may be repeated")
    add("--shapes-file", type=Path, metavar="FILE", help="instead, the rows in this file, one a line")
    add = parser.add_argument_group("how").add_argument
    add("--no-verify", action="store_true", help="skip the check of our kernels against the reference")
    add("--samples", type=int, default=36, help="graph replays for each contender (default: 36)")
    add("--sweep", action="store_true", help="also check and time every own kernel with each launch configuration")
    add("--skip", action="append", default=[], metavar="KERNEL", help="leave this own kernel out; may be repeated")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="give up on a row after this long (default: 900)")
    add("--in-process", action="store_true", help="for a debugger: no worker process, and so no timeout")
    add("--json", "--export", type=Path, metavar="FILE", help="also write the results here, as each row finishes")
    return parser


def has_other_shapes(args: argparse.Namespace) -> bool:
    return bool(args.shape or args.shapes_file)


def requested_rows(args: argparse.Namespace) -> Sequence[Row | CustomRow]:
    if has_other_shapes(args):
        if args.match or args.family or args.core:
            raise ValueError("--shape and --shapes-file name their rows, so they take no filter, --family or --core")
        return [*map(parse_row, args.shape), *(read_rows(args.shapes_file) if args.shapes_file else ())]
    candidates = [row for row in FAMILIES.get(args.family, ROWS) if not args.core or row in CORE]
    if not candidates:
        raise ValueError(f"no {args.family} row is a core row")
    if not (rows := [row for row in candidates if args.match in row.name]):
        raise ValueError(f"no row's name holds {args.match!r}; they look like {candidates[0].name!r}")
    return rows


def with_peers(rows: Sequence[Row | CustomRow], installed: Collection[str]) -> list[Row | CustomRow]:
    """The rows whose peers can run. If none can, all of them: they still time our side, and say what is missing."""
    kept = [row for row in rows if all(name in installed for name in row.needs)]
    if 0 < len(kept) < len(rows):
        missing = sorted({name for row in rows for name in row.needs if name not in installed})
        extras = " or ".join(f"`{name.replace('_', '-')}`" for name in missing)
        print(f"Leaving out {len(rows) - len(kept)} rows, whose peers need the {extras} extra.", file=sys.stderr)
    return kept or list(rows)


def new_run(args: argparse.Namespace, argv: Sequence[str], rows: Sequence[Row | CustomRow]) -> Run:
    """Raises ValueError for what the arguments or this machine rule out."""
    if args.samples < 1:
        raise ValueError("--samples must be at least 1")
    if not 0 < args.timeout <= 86400:
        raise ValueError("--timeout must be above 0 and at most 86400")
    load_builtin_kernels()
    own = {spec.name for spec in KernelRegistry.get().list_kernels() if spec.solution in OWN_SOLUTIONS}
    if unknown := [name for name in args.skip if name not in own]:
        raise ValueError(f"--skip {unknown[0]}: no own kernel has that name; see `tskernel list`")
    # The command is quoted in the docs, where this machine's folders mean nothing.
    words = [word.replace(str(args.json), args.json.name) if args.json else word for word in argv]
    platform = current_platform()
    run = Run(
        device=platform.device_name,
        versions={"torch": str(torch.__version__), **installed_libraries()},
        command=shlex.join(["python", "benchmarks/scoreboard.py", *words]),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        samples=args.samples,
        verified=not args.no_verify,
        other_shapes=has_other_shapes(args),
        mean_rows=[row.name for row in (rows if has_other_shapes(args) else CORE)],
    )
    if not platform.is_nvidia:
        raise ValueError(f"the peers need an NVIDIA GPU, and this is {platform.device_name}; try `tskernel bench`")
    return run


def run_row(args: argparse.Namespace, name: str) -> tuple[Score, bool]:
    """The worker's job. Also says whether the device still works."""
    load_builtin_kernels()
    torch.manual_seed(0)
    row = parse_row(name) if has_other_shapes(args) else next(row for row in ROWS if row.name == name)
    score = measure(row, args.samples, not args.no_verify, with_sweep=args.sweep, skip=args.skip)
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        score.fault("the device was left unusable")
        return score, False
    return score, True


def scores(args: argparse.Namespace, rows: Sequence[Row | CustomRow]) -> Generator[Score, None, None]:
    job = partial(run_row, args)
    with closing(Worker(job, args.timeout)) as worker:
        for row in rows:
            try:
                score, device_works = job(row.name) if args.in_process else worker(row.name)
            except WorkerLost as error:
                score, device_works = blank_score(row), False
                score.fault(str(error), *SIDES)
            yield score
            if not device_works:
                worker.close()


def main(argv: Sequence[str] | None = None) -> int:
    parser, argv = make_parser(), sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)
    try:
        rows = requested_rows(args)
        run = new_run(args, argv, rows)
        if args.json:
            write_run(run, args.json)
    except ValueError as error:
        parser.error(str(error))

    problems, kept = [], with_peers(rows, installed_libraries())
    with closing(scores(args, kept)) as results:  # Python would wait at exit for a worker that is left running.
        for score in results:
            run.rows.append(score)
            run.finished = len(run.rows) == len(kept)
            problems += [f"{score.row}: {problem}" for problem in score.problems]
            try:
                if args.json:
                    write_run(run, args.json)
            except ResultsFileError as error:  # the tables are still worth having
                problems.append(str(error))
            print("; ".join([row_line(score), *score.problems]), file=sys.stderr, flush=True)
            if score.sweep:
                print(f"\n{sweep_table(score)}\n", file=sys.stderr, flush=True)

    print(markdown(run), flush=True)
    wants_mean = {row.name for row in rows}.issuperset(run.mean_rows) and (args.core or run.other_shapes)
    mean = run.mean("own")
    if (mean is None and wants_mean) or (mean is not None and mean < run.target):
        problems.append(mean_line(run, "own"))
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
