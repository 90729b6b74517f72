"""cuDNN's attention, through torch."""

from __future__ import annotations

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from scoreboard.row import Call, Operands


def prefill(x: Operands) -> Call:
    """For requests of one length."""
    q, k, v = (x[name].unflatten(0, (len(x["cu_seqlens"]) - 1, -1)).transpose(1, 2) for name in "qkv")

    def run() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return run
