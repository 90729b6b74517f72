"""`apply_rope`, with its fused KV store."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import (
    FLAG,
    FLOATS,
    PDL,
    Call,
    Input,
    Layout,
    Output,
    Problem,
    Scalar,
    Sizes,
    Static,
)
from tokenspeed_kernel.ops.core.compile_in_place import apart_from, in_place, write
from tokenspeed_kernel.ops.core.declaration import Values
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import count
from tokenspeed_kernel.ops.embedding.formats import signature
from tokenspeed_kernel.ops.kvcache.formats import Scale, conversion
from tokenspeed_kernel.ops.kvcache.store import INDICES, STORE, count_tokens, positive_scale, store_views
from tokenspeed_kernel.ops.tensors import check_tensors

_OP = "apply_rope"
# The fields of `FusedSetKVBufferArg`, and `store_kv_cache`'s names for them.
_STORE_NAMES = {
    "value": "v_src",
    "k_buffer": "k_dst",
    "v_buffer": "v_dst",
    "k_scale": "k_scale",
    "v_scale": "v_scale",
    "cache_loc": "loc",
}
_NO_STORE = (None,) * len(_STORE_NAMES)


# Engines expect a dataclass, which `dataclasses.replace` can copy.
@dataclass
class FusedSetKVBufferArg:
    """Makes `apply_rope` also do `store_kv_cache` of the rotated keys and `value`, at the slots `cache_loc`."""

    value: torch.Tensor
    k_buffer: torch.Tensor
    v_buffer: torch.Tensor
    k_scale: Scale
    v_scale: Scale
    cache_loc: torch.Tensor


def _rotate_then_store(a: Values) -> None:
    """In a compiled graph, for caches that need an operator each."""
    store = {theirs: a[ours] for ours, theirs in _STORE_NAMES.items()}
    caches = {name: store.pop(name) for name in ("k_dst", "v_dst")}
    store = apart_from([a["q_rope_out"], a["k_rope_out"]], store)  # The rotation could overwrite what the store reads.
    write(ROPE, a | dict.fromkeys(_STORE_NAMES))
    # A kernel or solution that was named for the rotation need not have a store.
    options = {"only": None, "enable_pdl": a["enable_pdl"], "override": None, "solution": None}
    write(STORE, {"k_src": a["k_rope_out"], **store, **caches, **options})


def _rotated(name: str) -> Output:
    """It may have an axis of heads where its input has none, or the reverse, so `check` sees to its shape."""

    def layout(a: Call, size: Sizes) -> Layout:
        return Layout(getattr(a, f"{name}_rope_out").shape, getattr(a, name).dtype)

    return Output(layout=layout, default=name, may_be=(name,), keyword=f"{name}_out")


ROPE: Op[tuple[torch.Tensor, torch.Tensor]] = Op(
    "embedding.rope",
    name=_OP,
    q=Input(dtypes=FLOATS),
    k=Input(dtypes="q"),
    positions=Input(dtypes=INDICES),
    head_size=Static(int, partial(count, least=1), keyword=None),
    cos_sin_cache=Input(dtypes=FLOATS),
    is_neox=FLAG,
    q_rope_out=_rotated("q"),
    k_rope_out=_rotated("k"),
    value=Input(dtypes="k", optional=True, keyword="v"),
    k_buffer=Input(optional=True, written=True, keyword="k_cache"),
    v_buffer=Input(dtypes="k_buffer", optional=True, written=True, keyword="v_cache"),
    k_scale=Scalar(float, positive_scale),
    v_scale=Scalar(float, positive_scale),
    cache_loc=Input(dtypes=INDICES, optional=True, keyword="slots"),
    enable_pdl=PDL,
    varying=("tokens",),
    trace=partial(in_place, split=_rotate_then_store),
)


@ROPE.check
def _(a: Call, size: Sizes) -> None:
    size.tokens = count_tokens(_OP, a, ("q", "k", "q_rope_out", "k_rope_out"), "positions")
    size.rotary_dim = rotary_channels(_OP, a.cos_sin_cache)
    if size.rotary_dim > a.head_size:
        raise ValueError(
            f"{_OP}: cos_sin_cache has {size.rotary_dim} rotary channels, more than head_size={a.head_size}"
        )
    a.views = {"positions": (size.tokens,), "cos_sin_cache": a.cos_sin_cache.shape}
    for name, out_name in ("q", "q_rope_out"), ("k", "k_rope_out"):
        x, out = getattr(a, name), getattr(a, out_name)
        heads = _count_heads(name, x.shape, a.head_size)
        if out is not x and _count_heads(out_name, out.shape, a.head_size) != heads:
            raise ValueError(f"{_OP}: {out_name} must have the {heads} heads of {name}, got shape {list(out.shape)}")
        a.views[name] = a.views[out_name] = size.tokens, heads, a.head_size
    if a.value is not None:
        a.views |= store_views(_OP, a, ("k", "value", "k_buffer", "v_buffer", "cache_loc"), a.views["k"][1])


@ROPE.describe
def _(a: Call, size: Sizes) -> Problem:
    stores = a.value is not None and a.k_buffer.numel() > 0
    if a.value is not None and not stores:  # The caches have no slots, so the kernel is not shown them.
        a.views |= dict.fromkeys(_STORE_NAMES, lambda _: None)
    heads = {"num_q_heads": a.views["q"][1], "num_kv_heads": a.views["k"][1]}
    return Problem(
        signature(a.q.dtype),
        shape={"tokens": size.tokens, **heads, "head_size": a.head_size},
        options={
            "conversion": conversion(a.q.dtype, a.k_buffer.dtype) if stores else "none",
            "head_size": a.head_size,
            "rotary_dim": size.rotary_dim,
            "partial_rotary": size.rotary_dim < a.head_size,
            "table_dtype": a.cos_sin_cache.dtype,
            "is_neox": a.is_neox,
            "has_fused_kv": stores,
            "has_q_out": a.q_rope_out is not a.q,
            "has_k_out": a.k_rope_out is not a.k,
        },
        views=a.views,
    )


def apply_rope(
    positions: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool = True,
    fused_set_kv_buffer_arg: FusedSetKVBufferArg | None = None,
    q_rope_out: torch.Tensor | None = None,
    k_rope_out: torch.Tensor | None = None,
    enable_pdl: bool = False,
    solution: str | None = None,
    override: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `q` and `k` by their tokens' positions, in place unless an output is given, and return what was written.

    They are [T, heads * head_size] or [T, heads, head_size]. A row of `cos_sin_cache` holds a position's cosines and
    then its sines, and its length r is the number of leading channels that turn. With `is_neox` channel i pairs with
    i + r / 2, else 2i with 2i + 1.
    """
    store = _NO_STORE if fused_set_kv_buffer_arg is None else _fields(fused_set_kv_buffer_arg)
    return ROPE.call(
        q,
        k,
        positions,
        head_size,
        cos_sin_cache,
        is_neox,
        q_rope_out,
        k_rope_out,
        *store,
        enable_pdl,
        override,
        solution,
    )


