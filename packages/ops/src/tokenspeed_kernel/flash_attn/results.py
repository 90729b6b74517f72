"""The attention ops' results in flash-attn's layouts."""

from __future__ import annotations

import math
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.formats import output_dtype
from tokenspeed_kernel.ops.core.mutation import copy_each
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable


def check_results(op: str, q: torch.Tensor, v: torch.Tensor, out: Any, fa_version: Any) -> None:
    if type(fa_version) is not int or fa_version not in (2, 3, 4):
        raise ValueError(f"{op}: fa_version must be 2, 3 or 4, got {describe(fa_version)}")
    if out is None:
        return
    check_tensors(op, {"q": q, "out": out}, {})
    shape, dtype = [*q.shape[:-1], v.shape[-1]], output_dtype(q.dtype)
    if list(out.shape) != shape or out.dtype != dtype:
        raise ValueError(f"{op}: out must be a {dtype} tensor of shape {shape}, got {describe(out)}")
    check_writable(op, "out", out)


def as_flash_attn(op: str, result: Any, q: torch.Tensor, out: torch.Tensor | None, fa_version: int) -> Any:
    """The output gets q's leading axes, and the LSE has its heads before its queries."""
    rows, lse = result if isinstance(result, tuple) else (result, None)
    rows = rows.unflatten(0, q.shape[:-2])
    if out is not None:
        rows = copy_each(op, {"out": out}, [rows])[0] if torch.compiler.is_compiling() else out.copy_(rows)
    if lse is None:
        return rows
    lse = lse.unflatten(0, q.shape[:-2]).transpose(-1, -2).contiguous()
    # For a query that sees no key, flash-attn 2 has the opposite sign.
    return rows, lse.masked_fill(lse == -math.inf, math.inf) if fa_version == 2 else lse
