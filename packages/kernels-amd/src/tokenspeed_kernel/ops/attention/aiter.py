"""Attention through aiter. A call that no trait describes and that aiter would get wrong runs the portable kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.aiter_library import BOTH, MAX_BYTES, aiter_kernel, call, constant, requiring
from tokenspeed_kernel.ops.attention.formats import Result, plain_signatures, signature
from tokenspeed_kernel.ops.attention.triton import problem
from tokenspeed_kernel.ops.attention.triton.balanced import balanced
from tokenspeed_kernel.ops.attention.triton.bounds import screened_lengths
from tokenspeed_kernel.ops.attention.triton.tiled import invariant
from tokenspeed_kernel.ops.core.vendor import dense, with_aligned_heads
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import jit, launching, tl
from tokenspeed_kernel.platform import platform_for_device

_OPTIONS = ("sliding_window", "support_logit_cap", "support_sinks", "support_scales", "return_lse")
_NEAREST_EVEN = 0
_PROGRAMS, _BLOCK = 8, 512

_PARTITION = 256
# aiter builds a module for each multiple of this many keys.
_KEYS_PER_BUILD = 64 * _PARTITION
_MAX_KEYS = 2**21
_MAX_GRID = 65535
# A larger batch runs in parts, which also keeps the kernels' 32-bit offsets into the scratch in range.
_SCRATCH_BYTES = 256 << 20

_RANK, _ROPE = 512, 64
# With one split, aiter's two stages disagree on the dtype of the partial results for some numbers of heads.
_LEAST_SPLITS, _MOST_SPLITS = 2, 16
# Most of these kernels address the cache with 32-bit byte offsets.
_MAX_CACHE_BYTES = 2**32 - 1
# This keeps the float32 partial results of 128 heads within 2 GiB.
_MAX_BATCH = 2048

_with_triton = partial(aiter_kernel, on=requiring(BOTH, with_triton=True))


def _only(*options: str) -> dict[str, set[Any]]:
    """The traits of a kernel that is refused every other option."""
    return {name: {False, name in options} for name in _OPTIONS}


@_with_triton(
    "attention.mha_prefill",
    formats=plain_signatures("mha_prefill"),
    traits=_only("sliding_window", "support_sinks", "return_lse") | {"head_dim": set(range(32, 257, 8))},
)
def aiter_mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    max_seqlen: int,
    **options: Any,
) -> Result:
    """`flash_attn_varlen_func` runs assembly or Composable Kernel's FMHA."""
    q, k, v = map(with_aligned_heads, (q, k, v))
    scale, window, sinks = options["softmax_scale"], options.get("window_left", -1), options.get("sinks")
    # aiter sizes its grid by the longest request. Only the device knows that, and whether there are padding rows.
    longest = len(q)
    usable = (
        longest > 0
        and scale > 0  # It finds the largest score before scaling.
        and window != 0  # It takes that for no window, and then finds no kernel.
        and len(cu_seqlens) <= _MAX_GRID
        and max(map(_span, (q, k, v))) <= MAX_BYTES
        and q.nbytes <= MAX_BYTES
        and constant("jit.core.ENABLE_CK", q)  # Without it, a kernel with other conventions runs.
    )
    if not usable:
        return problem.mha_prefill(invariant, q, k, v, cu_seqlens, cu_seqlens_cpu, max_seqlen, **options)

    needs_lse = options.get("return_lse", False) or sinks is not None
    out, offsets = q.new_zeros(q.shape), cu_seqlens.clamp(0, len(q)).cummax(0).values
    result = call(
        "flash_attn_varlen_func",
        (q.dtype, q.shape[2], 0 <= window < longest, longest == 1, needs_lse),
        q,
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=longest,
        max_seqlen_k=longest,
        softmax_scale=scale,
        causal=True,
        window_size=(window, -1, 0),
        return_lse=needs_lse,
        how_v3_bf16_cvt=_NEAREST_EVEN,
        out=out,
    )
    if not needs_lse:
        return out
    lse, rows = result[1].T.contiguous(), torch.arange(len(q), device=q.device)[:, None]
    lse.masked_fill_((rows < offsets[0]) | (rows >= offsets[-1]), -math.inf)
    if sinks is not None:  # The assembly kernel accepts sinks and ignores them.
        total = torch.logaddexp(lse, sinks.detach().float())
        out.mul_((lse - total).exp_().nan_to_num_(nan=0.0)[..., None])
        lse = total
    return (out, lse) if options.get("return_lse") else out


def _span(tensor: torch.Tensor) -> int:
    """A bound on the bytes from the first element to the last."""
    return tensor.itemsize * (
        1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    )


