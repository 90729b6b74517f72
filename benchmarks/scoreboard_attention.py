"""The scoreboard's attention rows: the heads of Llama-3-8B, and the latent attention of DeepSeek-V3.

The ops are called as an engine calls them: `max_seqlen_k` is the context limit, and the page table is that wide.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

import scoreboard_attention_peers as peers
from scoreboard_row import DEVICE, SELECTED_TARGET, Call, Operands, Peer, Row
from tokenspeed_kernel import mha_decode_with_kvcache, mha_extend_with_kvcache, mha_prefill, mla_decode_with_kvcache
from tokenspeed_kernel.ops.attention.formats import signature

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
RANK, ROPE, NOPE = 512, 64, 128
PAGE, CONTEXT_LIMIT = 64, 131072
PAGING = {"page_size": PAGE, "max_seqlen_k": CONTEXT_LIMIT}
# Two right answers in bf16 lie about 0.005 apart, and one key of 512 too few moves a vector by about 0.05.
AGREEMENT = 0.02


class Heads(NamedTuple):
    num_q_heads: int
    num_kv_heads: int
    head_dim: int


LLAMA = Heads(32, 8, 128)


def _normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=BF16).to(dtype)


def _int32(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _paged(lengths: Sequence[int], dtype: torch.dtype, **caches: tuple[int, int]) -> Operands:
    """Caches of the given heads and head size, whose pages are shuffled."""
    counts = [-(-length // PAGE) for length in lengths]
    table = torch.zeros(len(lengths), CONTEXT_LIMIT // PAGE, dtype=torch.int32)
    table[torch.arange(table.shape[1]) < torch.tensor(counts)[:, None]] = torch.randperm(sum(counts)).int()
    return {
        **{name: _normal(sum(counts), PAGE, *sizes, dtype=dtype) for name, sizes in caches.items()},
        "page_table": table.to(DEVICE),
        "cache_seqlens": _int32(lengths),
        "max_seqlen_k": CONTEXT_LIMIT,
    }


def decode(lengths: Sequence[int], heads: Heads, q_dtype: torch.dtype = BF16, kv_dtype: torch.dtype = BF16) -> Operands:
    q_heads, kv_heads, dim = heads
    cache = _paged(lengths, kv_dtype, k_cache=(kv_heads, dim), v_cache=(kv_heads, dim))
    return {"q": _normal(len(lengths), q_heads, dim, dtype=q_dtype), "max_seqlen_q": 1, **cache}


def prefill(lengths: Sequence[int], heads: Heads) -> Operands:
    q_heads, kv_heads, dim = heads
    offsets = [0, *accumulate(lengths)]
    q, k, v = (_normal(offsets[-1], count, dim) for count in (q_heads, kv_heads, kv_heads))
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens": _int32(offsets),
        "cu_seqlens_cpu": offsets,
        "max_seqlen": max(lengths),
    }


def extend(batch: int, new: int, cached: int) -> Operands:
    q_heads, kv_heads, dim = LLAMA
    return {
        "q": _normal(batch * new, q_heads, dim),
        "cu_seqlens_q": _int32([new * i for i in range(batch + 1)]),
        "cu_seqlens_kv": _int32([(cached + new) * i for i in range(batch + 1)]),
        "max_seqlen_q": new,
        "is_causal": True,
        **_paged([cached + new] * batch, BF16, k_cache=(kv_heads, dim), v_cache=(kv_heads, dim)),
    }


def mla(heads: int, batch: int, context: int) -> Operands:
    return {
        "q": _normal(batch, 1, heads, RANK + ROPE),
        "qk_nope_head_dim": NOPE,
        "kv_lora_rank": RANK,
        "qk_rope_head_dim": ROPE,
        "softmax_scale": (NOPE + ROPE) ** -0.5,
        **_paged([context] * batch, BF16, kv_cache=(1, RANK + ROPE)),
    }


def own_bf16_decode(x: Operands) -> Call:
    """Our own decode on the same values, widened to bf16."""
    widened = {**x, **{name: x[name].to(BF16) for name in ("q", "k_cache", "v_cache")}}
    return partial(mha_decode_with_kvcache, **widened, override="triton")


def _row(mode: str, q_dtype: torch.dtype = BF16, kv_dtype: torch.dtype = BF16) -> partial[Row]:
    formats = signature(mode, q_dtype, kv_dtype)
    return partial(
        Row, op=f"attention.{mode}", signature=formats, selected_target=None, agreement=AGREEMENT, needs=("flashinfer",)
    )


def decode_row(name: str, lengths: Sequence[int], heads: Heads = LLAMA, target: float | None = None) -> Row:
    return _row("mha_decode_with_kvcache")(
        name=f"decode {name}",
        shape={"kv_lens": lengths, **heads._asdict(), **PAGING},
        operands=partial(decode, lengths, heads),
        ours=mha_decode_with_kvcache,
        peers={"FlashInfer": peers.decode_planned, "FlashInfer-XQA": peers.decode_xqa},
        selected_target=SELECTED_TARGET,
        own_target=target,
    )


def prefill_row(name: str, lengths: Sequence[int], heads: Heads = LLAMA) -> Row:
    uniform: dict[str, Peer] = {"cuDNN": peers.prefill_cudnn} if len(set(lengths)) == 1 else {}
    return _row("mha_prefill")(
        name=f"prefill {name}",
        shape={"seq_lens": lengths, **heads._asdict()},
        operands=partial(prefill, lengths, heads),
        ours=mha_prefill,
        peers={"FlashInfer-FA3": peers.prefill_fa3, **uniform},
        selected_target=SELECTED_TARGET,
        own_target=0.95,
    )


def mla_row(heads: int, batch: int, context: int, target: float | None = None) -> Row:
    latent = {"kv_lora_rank": RANK, "qk_rope_head_dim": ROPE}
    return _row("mla_decode_with_kvcache")(
        name=f"mla h{heads} {batch}x{context}",
        shape={"batch": batch, "q_len": 1, "kv_len": context, "num_q_heads": heads, **latent, **PAGING},
        operands=partial(mla, heads, batch, context),
        ours=mla_decode_with_kvcache,
        peers={"FlashInfer-FA3": peers.mla_fa3},
        selected_target=SELECTED_TARGET,
        own_target=target,
    )


def _fp8_decode_rows() -> Iterator[Row]:
    for name, q_dtype in ("fp8-cache", BF16), ("fp8", FP8):
        yield _row("mha_decode_with_kvcache", q_dtype, FP8)(
            name=f"decode {name} 64x4096",
            shape={"kv_lens": [4096] * 64, **LLAMA._asdict(), **PAGING},
            operands=partial(decode, [4096] * 64, LLAMA, q_dtype, FP8),
            ours=mha_decode_with_kvcache,
            peers={"own bf16": own_bf16_decode},
            own_target=1.6,
            in_mean=False,
            needs=(),
        )


def _extend_rows() -> Iterator[Row]:
    for batch, new, cached in (1, 512, 32768), (8, 64, 8192):
        lengths = {"batch": batch, "q_len": new, "kv_len": cached + new}
        yield _row("mha_extend_with_kvcache")(
            name=f"extend {batch}x{new} on {cached}",
            shape={**lengths, "is_causal": True, **LLAMA._asdict(), **PAGING},
            operands=partial(extend, batch, new, cached),
            ours=mha_extend_with_kvcache,
            peers={f"FlashInfer-{b.upper()}": partial(peers.extend_planned, backend=b) for b in ("fa2", "fa3")},
            in_mean=False,
        )


def rows() -> list[Row]:
    uniform = (1, 1024, 1.15), (1, 32768, 1.0), (16, 4096, 1.0), (64, 4096, 1.0), (256, 1024, 1.0)
    return [
        *(decode_row(f"{batch}x{context}", [context] * batch, target=target) for batch, context, target in uniform),
        decode_row("skewed", [32768] + [512] * 63, target=4.0),
        *_fp8_decode_rows(),
        prefill_row("1x8192", [8192]),
        prefill_row("8x2048", [2048] * 8),
        prefill_row("ragged", [6000, 1500, 700] + [130] * 16),
        *_extend_rows(),
        mla_row(16, 1, 32768, target=2.5),
        mla_row(16, 64, 4096, target=1.0),
        mla_row(128, 64, 4096, target=0.85),
    ]
