"""The portable kernels that convert their result to FP8, for gfx942's own type (e4m3fnuz).

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

import torch

from tokenspeed_kernel.ops.activation import triton as activation
from tokenspeed_kernel.ops.embedding import triton as embedding
from tokenspeed_kernel.ops.gemm.gfx942 import GFX942
from tokenspeed_kernel.ops.kvcache import triton as kvcache
from tokenspeed_kernel.ops.layernorm import triton as layernorm
from tokenspeed_kernel.ops.triton_support.declare import declare

declare(*layernorm.QUANTIZING, GFX942, {"dtype": {torch.float8_e4m3fnuz}}, "_fnuz")
declare(*activation.QUANTIZING, GFX942, {"dtype": {torch.float8_e4m3fnuz}}, "_fnuz")
declare(*embedding.ROPE_MLA, GFX942, {"quantize_dtype": {torch.float8_e4m3fnuz}}, "_fnuz")
declare(*embedding.ROPE, GFX942, {"conversion": {"fp8_fnuz"}}, "_fp8_fnuz")
declare(*kvcache.STORE, GFX942, {"conversion": {"fp8_fnuz"}}, "_fp8_fnuz")
