"""Named values as the arguments of one `torch.library` op, whose schema can only take them sorted by type."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.core.plain import check_traced

SCHEMA = "str names, Tensor[] tensors, bool[] bools, SymInt[] ints, float[] floats, SymInt[] sequence"

_KINDS = ("tensor", "bool", "int", "float")


def pack(op: str, values: Mapping[str, Any], *, sequence: str, strings: bool = False) -> tuple[Any, ...]:
    """The arguments of `SCHEMA`. The value called `sequence` may be a list of ints, and with `strings` any a string."""
    check_traced(*values.values())
    names = []
    groups: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    items = []
    for name, value in values.items():
        if value is None:
            kind = "none"
        elif name == sequence and isinstance(value, list | tuple):
            kind, items = "sequence", list(value)
        elif strings and isinstance(value, str):
            kind = "=" + value
        else:
            kind = _kind(op, name, value)
            groups[kind].append(value.detach() if kind == "tensor" else value)
        names.append(f"{name}:{kind}")
    return ";".join(names), *groups.values(), items


def unpack(names: str, *groups: Sequence[Any]) -> dict[str, Any]:
    sources = dict(zip((*_KINDS, "sequence"), map(iter, (*groups[:-1], [groups[-1]])), strict=True))
    fields = (field.split(":", 1) for field in names.split(";"))
    return {
        name: None if kind == "none" else kind[1:] if kind[0] == "=" else next(sources[kind]) for name, kind in fields
    }


def _kind(op: str, name: str, value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int | torch.SymInt):
        return "int"
    if isinstance(value, float):
        return "float"
    raise ValueError(f"{op}: {name} must be a tensor or a Python number, not {type(value).__name__}")
