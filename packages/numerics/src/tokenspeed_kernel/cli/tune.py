"""`tskernel tune`: find and store the fastest right kernel and launch for each shape class."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections import Counter
from collections.abc import Sequence

from tokenspeed_kernel.benchmark.console import progress
from tokenspeed_kernel.benchmark.report import grouped, number, printable
from tokenspeed_kernel.cli.options import (
    chosen_platform,
    named_kernel,
    running_device,
)
from tokenspeed_kernel.cli.output import Outcome, counted, fitted_table, wrap
from tokenspeed_kernel.cli.workloads import engine_workloads, standard_workloads
from tokenspeed_kernel.selection import current_tuning_file
from tokenspeed_kernel.tuning import Tuned, tune


def run(args: argparse.Namespace) -> Outcome:
    device, started = running_device(args), time.monotonic()
    if kernel := named_kernel(args):
        raise ValueError(f"{kernel.name} is a kernel; tune its op, {kernel.family}.{kernel.mode}")
    workloads = engine_workloads(args)
    if workloads is None and not (args.target or args.op):
        raise ValueError("say what to tune for: --model, --shapes-file, or an op such as gemm.mm")
    path = current_tuning_file()
    try:
        with progress() as update:
            outcomes = tune(
                workloads or standard_workloads(args),
                device=device,
                objective=args.objective,
                force=args.force,
                eager=args.eager,
                on_progress=update,
            )
    except KeyboardInterrupt:
        again = "the same command without --force" if args.force else "the same command"
        print(f"What has been measured is in {path}. Run {again} to go on.", file=sys.stderr)
        raise

    counts = Counter(outcome.status for outcome in outcomes)
    blocks = [
        f"Platform: {chosen_platform(args).device_name}\nTuning file: {path}",
        *([_classes(group) for group in grouped(outcomes, _op_and_format)] if args.verbose else []),
        _summary(outcomes),
        "\n".join(wrap(printable(line), hanging=4) for line in _remarks(outcomes)),
        wrap(
            f"Shape classes: {counts['measured']} measured in {time.monotonic() - started:.0f} s, {counts['kept']} "
            "already stored. Gain is over what the priorities alone would pick, in geometric mean.",
            hanging=0,
        ),
    ]
    failure = f"{counts['untimed']} of {counted(len(outcomes), 'shape')} could not be timed"
    data = [
        {"status": each.status, "reason": each.reason, "gain": each.gain, **each.decision.to_dict()}
        for each in outcomes
    ]
    return Outcome("\n\n".join(filter(None, blocks)), data, failure if counts["untimed"] or not outcomes else None)


def _op_and_format(outcome: Tuned) -> tuple[str, str]:
    op = outcome.workload.definition
    return op.name, op.format_name(outcome.workload.signature)


def _summary(outcomes: Sequence[Tuned]) -> str:
    rows = []
    for group in grouped(outcomes, _op_and_format):
        gains = [each.gain for each in group if each.gain is not None]
        figures = (statistics.geometric_mean(gains), max(gains)) if gains else (None, None)
        rows.append([*_op_and_format(group[0]), str(len(group)), *(number(figure, ".2f") for figure in figures)])
    numeric = ["Classes", "Gain", "Most"]
    return fitted_table(["Op", "Format", *numeric], rows, right=numeric)


def _classes(outcomes: Sequence[Tuned]) -> str:
    rows = []
    for each in outcomes:
        winner = each.decision.candidates[0] if each.decision.selected else None
        name = "none" if winner is None else winner.label
        rows.append(
            [
                str(each.decision.shape),
                name,
                number(winner.time_us if winner else None, ".1f"),
                number(each.gain, ".2f"),
            ]
        )
    table = fitted_table(["Shape", "Choice", "us", "Gain"], rows, right=["us", "Gain"], prose=["Shape", "Choice"])
    return f"{', '.join(_op_and_format(outcomes[0]))}\n{table}"


def _remarks(outcomes: Sequence[Tuned]) -> list[str]:
    """A launch that fails on many shapes gets one line."""
    aside: dict[str, list[str]] = {}
    for each in outcomes:
        for trial in each.trials:
            if trial.status == "failed" or (trial.status == "skipped" and trial.reason != "a reference"):
                aside.setdefault(trial.label, []).append(trial.reason)
    lines = [f"Set aside on {counted(len(why), 'shape')}: {label}: {why[0]}" for label, why in aside.items()]
    return lines + [f"Not timed: {each.workload.label}: {each.reason}" for each in outcomes if each.status == "untimed"]
