"""The calls in shape captures, as workloads."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

import attrs

from tokenspeed_kernel.benchmark.measure import Usage, Workload, check_recorded_shape
from tokenspeed_kernel.numerics.definition import OpDefinition, find_definition
from tokenspeed_kernel.numerics.harness.classes import call_of
from tokenspeed_kernel.ops.tuning import shape_class
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.profiling import CapturedShape, read_shapes
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.selection.files import printable
from tokenspeed_kernel.signature import FormatSignature, parse_signature

__all__ = ["captured_workloads"]


def captured_workloads(paths: Sequence[str | os.PathLike[str]], platform: PlatformInfo) -> list[Workload]:
    """One for each shape class: its most frequent call, with the count of them all. Warns about what it leaves out."""
    classes: dict[Hashable, list[CapturedShape]] = {}
    left_out: Counter[str] = Counter()
    for record in (record for path in paths for record in _checked(path)):
        try:
            found = shape_class(record.mode, record.shape_params, record.options)
        except TypeError:
            left_out[f"{record.family}.{record.mode}: its shape_params are not all sizes"] += record.count
            continue
        format_key = record.signature or (record.kernel_name, record.dtype)
        classes.setdefault((record.family, record.mode, format_key, found), []).append(record)

    source, workloads = ", ".join(Path(path).name for path in paths), []
    for records in classes.values():
        record, calls = max(records, key=lambda each: each.count), sum(each.count for each in records)
        name = f"{record.family}.{record.mode}"
        try:
            workloads.append(attrs.evolve(_workload(record, platform), usage=Usage(source, name, calls=calls)))
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            left_out[f"{name}: {f'its shape lacks {error}' if isinstance(error, KeyError) else error}"] += calls
    for reason, calls in left_out.items():
        warnings.warn(f"{source}: {calls} of the calls are left out, of {printable(reason)}", stacklevel=2)
    if not workloads:
        raise ValueError(f"{source} holds no call that can be made again")
    return workloads


def _checked(path: str | os.PathLike[str]) -> list[CapturedShape]:
    records = read_shapes(path)
    for number, record in enumerate(records, 1):
        for sizes in record.shape_params, record.options:
            check_recorded_shape(sizes, f"{path}, record {number}")
    return records


def _workload(record: CapturedShape, platform: PlatformInfo) -> Workload:
    op = find_definition(record.family, record.mode)
    if op is None or op.generator is None:
        raise ValueError("it has no definition to make inputs with")
    options = dict(record.options)
    if record.signature:
        signature = parse_signature(record.signature)
    else:
        signature, variants = _guess_format(op, record, platform)
        if variants:
            options.setdefault(op.variant_trait, variants[0])
    return Workload(op, signature, call_of(op, signature, record.shape_params, options, platform))


def _guess_format(op: OpDefinition, record: CapturedShape, platform: PlatformInfo) -> tuple[FormatSignature, list[str]]:
    """A record without a signature has its kernel and one dtype to go by."""
    spec, formats = KernelRegistry.get().get_by_name(record.kernel_name), op.formats(platform)
    usual = [formats[name] for name in op.headline if name in formats]
    for signature in [*usual, *formats.values(), *sorted(spec.format_signatures if spec else (), key=str)]:
        has_dtype = any(str(tensor.storage_dtype) == record.dtype for _, tensor in signature.roles)
        if has_dtype and (spec is None or signature in spec.format_signatures):
            return signature, op.variants_of(spec)
    raise ValueError(f"it has no format with {record.dtype}")
