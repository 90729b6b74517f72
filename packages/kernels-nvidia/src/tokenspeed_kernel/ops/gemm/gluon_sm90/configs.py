"""The tiles of the two GEMMs of one-byte operands. The thresholds were fitted on an H200."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_MOST_STAGES = 12
_TURN_CYCLES = 80  # that taking turns adds to a step
_KEPT_BYTES = 512  # for barriers and alignment
_MOST_ROWS, _MOST_COLUMNS = 32, 64  # of a skinny tile


class Tiling(NamedTuple):
    """A tile is `groups` times 64 rows by `pieces` of `width` columns. A step is 128 bytes of K.

    There are two warp groups. Each has 64 rows of its own, or else every second step.
    """

    groups: int
    pieces: int
    width: int

    def tiles(self, M: int, N: int) -> int:
        return ceil_div(M, 64 * self.groups) * ceil_div(N, self.pieces * self.width)

    def step_bytes(self) -> int:
        return 128 * (64 * self.groups + self.pieces * self.width)

    def stages(self, platform: PlatformInfo) -> int:
        """The steps that fit beside a 16-bit piece of the result for each 64 rows, and any accumulator handed over.

        The count is even, so that a slot always belongs to the same group when they take turns.
        """
        beside = 64 * self.width * (4 if self.groups == 2 else 6)
        room, scales = platform.max_shared_memory_per_block - _KEPT_BYTES - beside, 4 * (64 * self.groups + 2)
        return min(room // (self.step_bytes() + scales) // 2 * 2, _MOST_STAGES)

    def step_cycles(self) -> int:
        """Shared memory moves 128 bytes a cycle, and limits every tile. Each wgmma reads both its operands from it."""
        return (
            self.step_bytes() // 128 + self.groups * self.pieces * (64 + self.width) + _TURN_CYCLES * (2 - self.groups)
        )


# This fills the registers: each thread has 128 accumulators, and 64 more of the step that is being multiplied.
LARGEST = Tiling(2, 2, 128)
TILINGS = (LARGEST, Tiling(2, 1, 128), Tiling(2, 1, 64), Tiling(1, 1, 128), Tiling(1, 1, 64), Tiling(1, 1, 32))


def choose(M: int, N: int, platform: PlatformInfo) -> Tiling:
    """The tiling under which the busiest SM ends first."""
    return min(TILINGS, key=lambda t: _cycles(t, M, N, platform))


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The runners-up."""
    ranked = sorted(TILINGS, key=lambda t: _cycles(t, call["M"], call["N"], platform))
    return [t._asdict() for t in ranked[1:3]]


def _cycles(t: Tiling, M: int, N: int, platform: PlatformInfo) -> int:
    return ceil_div(t.tiles(M, N), platform.sm_count) * t.step_cycles()


class SkinnyTiling(NamedTuple):
    """A tile is `fold` slices of 128 values of K, from `rows` of A and 64 / `fold` of B. A step has `depth` tiles."""

    rows: int
    fold: int
    depth: int
    stages: int

    def grid(self, M: int, N: int) -> tuple[int, int]:
        return ceil_div(N, 64 // self.fold), ceil_div(M, self.rows)


def choose_skinny(M: int, N: int, K: int, platform: PlatformInfo, fold: int | None = None) -> SkinnyTiling:
    """Folding multiplies the programs, and with them the copies of A that pass through L2. It stops at a full GPU."""
    rows = min(max(next_power_of_2(M), 8), _MOST_ROWS)
    folds = [each for each in (1, 2, 4) if each * rows <= _MOST_COLUMNS]

    def programs(fold: int) -> int:
        across, down = SkinnyTiling(rows, fold, 1, 1).grid(M, N)
        return across * down

    if fold not in folds:
        fold = next((each for each in folds if programs(each) >= 0.7 * platform.sm_count), folds[-1])
    if programs(fold) > platform.sm_count:  # Two or three then share an SM's memory.
        return SkinnyTiling(rows, fold, 2, 4 if fold * rows <= 32 else 3)
    # The last step overlaps no load, which shows if there are few.
    if 2048 * fold >= K:
        return SkinnyTiling(rows, fold, 2, 5)
    return SkinnyTiling(rows, fold, 4, 4 if fold * rows <= 32 else 3)


def skinny_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The folds on either side of the chosen one."""
    sizes = call["M"], call["N"], call["K"]
    own = choose_skinny(*sizes, platform).fold
    return [{"fold": fold} for fold in (own // 2, 2 * own) if choose_skinny(*sizes, platform, fold).fold == fold]
