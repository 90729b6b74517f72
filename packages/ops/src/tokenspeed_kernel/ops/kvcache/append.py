"""`append_kv_cache`. The flash-attn adapter shares its checks, to raise them under its own name."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import FLAG, FLOATS, PDL, Call, Input, Output, Problem, Sizes
from tokenspeed_kernel.ops.core.compile_in_place import apart_from, in_place, write
from tokenspeed_kernel.ops.core.declaration import Values
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.shapes import check_shape
from tokenspeed_kernel.ops.kvcache.formats import signature
from tokenspeed_kernel.ops.kvcache.store import INDICES
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX

_OP = "append_kv_cache"
_ROTARY = ("q", "rotary_cos", "rotary_sin", "rotary_seqlens", "cu_seqlens_q")


def _keys_then_values(a: Values) -> None:
    """In a compiled graph, for caches that need an operator each. The values go as keys that do not turn."""
    written = [a[name] for name in ("k_cache", "seqlens_out", "out") if a[name] is not None]
    alone = dict.fromkeys(("v", "v_cache"))
    second = a | alone | dict.fromkeys((*_ROTARY, "out", "k_cache")) | {"k": a["v"]}
    second = apart_from(written, second | {"seqlens_out": torch.empty_like(a["seqlens_out"])})
    write(APPEND, a | alone)
    write(APPEND, second | {"k_cache": a["v_cache"]})


APPEND: Op[Any] = Op(
    "kvcache.append_kv_cache",
    k=Input(dtypes=(*FLOATS, *FP8_MAX)),
    v=Input(optional=True),
    k_cache=Input("pages page_size heads head_dim", written=True),
    v_cache=Input("pages page_size heads v_head_dim", optional=True, written=True),
    cache_seqlens=Input("batch", INDICES),
    page_table=Input("batch width", INDICES, optional=True),
    cu_seqlens_k=Input("batch+1", INDICES, optional=True),
    q=Input(dtypes=FLOATS, optional=True),
    rotary_cos=Input("positions pairs", FLOATS, optional=True),
    rotary_sin=Input("positions pairs", FLOATS, optional=True),
    rotary_seqlens=Input("batch", INDICES, optional=True),
    cu_seqlens_q=Input("batch+1", INDICES, optional=True),
    interleaved=FLAG,
    advance_queries=FLAG,
    seqlens_out=Output(like="cache_seqlens"),
    out=Output(like="q", given="q"),
    enable_pdl=PDL,
    varying=("tokens",),
    trace=partial(in_place, split=_keys_then_values),
)


@APPEND.check
def _(a: Call, size: Sizes) -> None:
    if (a.v is None) != (a.v_cache is None):
        raise ValueError(f"{_OP}: pass both v and v_cache, or neither")
    given = [name for name in _ROTARY if getattr(a, name) is not None]
    if given and given[:3] != list(_ROTARY[:3]):
        raise ValueError(f"{_OP}: rotary needs q, rotary_cos and rotary_sin, got only {', '.join(given)}")
    for name, x, offsets in ("k", a.k, a.cu_seqlens_k), ("q", a.q, a.cu_seqlens_q):
        if x is not None and (x.ndim != 3 + (offsets is None) or (offsets is None and x.shape[0] != size.batch)):
            raise ValueError(
                f"{_OP}: {name} must be [{size.batch}, length, heads, head_dim] for the requests of cache_seqlens, or "
                f"[tokens, heads, head_dim] with cu_seqlens_{name}, got shape {list(x.shape)}"
            )
    check_fit(_OP, "k", a.k, a.k_cache)
    if a.v is not None:
        check_fit(_OP, "v", a.v, a.v_cache)
        check_shape(_OP, "v", a.v, (*a.k.shape[:-1], size.v_head_dim))
        if a.v.dtype != a.k.dtype:
            raise ValueError(f"{_OP}: v is {a.v.dtype} but k is {a.k.dtype}; convert one of them")
    if given:
        check_rotary(_OP, a.q, a.k, a.rotary_cos, a.rotary_sin)
    for name in "pages", "page_size", "width":  # With no room in the cache, there are still lengths and queries.
        vars(size).pop(name, None)


@APPEND.describe
def _(a: Call, size: Sizes) -> Problem:
    rotary = {} if a.q is None else {"num_q_heads": a.q.shape[-2], "rotary_dim": 2 * size.pairs}
    shape = {"tokens": max(a.k.shape[:-2].numel(), 1), "num_kv_heads": size.heads, "head_dim": size.head_dim}
    return Problem(signature(a.k.dtype), shape=shape, options=rotary)


def append_kv_cache(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    page_table: torch.Tensor | None = None,
    *,
    cu_seqlens_k: torch.Tensor | None = None,
    q: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    rotary_seqlens: torch.Tensor | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    interleaved: bool = False,
    advance_queries: bool = True,
    seqlens_out: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Write request b's new token i at position `cache_seqlens[b] + i`, unless that lies outside its pages.

    k, v and q are [B, S, H, D], or [T, H, D] with offsets. The caches are [pages, P, H, D], and without a `page_table`
    request b has page b. With q and the tables [positions, r / 2], the first r channels of q and of the stored keys
    turn. Returns the new lengths, and the rotated q or None.
    """
    store = k, v, k_cache, v_cache, cache_seqlens, page_table, cu_seqlens_k
    rotary = q, rotary_cos, rotary_sin, rotary_seqlens, cu_seqlens_q, interleaved, advance_queries
    results = APPEND.call(*store, *rotary, seqlens_out, out, enable_pdl, override, solution)
    return (results, None) if q is None else (results[0], results[1])


def check_fit(op: str, name: str, new: torch.Tensor, cache: torch.Tensor) -> None:
    if new.shape[-2:] != cache.shape[-2:] or 0 in cache.shape[-2:]:
        raise ValueError(
            f"{op}: {name} must have the heads and head size of {name}_cache, {list(cache.shape[-2:])}, "
            f"and neither may be 0, got shape {list(new.shape)}"
        )
    if new.dtype != cache.dtype:
        raise ValueError(
            f"{op}: {name} is {new.dtype} but {name}_cache is {cache.dtype}; to quantize as you append, "
            "call store_kv_cache instead"
        )


def check_rotary(op: str, q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    if cos.shape != sin.shape or cos.shape[0] == 0 or not 0 < 2 * cos.shape[1] <= q.shape[-1]:
        raise ValueError(
            f"{op}: rotary_cos and rotary_sin must have one shape, with at least one row and 1 to {q.shape[-1] // 2} "
            f"columns, got {list(cos.shape)} and {list(sin.shape)}"
        )
    if q.shape[-1] != k.shape[-1] or q.dtype != k.dtype or q.shape[-2] == 0:
        raise ValueError(
            f"{op}: q must have at least one head, of k's size {k.shape[-1]} and in {k.dtype}, "
            f"got shape {list(q.shape)} in {q.dtype}"
        )
