"""Under `torch.compile`, a softmax attention op is one opaque call, which takes its arguments sorted by type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tokenspeed_kernel.ops import packing
from tokenspeed_kernel.ops.attention.checks import Call, check_out
from tokenspeed_kernel.ops.attention.formats import output_dtype
from tokenspeed_kernel.ops.attention.softmax_op import Result, SoftmaxOp
from tokenspeed_kernel.ops.core.mutation import copy_into

_SCHEMA = f"({packing.SCHEMA}, str? override, str? solution) -> Tensor[]"


def traceable(op: SoftmaxOp) -> Callable[..., Result]:
    """Register the op with torch, and return what stands in for `op.run` in a trace."""
    mode = op.mode

    def run(*args: Any) -> list[torch.Tensor]:
        call = packing.unpack(*args[:-2])
        result = op.run(call, *args[-2:])
        return [x.contiguous() for x in (result if call["return_lse"] else [result])]

    def describe(*args: Any) -> list[torch.Tensor]:
        call = packing.unpack(*args[:-2])
        op.check_tensors(call)
        q = call["q"]
        out = q.new_empty((*q.shape[:-1], op.value_dim(call)), dtype=output_dtype(q.dtype))
        return [out, q.new_empty(q.shape[:-1], dtype=torch.float32)] if call["return_lse"] else [out]

    opaque = torch.library.custom_op(f"tskernel::{mode}", run, mutates_args=(), schema=_SCHEMA)
    opaque.register_fake(describe)

    def trace(call: Call, override: str | None, solution: str | None, out: torch.Tensor | None = None) -> Result:
        values, *lse = opaque(*packing.pack(mode, call, sequence="cu_seqlens_cpu"), override, solution)
        if out is not None:
            check_out(mode, out, call["q"], values.shape, values.dtype)
            values = copy_into(mode, "out", out, values)
        return (values, *lse) if lse else values

    return trace
