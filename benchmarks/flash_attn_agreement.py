"""Make the same calls of `tokenspeed_kernel.flash_attn` and of vLLM's FlashAttention-3, on one Hopper GPU.

Each call has a process of its own, so that one that crashes hides no other. The exit status is 1 if any disagrees.
`benchmarks/fetch_peers.py` downloads the library. vLLM's build cannot append, so torch appends and rotates for it.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

from scoreboard.contest import describe, synchronize
from scoreboard.peers import loader, wheels
from scoreboard.peers.vllm_attention import fa3_forward
from scoreboard.row import DEVICE, distance
from scoreboard.suites.attention import BF16, FP8, TOLERANCE
from scoreboard.worker import Worker, WorkerLost, announce
from tokenspeed_kernel.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

Keywords = dict[str, Any]
Case = tuple[Callable[..., Any], Keywords]

Q_HEADS, KV_HEADS, SIZE, ROOM = 8, 2, 128, 1024
# One key more or less among a thousand moves the LSE by 0.001, and in a window of 64 by 0.015.
LSE_TOLERANCE = {BF16: 0.005, FP8: 0.03}
# The names in the library's schema, where they are not those of flash-attn's Python functions.
_RENAMED = {"k_cache": "k", "v_cache": "v", "causal": "is_causal", "block_table": "page_table"}
_RENAMED |= {"cache_seqlens": "seqused_k", "cache_batch_idx": "kv_batch_idx", "cache_leftpad": "leftpad_k"}


def _ints(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _normal(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def _offsets(lengths: Sequence[int]) -> torch.Tensor:
    return _ints([0, *accumulate(lengths)])


def _pages(batch: int, size: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Both caches, and their shuffled table."""
    k, v = _normal(2, batch * ROOM // size, size, KV_HEADS, SIZE, dtype=dtype)
    return k, v, torch.randperm(len(k), dtype=torch.int32, device=DEVICE).view(batch, -1)


def padded(q_len: int, k_len: int, **options: Any) -> Case:
    k, v = _normal(2, 2, k_len, KV_HEADS, SIZE)
    return flash_attn_func, {"q": _normal(2, q_len, Q_HEADS, SIZE), "k": k, "v": v, **options}


def ragged(q_lens: list[int], k_lens: list[int] | None = None, qk_size: int = SIZE, **options: Any) -> Case:
    """Self-attention, unless the keys have lengths of their own."""
    offsets, keys = _offsets(q_lens), sum(k_lens or q_lens)
    return flash_attn_varlen_func, {
        "q": _normal(sum(q_lens), Q_HEADS, qk_size),
        "k": _normal(keys, KV_HEADS, qk_size),
        "v": _normal(keys, KV_HEADS, SIZE),
        "cu_seqlens_q": offsets,
        "cu_seqlens_k": _offsets(k_lens) if k_lens else offsets,
        "max_seqlen_q": max(q_lens),
        "max_seqlen_k": max(k_lens or q_lens),
        **options,
    }


def as_vllm(
    q_lens: list[int], k_lens: list[int], page_size: int, dtype: torch.dtype = BF16, sinks: bool = False, **options: Any
) -> Case:
    k, v, table = _pages(len(q_lens), page_size, dtype)
    return flash_attn_varlen_func, {
        "q": _normal(sum(q_lens), Q_HEADS, SIZE, dtype=dtype),
        "k": k,
        "v": v,
        "out": torch.empty(sum(q_lens), Q_HEADS, SIZE, dtype=BF16, device=DEVICE),
        "cu_seqlens_q": _offsets(q_lens),
        "max_seqlen_q": max(q_lens),
        "seqused_k": _ints(k_lens),
        "max_seqlen_k": max(k_lens),
        "block_table": table,
        "causal": True,
        "s_aux": _normal(Q_HEADS) + 4 if sinks else None,
        **{f"{name}_descale": 0.5 + torch.rand(len(q_lens), KV_HEADS, device=DEVICE) / 2 for name in "qkv"},
        **options,
    }


def cached(q_len: int, lengths: list[int], page_size: int | None, rotary_dim: int = 0, **options: Any) -> Case:
    """With a `rotary_dim` it appends as many keys as it has queries. An option that is a list becomes a tensor."""
    batch = len(lengths)
    call: Keywords = {"q": _normal(batch, q_len, Q_HEADS, SIZE), "cache_seqlens": _ints(lengths)}
    if page_size is None:
        call["k_cache"], call["v_cache"] = _normal(2, batch + 2 * ("cache_batch_idx" in options), ROOM, KV_HEADS, SIZE)
    else:
        call["k_cache"], call["v_cache"], call["page_table"] = _pages(batch, page_size, BF16)
    if rotary_dim:
        call["k"], call["v"] = _normal(2, batch, q_len, KV_HEADS, SIZE)
        angles = torch.rand(ROOM, rotary_dim // 2, device=DEVICE) * 2 * math.pi
        call["rotary_cos"], call["rotary_sin"] = angles.cos().to(BF16), angles.sin().to(BF16)
    return flash_attn_with_kvcache, call | {name: _ints(x) if isinstance(x, list) else x for name, x in options.items()}


_MIXED = [1, 300, 0, 1, 70], [900, 800, 5, 1, 70]
CASES: dict[str, Callable[[], Case]] = {
    "padded, causal": partial(padded, 333, 333, causal=True),
    "padded, window on both sides, soft cap": partial(padded, 333, 333, window_size=(40, 23), softcap=2.0),
    "padded, more queries than keys": partial(padded, 333, 150, causal=True),
    "ragged, causal, own scale": partial(ragged, [400, 0, 1, 129], causal=True, softmax_scale=0.12),
    "ragged, keys of 192 with other lengths": partial(ragged, [200, 7, 129], [500, 0, 64], 192),
    "ragged, other lengths, window on both sides": partial(ragged, [200, 7, 129], [500, 3, 129], window_size=(40, 23)),
    "vLLM, mixed batch": partial(as_vllm, *_MIXED, 16),
    "vLLM, mixed batch, window and sinks": partial(as_vllm, *_MIXED, 16, sinks=True, window_size=[63, 0]),
    "vLLM, decode with an empty request": partial(as_vllm, [1] * 4, [900, 1, 65, 0], 64),
    "vLLM, mixed batch in FP8": partial(as_vllm, *_MIXED, 64, FP8),
    "cache, four queries": partial(cached, 4, [900, 4, 65], 64, causal=True),
    "cache, dense, indexed and left-padded": partial(
        cached, 1, [900, 40, 65], None, cache_batch_idx=[4, 0, 2], cache_leftpad=[131, 39, 0]
    ),
    "append one, interleaved rotary": partial(cached, 1, [900, 0, 64], 64, SIZE),
    "append 70, partial rotary, left-padded": partial(
        cached, 70, [900, 3, 64], None, 32, rotary_interleaved=False, causal=True, cache_leftpad=[131, 3, 0]
    ),
    "append 70, no mask": partial(cached, 70, [900, 0, 61], 16, 32),
}


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """x is [batch, tokens, heads, size], and the others are [batch, tokens or 1, pairs]."""
    pairs = torch.arange(cos.shape[-1], device=DEVICE)
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned, cos, sin = x.float(), cos[:, :, None].float(), sin[:, :, None].float()
    a, b = turned[..., first], turned[..., second]
    turned[..., first], turned[..., second] = a * cos - b * sin, a * sin + b * cos
    return turned.to(x.dtype)


def _append(call: Keywords) -> None:
    """Turns a call that appends into one that only reads."""
    k, v, cos, sin = map(call.pop, ("k", "v", "rotary_cos", "rotary_sin"))
    interleaved, size = call.pop("rotary_interleaved", True), call["k_cache"].shape[1]
    positions = call["cache_seqlens"][:, None] + torch.arange(k.shape[1], device=DEVICE)
    of_queries = positions if call.get("causal") else positions[:, :1]
    call["q"] = _rotated(call["q"], cos[of_queries], sin[of_queries], interleaved)
    table = call.get("page_table", torch.arange(len(k), device=DEVICE)[:, None])
    slots = table.gather(1, positions // size), positions % size
    call["k_cache"][slots], call["v_cache"][slots] = _rotated(k, cos[positions], sin[positions], interleaved), v
    call["cache_seqlens"] = call["cache_seqlens"] + k.shape[1]


def _with_fa3(function: Callable[..., Any], call: Keywords) -> list[torch.Tensor]:
    if function is flash_attn_func:  # vLLM's build has only the kernels for lengths that vary.
        call["seqused_k"] = _ints([call["k"].shape[1]] * len(call["k"]))
    if "rotary_cos" in call:
        _append(call)
    call["window_size_left"], call["window_size_right"] = call.pop("window_size", (-1, -1))
    return fa3_forward(**{_RENAMED.get(name, name): value for name, value in call.items()})


def compare(name: str) -> tuple[bool, str]:
    """Whether the two agree, and how far apart they are."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        function, ours = CASES[name]()
        theirs = {key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in ours.items()}
        announce("ours")
        out, lse = function(**ours, return_softmax_lse=True)
        synchronize()
        announce("FlashAttention-3")
        their_out, their_lse, *_ = _with_fa3(function, theirs)
        synchronize()
    except Exception as error:
        raise WorkerLost(describe(error)) from error
    announce("")
    layouts = [[(list(x.shape), x.dtype) for x in pair] for pair in ((out, lse), (their_out, their_lse))]
    if layouts[0] != layouts[1]:
        return False, f"ours returns {layouts[0]}, and FlashAttention-3 {layouts[1]}"
    dtype = ours["q"].dtype
    errors = {"out": distance(out, their_out), "LSE": float((lse - their_lse).where(lse != their_lse, 0).abs().max())}
    errors |= {cache: distance(ours[cache], theirs[cache]) for cache in ("k_cache", "v_cache") if cache in ours}
    agrees = all(error <= (LSE_TOLERANCE if part == "LSE" else TOLERANCE)[dtype] for part, error in errors.items())
    return agrees, ", ".join(f"{part} {error:.2g}" for part, error in errors.items())


def report(name: str, timeout: float) -> bool:
    with closing(Worker(timeout)) as worker:
        try:
            agrees, detail = worker(partial(compare, name))
        except WorkerLost as error:
            agrees, detail = False, f"{error.culprit or 'the call'} failed: {error}"
    print(f"{'ok  ' if agrees else 'FAIL'} {name}: {detail}\n", end="", flush=True)
    return agrees


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("match", nargs="?", default="", help="only calls whose name holds this text")
    add("--peers-dir", type=Path, metavar="DIR", help=f"where fetch_peers.py put it (default: {wheels.DEFAULT_HELP})")
    add("--jobs", type=int, default=os.cpu_count() or 1, metavar="N", help="calls at once (default: one for each core)")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="stop a call after this long (default: 300)")
    args = parser.parse_args(argv)
    if not (names := [name for name in CASES if args.match in name]):
        parser.error(f"no call's name holds {args.match!r}; they look like {next(iter(CASES))!r}")
    if args.jobs < 1 or not 0 < args.timeout <= 86400:
        parser.error("--jobs must be at least 1, and --timeout above 0 and at most 86400")
    if args.peers_dir:
        os.environ[wheels.ENV_VAR] = str(args.peers_dir.resolve())  # which the workers inherit
    try:
        loader.file(wheels.LIBRARIES["_vllm_fa3_C"])
    except loader.PeerMissing as error:
        parser.error(f"{error}; run benchmarks/fetch_peers.py")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] != 9:
        parser.error("FlashAttention-3 needs a Hopper GPU")
    with ThreadPoolExecutor(args.jobs) as pool:
        agreeing = sum(pool.map(partial(report, timeout=args.timeout), names))
    print(f"{agreeing} of {len(names)} calls agree")
    return int(agreeing < len(names))


if __name__ == "__main__":
    sys.exit(main())
