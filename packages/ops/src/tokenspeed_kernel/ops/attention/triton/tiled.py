"""Attention with one program for each tile of rows, KV head and split of the keys.

Tiles begin at a request's first row, and a tile's keys are split by its own range alone. So with the same tiling and
number of splits, a request's bits do not depend on the rest of the batch.
"""

from __future__ import annotations

from tokenspeed_kernel.ops.attention.triton.bounds import load_lengths, ragged_keys, ragged_tile
from tokenspeed_kernel.ops.attention.triton.operands import VARYING, Heads
from tokenspeed_kernel.ops.attention.triton.rows import store_final, store_part, times, visible
from tokenspeed_kernel.ops.attention.triton.sweep import sweep
from tokenspeed_kernel.ops.triton_support import jit, tl

# Fewer keys would cost more to combine than to read.
LEAST_SPLIT_KEYS = 256


@jit(varying=(*VARYING, "tokens", "abreast"))
def tiled_attention_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    q_offsets: tl.tensor | None,
    kv_lengths: tl.tensor,
    table: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor | None,
    parts: tl.tensor | None,
    part_lse: tl.tensor | None,
    sinks: tl.tensor | None,
    q_factor: tl.tensor | None,
    k_factor: tl.tensor | None,
    v_factor: tl.tensor | None,
    scale: tl.tensor,
    v_scale: tl.tensor,
    cap: tl.tensor,
    batch: tl.tensor,
    q_len: tl.tensor,
    table_stride: tl.tensor,
    capacity: tl.tensor,
    pages: tl.tensor,
    behind: tl.tensor,
    ahead: tl.tensor,
    q_heads: tl.tensor,
    tokens: tl.tensor,
    abreast: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
    PDL: tl.constexpr,
    LEAST_KEYS: tl.constexpr = LEAST_SPLIT_KEYS,
) -> None:
    """Without `q_offsets` every request has `q_len` tokens. Without `table`, `kv_lengths` holds offsets.

    A query sees `behind` keys before its position and `ahead` after it. `capacity` counts the rows of k, or the
    keys that a row of the table has room for. With `PDL`, the launch of `combine_kernel` overlaps this kernel.
    """
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
    group: tl.constexpr = F.group
    # The last tiles of a causal request see the most keys, so they start first. `abreast` heads advance together.
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // abreast
    kv_head = tl.program_id(1) * abreast + tl.program_id(0) % abreast
    if q_offsets is None:
        tiles = tl.cdiv(q_len * group, T.rows)
        request, tile = tile // tiles, tile % tiles
        q_page, q_start, first_token = request, 0, request * q_len
    else:
        request, q_start, q_len, tile = ragged_tile(q_offsets, tile, batch, tokens, tl.arange(0, 256), group, T.rows)
        q_page, first_token = 0, q_start
    if tile < 0 or tile * T.rows >= q_len * group:
        return

    if table is None:
        origin, length = ragged_keys(kv_lengths, request, batch, capacity, tl.arange(0, 256))
        end = length
    else:
        origin = table + request.to(tl.int64) * table_stride
        length, end = load_lengths(kv_lengths, request, batch, capacity)

    packed = tile * T.rows + tl.arange(0, T.rows)
    token, head, inside = packed // group, kv_head * group + packed % group, packed < q_len * group
    rows, scale = (q_page, q_start + token, head, inside), times(scale, q_factor, k_factor)

    cached = length - q_len
    low, shared_high = visible(cached + tile * T.rows // group, end, behind, ahead)
    last_token = tl.minimum((tile * T.rows + T.rows - 1) // group, q_len - 1)
    shared_low, high = visible(cached + last_token, end, behind, ahead)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if parts is not None:
        aligned = low // T.keys * T.keys
        share = tl.cdiv(tl.maximum(tl.cdiv(high - aligned, splits), LEAST_KEYS), T.keys) * T.keys
        low, high = tl.maximum(low, aligned + split * share), tl.minimum(high, aligned + (split + 1) * share)
    own = visible(cached + token, end, behind, ahead)
    shared = shared_low, shared_high
    state = sweep(q, k, v, rows, kv_head, origin, pages, (low, high), shared, own, scale, cap, F, T)

    token = (first_token + token).to(tl.int64)
    v_scale = times(v_scale, v_factor, None)
    if parts is None:
        store_final(state, out, lse, sinks, v_scale, token * q_heads + head, head, inside, F, T)
    elif low < high:
        store_part(state, parts, part_lse, v_scale, (token * splits + split) * q_heads + head, inside, F, T)
    else:
        tl.store(part_lse + (token * splits + split) * q_heads + head, float("-inf"), mask=inside)
