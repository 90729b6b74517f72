"""The portable KV store, and the names under which tokenspeed-kernel's engines import the public op."""

import torch

from tokenspeed_kernel.ops.kvcache import formats, store_kv_cache
from tokenspeed_kernel.ops.kvcache.triton import store
from tokenspeed_kernel.ops.kvcache.triton.slots import Scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.ops.triton_support.declare import declare

__all__ = ["fused_fp8_set_kv_buffer", "store_kv_cache"]

STORE = "kvcache.store_kv_cache", store.store_kv_cache, formats.signature

declare(*STORE, traits={"conversion": {"none"}}, dtypes=(*FLOAT_DTYPES, *FP8_MAX))
declare(*STORE, TRITON, {"conversion": {"fp8"}}, "_fp8")


def fused_fp8_set_kv_buffer(
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    cache_loc: torch.Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
    page_size: int = 16,
    enable_pdl: bool = False,
) -> None:
    """`store_kv_cache`. A paged cache's shape gives its page size, so `page_size` is not read."""
    store_kv_cache(k, v, k_cache, v_cache, cache_loc, k_scale=k_scale, v_scale=v_scale, enable_pdl=enable_pdl)
