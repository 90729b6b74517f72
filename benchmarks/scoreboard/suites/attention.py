"""The scoreboard's attention rows. Most have the heads of Llama-3-8B, or the latent attention of DeepSeek-V3.

The ops are called as an engine calls them: `max_seqlen_k` is the context limit, and the page table is that wide.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from scoreboard.peers import cudnn
from scoreboard.peers import flashinfer_attention as flashinfer
from scoreboard.peers import vllm_attention as vllm
from scoreboard.peers.paging import shuffled_table
from scoreboard.row import DEVICE, Operands, Peer, Row
from tokenspeed_kernel import mha_decode_with_kvcache, mha_extend_with_kvcache, mha_prefill, mla_decode_with_kvcache
from tokenspeed_kernel.ops.attention.formats import signature

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
RANK, ROPE, NOPE = 512, 64, 128
PAGE, CONTEXT_LIMIT = 64, 131072
# Two right answers in bf16 lie about 0.005 apart, and one key of 512 too few moves a vector by about 0.05.
# In FP8 the peers also round the softmax's weights to three bits.
TOLERANCE = {BF16: 0.02, FP8: 0.12}
_FA3_SPLITS = {"vLLM-FA3": vllm.GRAPH_SPLITS, "vLLM-FA3-autosplit": vllm.AUTO_SPLITS}


class Heads(NamedTuple):
    num_q_heads: int
    num_kv_heads: int
    head_dim: int


class Chunks(NamedTuple):
    """Requests of one size in an extend."""

    batch: int
    new: int
    cached: int


LLAMA, GPT_OSS, GEMMA = Heads(32, 8, 128), Heads(64, 8, 64), Heads(16, 8, 256)
# One step of chunked prefill: 60 running requests, a long prompt's next chunk, and two new prompts.
MIXED = (
    *(Chunks(12, 1, cached) for cached in (300, 900, 2000, 3500, 7000)),
    *(Chunks(1, new, cached) for new, cached in ((2048, 6144), (1500, 0), (488, 0))),
)


def _normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=BF16).to(dtype)


def _int32(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _paged(lengths: Sequence[int], dtype: torch.dtype, page_size: int, **caches: tuple[int, int]) -> Operands:
    """Caches of the given heads and head size, whose pages are shuffled."""
    pages = sum(-(-length // page_size) for length in lengths)
    return {
        **{name: _normal(pages, page_size, *sizes, dtype=dtype) for name, sizes in caches.items()},
        "page_table": shuffled_table(lengths, page_size, CONTEXT_LIMIT // page_size, DEVICE),
        "cache_seqlens": _int32(lengths),
        "max_seqlen_k": CONTEXT_LIMIT,
    }


def decode(lengths: Sequence[int], heads: Heads, dtype: torch.dtype, page_size: int) -> Operands:
    q_heads, kv_heads, dim = heads
    cache = _paged(lengths, dtype, page_size, k_cache=(kv_heads, dim), v_cache=(kv_heads, dim))
    return {"q": _normal(len(lengths), q_heads, dim, dtype=dtype), "max_seqlen_q": 1, **cache}


def _windowed(heads: Heads, window: int | None) -> Operands:
    """A window of so many keys, with sinks that weigh about as much as the keys do."""
    return {} if window is None else {"window_left": window - 1, "sinks": _normal(heads.num_q_heads) + math.log(window)}


def _windowed_shape(window: int | None) -> dict[str, Any]:
    return {} if window is None else {"window_left": window - 1, "sinks": "bf16"}


def prefill(lengths: Sequence[int], heads: Heads, dtype: torch.dtype, window: int | None) -> Operands:
    q_heads, kv_heads, dim = heads
    offsets = [0, *accumulate(lengths)]
    q, k, v = (_normal(offsets[-1], count, dim, dtype=dtype) for count in (q_heads, kv_heads, kv_heads))
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens": _int32(offsets),
        "cu_seqlens_cpu": offsets,
        "max_seqlen": max(lengths),
        **_windowed(heads, window),
    }


def extend(q_lens: Sequence[int], kv_lens: Sequence[int], heads: Heads, page_size: int, window: int | None) -> Operands:
    q_heads, kv_heads, dim = heads
    return {
        "q": _normal(sum(q_lens), q_heads, dim),
        "cu_seqlens_q": _int32([0, *accumulate(q_lens)]),
        "cu_seqlens_kv": _int32([0, *accumulate(kv_lens)]),
        "max_seqlen_q": max(q_lens),
        "is_causal": True,
        **_paged(kv_lens, BF16, page_size, k_cache=(kv_heads, dim), v_cache=(kv_heads, dim)),
        **_windowed(heads, window),
    }


def mla(heads: int, batch: int, context: int) -> Operands:
    return {
        "q": _normal(batch, 1, heads, RANK + ROPE),
        "qk_nope_head_dim": NOPE,
        "kv_lora_rank": RANK,
        "qk_rope_head_dim": ROPE,
        "softmax_scale": (NOPE + ROPE) ** -0.5,
        **_paged([context] * batch, BF16, PAGE, kv_cache=(1, RANK + ROPE)),
    }


def _row(mode: str, dtype: torch.dtype = BF16) -> partial[Row]:
    return partial(Row, op=f"attention.{mode}", signature=signature(mode, dtype), tolerance=TOLERANCE[dtype])


def _qualifiers(dtype: torch.dtype, page_size: int = PAGE) -> str:
    """The words of a row's name for what is not as usual."""
    return ("fp8 " if dtype == FP8 else "") + ("" if page_size == PAGE else f"page{page_size} ")


