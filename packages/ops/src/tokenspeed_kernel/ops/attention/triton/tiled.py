"""Attention with one program for each tile of rows, KV head and split of the keys.

Tiles begin at a request's first row, and a tile's keys are split by its own range alone. So with the same tiling and
number of splits, a request's bits do not depend on the rest of the batch.
"""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.attention.triton import configs, problem
from tokenspeed_kernel.ops.attention.triton.bounds import first_key, load_lengths, ragged_keys, ragged_tile
from tokenspeed_kernel.ops.attention.triton.combine import combine, new_parts
from tokenspeed_kernel.ops.attention.triton.factors import HeadFactors, times
from tokenspeed_kernel.ops.attention.triton.mainloop import mainloop, store_final, store_part, visible
from tokenspeed_kernel.ops.attention.triton.problem import VARYING, Heads, Problem
from tokenspeed_kernel.ops.attention.triton.tree import load_tree
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.ops.triton_support import TRITON, has_pdl, jit, launching, tl, triton_kernel
from tokenspeed_kernel.platform import CapabilityRequirement, PlatformInfo
from tokenspeed_kernel.registry import Priority

_MOST_FIXED_SPLITS = 16
_FIXED_PART_BYTES = 1 << 20  # for each request
_MOST_SPLITS = 64
_MOST_HEADS_ABREAST = 8
# Fewer keys would cost more to combine than to read.
_LEAST_SPLIT_KEYS = 256


