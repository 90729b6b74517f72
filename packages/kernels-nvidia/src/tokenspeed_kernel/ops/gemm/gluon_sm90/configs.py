"""The tiles of the FP8 product."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_MOST_STAGES = 12
_TURN_CYCLES = 80  # that taking turns adds to a step, as fitted on an H200
_KEPT_BYTES = 512  # for barriers and alignment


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
        """The steps that fit beside a 16-bit piece of the result for each 64 rows, and any sums that are handed over.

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


# This fills the registers: each thread has 128 sums, and 64 more of the step that is being multiplied.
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
