"""The scales of q, k and v: a number, or on the device one factor for all, for each KV head, or for each request's."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Scale
from tokenspeed_kernel.ops.triton_support import jit, tl


class HeadFactors(NamedTuple):
    """[requests, KV heads]."""

    data: Any
    request_stride: int
    head_stride: int


def split_scale(scale: Scale) -> tuple[float, HeadFactors | torch.Tensor | None]:
    """The part of a scale that the host knows, and the part for `load_factor`."""
    if not isinstance(scale, torch.Tensor):
        return 1.0 if scale is None else float(scale), None
    return 1.0, scale if scale.numel() == 1 else HeadFactors(scale, *(0, *scale.stride())[-2:])


@jit()
def load_factor(factor: HeadFactors | tl.tensor | None, request: tl.tensor, kv_head: tl.tensor) -> tl.tensor:
    """1 for None. Pass a negative request for rows without keys, whose own factor may be missing or NaN."""
    if factor is None:
        return 1.0
    elif isinstance(factor, tl.tensor):
        return tl.load(factor)
    else:
        offset = request.to(tl.int64) * factor.request_stride + kv_head.to(tl.int64) * factor.head_stride
        return tl.load(factor.data + offset, mask=request >= 0, other=1.0)


@jit()
def times(
    number: tl.tensor,
    first: HeadFactors | tl.tensor | None,
    second: HeadFactors | tl.tensor | None,
    request: tl.tensor,
    kv_head: tl.tensor,
) -> tl.tensor:
    return number * load_factor(first, request, kv_head) * load_factor(second, request, kv_head)
