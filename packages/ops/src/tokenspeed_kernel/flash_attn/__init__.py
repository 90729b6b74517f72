"""The forward calls of flash-attn 2 and 3, on tskernel's ops. docs/ops/flash_attn.md has their conventions."""

from tokenspeed_kernel.flash_attn.functions import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
