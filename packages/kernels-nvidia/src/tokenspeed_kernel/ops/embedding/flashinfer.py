"""Rotary embeddings through FlashInfer. Each of its threads takes up to 16 channels from one half of the rotation."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch

from tokenspeed_kernel.ops.core.vendor import (
    ON_REQUEST,
    calling,
    has_aligned_heads,
    is_same,
    with_aligned_heads,
    writing,
)
from tokenspeed_kernel.ops.embedding import formats
from tokenspeed_kernel.ops.flashinfer_pointwise import SINCE_AMPERE, WITH_FP8, pdl
from tokenspeed_kernel.ops.nvidia_libraries import flashinfer_kernel

_DTYPES = torch.bfloat16, torch.float16
# At other sizes a head's threads straddle two warps, and one may overwrite what the other has yet to read.
_ROPE_TRAITS: dict[str, set[Any]] = {"rotary_dim": {32, 64, 128, 256, 512}, "has_fused_kv": {False}}
_MLA_TRAITS: dict[str, set[Any]] = {
    "rotary_dim": set(range(32, 257, 32)),
    "nope_dim": set(range(16, 513, 16)),
    "quantize_dtype": {torch.float8_e4m3fn},
    "has_scale_q_tensor": {False},
    "has_scale_kv_tensor": {False},
}


def _lookup(positions: torch.Tensor, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions and a table of the batch's own rows, which are NaN for a position outside the caller's table.

    FlashInfer checks no position, wants contiguous float32, and may find a row in 32 bits. With interleaved pairs it
    also loads past the end of the row, hence the spare one.
    """
    inside = positions.clamp(0, len(table) - 1)
    rows = table.new_empty((len(positions) + 1, table.shape[1]), dtype=torch.float32)
    rows[:-1] = table.detach()[inside].masked_fill_((inside != positions)[:, None], torch.nan)
    return torch.arange(len(positions), device=positions.device), rows


@flashinfer_kernel(
    "embedding.rope",
    formats=[formats.signature(dtype) for dtype in _DTYPES],
    on=SINCE_AMPERE,
    priority=ON_REQUEST,
    traits=_ROPE_TRAITS,
)
def flashinfer_rope(
    *,
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
    **no_store: None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """FlashInfer is shown only the rotary channels, as whole heads, so the size of a head does not matter."""
    positions, table = _lookup(positions, cos_sin_cache)
    size = table.shape[1]
    for source, out in (q, q_out), (k, k_out):
        if not is_same(out, source):
            out.detach().copy_(source.detach())
    q_part, k_part = q_out[..., :size], k_out[..., :size]
    with (
        writing(q_part, has_aligned_heads(q_part), q_part) as query,
        writing(k_part, has_aligned_heads(k_part), k_part) as key,
        calling("flashinfer", "rope", q) as flashinfer,
    ):
        flashinfer.apply_rope_with_cos_sin_cache_inplace(
            positions=positions, query=query, key=key, head_size=size, cos_sin_cache=table, is_neox=is_neox
        )
    return q_out, k_out


@flashinfer_kernel(
    "embedding.rope_mla",
    formats=[formats.mla_signature(dtype) for dtype in _DTYPES],
    on=WITH_FP8,
    priority=ON_REQUEST,
    traits=_MLA_TRAITS,
    features={"pdl"},
)
def flashinfer_rope_mla(
    *,
    positions: torch.Tensor,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    q_scale: float,
    kv_scale: float,
    enable_pdl: bool = False,
    **parts: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    """`parts` are the four inputs and their outputs, which FlashInfer knows by the same names."""
    positions, table = _lookup(positions, cos_sin_cache)
    names = "q_rope", "k_rope", "q_nope", "k_nope"
    inputs = {name: with_aligned_heads(parts[name]) for name in names}
    outputs = {f"{name}_out": parts[f"{name}_out"] for name in names}
    with ExitStack() as stack:
        targets = {name: stack.enter_context(writing(out, has_aligned_heads(out))) for name, out in outputs.items()}
        with calling("flashinfer", "rope", table) as flashinfer:
            flashinfer.rope.mla_rope_quantize_fp8(
                cos_sin_cache=table,
                pos_ids=positions,
                is_neox=is_neox,
                quant_scale_q=q_scale,
                quant_scale_kv=kv_scale,
                enable_pdl=pdl(enable_pdl, table),
                **inputs,
                **targets,
            )
    return tuple(outputs.values())
