"""One row's settings, each of which the kernels get as a number or as a tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

from tokenspeed_kernel.ops.triton_support import jit, tl
from tokenspeed_kernel.ops.triton_support.values import number


class Settings(NamedTuple):
    temperature: Any
    top_k: Any  # 0 where it is off
    top_p: Any
    min_p: Any
    seed: Any
    offset: Any


@jit()
def of_row(
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    strides: Settings,
    row: tl.tensor,
    V: tl.tensor,
) -> Settings:
    row = row.to(tl.int64)
    k = number(top_k, row * strides.top_k)
    return Settings(
        number(temperature, row * strides.temperature).to(tl.float32),
        tl.where((k > 0) & (k < V), k, 0).to(tl.int32),
        number(top_p, row * strides.top_p).to(tl.float32),
        number(min_p, row * strides.min_p).to(tl.float32),
        number(seed, row * strides.seed).to(tl.int64),
        number(offset, row * strides.offset).to(tl.int64),
    )