@jit(varying=(*VARYING, "tokens", "abreast"))
def tiled_attention_kernel(
    q: Heads,
    k: Heads,
    v: Heads,
    q_offsets: tl.tensor | None,
    kv_lengths: tl.tensor,
    table: tl.tensor | None,
    leftpad: tl.tensor | None,
    tree: tl.tensor | None,
    out: tl.tensor,
    lse: tl.tensor | None,
    parts: tl.tensor | None,
    part_lse: tl.tensor | None,
    sinks: tl.tensor | None,
    q_factor: HeadFactors | tl.tensor | None,
    k_factor: HeadFactors | tl.tensor | None,
    v_factor: HeadFactors | tl.tensor | None,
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
    LEAST_KEYS: tl.constexpr = _LEAST_SPLIT_KEYS,
) -> None:
    """Without `q_offsets` every request has `q_len` tokens. Without pages, `kv_lengths` holds offsets.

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

    if F.page_size == 0:
        origin, length = ragged_keys(kv_lengths, request, batch, capacity, tl.arange(0, 256))
        end = length
    else:
        origin = request if table is None else table + request.to(tl.int64) * table_stride
        length, end = load_lengths(kv_lengths, request, batch, capacity)

    packed = tile * T.rows + tl.arange(0, T.rows)
    token, head, inside = packed // group, kv_head * group + packed % group, packed < q_len * group
    rows, owner = (q_page, q_start + token, head, inside), tl.where(end > 0, request, -1)
    scale = times(scale, q_factor, k_factor, owner, kv_head)

    cached, begin = length - q_len, first_key(leftpad, request, batch)
    low, shared_high = visible(cached + tile * T.rows // group, end, behind, ahead, begin)
    last_token = tl.minimum((tile * T.rows + T.rows - 1) // group, q_len - 1)
    shared_low, high = visible(cached + last_token, end, behind, ahead, begin)
    if tree is not None:  # A node may have any depth.
        low, high = tl.maximum(cached - behind, begin), end
        shared_low, shared_high = tl.maximum(length - 1 - behind, begin), tl.minimum(cached, end)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if parts is not None:
        aligned = low // T.keys * T.keys
        share = tl.cdiv(tl.maximum(tl.cdiv(high - aligned, splits), LEAST_KEYS), T.keys) * T.keys
        low, high = tl.maximum(low, aligned + split * share), tl.minimum(high, aligned + (split + 1) * share)
    if tree is None:
        own, drafts = visible(cached + token, end, behind, ahead, begin), None
    else:
        back, words = load_tree(tree, request, token, q_len, behind, F.tree_words)
        own, drafts = (tl.maximum(cached - back, begin), end), (cached, words)
    shared = shared_low, shared_high
    state = mainloop(q, k, v, rows, kv_head, origin, pages, (low, high), shared, own, drafts, scale, cap, F, T)

    token = (first_token + token).to(tl.int64)
    v_scale = times(v_scale, v_factor, None, owner, kv_head)
    if parts is None:
        store_final(state, out, lse, sinks, v_scale, token * q_heads + head, head, inside, F, T)
    elif low < high:
        store_part(state, parts, part_lse, v_scale, (token * splits + split) * q_heads + head, inside, F, T)
    else:
        tl.store(part_lse + (token * splits + split) * q_heads + head, float("-inf"), mask=inside)


def heads_abreast(p: Problem) -> int:
    """How many KV heads advance through their tiles together."""
    return max(n for n in range(1, _MOST_HEADS_ABREAST + 1) if p.kv_heads % n == 0)


def _launch(p: Problem, t: configs.Tiling, splits: int, platform: PlatformInfo) -> None:
    if p.q_offsets is None:
        tiles = p.batch * ceil_div(p.q_len * p.form.group, t.rows)
    else:
        tiles = p.tokens * p.form.group // t.rows + p.batch + 2
    abreast = heads_abreast(p)
    parts = new_parts(p, p.tokens * splits * p.q_heads) if splits > 1 else None
    with launching(p.q):
        tiled_attention_kernel[tiles * abreast, p.kv_heads // abreast, splits](
            *(*p.views, p.q_offsets, p.kv_lengths, p.table, p.leftpad, p.tree, p.out, p.lse),
            *(
                *(parts or (None, None)),
                p.sinks,
                *p.scalars,
                p.tokens,
                abreast,
                p.form,
                t,
                has_pdl(platform) and splits > 1,
            ),
            **configs.launch_options(t, platform),
        )
        if parts is not None:
            combine(p, parts, None, p.q_heads, splits, platform)


def invariant(p: Problem, platform: PlatformInfo) -> None:
    """Nothing that decides the order of a sum depends on the batch."""
    if p.q_offsets is not None:
        _launch(p, configs.choose(p.form, configs.MOST_ROWS, platform), 1, platform)
        return
    most = min(_MOST_FIXED_SPLITS, platform.sm_count)
    splits = min(max(_FIXED_PART_BYTES // (4 * p.q_len * p.q_heads * p.form.v_size), 2), most)
    _launch(p, configs.choose(p.form, p.q_len * p.form.group, platform), splits, platform)


def split_kv(p: Problem, platform: PlatformInfo) -> None:
    """Tiles sized for the batch, with their keys split when there are too few tiles to fill the GPU."""
    average = ceil_div(p.tokens * p.form.group, p.batch)
    # One long chunk may hide among many single tokens. 64 rows serve both.
    longest = max((p.tokens - p.batch + 1) * p.form.group, average)
    t = configs.choose(p.form, 16 if longest <= 16 else max(average, 64), platform)
    splits = platform.sm_count * t.per_sm // (p.batch * ceil_div(average, t.rows) * p.kv_heads)
    if p.form.page_size == 0:
        splits = min(splits, ceil_div(p.capacity, _LEAST_SPLIT_KEYS))
    _launch(p, t, min(max(splits, 1), _MOST_SPLITS), platform)


def register(fp8: torch.dtype | None = None, suffix: str = "", on: CapabilityRequirement = TRITON) -> None:
    """A vendor package calls this for its own FP8 type."""
    for mode, call, has_split_kv in (
        ("mha_prefill", problem.mha_prefill, False),
        ("mha_extend_with_kvcache", problem.mha_extend, True),
        ("mha_decode_with_kvcache", problem.mha_decode, False),
        ("mla_prefill", problem.mla_prefill, True),
        ("mla_decode_with_kvcache", problem.mla_decode, False),
    ):
        kernel = partial(triton_kernel, f"attention.{mode}", on=on, **configs.accepted(mode, fp8))
        kernel(name=f"triton_{call.__name__}{suffix}", tags={"determinism", "portability"})(partial(call, invariant))
        if has_split_kv:
            name = f"triton_{call.__name__}_splitkv{suffix}"
            kernel(name=name, priority=Priority.PORTABLE + 2, tags={"latency", "portability"})(partial(call, split_kv))


register()
register(torch.float8_e4m3fn, "_fp8")