class Slots(NamedTuple):
    """A cache as pages of one token. Token t of page p is element `(p * per_page + t * per_token) * stride`.

    aiter's decode kernels load whole pages, and give the unwritten slots a weight of 0, which a NaN there survives.
    They also limit the page size, and follow the ids of pages before a window. With such pages they do none of that.
    """

    page_size: int
    per_page: int
    per_token: int
    stride: int
    total: int

    @classmethod
    def of(cls, cache: torch.Tensor) -> Slots:
        pages, size = cache.shape[:2]
        page_stride, token_stride = cache.stride(0) * (pages > 1), cache.stride(1) * (size > 1)
        stride = math.gcd(page_stride, token_stride) or cache.shape[3]
        per_page, per_token = page_stride // stride, token_stride // stride
        return cls(size, per_page, per_token, stride, (pages - 1) * per_page + (size - 1) * per_token + 1)

    def view(self, cache: torch.Tensor) -> torch.Tensor:
        """[slots, 1, heads, channels]"""
        strides = (self.stride, self.stride, *cache.stride()[2:])
        return cache.detach().as_strided((self.total, 1, *cache.shape[2:]), strides)

    def fill(
        self, ids: torch.Tensor, starts: torch.Tensor, counts: torch.Tensor, table: torch.Tensor, lengths: torch.Tensor
    ) -> None:
        """Write the slots of request r's last `counts[r]` tokens to `ids`, from `starts[r]` on.

        `lengths` are screened. A request with fewer tokens gets slot 0 for the rest.
        """
        sizes = table.stride(0), self.page_size, self.per_page, self.per_token
        with launching(ids):
            _slots_kernel[len(lengths), _PROGRAMS](ids, starts, counts, table, lengths, *sizes, _BLOCK)