def _fields(fused: FusedSetKVBufferArg) -> tuple[Any, ...]:
    try:
        value, k_buffer, v_buffer, cache_loc = fused.value, fused.k_buffer, fused.v_buffer, fused.cache_loc
        fields = value, k_buffer, v_buffer, fused.k_scale, fused.v_scale, cache_loc
    except AttributeError:
        kind = type(fused).__name__
        raise TypeError(f"{_OP}: fused_set_kv_buffer_arg must be a FusedSetKVBufferArg or None, not {kind}") from None
    if value is None or k_buffer is None or v_buffer is None or cache_loc is None:
        check_tensors(_OP, {"value": value, "k_buffer": k_buffer, "v_buffer": v_buffer, "cache_loc": cache_loc}, {})
    return fields


def rotary_channels(op: str, table: torch.Tensor) -> int:
    if table.ndim != 2 or 0 in table.shape or table.shape[1] % 2:
        raise ValueError(
            f"{op}: cos_sin_cache must be [positions, rotary channels] and not empty, with the cosines and then as "
            f"many sines in each row, got shape {list(table.shape)}"
        )
    return table.shape[1]


def _count_heads(name: str, shape: torch.Size, size: int) -> int:
    heads = shape[1:].numel() // size
    if shape[1:] not in ((heads, size), (heads * size,)):
        raise ValueError(
            f"{_OP}: {name} must be [tokens, heads, {size}] or [tokens, heads * {size}], as head_size is {size}, "
            f"got shape {list(shape)}"
        )
    return heads