def decode_row(
    name: str, lengths: Sequence[int], heads: Heads = LLAMA, dtype: torch.dtype = BF16, page_size: int = PAGE
) -> Row:
    peers: dict[str, Peer] = {peer: partial(vllm.fa3_cached, splits=splits) for peer, splits in _FA3_SPLITS.items()}
    if dtype == BF16:
        peers["FlashInfer"] = flashinfer.decode_planned
    if page_size >= 16:
        peers["FlashInfer-XQA"] = flashinfer.decode_xqa
    return _row("mha_decode_with_kvcache", dtype)(
        name=f"decode {_qualifiers(dtype, page_size)}{name}",
        shape={"kv_lens": lengths, **heads._asdict(), "page_size": page_size, "max_seqlen_k": CONTEXT_LIMIT},
        operands=partial(decode, lengths, heads, dtype, page_size),
        ours=mha_decode_with_kvcache,
        peers=peers,
    )


def prefill_row(
    name: str, lengths: Sequence[int], heads: Heads = LLAMA, dtype: torch.dtype = BF16, window: int | None = None
) -> Row:
    peers: dict[str, Peer] = {
        "vLLM-FA3": partial(vllm.fa3_prefill, scheduled=True),
        "vLLM-FA3-unplanned": partial(vllm.fa3_prefill, scheduled=False),
        "vLLM-FA3-paged": partial(vllm.fa3_prefill_paged, page_size=PAGE),
    }
    if dtype == BF16 and window is None:
        peers["FlashInfer-FA3"] = flashinfer.prefill_fa3
        if len(set(lengths)) == 1:
            peers["cuDNN"] = cudnn.prefill
    return _row("mha_prefill", dtype)(
        name=f"prefill {_qualifiers(dtype)}{name}",
        shape={"seq_lens": lengths, **heads._asdict(), **_windowed_shape(window)},
        operands=partial(prefill, lengths, heads, dtype, window),
        ours=mha_prefill,
        peers=peers,
    )


