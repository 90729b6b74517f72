"""From the commands' shared options to a platform, kernels, formats and shapes."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
from typing import Any

import torch

from tokenspeed_kernel.benchmark.report import grouped
from tokenspeed_kernel.numerics.check import definition_of
from tokenspeed_kernel.numerics.definition import OpDefinition
from tokenspeed_kernel.ops.core.op import declared_ops
from tokenspeed_kernel.platform import PlatformInfo, builtin_platform, current_platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec
from tokenspeed_kernel.signature import FormatSignature, did_you_mean, parse_signature


def chosen_platform(args: argparse.Namespace) -> PlatformInfo:
    """`--platform cpu` is this machine's CPU. Any other name is a simulation."""
    if args.platform is None:
        return current_platform()
    platform = builtin_platform(args.platform)
    return platform_for_device("cpu") if platform.is_cpu else platform


def is_simulated(args: argparse.Namespace) -> bool:
    return args.platform is not None and not builtin_platform(args.platform).is_cpu


def platform_label(args: argparse.Namespace) -> str:
    return chosen_platform(args).device_name + (" (simulated)" if is_simulated(args) else "")


def running_device(args: argparse.Namespace) -> torch.device:
    """For the commands that run kernels."""
    if is_simulated(args):
        raise ValueError(
            f"{args.command} runs kernels, which a simulated {args.platform} cannot. Leave --platform out to use this "
            f"machine's device, or see what would run with `tskernel explain OP --platform {args.platform}`"
        )
    return torch.device("cpu" if chosen_platform(args).is_cpu else "cuda")


def op_names() -> list[str]:
    return sorted(".".join(operator) for operator in KernelRegistry.get().list_operators())


def op_id(name: str) -> str:
    """`family.mode` for a public op's Python name. Any other name stays as it is."""
    op = declared_ops().get(name.strip())
    return op.id if op else name.strip()


def named_kernel(args: argparse.Namespace) -> KernelSpec | None:
    return KernelRegistry.get().get_by_name(args.target.strip()) if args.target else None


def chosen_kernels(args: argparse.Namespace) -> list[KernelSpec]:
    return kernels_named(args.op, ops_only=True) if args.target is None else kernels_named(args.target)


def kernels_named(name: str | None, *, ops_only: bool = False) -> list[KernelSpec]:
    """The named kernel, or those of the named op or family, or all: by op, then strongest first."""
    if name and not ops_only and (kernel := KernelRegistry.get().get_by_name(name.strip())):
        return [kernel]
    kernels = sorted(KernelRegistry.get().list_kernels(), key=lambda spec: (spec.family, spec.mode, -spec.priority))
    if name is None:
        return kernels
    wanted = op_id(name)
    if chosen := [spec for spec in kernels if wanted in (spec.family, f"{spec.family}.{spec.mode}")]:
        return chosen
    by_mode = [op for op in op_names() if op.partition(".")[2] == name]
    known = by_mode or [*op_names(), *declared_ops(), *(() if ops_only else (spec.name for spec in kernels))]
    hint = did_you_mean(by_mode[0] if by_mode else name, known) or f" The ops are {', '.join(op_names())}"
    raise ValueError(f"no op{'' if ops_only else ' or kernel'} is named {name!r}.{hint}")


def by_op(kernels: list[KernelSpec]) -> list[tuple[OpDefinition, list[KernelSpec]]]:
    """An op that has no definition, as a plugin's may not, gets an empty one."""
    return [(definition_of(specs[0]), specs) for specs in grouped(kernels, lambda spec: (spec.family, spec.mode))]


def _registered_formats(op: OpDefinition) -> dict[str, FormatSignature]:
    kernels = KernelRegistry.get().list_kernels(op.family, op.mode)
    signatures = {signature for spec in kernels for signature in spec.format_signatures}
    return {op.format_name(signature): signature for signature in sorted(signatures, key=str)}


