"""Choosing tiles for a problem and a GPU."""

from __future__ import annotations

from typing import NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo


class Problem(NamedTuple):
    batch: int
    M: int
    N: int
    K: int
    itemsize: int
    block_scaled: bool
    vectorized: bool  # both operands can be read 16 bytes at a time along K


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int = 4
    splits: int = 1
    fold: int = 0  # 0 takes the tiled kernel, anything else the skinny one


def whole_k(p: Problem, platform: PlatformInfo) -> Tiling:
    return Tiling(64, 64, 128 // p.itemsize, 3)


def split_k(p: Problem, platform: PlatformInfo) -> Tiling:
    if p.M > 32:
        return Tiling(64, 64, 128 // p.itemsize, 3, splits=2)
    return Tiling(max(8, next_power_of_2(p.M)), 32, 128 // p.itemsize, 4, splits=2 if p.K > 256 else 1, fold=2)
