"""`apply_rope`, with its fused KV store."""

from __future__ import annotations

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.embedding import eager, tracing
from tokenspeed_kernel.ops.embedding.eager import FusedSetKVBufferArg


def apply_rope(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
    fused_set_kv_buffer_arg: FusedSetKVBufferArg | None = None,
    q_rope_out: torch.Tensor | None = None,
    k_rope_out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    solution: str | None = None,
    override: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `q` and `k` by their tokens' positions, in place unless an output is given, and return what was written.

    They are [T, heads * head_size] or [T, heads, head_size]. A row of `cos_sin_cache` holds a position's cosines and
    then its sines, and its length r is the number of leading channels that turn. With `is_neox` channel i pairs with
    i + r / 2, else 2i with 2i + 1.
    """
    if not are_plain(positions, q, k, cos_sin_cache, q_rope_out, k_rope_out):
        return call_plain(apply_rope, locals(), eager.outputs(q_rope_out is None, k_rope_out is None, False))
    fused = fused_set_kv_buffer_arg
    q_out, k_out = q if q_rope_out is None else q_rope_out, k if k_rope_out is None else k_rope_out
    run = tracing.run if is_compiling() else eager.run
    run(positions, q, k, head_size, cos_sin_cache, is_neox, fused, q_out, k_out, enable_pdl, solution, override)
    return q_out, k_out
