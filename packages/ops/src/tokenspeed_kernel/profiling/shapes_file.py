"""The shapes file: a JSON array with one record for each distinct call."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from tokenspeed_kernel.selection.files import read_json


@attrs.frozen
class CapturedShape:
    """A call that was made ``count`` times, first at ``timestamp_ns`` since the Unix epoch.

    ``signature`` and ``options`` tell apart the calls that have the same sizes. A capture may lack them.
    """

    family: str
    mode: str
    kernel_name: str
    dtype: str
    shape_params: dict[str, Any]
    timestamp_ns: int
    count: int = 1
    signature: str = ""
    options: dict[str, Any] = attrs.Factory(dict)


_FIELD_TYPES = {
    "family": str,
    "mode": str,
    "kernel_name": str,
    "dtype": str,
    "shape_params": dict,
    "timestamp_ns": int,
    "count": int,
    "signature": str,
    "options": dict,
}


def _is_written(field: attrs.Attribute[Any], value: object) -> bool:
    return bool(value) or field.name not in ("signature", "options")


def may_hold_shapes(path: Path) -> bool:
    """Whether writing shapes there loses no other kind of file. The start tells, also of one that is half written."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        head = file.read(1 << 16).strip()
    return head in (b"", b"[]") or (head.startswith(b"[") and b'"shape_params"' in head and b'"timestamp_ns"' in head)


def write_shapes(shapes: Iterable[CapturedShape], path: Path) -> None:
    records = (attrs.asdict(shape, recurse=False, filter=_is_written) for shape in shapes)
    lines = ",\n".join(json.dumps(record, sort_keys=True) for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"[\n{lines}\n]\n" if lines else "[]\n", encoding="utf-8")


def read_shapes(path: str | os.PathLike[str]) -> list[CapturedShape]:
    """The records of a shapes file, in its order. Unknown fields are ignored, and a missing ``count`` is 1."""
    records = read_json(path, "a shapes file, which is a JSON array of records")
    if not isinstance(records, list):
        raise ValueError(f"{path} is not a shapes file: expected a JSON array, found {type(records).__name__}")
    return [_parse(record, f"{path}, record {number}") for number, record in enumerate(records, 1)]


def _parse(record: object, where: str) -> CapturedShape:
    if not isinstance(record, dict):
        raise ValueError(f"{where}: expected an object with {', '.join(_FIELD_TYPES)}")
    fields: dict[str, Any] = {"count": 1, "signature": "", "options": {}, **record}
    for name, kind in _FIELD_TYPES.items():
        if name not in fields:
            raise ValueError(f"{where}: {name!r} is missing")
        if type(fields[name]) is not kind:
            raise ValueError(f"{where}: {name!r} must be of type {kind.__name__}, found {fields[name]!r:.60}")
    if fields["count"] < 1:
        raise ValueError(f"{where}: 'count' must be at least 1, found {fields['count']}")
    return CapturedShape(**{name: fields[name] for name in _FIELD_TYPES})
