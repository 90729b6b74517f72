"""The portable kernels that convert their result to FP8, for gfx942's own type (e4m3fnuz).

They compile for gfx942 and their logic is checked in the interpreter. They have not run on an AMD GPU.
"""

from functools import partial

import torch

from tokenspeed_kernel.ops.activation.triton.kernels import act_and_mul_quantize_fp8
from tokenspeed_kernel.ops.embedding.triton import register_rope, register_rope_mla, rope, rope_mla
from tokenspeed_kernel.ops.gemm.gfx942 import GFX942
from tokenspeed_kernel.ops.kvcache.triton.store import register_store, store_kv_cache
from tokenspeed_kernel.ops.layernorm.triton.kernels import rmsnorm_quantize_fp8
from tokenspeed_kernel.ops.quantization.triton.epilogue import row_kernel
from tokenspeed_kernel.ops.quantization.triton.fp8 import quantize_with_scale

_fnuz_kernel = partial(row_kernel, on=GFX942, traits={"dtype": {torch.float8_e4m3fnuz}})

_fnuz_kernel(
    "quantization.fp8_with_scale", name="triton_quantize_fp8_with_scale_fnuz", features={"column_major_scales", "pdl"}
)(quantize_with_scale)
_fnuz_kernel("layernorm.rmsnorm_quantize_fp8", name="triton_rmsnorm_quantize_fp8_fnuz")(rmsnorm_quantize_fp8)
_fnuz_kernel("activation.act_and_mul_quantize_fp8", name="triton_act_and_mul_quantize_fp8_fnuz")(
    act_and_mul_quantize_fp8
)
register_rope_mla(name="triton_rope_mla_fnuz", on=GFX942, traits={"quantize_dtype": {torch.float8_e4m3fnuz}})(rope_mla)
register_rope(name="triton_rope_fp8_fnuz", on=GFX942, traits={"conversion": {"fp8_fnuz"}})(rope)
register_store(name="triton_store_kv_cache_fp8_fnuz", on=GFX942, traits={"conversion": {"fp8_fnuz"}})(store_kv_cache)
