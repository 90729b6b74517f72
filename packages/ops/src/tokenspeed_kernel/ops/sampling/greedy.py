"""`argmax`."""

from __future__ import annotations

import math

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.mutation import copy_into
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.sampling import formats
from tokenspeed_kernel.ops.sampling.calling import check_rows, new_ids, run
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.selection import NoKernelFoundError, explain


def argmax(
    logits: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
    solution: str | None = None,
    override: str | None = None,
    enable_pdl: bool = False,
) -> torch.Tensor:
    """The id of the largest value in each row of logits [..., V], as int64 [...] or in `out` (int32 or int64).

    Ties go to the lowest id and NaN ranks below -inf, so an id is always in range. Where no kernel fits and none was
    asked for, torch gives the same answer.
    """
    if not are_plain(logits, out):
        return call_plain(argmax, locals())
    check_rows("argmax", logits, out)
    if logits.is_complex():
        raise ValueError(f"argmax: logits must be real, got {logits.dtype}")
    if not is_compiling():
        return _argmax(logits, out, enable_pdl, override, solution)
    ids: torch.Tensor = _traced(logits.detach(), enable_pdl, override, solution)
    return copy_into("argmax", "out", out, ids)


def first_best(logits: torch.Tensor) -> torch.Tensor:
    """`argmax` in torch. Its own `argmax` lets NaN win."""
    values = logits.detach().float() if logits.itemsize == 1 else logits.detach()
    if not values.is_floating_point():
        return values.argmax(-1)
    best = values.masked_fill(values.isnan(), -math.inf).amax(-1, keepdim=True)
    return (values == best).byte().argmax(-1)


def _argmax(
    logits: torch.Tensor, out: torch.Tensor | None, enable_pdl: bool, override: str | None, solution: str | None
) -> torch.Tensor:
    if logits.dtype in formats.LOGIT_DTYPES or override or solution:
        try:
            return run("argmax", logits, {}, out, enable_pdl, override, solution)
        except NoKernelFoundError:
            if override or solution or _is_overridden(logits):
                raise
    ids = first_best(logits)
    return ids if out is None else out.copy_(ids)


def _is_overridden(logits: torch.Tensor) -> bool:
    """Whether a scope, the environment or the configuration file names a kernel."""
    platform = platform_for_device(logits.device)
    return explain("sampling", "argmax", formats.signature(logits.dtype), platform=platform).override is not None


@torch.library.custom_op("tskernel::argmax", mutates_args=())
def _traced(logits: torch.Tensor, enable_pdl: bool, override: str | None, solution: str | None) -> torch.Tensor:
    return _argmax(logits, None, enable_pdl, override, solution).contiguous()


@_traced.register_fake
def _(logits: torch.Tensor, *_: object) -> torch.Tensor:
    return new_ids(logits)
