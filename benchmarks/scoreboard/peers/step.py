"""The decode step as an engine builds it from FlashInfer, and cuBLAS or DeepGEMM.

FlashInfer's norms, activation and attention launch with PDL. Its RoPE and cache append have no such option.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from scoreboard.peers.flashinfer_attention import plan_decode, plan_xqa
from scoreboard.peers.gemm import deep_gemm
from scoreboard.peers.loader import package
from scoreboard.peers.paging import page_lists
from tokenspeed_kernel import quantize_fp8_with_scale

if TYPE_CHECKING:
    from decoder import Decode, Decoder, Linear

Run = Callable[[], tuple[torch.Tensor, torch.Tensor]]  # gives the logits and the tokens
Gemm = Callable[[torch.Tensor, "Linear"], torch.Tensor]


def cublas(x: torch.Tensor, linear: Linear) -> torch.Tensor:
    return F.linear(x, linear.weight)


def block_fp8(x: torch.Tensor, linear: Linear, compiled_dims: str, pdl: bool) -> torch.Tensor:
    """Neither library has a stand-alone quantizer per group, so this is ours, with scales as DeepGEMM reads them."""
    values, scales = quantize_fp8_with_scale(x, "token_group", 128, enable_pdl=True, column_major_scales=True)
    library = package("deep_gemm")
    before = library.get_pdl()
    library.set_pdl(pdl)
    try:
        return deep_gemm(
            {"A": values, "A_scales": scales, "B": linear.weight, "B_scales": linear.scales}, compiled_dims
        )
    finally:
        library.set_pdl(before)


def _prepare(model: Decoder, step: Decode, cache: torch.Tensor, gemm: Gemm, xqa: bool) -> Run:
    """Plans once, which is not timed, for all the layers."""
    flashinfer = package("flashinfer")
    batch, dim, eps = len(step.tokens), model.head_dim, model.eps
    widths = [model.q_heads * dim, model.kv_heads * dim, model.kv_heads * dim]
    operands = {
        "q": cache.new_empty(batch, model.q_heads, dim),
        "k_cache": cache[0, 0],
        "page_table": step.page_table,
        "cache_seqlens": step.lengths,
    }
    attend = (plan_xqa if xqa else plan_decode)(operands)
    offsets, page_ids, last_page_fill = page_lists(operands, cache.shape[3])
    requests = torch.arange(batch, dtype=torch.int32, device=cache.device)

    def run() -> tuple[torch.Tensor, torch.Tensor]:
        residual = F.embedding(step.tokens, model.embedding)
        x = flashinfer.rmsnorm(residual, model.layers[0].attention_norm, eps, enable_pdl=True)
        next_norms = [*(layer.attention_norm for layer in model.layers[1:]), model.final_norm]
        for layer, next_norm, (k_cache, v_cache) in zip(model.layers, next_norms, cache, strict=True):
            q, k, v = gemm(x, layer.qkv).split_with_sizes(widths, dim=1)
            if xqa:  # It ignores q's strides. The same RoPE kernel writes a contiguous q, so that costs no copy.
                q, k = flashinfer.apply_rope_with_cos_sin_cache(step.positions, q, k, dim, model.cos_sin)
            else:
                flashinfer.apply_rope_with_cos_sin_cache_inplace(step.positions, q, k, dim, model.cos_sin)
            q, k, v = (each.view(batch, -1, dim) for each in (q, k, v))
            caches = k_cache, v_cache
            flashinfer.append_paged_kv_cache(k, v, requests, step.positions, caches, page_ids, offsets, last_page_fill)
            x = gemm(attend(q, caches).view(batch, -1), layer.out)
            flashinfer.fused_add_rmsnorm(x, residual, layer.mlp_norm, eps, enable_pdl=True)
            x = gemm(flashinfer.silu_and_mul(gemm(x, layer.gate_up), enable_pdl=True), layer.down)
            flashinfer.fused_add_rmsnorm(x, residual, next_norm, eps, enable_pdl=True)
        logits = F.linear(x, model.head)
        return logits, torch.argmax(logits, dim=-1)

    return run


def peers(model: Decoder, step: Decode, cache: torch.Tensor) -> dict[str, Callable[[], Run]]:
    """Each way to run the GEMMs, with each decode kernel. The fastest counts."""
    gemms: dict[str, Gemm] = {"cuBLAS": cublas}
    if model.layers[0].qkv.scales is not None:
        gemms = {
            f"DeepGEMM{'' if dims else '-dyn'}{'-PDL' if pdl else ''}": partial(block_fp8, compiled_dims=dims, pdl=pdl)
            for dims in ("nk", "")
            for pdl in (False, True)
        }
    return {
        f"{name} + FlashInfer{'-XQA' if xqa else ''}": partial(_prepare, model, step, cache, gemm, xqa)
        for name, gemm in gemms.items()
        for xqa in (False, True)
    }
