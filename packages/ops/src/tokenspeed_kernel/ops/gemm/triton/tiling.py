"""Choosing tiles for a problem and a GPU.

The thresholds were fitted on an H200, over ten weight shapes from 512 x 1536 to 28672 x 4096. Other chips get tiles
that fit their shared memory, and have not been timed. CDNA's are sizes that AMD's own Triton products use.
"""

from __future__ import annotations

from typing import NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo

# One step along K reads a full cache line from each row. For FP8 that is also one block of scales.
STEP_BYTES = 128
_MAX_SPLITS = 8
SKINNY_ROWS = 32
_PREFETCH_BYTES = 4 << 20


class Workload(NamedTuple):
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
    fold: int = 0  # 0 takes the tiled kernel, 1 or more the skinny one

    def programs(self, w: Workload) -> int:
        return w.batch * ceil_div(w.M, self.block_m) * ceil_div(w.N, self.block_n) * self.splits


def whole_k(w: Workload, platform: PlatformInfo) -> Tiling:
    """Tiles whose sums do not depend on M: every choice has the same matrix instruction and the same step along K."""
    step = STEP_BYTES // w.itemsize
    small = Tiling(64, 64, step, stages=4)
    if platform.is_cdna3_plus and w.vectorized and w.itemsize < 4 and w.N >= 1024:
        # One size for every M, since no run has shown that two give the same bits.
        return fit(Tiling(128, 128, step, stages=2, warps=8), w, platform)
    large = Tiling(64, 128, step, stages=4) if w.itemsize == 1 else Tiling(128, 128, step, stages=3, warps=8)
    fills_gpu = w.M > 64 and large.programs(w) >= platform.sm_count
    # Only on Hopper has it been shown that the two sizes give the same bits.
    use_large = platform.is_hopper and w.vectorized and w.itemsize < 4 and fills_gpu
    return fit(large if use_large else small, w, platform)


def split_k(w: Workload, platform: PlatformInfo) -> Tiling:
    """Tiles for a small M, with K split until every SM has work."""
    t = _skinny(w, platform) if w.M <= SKINNY_ROWS else Tiling(64, 64, STEP_BYTES // w.itemsize, stages=4)
    # Block scales and 64 rows both put arithmetic between the loads, which a second program on the SM can hide.
    # A plain stream does better with one program and a deep pipeline, and without the second launch.
    streaming = t.fold > 0 and not w.block_scaled
    programs_per_sm, least_bytes = (0.9, 1024) if streaming else (1.6, 256)
    sms = max(platform.sm_count, 1)
    while (
        t.splits < _MAX_SPLITS
        and t.programs(w) < programs_per_sm * sms
        and w.K * w.itemsize >= 2 * t.splits * least_bytes
    ):
        t = t._replace(splits=2 * t.splits)

    # The programs on one SM share its memory, so the more there are, the shallower each one's pipeline.
    if t.programs(w) <= 1.5 * sms and not w.block_scaled:
        t = t._replace(stages=6)
    elif t.programs(w) > 2.5 * sms and t.fold:
        t = t._replace(stages=3)
    return fit(t, w, platform)


def lines_ahead(streams: int, stream_bytes: int) -> int:
    """How many cache lines to prefetch from each row of B and split of K, while the previous kernel ends."""
    lines = min(_PREFETCH_BYTES // streams, stream_bytes) // STEP_BYTES
    return min(next_power_of_2(lines + 1) // 2, 32)


def _skinny(w: Workload, platform: PlatformInfo) -> Tiling:
    rows, step = max(next_power_of_2(w.M), 8), STEP_BYTES // w.itemsize
    if platform.is_cdna3_plus and w.vectorized and not w.block_scaled:
        step *= 2  # Its pipelines are short, so longer steps keep the bytes on their way.
    if not (platform.is_hopper and w.vectorized):
        return Tiling(max(rows, 16), 64, step, stages=4, fold=1)
    # Folding multiplies the programs, and with them the copies of A that pass through L2.
    columns_per_sm = w.N / platform.sm_count
    if w.block_scaled:
        fold = 2 if rows == 8 else 1
    elif rows == 32 and w.itemsize == 2:
        fold, step = 1, 2 * step
    elif rows <= 16 and columns_per_sm <= 48:
        fold = 4
    else:
        fold = 2 if rows == 8 or columns_per_sm < 128 else 1
    return Tiling(rows, 64 // fold, step, stages=4, fold=fold)


def fit(t: Tiling, w: Workload, platform: PlatformInfo) -> Tiling:
    """Shorten the pipeline to what the chip can hold and use."""
    if platform.is_amd or not w.vectorized:  # these loads pass through registers, so depth only adds spills
        has_room = platform.is_cdna4_plus and w.vectorized and t.block_m <= 64
        return t._replace(stages=min(t.stages, 3) if has_room else 2)
    stage_bytes = (t.block_m + t.block_n) * max(t.fold, 1) * t.block_k * w.itemsize
    room = platform.max_shared_memory_per_block * 7 // 8  # the rest is for scales and barriers
    return t._replace(stages=max(min(t.stages, room // stage_bytes), 2))
