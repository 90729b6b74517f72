"""`tskernel compile`: compile the Triton and Gluon kernels for a GPU that need not be here."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator, Sequence

from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.report import by_key
from tokenspeed_kernel.cli.options import by_op, chosen_platform, chosen_shapes, kernels_named
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, wrap
from tokenspeed_kernel.compiling import Build, Launch, compile_kernels
from tokenspeed_kernel.platform import TARGETS, builtin_platform, installed_libraries

_FAILURES_SHOWN = 3
_NUMBERS = "Shared", "Registers", "Spilled"
# What every matrix instruction of a family has in its name.
_BOILERPLATE = re.compile(r"\.mma_async|\.sync|\.aligned|\.row\.col|\.cta_group::1|\.m\d+n\d+k\d+|_\d+x\d+x\d+")


def run(args: argparse.Namespace) -> Outcome:
    kernels = list({spec.name: spec for name in args.names or [None] for spec in kernels_named(name)}.values())
    groups = by_op(kernels)
    shapes, op = chosen_shapes(args, [op for op, _ in groups]) or [], groups[0][0]
    for shape in op.in_variants(shapes, op.variants):
        op.traits(min(kernels[0].format_signatures, key=str), shape)  # A bad shape is the user's error.
    with progress() as update:
        builds = compile_kernels(
            kernels,
            _targets(args),
            shapes=shapes,
            effort=args.effort or "normal",
            processes=args.jobs,
            progress=lambda done, total, build: update(done, total, f"{build.kernel} {build.target}"),
        )
    by_target = by_key(builds, lambda build: build.target)
    blocks = [f"Triton {installed_libraries()['triton']}. Sizes are bytes; registers and spills are for one thread."]
    blocks += [_section(target, found, args.verbose) for target, found in by_target.items()]
    blocks += ["\n".join(_summary(target, found) for target, found in by_target.items())] if builds else []
    failed = sum(bool(build.failures) for build in builds)
    failure = f"{counted(failed, 'build')} failed" if failed else None
    if not builds:
        failure = "nothing was compiled: it takes a Triton or Gluon kernel for that target, of an op with a definition"
    return Outcome("\n\n".join(blocks), [build.to_dict() for build in builds], failure)


def _targets(args: argparse.Namespace) -> Sequence[str]:
    named = [name.strip().lower() for text in args.targets or () for name in text.split(",")]
    if named and args.platform:
        raise ValueError("give --target or --platform, not both")
    if named:
        return [target for name in named for target in (TARGETS if name == "all" else [name])]
    platform = chosen_platform(args)
    return TARGETS if platform.is_cpu else [platform.target]


def _section(target: str, builds: list[Build], verbose: bool) -> str:
    platform = builtin_platform(target)
    rows = [[build.kernel, str(len(build.launches)), *_figures(build.launches)] for build in builds]
    table = fitted_table(
        ["Kernel", "Launches", *_NUMBERS, "Matrix"], rows, right=["Launches", *_NUMBERS], prose=["Matrix"]
    )
    title = f"{target} ({platform.device_name}, {platform.max_shared_memory_per_block} of shared memory)"
    return "\n".join([title, table, *(wrap(line, 2) for build in builds for line in _details(build, verbose))])


def _figures(launches: Sequence[Launch]) -> list[str]:
    """The most that any of them uses."""
    columns = zip(*((each.shared_memory, each.registers, each.spilled) for each in launches), strict=True)
    matrix = sorted({_BOILERPLATE.sub("", name) for each in launches for name in each.matrix})
    return [*([str(max(column)) for column in columns] or ["-"] * len(_NUMBERS)), " ".join(matrix) or "-"]


def _details(build: Build, verbose: bool) -> Iterator[str]:
    for each in build.launches if verbose else ():
        uses = f"{each.warps} warps, {each.shared_memory} shared, {each.registers} registers, {each.spilled} spilled"
        yield f"{build.kernel} {each.call}: {', '.join([each.function, uses, *each.matrix])}"
    shown = build.failures if verbose else build.failures[:_FAILURES_SHOWN]
    yield from (f"FAILED {build.kernel} {failure}" for failure in shown)
    if more := len(build.failures) - len(shown):
        yield f"and {more} more; --verbose shows them"


def _summary(target: str, builds: list[Build]) -> str:
    binaries = {each.binary: each for build in builds for each in build.launches}
    spilling, failed = sum(bool(each.spilled) for each in binaries.values()), sum(bool(b.failures) for b in builds)
    return (
        f"{target}: {counted(len(builds), 'kernel')}, {failed} failed; "
        f"{len(binaries)} distinct launch{'es' * (len(binaries) != 1)}, {spilling} with spills."
    )
