"""Choosing tiles for a problem and a GPU: a `Tiling` for the kernels of `matmul.py`, and a `Tile` for `mainloop.py`.

The thresholds were fitted on an H200, those of `Tiling` over ten weight shapes from 512 x 1536 to 28672 x 4096. Other
chips get tiles that fit their shared memory, and have not been timed. CDNA's are sizes that AMD's own Triton GEMMs use.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

# One step along K reads a full cache line from each row. For FP8 that is also one block of scales.
_STEP_BYTES = 128
_MAX_SPLITS = 8
_MAX_SLICES = 16
_SKINNY_ROWS = 32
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
    """Tiles whose results do not depend on M: all have the same matrix instruction and the same step along K."""
    step = _STEP_BYTES // w.itemsize
    small = Tiling(64, 64, step, stages=4)
    if platform.is_cdna3_plus and w.vectorized and w.itemsize < 4 and w.N >= 1024:
        # One size for every M, since no run has shown that two give the same bits.
        return _fit_tiling(Tiling(128, 128, step, stages=2, warps=8), w, platform)
    large = Tiling(64, 128, step, stages=4) if w.itemsize == 1 else Tiling(128, 128, step, stages=3, warps=8)
    fills_gpu = w.M > 64 and large.programs(w) >= platform.sm_count
    # Only on Hopper has it been shown that the two sizes give the same bits.
    use_large = platform.is_hopper and w.vectorized and w.itemsize < 4 and fills_gpu
    return _fit_tiling(large if use_large else small, w, platform)


def split_k(w: Workload, platform: PlatformInfo) -> Tiling:
    """Tiles for a small M, with K split until every SM has work."""
    t = _skinny(w, platform) if w.M <= _SKINNY_ROWS else Tiling(64, 64, _STEP_BYTES // w.itemsize, stages=4)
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
    return _fit_tiling(t, w, platform)


def lines_ahead(streams: int, stream_bytes: int) -> int:
    """How many cache lines to prefetch from each row of B and split of K, while the previous kernel ends."""
    lines = min(_PREFETCH_BYTES // streams, stream_bytes) // _STEP_BYTES
    return min(next_power_of_2(lines + 1) // 2, 32)


def _skinny(w: Workload, platform: PlatformInfo) -> Tiling:
    rows, step = max(next_power_of_2(w.M), 8), _STEP_BYTES // w.itemsize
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


def _fit_tiling(t: Tiling, w: Workload, platform: PlatformInfo) -> Tiling:
    """Shorten the pipeline to what the chip can hold and use."""
    if platform.is_amd or not w.vectorized:  # these loads pass through registers, so depth only adds spills
        has_room = platform.is_cdna4_plus and w.vectorized and t.block_m <= 64
        return t._replace(stages=min(t.stages, 3) if has_room else 2)
    stage_bytes = (t.block_m + t.block_n) * max(t.fold, 1) * t.block_k * w.itemsize
    room = platform.max_shared_memory_per_block * 7 // 8  # the rest is for scales and barriers
    return t._replace(stages=max(min(t.stages, room // stage_bytes), 2))


# What tuning may try in place of the tilings above, as rows, columns, stages and warps. Each suits every call of its
# shape class. An FP8 accumulator is held twice, so its tiles are smaller.
_WHOLE_16_BIT = ((64, 128, 4, 4), (128, 128, 4, 8), (128, 256, 3, 8))
_WHOLE_FP8 = ((64, 64, 4, 4), (64, 128, 4, 4), (128, 128, 4, 8), (128, 64, 4, 4))
# A wave has 64 lanes of up to 512 registers, and a step of the largest tile fills gfx942's 64 KB of LDS.
_CDNA_16_BIT = ((64, 64, 2, 4), (64, 128, 2, 4), (128, 128, 2, 4), (256, 128, 2, 8), (256, 256, 2, 8))
_CDNA_FP8 = ((64, 64, 2, 4), (64, 128, 2, 4), (128, 128, 2, 4), (256, 128, 2, 8))
_SPLIT = ((64, 32, 4), (64, 64, 4), (64, 128, 4), (128, 128, 8))
_SPLITS = (1, 2, 4, 8)


def whole_k_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    w = _workload(signature, call)
    if w is None or w.M <= _SKINNY_ROWS:
        return []
    narrow, wide = (_CDNA_FP8, _CDNA_16_BIT) if platform.is_cdna3_plus else (_WHOLE_FP8, _WHOLE_16_BIT)
    tiles = narrow if w.itemsize == 1 else wide
    tilings = (Tiling(m, n, _STEP_BYTES // w.itemsize, stages, warps) for m, n, stages, warps in tiles)
    useful = (t for t in tilings if t.block_m <= w.M and t.programs(w) >= 0.6 * platform.sm_count)
    return _configs(useful, whole_k(w, platform), w, platform)


def split_k_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    w = _workload(signature, call)
    if w is None:
        return []
    return _configs(_with_splits(_unsplit(w, platform), w, platform), split_k(w, platform), w, platform)


def _workload(signature: FormatSignature, call: Mapping[str, Any]) -> Workload | None:
    """None if the tiles are not what limits such a GEMM: float32, or rows that cannot be read 16 bytes at a time."""
    b = signature.format_for("b")
    if b is None or b.storage_dtype.itemsize > 2 or call["K"] % 16:
        return None
    block_scaled = b.scale is not None and b.scale.granularity == "block"
    return Workload(call.get("B", 1), call["M"], call["N"], call["K"], b.storage_dtype.itemsize, block_scaled, True)


def _unsplit(w: Workload, platform: PlatformInfo) -> Iterator[Tiling]:
    step = _STEP_BYTES // w.itemsize
    if w.M > _SKINNY_ROWS:
        yield from (Tiling(m, n, step, 4, warps) for m, n, warps in _SPLIT if m <= w.M)
        return
    rows = max(next_power_of_2(w.M), 8 if platform.is_hopper else 16)
    for fold in (1, 2, 4):
        if fold * rows <= 64:
            yield Tiling(rows, 64 // fold, step, 4, fold=fold)
    if not w.block_scaled:  # which fixes the step at one block
        yield Tiling(rows, 64, 2 * step, 4, fold=1)


def _with_splits(tilings: Iterable[Tiling], w: Workload, platform: PlatformInfo) -> Iterator[Tiling]:
    """For each, the two smallest splits that come near filling the GPU, at the depths of pipeline that may suit."""
    sms = max(platform.sm_count, 1)
    for t in tilings:
        steps = w.K // (t.block_k * max(t.fold, 1))
        possible = [t._replace(splits=splits) for splits in _SPLITS if splits == 1 or 2 * splits <= steps]
        filling = [each for each in possible if each.programs(w) >= 0.6 * sms] or possible[-1:]
        for each in itertools.islice(filling, 2):
            if each is filling[0] or each.programs(w) <= 4 * sms:
                # The programs on an SM share its memory. One that streams alone there wants all of it.
                alone, crowded = each.programs(w) <= sms and not w.block_scaled, each.programs(w) > 2 * sms
                depths = (6,) if alone else (3, 4) if crowded else (4, 6)
                yield from (each._replace(stages=stages) for stages in depths)


def _configs(tilings: Iterable[Tiling], default: Tiling, w: Workload, platform: PlatformInfo) -> list[dict[str, int]]:
    return [t._asdict() for t in dict.fromkeys(_fit_tiling(t, w, platform) for t in tilings) if t != default]


class Operands(NamedTuple):
    weights: str  # their format
    K: int
    dtype: torch.dtype  # of the activations


class Tile(NamedTuple):
    tokens: int  # rows of the activations
    rows: int  # rows of the weights
    block_k: int
    stages: int
    warps: int = 4
    slices: int = 1  # of K, which are summed apart
    order: str = "natural"  # see `dequant.reorder`
    drain: bool = False  # each step waits for its own dot


def token_tile(rows: float, largest: int, platform: PlatformInfo) -> int:
    """The smallest tile that holds this many rows of activations, up to `largest`. Only Hopper gets the large ones."""
    least = 8 if platform.is_nvidia else 16
    return min(max(next_power_of_2(round(rows)), least), largest if platform.is_hopper else min(largest, 64))


def fit(t: Tile, weight_bytes: float, platform: PlatformInfo, token_bytes: int = 2) -> Tile:
    """Shorten the pipeline to what the chip can hold and use."""
    if platform.is_amd:  # these loads pass through registers, so depth only adds spills
        return t._replace(rows=min(t.rows, 128 if t.tokens > 32 else 64), warps=min(t.warps, 4), stages=2)
    stage_bytes = t.block_k * (t.tokens * token_bytes + t.rows * weight_bytes)
    room = platform.max_shared_memory_per_block * 15 // 16  # the rest is for scales
    return t._replace(stages=max(min(t.stages, int(room // stage_bytes)), 2))


def without_wgmma(t: Tile, platform: PlatformInfo) -> Tile:
    """The same work for each warp, in programs of two. From Triton 3.8 on, four would take wgmma even for 8 tokens.

    Weights that are dequantized in registers are then up to a third slower.
    """
    return t._replace(rows=2 * t.rows // t.warps, warps=2) if platform.is_hopper else t


@functools.cache
def _ptxas_guards_operands() -> bool:
    """An older one dequantizes the next step's weights into registers that a wgmma in flight has yet to read."""
    try:
        from triton.backends.nvidia.compiler import get_ptxas

        return tuple(map(int, get_ptxas(90).version.split(".")[:2])) >= (13, 4)
    except Exception:
        return False


