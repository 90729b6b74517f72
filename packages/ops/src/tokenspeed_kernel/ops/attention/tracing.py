"""Under `torch.compile`, a softmax attention op is one opaque call, which takes its arguments sorted by type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.checks import Call, check_out
from tokenspeed_kernel.ops.attention.formats import output_dtype
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp

_KINDS = ("tensor", "bool", "int", "float")
_SCHEMA = (
    "(str names, Tensor[] tensors, bool[] bools, SymInt[] ints, float[] floats, SymInt[] host_offsets, "
    "str? override, str? solution) -> Tensor[]"
)


def traceable(op: SoftmaxOp) -> Callable[..., Result]:
    """Register the op with torch, and return what stands in for `op.run` in a trace."""
    mode = op.mode

    def run(*args: Any) -> list[torch.Tensor]:
        call = _unpack(*args[:-2])
        result = op.run(call, *args[-2:])
        return [x.contiguous() for x in (result if call["return_lse"] else [result])]

    def describe(*args: Any) -> list[torch.Tensor]:
        call = _unpack(*args[:-2])
        op.check_tensors(call)
        q = call["q"]
        out = q.new_empty((*q.shape[:-1], op.value_dim(call)), dtype=output_dtype(q.dtype))
        return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if call["return_lse"] else [out]

    opaque = torch.library.custom_op(f"tskernel::{mode}", run, mutates_args=(), schema=_SCHEMA)
    opaque.register_fake(describe)

    def trace(call: Call, override: str | None, solution: str | None, out: torch.Tensor | None = None) -> Result:
        values, *lse = opaque(*_pack(mode, call), override, solution)
        if out is not None:
            check_out(mode, out, call["q"], values.shape, values.dtype)
            values = out.copy_(values)
        return (values, *lse) if lse else values

    return trace


def _pack(mode: str, call: Call) -> tuple[Any, ...]:
    names = []
    groups: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
    host_offsets = []
    for name, value in call.items():
        if value is None:
            kind = "none"
        elif name == "cu_seqlens_cpu" and isinstance(value, list | tuple):
            kind, host_offsets = "offsets", list(value)
        else:
            kind = _kind(mode, name, value)
            groups[kind].append(value.detach() if kind == "tensor" else value)
        names.append(f"{name}:{kind}")
    return " ".join(names), *groups.values(), host_offsets


def _kind(mode: str, name: str, value: object) -> str:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int | torch.SymInt):
        return "int"
    if isinstance(value, float):
        return "float"
    raise ValueError(f"{mode}: {name} must be a tensor or a Python number, not {type(value).__name__}")


def _unpack(names: str, *groups: Sequence[Any]) -> Call:
    sources = dict(zip((*_KINDS, "offsets"), map(iter, (*groups[:-1], [groups[-1]])), strict=True))
    fields = (field.split(":") for field in names.split())
    return {name: None if kind == "none" else next(sources[kind]) for name, kind in fields}