def extend_row(
    name: str, chunks: Sequence[Chunks], heads: Heads = LLAMA, page_size: int = PAGE, window: int | None = None
) -> Row:
    q_lens = [each.new for each in chunks for _ in range(each.batch)]
    kv_lens = [each.cached + each.new for each in chunks for _ in range(each.batch)]
    variants = _FA3_SPLITS | {"vLLM-FA3-nosplit": vllm.NO_SPLITS}
    peers: dict[str, Peer] = {peer: partial(vllm.fa3_cached, splits=splits) for peer, splits in variants.items()}
    if window is None:
        peers |= {f"FlashInfer-{b.upper()}": partial(flashinfer.extend_planned, backend=b) for b in ("fa2", "fa3")}
    cache = {"kv_lens": kv_lens, "page_size": page_size, "max_seqlen_k": CONTEXT_LIMIT}
    return _row("mha_extend_with_kvcache")(
        name=f"extend {_qualifiers(BF16, page_size)}{name}",
        shape={"q_lens": q_lens, "is_causal": True, **heads._asdict(), **cache, **_windowed_shape(window)},
        operands=partial(extend, q_lens, kv_lens, heads, page_size, window),
        ours=mha_extend_with_kvcache,
        peers=peers,
    )


def mla_row(heads: int, batch: int, context: int) -> Row:
    cache = {"kv_lora_rank": RANK, "qk_rope_head_dim": ROPE, "page_size": PAGE, "max_seqlen_k": CONTEXT_LIMIT}
    return _row("mla_decode_with_kvcache")(
        name=f"mla h{heads} {batch}x{context}",
        shape={"batch": batch, "q_len": 1, "kv_len": context, "num_q_heads": heads, **cache},
        operands=partial(mla, heads, batch, context),
        ours=mla_decode_with_kvcache,
        peers={
            **{peer: partial(vllm.fa3_mla, splits=splits) for peer, splits in _FA3_SPLITS.items()},
            "FlashMLA": vllm.flash_mla,
            "FlashInfer-FA3": flashinfer.mla_fa3,
        },
    )


def _uniform_decode_row(batch: int, context: int, dtype: torch.dtype = BF16, page_size: int = PAGE) -> Row:
    return decode_row(f"{batch}x{context}", [context] * batch, LLAMA, dtype, page_size)


def _uniform_extend_row(batch: int, new: int, cached: int, page_size: int = PAGE) -> Row:
    return extend_row(f"{batch}x{new} on {cached}", [Chunks(batch, new, cached)], LLAMA, page_size)


def rows() -> list[Row]:
    chunk = [Chunks(1, 2048, 8192)]
    return [
        *(_uniform_decode_row(*sizes) for sizes in ((1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024))),
        decode_row("skewed", [32768] + [512] * 63),
        *(
            _uniform_decode_row(batch, context, dtype, page_size)
            for dtype, page_size in ((FP8, PAGE), (BF16, 1), (BF16, 16))
            for batch, context in ((1, 32768), (64, 4096))
        ),
        prefill_row("1x8192", [8192]),
        prefill_row("8x2048", [2048] * 8),
        prefill_row("ragged", [6000, 1500, 700] + [130] * 16),
        prefill_row("1x8192", [8192], dtype=FP8),
        *(prefill_row(f"d{heads.head_dim} 2x4096", [4096] * 2, heads) for heads in (GPT_OSS, GEMMA)),
        prefill_row("d64 window128 sinks 2x4096", [4096] * 2, GPT_OSS, window=128),
        *(_uniform_extend_row(*sizes) for sizes in ((1, 512, 32768), (8, 64, 8192), (1, 8192, 0), (32, 4, 4096))),
        *(_uniform_extend_row(1, 2048, 8192, page_size) for page_size in (16, 1)),
        *(extend_row(f"d{heads.head_dim} 1x2048 on 8192", chunk, heads) for heads in (GPT_OSS, GEMMA)),
        extend_row("d64 window128 sinks 1x2048 on 8192", chunk, GPT_OSS, window=128),
        extend_row("mixed", MIXED, page_size=16),
        *(mla_row(*sizes) for sizes in ((16, 1, 32768), (16, 64, 4096), (128, 64, 4096))),
    ]
