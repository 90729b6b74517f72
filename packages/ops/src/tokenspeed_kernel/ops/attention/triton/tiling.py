"""Choosing tiles for a head size and a GPU."""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.operands import Form, Tiling
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo

MANY_ROWS = 128


def choose(form: Form, itemsize: int, rows: int, platform: PlatformInfo) -> Tiling:
    main, rest, value = (max(next_power_of_2(size), 16) for size in (form.main, form.rest, form.v_size))
    if platform.is_cpu:
        return Tiling(16, 32, main, rest, value, per_sm=4)
    return Tiling(16 if rows <= 16 else 64, 32, main, rest, value, per_sm=2)
