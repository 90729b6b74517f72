"""`store_kv_cache`."""

from __future__ import annotations

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.kvcache import eager, tracing
from tokenspeed_kernel.ops.kvcache.operands import Scale


def store_kv_cache(
    k_src: torch.Tensor,
    v_src: torch.Tensor,
    k_dst: torch.Tensor,
    v_dst: torch.Tensor,
    loc: torch.Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> None:
    """Write token i's keys and values into slot `loc[i]` of the caches. A slot outside the cache is skipped.

    The sources are [T, H, D] or [T, H * D]. The caches are [slots, H, D], [slots, H * D] or [pages, P, H, D], where
    slot = page * P + offset. They have the sources' dtype, or are FP8 and get `x / scale`, saturated.
    """
    if not are_plain(k_src, v_src, k_dst, v_dst, loc, k_scale, v_scale):
        return call_plain(store_kv_cache, locals(), ("k_dst", "v_dst"))
    run = tracing.run if is_compiling() else eager.run
    run(k_src, v_src, k_dst, v_dst, loc, k_scale, v_scale, enable_pdl, override, solution)
