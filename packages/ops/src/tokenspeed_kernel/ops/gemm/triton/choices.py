"""The tiles that tuning may try in place of those from `tiling.py`. Each suits every call of its shape class."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenspeed_kernel.ops.gemm.triton.tiling import (
    SKINNY_ROWS,
    STEP_BYTES,
    Tiling,
    Workload,
    fit,
    split_k,
    whole_k,
)
from tokenspeed_kernel.ops.tensors import next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

# Rows, columns, stages and warps. Sums of FP8 products are held twice, so their tiles are smaller.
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
    if w is None or w.M <= SKINNY_ROWS:
        return []
    narrow, wide = (_CDNA_FP8, _CDNA_16_BIT) if platform.is_cdna3_plus else (_WHOLE_FP8, _WHOLE_16_BIT)
    tiles = narrow if w.itemsize == 1 else wide
    tilings = (Tiling(m, n, STEP_BYTES // w.itemsize, stages, warps) for m, n, stages, warps in tiles)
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
    """None if the tiles are not what limits such a product: float32, or rows that cannot be read 16 bytes at a time."""
    b = signature.format_for("b")
    if b is None or b.storage_dtype.itemsize > 2 or call["K"] % 16:
        return None
    block_scaled = b.scale is not None and b.scale.granularity == "block"
    return Workload(call.get("B", 1), call["M"], call["N"], call["K"], b.storage_dtype.itemsize, block_scaled, True)


def _unsplit(w: Workload, platform: PlatformInfo) -> Iterator[Tiling]:
    step = STEP_BYTES // w.itemsize
    if w.M > SKINNY_ROWS:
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
    return [t._asdict() for t in dict.fromkeys(fit(t, w, platform) for t in tilings) if t != default]
