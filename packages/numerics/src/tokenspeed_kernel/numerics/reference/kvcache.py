"""The reference KV store. It reads no slot on the host, so it can be captured in a graph."""

import torch

from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.numerics.reference.quantization import to_fp8
from tokenspeed_kernel.ops.kvcache.formats import signature
from tokenspeed_kernel.ops.kvcache.operands import Scale
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES, FP8_MAX
from tokenspeed_kernel.ops.tensors import as_factor
from tokenspeed_kernel.registry import Priority, register_kernel

__all__ = ["torch_store_kv_cache"]


@register_kernel(
    "kvcache",
    "store_kv_cache",
    name="torch_store_kv_cache",
    solution="reference",
    signatures=[signature(dtype) for dtype in (*FLOAT_DTYPES, *FP8_MAX)],
    priority=Priority.REFERENCE,
    tags={"determinism", "portability"},
)
def torch_store_kv_cache(
    *,
    k: torch.Tensor,
    v: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    slots: torch.Tensor,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    valid = (slots >= 0) & (slots < pages * page_size)
    # Dropping a token would need the count on the host. It repeats a valid token's write instead, and if there is
    # none, every token writes back what slot 0 holds.
    tokens = torch.arange(len(slots), device=slots.device).where(valid, valid.int().argmax())
    any_valid = valid.any()
    slots = slots[tokens] * any_valid
    for x, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if x.dtype != cache.dtype:
            x = to_fp8(x.float() if scale is None else x.float() / as_factor(scale, x.device), cache.dtype)
        stored = bits(cache)
        stored[slots // page_size, slots % page_size] = bits(x)[tokens].where(any_valid, stored[0, 0])
