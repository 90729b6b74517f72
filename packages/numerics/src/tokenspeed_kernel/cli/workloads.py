"""The calls that a command works on: a model's, a shape capture's, or an op's usual ones."""

from __future__ import annotations

import argparse
from typing import Any

from tokenspeed_kernel.benchmark.config import CONTEXT, PAGE_SIZE
from tokenspeed_kernel.benchmark.measure import Workload
from tokenspeed_kernel.cli.options import (
    by_op,
    chosen_formats,
    chosen_kernels,
    chosen_platform,
    chosen_shapes,
    chosen_variants,
    named_kernel,
)
from tokenspeed_kernel.cli.output import tell
from tokenspeed_kernel.numerics.check import case_misfits
from tokenspeed_kernel.numerics.definition import dtype_option
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.workloads import Model, captured_workloads, load_model, model_workloads
from tokenspeed_kernel.workloads.model import step_sizes

_MODEL_ONLY = ("tp", "batch", "prefill", "context", "page_size", "dtype", "kv_dtype", "weights")


def engine_workloads(args: argparse.Namespace, model: Model | None = None) -> list[Workload] | None:
    """The calls of `--model` or `--shapes-file` that are of the target's op, and that a named kernel takes.

    `model` is that of `--model`, if the caller has loaded it.
    """
    source = "--model" if args.model is not None else "--shapes-file" if args.shapes_file else None
    if source and (args.shapes or args.format):
        hint = "; --weights and --kv-dtype change a model's formats" if args.model and args.format else ""
        raise ValueError(
            f"{'--format' if args.format else '--shape'} cannot be used with {source}, which sets it{hint}"
        )
    platform, ops = chosen_platform(args), {op.name for op, _ in by_op(chosen_kernels(args))}
    workloads = chosen_workloads(args, platform, model)
    if workloads is None or not (target := args.target or args.op):
        return workloads
    kept = [workload for workload in workloads if workload.definition.name in ops]
    if not kept:
        made = ", ".join(sorted({workload.definition.name for workload in workloads}))
        raise ValueError(f"{source} makes no call that {target} could take; its ops are {made}")
    if kernel := named_kernel(args):
        return [
            workload
            for workload in kept
            if workload.signature in kernel.format_signatures
            and not case_misfits(kernel, workload.signature, workload.case, platform)
        ]
    return kept


def standard_workloads(args: argparse.Namespace) -> list[Workload]:
    """The target's ops in the formats and shapes that were given, or else in their usual ones."""
    platform, kernel = chosen_platform(args), named_kernel(args)
    named = [op for op, _ in by_op(chosen_kernels(args))]
    ops = [op for op in named if op.generator]
    if named and not ops:
        raise ValueError(f"{named[0].name} has no input generator to time it with; register its definition")
    formats, shapes = chosen_formats(args, ops, platform), chosen_shapes(args, ops)
    workloads = []
    for op in ops:
        signatures = formats[op.name]
        if kernel and not args.format:
            own = sorted(kernel.format_signatures, key=str)
            signatures = [signature for signature in signatures if signature in own] or own
        for signature in signatures:
            listed = op.in_variants(shapes or op.benchmark_shapes(platform), chosen_variants(args, op))
            for shape in op.shapes_for(kernel, listed) if kernel else listed:
                op.traits(signature, shape)  # Refuses a bad shape before anything has been timed.
                workloads.append(Workload(op, signature, shape))
    return workloads


def chosen_workloads(
    args: argparse.Namespace, platform: PlatformInfo, model: Model | None = None
) -> list[Workload] | None:
    """None if there is neither `--model` nor `--shapes-file`."""
    if args.model is not None:
        return model_workloads(model or chosen_model(args), platform, **chosen_sizes(args, platform))
    check_needs_no_model(args)
    paths = getattr(args, "shapes_file", None)
    return captured_workloads(paths, platform) if paths else None


def check_needs_no_model(args: argparse.Namespace) -> None:
    for name in _MODEL_ONLY:
        if getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --model")


def chosen_model(args: argparse.Namespace, *, mention_gaps: bool = True) -> Model:
    model = load_model(args.model, tp=args.tp or 1, weights=args.weights, dtype=args.dtype and dtype_option(args.dtype))
    if mention_gaps and (names := dict.fromkeys(gap.module for gap in model.gaps if gap.layers)):
        tell(f"warning: the ops do not cover all of {', '.join(names)}; tskernel explain --model says what is left out")
    return model


def chosen_sizes(args: argparse.Namespace, platform: PlatformInfo) -> dict[str, Any]:
    """The keywords that `model_workloads` and `warm_up` share."""
    batches, prefills = (sorted(set(sizes)) for sizes in step_sizes(platform, args.batch, args.prefill))
    if not batches and not prefills:
        raise ValueError("--batch none and --prefill none leave nothing to run")
    return {
        "batches": batches,
        "prefills": prefills,
        "context": args.context or CONTEXT,
        "page_size": args.page_size or PAGE_SIZE,
        "kv_dtype": None if args.kv_dtype == "auto" else args.kv_dtype,
    }
