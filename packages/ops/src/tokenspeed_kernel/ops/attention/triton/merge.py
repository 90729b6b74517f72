"""The Triton kernel of `attn_merge_state`."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.attention.formats import PLAIN_DTYPES, plain_signatures
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import (
    View,
    address,
    has_pdl,
    jit,
    launching,
    pdl_start,
    tl,
    triton_kernel,
    view,
)
from tokenspeed_kernel.platform import platform_for_device

_TILE_ELEMENTS = 2048


@jit(varying=("rows", "heads"))
def merge_kernel(
    out_a: View,
    lse_a: View,
    out_b: View,
    lse_b: View,
    out: View,
    lse: View,
    to_base_2: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, inside = row // heads, row % heads, row < rows
    log_a = tl.load(address(lse_a, 0, token, head), mask=inside, other=0.0).to(tl.float32)
    log_b = tl.load(address(lse_b, 0, token, head), mask=inside, other=0.0).to(tl.float32)
    empty_a, empty_b = log_a == float("-inf"), log_b == float("-inf")
    peak = tl.where(empty_a & empty_b, 0.0, tl.maximum(log_a, log_b))
    weight_a, weight_b = tl.exp2((log_a - peak) * to_base_2), tl.exp2((log_b - peak) * to_base_2)
    total = weight_a + weight_b

    for first in range(0, SIZE, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        mask = inside & (channel < SIZE)
        a = tl.load(address(out_a, token, head, channel), mask=mask).to(tl.float32)
        b = tl.load(address(out_b, token, head, channel), mask=mask).to(tl.float32)
        merged = tl.where(empty_a, 0.0, a * (weight_a / total)) + tl.where(empty_b, 0.0, b * (weight_b / total))
        tl.store(address(out, token, head, channel), merged.to(out.data.dtype.element_ty), mask=mask)
    # `lse` may be `lse_a`, which several warps read.
    tl.debug_barrier()
    tl.store(address(lse, 0, token, head), peak + tl.log2(total) / to_base_2, mask=inside)


@triton_kernel(
    "attention.attn_merge_state",
    formats=plain_signatures("attn_merge_state", PLAIN_DTYPES),
    tags={"determinism", "portability"},
)
def triton_attn_merge_state(
    out_a: torch.Tensor,
    lse_a: torch.Tensor,
    out_b: torch.Tensor,
    lse_b: torch.Tensor,
    lse_scale_log2: float = 1.4426950408889634,
    inplace: bool = False,
    enable_pdl: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    tokens, heads, size = out_a.shape
    out, lse = (out_a, lse_a) if inplace else (out_a.new_empty(out_a.shape), lse_a.new_empty(lse_a.shape))
    channels = min(next_power_of_2(size), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // channels
    pdl = enable_pdl and has_pdl(platform_for_device(out_a.device))
    with launching(out_a):
        merge_kernel[(ceil_div(tokens * heads, rows),)](
            *map(view, (out_a, lse_a, out_b, lse_b, out, lse)),
            *(float(lse_scale_log2), tokens * heads, heads, size, rows, channels, pdl),
            **({"launch_pdl": True} if pdl else {}),
        )
    return out, lse
