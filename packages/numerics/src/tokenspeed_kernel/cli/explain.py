"""`tskernel explain`: say which kernel an op would run, and why."""

from __future__ import annotations

import argparse
import itertools
from typing import Any

from tokenspeed_kernel.benchmark.report import shape_label
from tokenspeed_kernel.cli.explain_model import explain_model
from tokenspeed_kernel.cli.options import (
    by_op,
    chosen_formats,
    chosen_kernels,
    chosen_platform,
    chosen_shapes,
    chosen_variants,
    named_kernel,
    op_names,
    platform_label,
)
from tokenspeed_kernel.cli.output import Outcome, counted, split_shapes, wrap
from tokenspeed_kernel.cli.workloads import check_needs_no_model
from tokenspeed_kernel.numerics.definition import OpDefinition
from tokenspeed_kernel.numerics.harness.classes import explain_call
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.selection import Explanation
from tokenspeed_kernel.signature import FormatSignature, did_you_mean

Shape = dict[str, Any]
# A score's parts, most significant first.
_CRITERIA = {"oracle": "the oracle's score", "objective": "the objective's score", "priority": "priority"}


def run(args: argparse.Namespace) -> Outcome:
    if kernel := named_kernel(args):
        raise ValueError(f"{kernel.name} is a kernel; ask about its op, {kernel.family}.{kernel.mode}")
    if args.model is not None:
        _check_solution(args, chosen_kernels(args), args.target or args.op or "tskernel")
        return explain_model(args)
    check_needs_no_model(args)
    platform = chosen_platform(args)
    op = _chosen_op(args)
    signatures = chosen_formats(args, [op], platform)[op.name]
    shapes, kernels = chosen_shapes(args, [op]), chosen_kernels(args)
    blocks, data = [], []
    for signature in signatures:
        name, decisions = op.format_name(signature), []
        for shape in op.in_variants(shapes or _size_classes(op, signature), chosen_variants(args, op)):
            decision = explain_call(
                op, signature, shape, platform=platform, objective=args.objective, solution=args.solution
            )
            decisions.append((shape, decision))
            data.append({"format": name, "shape": shape, **decision.to_dict()})
        if args.verbose:
            blocks += [wrap(f"{name} {shape_label(shape)}\n{decision}", hanging=6) for shape, decision in decisions]
        else:
            for variant, group in itertools.groupby(decisions, lambda pair: pair[0].get(op.variant_trait)):
                foreign = {spec.name for spec in kernels if variant and variant not in op.variants_of(spec)}
                blocks.append(_summary(name, list(group), foreign))
    if not args.verbose:
        blocks.insert(0, f"Op: {op.name}\nPlatform: {platform_label(args)}")
        blocks.append("Kernels for other formats are left out; --verbose shows all kernels and times.")
    misses = sum(record["selected"] is None for record in data)
    failure = f"no kernel fits {misses} of {counted(len(data), 'case')}" if misses or not data else None
    return Outcome("\n\n".join(blocks), data, failure)


def _chosen_op(args: argparse.Namespace) -> OpDefinition:
    groups = by_op(chosen_kernels(args))
    if len(groups) != 1:
        raise ValueError(f"name one op: {', '.join([op.name for op, _ in groups] or op_names())}")
    op, kernels = groups[0]
    _check_solution(args, kernels, op.name)
    return op


def _check_solution(args: argparse.Namespace, kernels: list[KernelSpec], owner: str) -> None:
    solutions = sorted({spec.solution for spec in kernels})
    if args.solution is not None and args.solution not in solutions:
        hint = did_you_mean(args.solution, solutions) or f" It has {', '.join(solutions)}"
        raise ValueError(f"{owner} has no solution {args.solution!r}.{hint}")


def _size_classes(op: OpDefinition, signature: FormatSignature) -> list[Shape]:
    """The full-size benchmark shapes and, if they sweep one size, a shape for each class that the sweep steps over."""
    shapes = op.benchmark_shapes(None) or [{}]
    swept, _ = split_shapes(shapes)
    if len(swept) != 1 or not all(isinstance(shape.get(swept[0]), int) for shape in shapes):
        return shapes
    key = swept[0]
    seen = [op.traits(signature, shape) for shape in shapes]
    smallest, largest = min(shape[key] for shape in shapes), max(shape[key] for shape in shapes)
    for power in reversed(range(smallest.bit_length(), largest.bit_length())):
        between = shapes[0] | {key: 2**power}
        if (traits := op.traits(signature, between)) not in seen:
            seen.append(traits)
            shapes.append(between)
    return sorted(shapes, key=lambda shape: shape[key])


def _summary(format_name: str, decisions: list[tuple[Shape, Explanation]], foreign: set[str]) -> str:
    """Neighbouring shapes that are decided alike share an entry, and what holds for every shape is said once."""
    varying, fixed = split_shapes([shape for shape, _ in decisions])
    exclusions = [_exclusions(decision, foreign) for _, decision in decisions]
    always = [line for line in exclusions[0] if all(line in lines for lines in exclusions)]

    def entry(pair: tuple[Shape, Explanation]) -> tuple[str | None, list[str]]:
        own = [line for line in _exclusions(pair[1], foreign) if line not in always]
        return pair[1].selected, [*_reasons(pair[1]), *own]

    lines = [wrap(f"{format_name}, {fixed}" if fixed else format_name, hanging=4)]
    for (selected, reasons), group in itertools.groupby(decisions, entry):
        labels = [shape_label({key: shape[key] for key in varying if key in shape}) for shape, _ in group]
        sizes = f"all {len(labels)} shapes" if len(varying) > 1 and len(labels) == len(decisions) else ", ".join(labels)
        lines.append(wrap(f"{sizes} -> {selected or 'no kernel'}".strip(), 2))
        lines += [wrap(reason, 6) for reason in reasons]
    return "\n".join([*lines, *(wrap(line, 2, hanging=2) for line in always)])


def _reasons(decision: Explanation) -> list[str]:
    notes = list(decision.notes)
    if decision.selected is None:
        return [*(decision.error or "").splitlines()[:1], *notes]
    winner, *others = decision.candidates
    if decision.decided_by == "override" and decision.override:
        return [f"override {decision.override.target!r} from {decision.override.source}", *notes]
    if decision.decided_by in ("measurement", "tuner"):
        timed = sorted((each for each in decision.candidates if each.time_us), key=lambda each: each.time_us or 0)
        times = [f"{each.time_us:.2f} us {each.label}" for each in timed]
        return [f"the fastest when measured {decision.evidence or ''}".strip() + ":", *times, *notes]
    if not others:
        return ["the only kernel that fits", *notes]
    for part, words in _CRITERIA.items():
        ours, theirs = getattr(winner.score, part), getattr(others[0].score, part)
        if ours != theirs:
            return [f"{words} {ours}, over {theirs} for {others[0].name}", *notes]
    return notes or [f"registered before {others[0].name}, which scores the same"]


def _exclusions(decision: Explanation, foreign: set[str]) -> list[str]:
    """Why each kernel of this format is out. For one that cannot run on the device, that is reason enough."""
    lines = []
    for rejection in decision.rejected:
        kinds = {misfit.kind for misfit in rejection.misfits}
        if not kinds & {"signature", "solution"} and rejection.name not in foreign:
            shown = [misfit for misfit in rejection.misfits if misfit.kind == "platform" or "platform" not in kinds]
            lines.append(f"not {rejection.name}: {'; '.join(map(str, shown))}")
    return lines
