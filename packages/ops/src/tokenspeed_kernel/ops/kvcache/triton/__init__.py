"""The names under which tokenspeed-kernel's engines import the public op. The portable kernel is in `store`."""

import torch

from tokenspeed_kernel.ops.kvcache import store_kv_cache
from tokenspeed_kernel.ops.kvcache.formats import Scale

__all__ = ["fused_fp8_set_kv_buffer", "store_kv_cache"]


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
