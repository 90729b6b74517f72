"""`argmax`."""

from __future__ import annotations

import math

import torch

from tokenspeed_kernel.ops.core.arguments import PDL, Call, Input, Output, Problem, Sizes
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import describe
from tokenspeed_kernel.ops.sampling.formats import ID_DTYPES, LOGIT_DTYPES, signature

IDS = Output("*M", lambda a: torch.int64 if a.out is None else a.out.dtype)

ARGMAX: Op[torch.Tensor] = Op("sampling.argmax", logits=Input("*M V"), out=IDS, enable_pdl=PDL, positional=("logits",))


def check_ids(op: str, a: Call, size: Sizes) -> None:
    """Raise unless each row of logits has a token, and `out` can take its id."""
    if size.V == 0:
        raise ValueError(f"{op}: logits must be [..., vocabulary] with at least one token, got {describe(a.logits)}")
    if a.out is not None and (a.out.dtype not in ID_DTYPES or a.out.shape != size.leading):
        raise ValueError(f"{op}: out must be int32 or int64 of shape {list(size.leading)}, got {describe(a.out)}")


@ARGMAX.check
def _(a: Call, size: Sizes) -> None:
    check_ids("argmax", a, size)
    if a.logits.is_complex():
        raise ValueError(f"argmax: logits must be real, got {a.logits.dtype}")


@ARGMAX.describe
def _(a: Call, size: Sizes) -> Problem | None:
    if a.logits.dtype not in LOGIT_DTYPES and not (a.override or a.solution):
        return None
    return Problem(signature(a.logits.dtype), shape={"M": size.M, "V": size.V})


@ARGMAX.when_empty
@ARGMAX.when_no_kernel
def _(a: Call, ids: torch.Tensor) -> None:
    """There is no row, or no kernel for this dtype or device."""
    if ids.numel():
        ids.copy_(first_best(a.logits))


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
    return ARGMAX.call(logits, out, enable_pdl, override, solution)


def first_best(logits: torch.Tensor) -> torch.Tensor:
    """`argmax` in torch. Its own `argmax` lets NaN win."""
    values = logits.detach().float() if logits.itemsize == 1 else logits.detach()
    if not values.is_floating_point():
        return values.argmax(-1)
    best = values.masked_fill(values.isnan(), -math.inf).amax(-1, keepdim=True)
    return (values == best).byte().argmax(-1)
