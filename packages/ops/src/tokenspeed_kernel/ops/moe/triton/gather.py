"""Act-order: each expert stores its columns in an order of its own, so each routed row is copied into that order."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.gemm.triton.dequant import wgmma_source
from tokenspeed_kernel.ops.moe.layer import Layer
from tokenspeed_kernel.ops.moe.triton.schedule import Schedule, local_experts
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import Chain, View, address, jit, pdl_start, tl, view, waves

_BLOCK = 1024


@jit(varying=("first_expert",))
def _gather_kernel(
    x: View,
    order: View,
    out: tl.tensor,
    ids: View,
    index: tl.tensor | None,
    first_expert: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    INPUTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    PREPARED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if PDL:
        pdl_start()
    blocks = tl.cdiv(WIDTH, BLOCK)
    routed, places = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    expert, here = local_experts(ids, routed, routed + 1, first_expert, EXPERTS, TOP_K)
    if here:
        row = routed if index is None else tl.load(index + routed)
        columns = wgmma_source(places) if PREPARED else places
        inputs = tl.load(address(order, 0, expert, columns), mask=columns < K, other=-1)
        at = address(x, 0, routed // TOP_K if BY_TOKEN else row, inputs)
        values = tl.load(at, mask=(inputs >= 0) & (inputs < INPUTS), other=0.0)
        tl.store(out + row.to(tl.int64) * WIDTH + places, values, mask=places < WIDTH)


def gather(
    x: torch.Tensor, order: torch.Tensor, layer: Layer, schedule: Schedule, chain: Chain, by_token: bool, prepared: bool
) -> torch.Tensor:
    """x has a row for each token or for each routed row. A `prepared` result is as `dequant.prepare` would leave it."""
    K, rows = order.shape[1], len(schedule.index)
    out = x.new_empty((rows, ceil_div(K, 128) * 128 if prepared else K))
    _gather_kernel[(rows * ceil_div(out.shape[1], _BLOCK),)](
        *(view(x), view(order), out, schedule.ids, None if schedule.table is None else schedule.index),
        *(layer.first_expert, layer.local_experts, layer.routing.top_k, x.shape[1], K, out.shape[1]),
        *(by_token, prepared, _BLOCK),
        num_warps=waves(4, chain.platform),
        **chain.next(),
    )
    return out
