"""What `argmax` and `sample` share: the checks of logits and `out`, and the way to a kernel."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.core.dispatch import Dispatcher, PlanCache
from tokenspeed_kernel.ops.core.mutation import mark_written
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.quantization.calling import takes_pdl
from tokenspeed_kernel.ops.sampling import formats
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable, may_overlap
from tokenspeed_kernel.selection import SelectedKernel

_Call = tuple[torch.Tensor, dict[str, Any], torch.Tensor, bool]  # logits, settings, out, enable_pdl

_dispatchers: PlanCache[Dispatcher] = PlanCache()


def check_rows(op: str, logits: torch.Tensor, out: torch.Tensor | None) -> None:
    """Raise unless `logits` is [..., V], and `out` can take an id for each of its rows."""
    if out is not None or not isinstance(logits, torch.Tensor):
        check_tensors(op, {"logits": logits}, {"out": out})
    shape = logits.shape
    if not shape or shape[-1] == 0:
        raise ValueError(f"{op}: logits must be [..., vocabulary] with at least one token, got {describe(logits)}")
    if out is None:
        return
    if out.dtype not in formats.ID_DTYPES or out.shape != shape[:-1]:
        raise ValueError(f"{op}: out must be int32 or int64 of shape {list(shape[:-1])}, got {describe(out)}")
    check_writable(op, "out", out)


def new_ids(logits: torch.Tensor) -> torch.Tensor:
    shape = logits.shape
    return logits.new_empty(shape[0] if len(shape) == 2 else shape[:-1], dtype=torch.int64)


def run(
    mode: str,
    logits: torch.Tensor,
    settings: dict[str, Any],
    out: torch.Tensor | None,
    enable_pdl: bool,
    override: str | None,
    solution: str | None,
) -> torch.Tensor:
    """Run a checked call, whose tensor settings are already vectors."""
    if not logits.numel():
        return new_ids(logits) if out is None else out
    flat = logits.ndim == 2
    ids = out if out is not None and _can_fill(out, logits, settings) else new_ids(logits)
    rows = logits if flat else logits.reshape(-1, logits.shape[-1])
    call = rows, settings, ids if flat else ids.view(-1), enable_pdl
    _dispatcher(mode, logits, override, solution).run(_invoke, call)
    if ids is out:
        mark_written(out)
    return ids if out is None or ids is out else out.copy_(ids)


def _can_fill(out: torch.Tensor, logits: torch.Tensor, settings: dict[str, Any]) -> bool:
    """Whether a kernel can write `out` as a vector, without touching what it has yet to read."""
    for value in settings.values():
        if isinstance(value, torch.Tensor) and may_overlap(out, value):
            return False
    return (out.ndim <= 1 or out.is_contiguous()) and not may_overlap(out, logits)


def _dispatcher(mode: str, logits: torch.Tensor, override: str | None, solution: str | None) -> Dispatcher:
    key = (mode, logits.dtype, logits.device, override, solution)
    return _dispatchers.get(key) or _dispatchers.keep(
        key,
        Dispatcher(
            "sampling",
            mode,
            formats.signature(logits.dtype),
            device=logits.device,
            dtype=logits.dtype,
            shape=lambda call: dict(zip("MV", call[0].shape, strict=True)),
            size=lambda call: call[0].shape,
            traits={},
            solution=solution,
            override=override,
        ),
    )


def _invoke(kernel: SelectedKernel, call: _Call) -> None:
    logits, settings, out, enable_pdl = call
    if enable_pdl and takes_pdl(kernel, enable_pdl):
        settings = settings | {"enable_pdl": True}
    if kernel.spec.mode == "argmax":
        kernel.impl(logits, out=out, **settings)
    else:
        kernel.impl(logits=logits, out=out, **settings)
