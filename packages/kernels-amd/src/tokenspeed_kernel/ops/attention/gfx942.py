"""The portable attention kernels for gfx942's own FP8 type (e4m3fnuz).

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

import torch

from tokenspeed_kernel.ops.attention.triton import balanced, tiled
from tokenspeed_kernel.ops.gemm.gfx942 import GFX942

tiled.register(torch.float8_e4m3fnuz, "_fp8_fnuz", GFX942)
balanced.register(torch.float8_e4m3fnuz, "_fp8_fnuz", GFX942)
