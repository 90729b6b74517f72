"""The portable attention kernels for gfx942's own FP8 type (e4m3fnuz).

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

from functools import partial

import torch

from tokenspeed_kernel.ops.attention.formats import fp8_signatures
from tokenspeed_kernel.ops.attention.triton.registration import register_attention
from tokenspeed_kernel.ops.gemm.gfx942 import GFX942

register_attention(partial(fp8_signatures, fp8=torch.float8_e4m3fnuz), GFX942, "_fp8_fnuz")
