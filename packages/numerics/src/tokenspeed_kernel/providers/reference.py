"""The reference kernels, which are the ground truth for every other and what runs on a CPU.

Also the tuner, and the check before a first use.
"""

KERNEL_MODULES: tuple[str, ...] = (
    "tokenspeed_kernel.numerics.activation.gated",
    "tokenspeed_kernel.numerics.attention.merge",
    "tokenspeed_kernel.numerics.attention.reference",
    "tokenspeed_kernel.numerics.embedding.rope",
    "tokenspeed_kernel.numerics.embedding.rope_mla",
    "tokenspeed_kernel.numerics.kvcache.append_kv_cache",
    "tokenspeed_kernel.numerics.kvcache.store_kv_cache",
    "tokenspeed_kernel.numerics.layernorm.norm",
    "tokenspeed_kernel.numerics.moe.reference",
    "tokenspeed_kernel.numerics.moe.routers",
    "tokenspeed_kernel.numerics.quantization.fp8",
    "tokenspeed_kernel.numerics.quantization.int8",
    "tokenspeed_kernel.numerics.quantization.quantize_mx",
    "tokenspeed_kernel.numerics.quantize",
    "tokenspeed_kernel.numerics.reference.gemm",
    "tokenspeed_kernel.numerics.sampling.sample",
    "tokenspeed_kernel.numerics.transform",
)
TUNERS: tuple[str, ...] = ("tokenspeed_kernel.tuning",)
CHECKERS: tuple[str, ...] = ("tokenspeed_kernel.numerics.harness.first_use",)
