"""The portable kernels that convert their result to FP8, for gfx942's own type (e4m3fnuz).

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

from functools import partial

import torch

from tokenspeed_kernel.ops.activation.triton.kernels import act_and_mul_quantize_fp8
from tokenspeed_kernel.ops.embedding import triton as embedding
from tokenspeed_kernel.ops.gemm.gfx942 import GFX942
from tokenspeed_kernel.ops.kvcache import triton as kvcache
from tokenspeed_kernel.ops.layernorm.triton.kernels import rmsnorm_quantize_fp8
from tokenspeed_kernel.ops.quantization.triton.epilogue import row_kernel
from tokenspeed_kernel.ops.quantization.triton.fp8 import quantize_with_scale
from tokenspeed_kernel.ops.triton_support.declare import declare

_fnuz_kernel = partial(row_kernel, on=GFX942, traits={"dtype": {torch.float8_e4m3fnuz}})

_fnuz_kernel(
    "quantization.fp8_with_scale", name="triton_quantize_fp8_with_scale_fnuz", features={"column_major_scales", "pdl"}
)(quantize_with_scale)
_fnuz_kernel("layernorm.rmsnorm_quantize_fp8", name="triton_rmsnorm_quantize_fp8_fnuz")(rmsnorm_quantize_fp8)
_fnuz_kernel("activation.act_and_mul_quantize_fp8", name="triton_act_and_mul_quantize_fp8_fnuz")(
    act_and_mul_quantize_fp8
)
declare(*embedding.ROPE_MLA, GFX942, {"quantize_dtype": {torch.float8_e4m3fnuz}}, "_fnuz")
declare(*embedding.ROPE, GFX942, {"conversion": {"fp8_fnuz"}}, "_fp8_fnuz")
declare(*kvcache.STORE, GFX942, {"conversion": {"fp8_fnuz"}}, "_fp8_fnuz")