@jit(varying=("table_stride",))
def _slots_kernel(
    ids: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    table_stride: int,
    page_size: int,
    per_page: int,
    per_token: int,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    count, length = tl.load(counts + request), tl.load(lengths + request)
    ids += tl.load(starts + request)
    table += request.to(tl.int64) * table_stride
    for first in range(tl.program_id(1) * BLOCK, count, tl.num_programs(1) * BLOCK):
        index = first + tl.arange(0, BLOCK)
        position = length - count + index
        real = (index < count) & (position >= 0)
        page = tl.load(table + position // page_size, mask=real, other=0)
        slot = tl.where(real, page * per_page + position % page_size * per_token, 0)
        tl.store(ids + index, slot, mask=index < count)


# Above a GQA ratio of 16 the kernel mixes up heads. Its FP8 form rounds the queries and the weights to FP8 too.
@_with_triton(
    "attention.mha_decode_with_kvcache",
    name="aiter_mha_decode",
    formats=plain_signatures("mha_decode_with_kvcache"),
    traits=_only("sliding_window", "support_logit_cap")
    | {"head_dim": {64, 128}, "gqa_ratio": set(range(1, 17)), "q_len": {1}},
)
def aiter_mha_decode(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    **options: Any,
) -> Result:
    """`paged_attention_v1` is the one of aiter's kernels that reads keys and values unshuffled."""

    def portable(lengths: torch.Tensor) -> Any:
        operands = q, k_cache, v_cache, page_table, lengths
        return problem.mha_decode(balanced, *operands, max_seqlen_k, max_seqlen_q, **options)

    slots, (batch, heads, dim) = Slots.of(k_cache), q.shape
    capacity, window = page_table.shape[1] * slots.page_size, options.get("window_left", -1)
    most = capacity if window < 0 else min(capacity, window + 1)
    if capacity > _MAX_KEYS or not _can_read(k_cache, v_cache, slots):
        return portable(cache_seqlens)

    width = most if most <= _KEYS_PER_BUILD else next_power_of_2(most)
    partial_bytes = heads * ceil_div(width, _PARTITION) * (dim * q.itemsize + 8)
    step = min(max(_SCRATCH_BYTES // (partial_bytes + 4 * width), 1), batch, _MAX_GRID)
    scratch, ids = q.new_empty(step * partial_bytes, dtype=torch.uint8), page_table.new_empty((step, width))
    starts = torch.arange(0, step * width, width, dtype=torch.int32, device=q.device)
    lengths = screened_lengths(k_cache, page_table, cache_seqlens, window)
    counts = lengths.clamp(1, most)  # For an empty request aiter would read in front of its scratch.
    queries, out, cap = dense(q.reshape(batch, -1)).view(q.shape), q.new_empty(q.shape), options.get("logit_cap", 0.0)
    unread = q.new_empty(1, dtype=torch.float32)  # the scale of an FP8 cache
    variant = q.dtype, heads // k_cache.shape[2], dim, ceil_div(width, _KEYS_PER_BUILD), cap > 0
    for first in range(0, batch, step):
        part = slice(first, first + step)
        slots.fill(ids, starts, counts[part], page_table[part], lengths[part])
        call(
            "paged_attention_v1",
            variant,
            q,
            out=out[part],
            workspace_buffer=scratch,
            query=queries[part],
            key_cache=slots.view(k_cache),
            value_cache=slots.view(v_cache),
            scale=float(options["softmax_scale"]),
            block_tables=ids[: batch - first],
            cu_query_lens=None,
            context_lens=counts[part],
            max_context_len=width,
            alibi_slopes=None,
            kv_cache_dtype="auto",
            kv_cache_layout="NHD",
            logits_soft_cap=float(cap),
            k_scale=unread,
            v_scale=unread,
            partition_size=_PARTITION,
        )
    # The portable kernel takes the requests that are empty or were screened out. It has no keys to read for others.
    return out.where((lengths > 0)[:, None, None], portable(cache_seqlens - lengths))


def _can_read(k_cache: torch.Tensor, v_cache: torch.Tensor, slots: Slots) -> bool:
    """The kernel loads 16 bytes at a time from both caches, with the keys' strides as 32-bit integers."""
    kv_heads, head_stride = k_cache.shape[2], k_cache.stride(2)
    return (
        k_cache.stride() == v_cache.stride()
        and k_cache.stride(3) == 1
        and (k_cache.data_ptr() | v_cache.data_ptr() | (slots.stride | head_stride) * k_cache.itemsize) % 16 == 0
        and max(slots.total, slots.stride, kv_heads * head_stride) < 2**31
    )


# aiter aborts the process if it has no kernel for the number of heads, as for 64 on gfx942.
@_with_triton(
    "attention.mla_decode_with_kvcache",
    name="aiter_mla_decode",
    formats=signature("mla_decode_with_kvcache", torch.bfloat16),
    traits=_only("return_lse")
    | {"num_q_heads": {8, 16, 32, 128}, "kv_lora_rank": {_RANK}, "qk_rope_head_dim": {_ROPE}, "q_len": {1}},
)
def aiter_mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    kv_lora_rank: int,
    **options: Any,
) -> Result:
    """aiter's assembly kernels, in the split-KV mode that needs no plan."""

    def portable(lengths: torch.Tensor) -> Result:
        operands = q, kv_cache, page_table, lengths
        return problem.mla_decode(balanced, *operands, max_seqlen_k, kv_lora_rank, **options)

    slots, (batch, _, heads, width) = Slots.of(kv_cache), q.shape
    capacity, return_lse = page_table.shape[1] * slots.page_size, options.get("return_lse", False)
    usable = (
        options["softmax_scale"] > 0
        and (slots.stride, kv_cache.stride(3), kv_cache.data_ptr() % 16) == (width, 1, 0)
        and slots.total * width * kv_cache.itemsize <= _MAX_CACHE_BYTES
        and batch <= _MAX_BATCH
        and batch * capacity < 2**29
    )
    if not usable:
        return portable(cache_seqlens)

    lengths = screened_lengths(kv_cache, page_table, cache_seqlens)
    counts = lengths.clamp(min=1)
    offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    ids = page_table.new_empty(batch * capacity)
    slots.fill(ids, offsets, counts, page_table, lengths)
    requests = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    splits = min(max(ceil_div(platform_for_device(q.device).sm_count, batch), _LEAST_SPLITS), _MOST_SPLITS)
    out = q.new_empty((batch, 1, heads, _RANK))
    _, lse = call(
        "mla.mla_decode_fwd",
        (heads,),
        q,
        q=dense(q.reshape(batch, -1)).view(batch, heads, width),
        kv_buffer=slots.view(kv_cache),
        o=out.view(batch, heads, _RANK),
        qo_indptr=requests,
        kv_indptr=offsets,
        kv_indices=ids,
        kv_last_page_lens=torch.ones_like(counts),
        max_seqlen_q=1,
        page_size=1,
        nhead_kv=1,
        sm_scale=options["softmax_scale"],
        num_kv_splits=splits,
        # Left to aiter, this tensor lives in a cache that may free it under a captured graph.
        num_kv_splits_indptr=requests * splits,
        return_lse=return_lse,
    )

    # The kernels ship as binaries, and one like them has let a NaN in from beyond a request's keys. The portable kernel
    # repeats the requests that are not finite, empty or screened out. It has no keys to read for others.
    sound = out.sum((1, 2, 3), dtype=torch.float32).isfinite() & (lengths > 0)
    again = portable(cache_seqlens.masked_fill(sound, 0))
    if not return_lse:
        return out.where(sound[:, None, None, None], again)
    return out.where(sound[:, None, None, None], again[0]), lse[:, None].where(sound[:, None, None], again[1])
