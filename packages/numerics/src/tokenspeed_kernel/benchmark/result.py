"""The result of one benchmark case, and the results file."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs.setters import convert
from attrs.validators import deep_mapping, instance_of, optional

from tokenspeed_kernel.selection.files import (
    is_stream,
    load_record,
    load_records,
    plain,
    read_json,
    without_home,
    write_atomically,
)

__all__ = ["BenchmarkResult", "export_results", "import_results"]

_TEXT = instance_of(str)
_NUMBER = instance_of((int, float))
_FLAG = instance_of(bool)


def _latency(value: float | None) -> float:
    """JSON has no infinity, so the latency of a case that raised is stored as null."""
    return math.inf if value is None else value


@attrs.define(on_setattr=attrs.setters.NO_OP)
class BenchmarkResult:
    """One kernel on one format and shape. If the kernel raised, `error` says what and the latencies are infinite."""

    kernel_name: str = attrs.field(validator=_TEXT)
    op_family: str = attrs.field(validator=_TEXT)
    op_mode: str = attrs.field(validator=_TEXT)
    solution: str = attrs.field(validator=_TEXT)
    dtype: str = attrs.field(validator=_TEXT)
    platform_arch: str = attrs.field(validator=_TEXT)
    shape_params: dict[str, Any] = attrs.field(validator=instance_of(dict))
    median_latency_us: float = attrs.field(converter=_latency, validator=_NUMBER)
    p90_latency_us: float = attrs.field(converter=_latency, validator=_NUMBER)
    p99_latency_us: float = attrs.field(converter=_latency, validator=_NUMBER)
    min_latency_us: float = attrs.field(converter=_latency, validator=_NUMBER)
    max_latency_us: float = attrs.field(converter=_latency, validator=_NUMBER)
    tflops: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    bandwidth_gb_s: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    numerics_passed: bool | None = attrs.field(default=None, validator=optional(_FLAG))
    max_abs_diff: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    max_rel_diff: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    timestamp: str = attrs.field(default="", validator=_TEXT)
    num_iters: int = attrs.field(default=0, validator=instance_of(int))
    # A field added from here on needs a default, which is what older files are read with.
    signature: str = attrs.field(default="", validator=_TEXT)
    format_name: str = attrs.field(default="", validator=_TEXT)
    device_name: str = attrs.field(default="", validator=_TEXT)
    timing: str = attrs.field(default="", validator=_TEXT)
    percentiles_us: dict[str, float] = attrs.field(
        factory=dict, validator=deep_mapping(_TEXT, _NUMBER, instance_of(dict))
    )
    ceiling_share: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    selected: bool | None = attrs.field(default=None, validator=optional(_FLAG))
    note: str = attrs.field(default="", validator=_TEXT, converter=without_home, on_setattr=convert)
    error: str | None = attrs.field(default=None, validator=optional(_TEXT), converter=without_home, on_setattr=convert)
    launch_config: dict[str, Any] | None = attrs.field(default=None, validator=optional(instance_of(dict)))
    peak_tflops: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    peak_bandwidth_gb_s: float | None = attrs.field(default=None, validator=optional(_NUMBER))
    # Where a model or an engine makes this call: the fields of `Usage`.
    source: str = attrs.field(default="", validator=_TEXT, converter=without_home, on_setattr=convert)
    part: str = attrs.field(default="", validator=_TEXT)
    phase: str = attrs.field(default="", validator=_TEXT)
    batch: int = attrs.field(default=0, validator=instance_of(int))
    calls: int = attrs.field(default=0, validator=instance_of(int))

    @property
    def failed(self) -> bool:
        """Whether the kernel raised or gave a wrong answer."""
        return self.error is not None or self.numerics_passed is False

    @property
    def timed(self) -> bool:
        """Whether the median is a time to go by: the kernel did not fail, and took from a picosecond to days."""
        return not self.failed and 1e-6 <= self.median_latency_us <= 1e12

    @property
    def op(self) -> str:
        return f"{self.op_family}.{self.op_mode}"

    @property
    def format(self) -> str:
        """The shortest name that the release which wrote the result had for it."""
        return self.format_name or self.signature or self.dtype

    @property
    def device(self) -> str:
        return self.device_name or self.platform_arch

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON values, in which NaN and infinities are None."""
        return {name: plain(value) for name, value in attrs.asdict(self, recurse=False).items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> BenchmarkResult:
        """Unknown fields, which a later release may have written, are ignored."""
        return load_record(cls, data, ignore_unknown=True)


def check_exportable(path: str | os.PathLike[str]) -> None:
    """Lets a command refuse a path before the run instead of losing the results after it."""
    check_output(path, "a results file", import_results)


def check_output(path: str | os.PathLike[str], kind: str, read: Callable[[Path], object]) -> None:
    """Raises ValueError unless the path can be written, and holds nothing or a file of the same `kind`.

    `read` raises ValueError for a file of any other.
    """
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise ValueError(f"Cannot export to {path}: it is a folder; give a file name")
    folder = next(parent for parent in target.parents if parent.exists())
    if not is_stream(target) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"Cannot export to {path}: {folder} is not a writable folder")
    if target.is_file() and target.stat().st_size:
        try:
            read(target)
        except ValueError:
            message = f"Cannot export to {path}: it exists and is not {kind}; give another path, or delete it"
            raise ValueError(message) from None


def same_file(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Whether writing to one path would replace the file at the other, however they are spelled or linked."""
    first, second = Path(one).expanduser().resolve(), Path(other).expanduser().resolve()
    return first.is_file() and second.is_file() and first.samefile(second)


def export_results(results: Iterable[BenchmarkResult], path: str | os.PathLike[str]) -> None:
    """Writes a JSON array. A reader sees the old file or the new one, never a part of either.

    Only a results file is replaced. Any other raises ValueError.
    """
    check_exportable(path)
    text = json.dumps([result.to_dict() for result in results], indent=2, sort_keys=True, allow_nan=False) + "\n"
    write_atomically(text, path)


def import_results(path: str | os.PathLike[str]) -> list[BenchmarkResult]:
    """Reads what `export_results` or `tskernel bench --json` wrote, in this release or another."""
    records = read_json(path, "a JSON results file")
    if not isinstance(records, list):
        raise ValueError(f"Expected a list of results in {path}, got {type(records).__name__}")
    return load_records(BenchmarkResult, records, f"{path}, result")
