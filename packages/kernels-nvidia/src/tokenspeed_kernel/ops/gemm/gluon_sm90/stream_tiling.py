"""The tiles of the streaming FP8 product. The thresholds were fitted on an H200."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_MOST_ROWS, _MOST_COLUMNS = 32, 64


class Tiling(NamedTuple):
    """A tile is `fold` slices of 128 values of K, from `rows` of A and 64 / `fold` of B. A step has `depth` tiles."""

    rows: int
    fold: int
    depth: int
    stages: int

    def grid(self, M: int, N: int) -> tuple[int, int]:
        return ceil_div(N, 64 // self.fold), ceil_div(M, self.rows)


def choose(M: int, N: int, K: int, platform: PlatformInfo, fold: int | None = None) -> Tiling:
    """Folding multiplies the programs, and with them the copies of A that pass through L2. It stops at a full GPU."""
    rows = min(max(next_power_of_2(M), 8), _MOST_ROWS)
    folds = [each for each in (1, 2, 4) if each * rows <= _MOST_COLUMNS]

    def programs(fold: int) -> int:
        across, down = Tiling(rows, fold, 1, 1).grid(M, N)
        return across * down

    if fold not in folds:
        fold = next((each for each in folds if programs(each) >= 0.7 * platform.sm_count), folds[-1])
    if programs(fold) > platform.sm_count:  # Two or three then share an SM's memory.
        return Tiling(rows, fold, 2, 4 if fold * rows <= 32 else 3)
    # The last step overlaps no load, which shows if there are few.
    if 2048 * fold >= K:
        return Tiling(rows, fold, 2, 5)
    return Tiling(rows, fold, 4, 4 if fold * rows <= 32 else 3)


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The folds on either side of the chosen one."""
    sizes = call["M"], call["N"], call["K"]
    own = choose(*sizes, platform).fold
    return [{"fold": fold} for fold in (own // 2, 2 * own) if choose(*sizes, platform, fold).fold == fold]