def format_names(args: argparse.Namespace) -> list[str]:
    # A signature written in full has commas of its own.
    return [name.strip() for text in args.format or () for name in ([text] if "=" in text else text.lower().split(","))]


def chosen_variants(args: argparse.Namespace, op: OpDefinition) -> list[str]:
    """The op's variants that `--format` names, or else those of the named kernel, or all."""
    return [name for name in op.variants if name in format_names(args)] or op.variants_of(named_kernel(args))


def chosen_formats(
    args: argparse.Namespace, ops: list[OpDefinition], platform: PlatformInfo
) -> dict[str, list[FormatSignature]]:
    """By op name: the formats that `--format` names, or else the headline ones. A name must suit at least one op.

    An op of which only a variant is named gets its headline formats.
    """
    wanted = format_names(args)
    chosen: dict[str, list[FormatSignature]] = {}
    known: dict[str, object] = {}
    for op in ops:
        native = op.formats(platform) or _registered_formats(op)
        formats = native | {name: found for name, found in _registered_formats(op).items() if name not in native}
        known |= formats | dict.fromkeys(op.variants)
        if "all" in wanted:
            signatures = list(formats.values())
        else:
            signatures = [formats[name] for name in wanted if name in formats]
            signatures += [parse_signature(text) for text in wanted if "=" in text]
        if not signatures and (not wanted or set(op.variants) & set(wanted)):
            signatures = [native[name] for name in op.headline if name in native] or list(native.values())
        chosen[op.name] = list(dict.fromkeys(signatures))
    for name in wanted:
        if name not in known and name != "all" and "=" not in name:
            raise ValueError(f"--format {name!r} is unknown.{did_you_mean(name, known)} Choose from {', '.join(known)}")
    return chosen


def chosen_shapes(args: argparse.Namespace, ops: list[OpDefinition]) -> list[dict[str, Any]] | None:
    if not args.shapes:
        return None
    if len(ops) > 1:
        hint = f"--op {ops[0].name}" if "op" in args else ops[0].name
        raise ValueError(f"--shapes needs one op or kernel, as each op has its own sizes: try {hint}")
    return [shape for text in args.shapes for shape in _parse_shapes(text)]


def module_scope(args: argparse.Namespace) -> tuple[str | None, list[dict[str, Any]] | None]:
    """The op's id and the shapes, from the options of `module_parser`."""
    op = None if args.op is None else op_id(args.op)
    if op is not None and not all(op.partition(".")):
        raise ValueError(f"--op must be an op's name or family.mode, such as mm or gemm.mm; got {args.op!r}")
    shapes = args.shapes and [shape for text in args.shapes for shape in _parse_shapes(text)]
    if shapes and not (args.kernel or op):
        raise ValueError("--shapes needs a kernel name or --op, because each op has its own sizes")
    return op, shapes


def _parse_shapes(text: str) -> list[dict[str, Any]]:
    if text.lstrip().startswith(("{", "[")):
        return _json_shapes(text)
    shape: dict[str, Any] = {}
    for entry in re.split(r"[,\s]+", re.sub(r"\s*=\s*", "=", text).strip(", ")):
        key, _, value = entry.partition("=")
        if not key or not value or key in shape:
            raise ValueError(f"--shapes {text!r} is neither JSON nor distinct NAME=VALUE pairs like M=1,N=4096,K=4096")
        shape[key] = value
        with contextlib.suppress(ValueError):
            shape[key] = json.loads(value)
    return [shape]


def _json_shapes(text: str) -> list[dict[str, Any]]:
    advice = """--shapes must be a JSON object or an array of objects, such as '{"M": 1, "N": 256, "K": 512}'"""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{advice}: {error}") from None
    shapes = parsed if isinstance(parsed, list) else [parsed]
    if not shapes or not all(isinstance(shape, dict) for shape in shapes):
        raise ValueError(f"{advice}; got {text}")
    return shapes
