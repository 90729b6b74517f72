"""The options with which a kernel that multiplies matrices is launched."""

from __future__ import annotations

from tokenspeed_kernel.platform import PlatformInfo


def matrix_options(warps: int, stages: int, platform: PlatformInfo, *, fp8: bool = False) -> dict[str, int]:
    """CDNA gets the 16 x 16 instruction, as in AMD's own Triton GEMMs.

    Left alone, Triton picks the instruction by the tile, so the order of a sum would change with the batch.
    """
    options = {"num_warps": warps, "num_stages": stages}
    if platform.is_cdna3_plus:
        options["matrix_instr_nonkdim"] = 16
    if platform.is_cdna3 and fp8:  # A lane then reads 16 bytes of LDS at once, for two instructions.
        options["kpack"] = 2
    return options
