"""Time tskernel's public ops beside the fastest public kernels, in one run on one NVIDIA GPU.

Our side is what selection runs from a plain install, with no vendor library. A ratio is the best peer's time over ours,
so above 1 we are faster. Ours is verified against the reference, and each peer against ours. The exit status is 1 if a
row or a peer is wrong or fails. `benchmarks/fetch_peers.py` downloads vLLM's and SGLang's kernels.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import torch

from scoreboard.contest import Options
from scoreboard.kernels import OWN_SOLUTIONS
from scoreboard.peers import loader, wheels
from scoreboard.report import markdown, mean_line, row_line, sweep_table
from scoreboard.results import ResultsFileError, Run, check_writable, write_run
from scoreboard.row import CustomRow, Row
from scoreboard.runner import Runner
from scoreboard.shapes import parse_row, read_rows
from scoreboard.suites import FAMILIES, ROWS
from tokenspeed_kernel.platform import current_platform, installed_libraries
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

CORE = [name for name, row in ROWS.items() if isinstance(row, Row)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument_group("which rows").add_argument
    add("match", nargs="?", default="", help="only rows whose name holds this text, such as fp8-block")
    add("--family", choices=FAMILIES, help="only the rows of this op family")
    add(
        "--core", action="store_true", help=f"only the {len(CORE)} rows of the geometric mean, without the decode steps"
    )
    add("--shape", action="append", default=[], help="instead, a row such as 'mm bf16 8x5120x5120'; may be repeated")
    add("--shapes-file", type=Path, metavar="FILE", help="instead, the rows in this file, one a line")
    add = parser.add_argument_group("which contenders").add_argument
    add("--no-peers", action="store_true", help="time our side alone")
    add("--peers-dir", type=Path, metavar="DIR", help=f"where fetch_peers.py put them (default: {wheels.DEFAULT_HELP})")
    add("--own", action="store_true", help="also time selection's choice among our Triton and among our Gluon kernels")
    add("--sweep", action="store_true", help="also check and time every own kernel with each launch configuration")
    add("--skip", action="append", default=[], metavar="KERNEL", help="leave it out of those two; may be repeated")
    add = parser.add_argument_group("how").add_argument
    add("--jobs", type=int, default=1, metavar="N", help="first compile and verify the rows in N processes at once")
    add("--no-verify", action="store_true", help="skip the check of our kernels against the reference")
    add("--samples", type=int, default=36, help="graph replays for each contender (default: 36)")
    add("--timeout", type=float, default=900, metavar="SECONDS", help="stop a row after this long (default: 900)")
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
    candidates = [row for row in FAMILIES.get(args.family, ROWS.values()) if not args.core or row.name in CORE]
    if not candidates:
        raise ValueError(f"no {args.family} row is a core row")
    if not (rows := [row for row in candidates if args.match in row.name]):
        raise ValueError(f"no row's name holds {args.match!r}; they look like {candidates[0].name!r}")
    return rows


def checked_options(args: argparse.Namespace) -> Options:
    for flag in "samples", "jobs":
        if getattr(args, flag) < 1:
            raise ValueError(f"--{flag} must be at least 1")
    if args.jobs > 1 and args.in_process:
        raise ValueError("--jobs needs worker processes, so it does not go with --in-process")
    if not 0 < args.timeout <= 86400:
        raise ValueError("--timeout must be above 0 and at most 86400")
    if args.peers_dir and not args.peers_dir.is_dir():
        raise ValueError(f"--peers-dir {args.peers_dir} is no folder; benchmarks/fetch_peers.py makes one")
    load_builtin_kernels()
    own = {spec.name for spec in KernelRegistry.get().list_kernels() if spec.solution in OWN_SOLUTIONS}
    if unknown := [name for name in args.skip if name not in own]:
        raise ValueError(f"--skip {unknown[0]}: no own kernel has that name; see `tskernel list`")
    return Options(args.samples, not args.no_verify, not args.no_peers, args.own, args.sweep, frozenset(args.skip))


def card_id() -> str:
    """Tells two cards of one model apart, without publishing the UUID."""
    uuid = getattr(torch.cuda.get_device_properties(), "uuid", None) if torch.cuda.is_available() else None
    return "" if uuid is None else hashlib.sha256(str(uuid).encode()).hexdigest()[:12]


def new_run(args: argparse.Namespace, argv: Sequence[str], rows: Sequence[Row | CustomRow]) -> Run:
    """Raises ValueError for what the arguments or this machine rule out."""
    # The command is quoted in the docs, where this machine's folders mean nothing.
    for path in filter(None, (args.json, args.peers_dir)):
        argv = [word.replace(str(path), path.name) for word in argv]
    peer_versions = {} if args.no_peers else loader.versions()
    platform = current_platform()
    run = Run(
        device=platform.device_name,
        versions={"torch": str(torch.__version__), **installed_libraries(), **peer_versions},
        command=shlex.join(["python", "benchmarks/scoreboard.py", *argv]),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        samples=args.samples,
        verified=not args.no_verify,
        other_shapes=has_other_shapes(args),
        mean_rows=[row.name for row in rows] if has_other_shapes(args) else list(CORE),
        card=card_id(),
        with_peers=not args.no_peers,
    )
    if not platform.is_nvidia:
        raise ValueError(
            f"the scoreboard needs an NVIDIA GPU, and this is {platform.device_name}; try `tskernel bench`"
        )
    return run


def main(argv: Sequence[str] | None = None) -> int:
    parser, argv = make_parser(), sys.argv[1:] if argv is None else argv
    args = parser.parse_args(argv)
    try:
        rows, options = requested_rows(args), checked_options(args)
        if args.peers_dir:
            os.environ[wheels.ENV_VAR] = str(args.peers_dir.resolve())  # which the workers inherit
        run = new_run(args, argv, rows)
        if args.json:
            check_writable(args.json)
            write_run(run, args.json)
    except ValueError as error:
        parser.error(str(error))

    problems, runner = [], Runner(options, args.jobs, None if args.in_process else args.timeout)
    with closing(runner.scores(rows)) as scores:  # Python would wait at exit for a worker that is left running.
        for score in scores:
            run.rows.append(score)
            run.finished = len(run.rows) == len(rows)
            problems += [f"{score.row}: {problem}" for problem in score.complaints()]
            try:
                if args.json:
                    write_run(run, args.json)
            except ResultsFileError as error:  # the tables are still worth having
                problems.append(str(error))
            print("; ".join([row_line(score, run), *score.complaints()]), file=sys.stderr, flush=True)
            if score.sweep:
                print(f"\n{sweep_table(score)}\n", file=sys.stderr, flush=True)

    print(markdown(run), flush=True)
    wants_mean = {row.name for row in rows}.issuperset(run.mean_rows) and (args.core or run.other_shapes)
    if wants_mean and run.with_peers and run.mean("selected") is None:
        problems.append(mean_line(run, "selected"))
    for problem in problems:
        print(problem, file=sys.stderr)
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
