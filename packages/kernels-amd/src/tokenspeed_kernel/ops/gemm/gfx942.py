"""The portable FP8 GEMMs in gfx942's own FP8 type (e4m3fnuz).

One operand may be e4m3fn, as a checkpoint's weights are.

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

import attrs
import torch

from tokenspeed_kernel.ops.gemm.triton.matmul import register_fp8
from tokenspeed_kernel.ops.gemm.triton.w8a8 import register_small_blocks
from tokenspeed_kernel.ops.triton_support import FP8_TRITON
from tokenspeed_kernel.platform import ArchVersion

GFX942 = attrs.evolve(
    FP8_TRITON, vendors=frozenset({"amd"}), min_arch_version=ArchVersion(9, 4), max_arch_version=ArchVersion(9, 4)
)

register_fp8(torch.float8_e4m3fnuz, GFX942, "_fnuz", mixes_with=torch.float8_e4m3fn)
register_small_blocks(torch.float8_e4m3fnuz, GFX942, "_fnuz", mixes_with=torch.float8_e4m3fn)