def order_for(tokens: int, name: str, platform: PlatformInfo) -> str:
    """Hopper takes wgmma from 32 tokens on. Blackwell's data-centre chips and AMD's deal out a row in other ways."""
    if name == "mxfp8" or not platform.is_nvidia or platform.arch_version.major in (10, 11):
        return "natural"
    return "wgmma" if platform.is_hopper and tokens > 16 else "mma"


def microscaled(tokens: int, o: Operands, platform: PlatformInfo, *, wide: bool = True) -> Tile:
    """A warp's copy of the tokens serves all its weight rows. `wide` says that there are tiles for two on an SM."""
    if platform.is_cpu:  # small tests reach every order
        return Tile(tokens, 128, 128, stages=2, order={16: "mma", 32: "natural"}.get(tokens, "wgmma"))
    packed = o.weights != "mxfp8"
    if tokens == 8 and packed and o.K % 256 == 0:
        t = Tile(8, 64, 256, stages=3, warps=2)
    elif tokens == 8:
        t = without_wgmma(Tile(8, 64, 128, stages=3), platform)
    elif tokens <= 32:  # Two warps are too few for wgmma, which keeps 16 tokens on mma.sync.
        t = Tile(tokens, 128, 128, stages=3, warps=tokens // 8)
    else:  # Converting to float16 or TF32 takes the registers that 32 rows to a warp need.
        wide = wide and packed and tokens == 128 and o.dtype != torch.float16
        # Two programs with 32 rows to a warp share an SM, and one dequantizes while the other multiplies.
        t = Tile(128, 128, 128, stages=2) if wide else Tile(tokens, 128, 128, stages=3, warps=8)
    if platform.is_amd and o.dtype == torch.float16 and o.weights != "nvfp4":  # Both sides pass through LDS as float32.
        t = t._replace(rows=min(t.rows, 64))
    drain = platform.is_hopper and t.warps >= 4 and not _ptxas_guards_operands()
    t = t._replace(order=order_for(tokens, o.weights, platform), drain=drain)
    return fit(t, 1 / FORMATS[o.weights].per_byte, platform)


def microscaled_whole_k(M: int, N: int, o: Operands, platform: PlatformInfo) -> Tile:
    """Tiles whose results do not depend on M: all have the same matrix instruction and the same order along K."""
    tiles = ceil_div(M, 128) * ceil_div(N, 128)
    large = platform.is_hopper and M > 64 and 2 * tiles > platform.sm_count
    return microscaled(128 if large else 64, o, platform, wide=tiles > platform.sm_count)


def microscaled_split_k(M: int, N: int, o: Operands, platform: PlatformInfo) -> Tile:
    """Tiles for a small M, with K split until each SM has enough warps to keep dequantizing."""
    t = microscaled(token_tile(M, 128, platform), o, platform, wide=False)
    warps = ceil_div(M, t.tokens) * ceil_div(N, t.rows) * t.warps
    # Warps with 16 weight rows are lighter, so it takes twice as many. Those with 128 tokens fill an SM as they are.
    wanted = max(platform.sm_count, 1) * (14 if t.rows == 16 * t.warps and t.tokens < 128 else 7)
    while t.slices < _MAX_SLICES and warps * t.slices < wanted and 4 * t.slices * t.block_k <= o.K:
        t = t._replace(slices=2 * t.slices)
    return t
