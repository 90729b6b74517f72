"""The tiles of the FP8 product. They follow from counts of bytes and registers, and have not been timed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_MOST_STAGES = 16
_KEPT_BYTES = 2048  # for barriers and alignment


class Tiling(NamedTuple):
    """Each of `groups` warp groups has 64 rows of a tile, in `pieces` of `width` columns. A step is 128 values of K."""

    groups: int
    pieces: int
    width: int

    def tiles(self, M: int, N: int) -> int:
        return ceil_div(M, 64 * self.groups) * ceil_div(N, self.pieces * self.width)

    def step_bytes(self) -> int:
        return 128 * (64 * self.groups + self.pieces * self.width)

    def stages(self, platform: PlatformInfo) -> int:
        """The steps that fit beside a 16-bit piece of the result for each group."""
        room = platform.max_shared_memory_per_block - _KEPT_BYTES - 2 * 64 * self.groups * self.width
        return min(room // self.step_bytes(), _MOST_STAGES)


# This fills the registers: each thread has 128 sums, and 64 more of the step that is being multiplied.
LARGEST = Tiling(2, 2, 128)
TILINGS = (LARGEST, Tiling(2, 1, 128), Tiling(2, 1, 64), Tiling(1, 1, 128), Tiling(1, 1, 64), Tiling(1, 1, 32))


def choose(M: int, N: int, platform: PlatformInfo) -> Tiling:
    """The tiling under which the busiest SM reads least. At FP8's rate, L2 limits every tile but the largest."""
    return min(TILINGS, key=lambda t: _bytes_per_step(t, M, N, platform))


def launch_configs(signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo) -> list[dict[str, int]]:
    """The runners-up."""
    ranked = sorted(TILINGS, key=lambda t: _bytes_per_step(t, call["M"], call["N"], platform))
    return [t._asdict() for t in ranked[1:4]]


def _bytes_per_step(t: Tiling, M: int, N: int, platform: PlatformInfo) -> int:
    return ceil_div(t.tiles(M, N), platform.sm_count) * t.step_bytes()
