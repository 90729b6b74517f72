"""`store_kv_cache`. The rotary embeddings share its checks of per-token tensors, caches and scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any

import torch

from tokenspeed_kernel.ops.core.arguments import FLOATS, PDL, Call, Input, Problem, Scalar, Sizes
from tokenspeed_kernel.ops.core.compile_in_place import ONLY, in_place
from tokenspeed_kernel.ops.core.op import Op
from tokenspeed_kernel.ops.core.scalars import LARGEST, SMALLEST_NORMAL, describe, is_number
from tokenspeed_kernel.ops.kvcache import formats
from tokenspeed_kernel.ops.kvcache.formats import CACHE_MAX, Scale
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.selection import SelectedKernel

INDICES = (torch.int32, torch.int64)

Views = dict[str, Any]
"""A `Problem`'s."""


def positive_scale(op: str, name: str, scale: Any) -> float:
    """A number stays one, so that no launch fills a tensor."""
    if not (type(scale) is float or is_number(scale, Real)) or not SMALLEST_NORMAL <= scale <= LARGEST:
        raise ValueError(
            f"{op}: {name} must be a one-element tensor, or a positive number in float32's normal range, "
            f"got {describe(scale)}"
        )
    return float(scale)


STORE: Op[None] = Op(
    "kvcache.store_kv_cache",
    k_src=Input(dtypes=(*FLOATS, *FP8_MAX), keyword="k"),
    v_src=Input(dtypes="k_src", keyword="v"),
    k_dst=Input(written=True, keyword="k_cache"),
    v_dst=Input(dtypes="k_dst", written=True, keyword="v_cache"),
    loc=Input(dtypes=INDICES, keyword="slots"),
    k_scale=Scalar(float, positive_scale),
    v_scale=Scalar(float, positive_scale),
    only=ONLY,
    enable_pdl=PDL,
    varying=("tokens",),
    trace=in_place,
)


@STORE.check
def _(a: Call, size: Sizes) -> None:
    a.views = store_views("store_kv_cache", a, ("k_src", "v_src", "k_dst", "v_dst", "loc"))
    size.tokens, (size.pages, size.page_size) = a.views["loc"][0], a.views["k_dst"][:2]


@STORE.describe
def _(a: Call, size: Sizes) -> Problem:
    _, heads, head_dim = a.views["k_src"]
    by_head = any(isinstance(scale, torch.Tensor) and scale.numel() > 1 for scale in (a.k_scale, a.v_scale))
    used = {"e5m2_cache": a.k_dst.dtype == torch.float8_e5m2, "head_scales": by_head}
    return Problem(
        formats.signature(a.k_src.dtype),
        shape={"tokens": size.tokens, "num_kv_heads": heads, "head_dim": head_dim, "page_size": size.page_size},
        options={"conversion": formats.conversion(a.k_src.dtype, a.k_dst.dtype)},
        views=a.views,
        features=frozenset(filter(used.get, used)),
    )


@STORE.adapt
def _(kernel: SelectedKernel, a: Call, constants: dict[str, Any]) -> Callable[..., Any]:
    store = partial(kernel.impl, **constants)
    if a.only is None:
        return store
    # Kernels store a pair, so they get the one twice.
    sources = {side + part: a.only[0] + part for side in "kv" for part in ("", "_cache", "_scale")}
    return lambda **call: store(slots=call["slots"], **{name: call[source] for name, source in sources.items()})


def store_kv_cache(
    k_src: torch.Tensor,
    v_src: torch.Tensor,
    k_dst: torch.Tensor,
    v_dst: torch.Tensor,
    loc: torch.Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
    enable_pdl: bool = False,
    override: str | None = None,
    solution: str | None = None,
) -> None:
    """Write token i's keys and values into slot `loc[i]` of the caches. A slot outside the cache is skipped.

    The sources are [T, H, D] or [T, H * D]. The caches are [slots, H, D], [slots, H * D] or [pages, P, H, D], where
    slot = page * P + offset. They have the sources' dtype, or are FP8 and get `x / scale`, saturated. A scale is a
    number, or a tensor of one element or of [H].
    """
    STORE.call(k_src, v_src, k_dst, v_dst, loc, k_scale, v_scale, None, enable_pdl, override, solution)


def count_tokens(op: str, a: Call, rows: Sequence[str], indices: str) -> int:
    """Each of `rows` is [tokens, heads, channels] or [tokens, heads * channels]. `indices` has any shape."""
    first = getattr(a, rows[0]).shape
    for name in rows:
        shape = getattr(a, name).shape
        if len(shape) not in (2, 3) or shape[1] == 0 or shape[-1] == 0:
            raise ValueError(
                f"{op}: {name} must be [tokens, heads, channels] or [tokens, heads * channels], with at least one "
                f"head and channel, got shape {list(shape)}"
            )
        if shape[0] != first[0]:
            raise ValueError(f"{op}: {name} has {shape[0]} tokens but {rows[0]} has {first[0]}")
    tokens: int = first[0]
    if (entries := getattr(a, indices)).numel() != tokens:
        raise ValueError(
            f"{op}: {indices} must have an entry for each of the {tokens} tokens, got {list(entries.shape)}"
        )
    return tokens


def scale_views(op: str, a: Call, *names: str, heads: int = 1) -> Views:
    """Kernels take a scale that is a tensor as contiguous float32, of one element or of one for each of `heads`."""
    views: Views = {}
    for name in names:
        if isinstance(scale := getattr(a, name), torch.Tensor):
            if scale.numel() != 1 and scale.shape != (heads,):
                other = f", or shape [{heads}] for the {heads} heads" if heads > 1 else ""
                raise ValueError(f"{op}: {name} must have one element{other}, got shape {list(scale.shape)}")
            is_ready = scale.dtype == torch.float32 and scale.is_contiguous()
            views[name] = (scale.numel(),) if is_ready else lambda x: x.detach().reshape(-1).float().contiguous()
    return views


def store_views(op: str, a: Call, names: Sequence[str], heads: int | None = None) -> Views:
    """Check a store. `names` are the op's for the keys, the values, their caches and the slots.

    A store that is fused into another op has neither e5m2 nor scales for each head.
    """
    is_fused = op != STORE.name
    k_name, v_name, k_cache_name, v_cache_name, slots_name = names
    k, v, k_cache, v_cache, _ = (getattr(a, name) for name in names)
    tokens = count_tokens(op, a, (k_name, v_name), slots_name)
    converts = k.dtype in FLOATS and k_cache.dtype in (FP8_MAX if is_fused else CACHE_MAX)
    if not converts and k_cache.dtype != k.dtype:
        raise ValueError(
            f"{op}: {k_name} is {k.dtype} but {k_cache_name} is {k_cache.dtype}; a cache has the dtype of its source, "
            f"or is float8_e4m3fn or float8_e4m3fnuz for a wider one, which {STORE.name} also writes as float8_e5m2"
        )
    for name in "k_scale", "v_scale":
        if getattr(a, name) is not None and not converts:
            raise ValueError(
                f"{op}: {name} applies only to a conversion into an FP8 cache, but {k_name} and {k_cache_name} are "
                f"both {k.dtype}; pass None"
            )
    if heads is None:  # If no tensor has an axis of heads, a token's whole row counts as one.
        heads = next((tensor.shape[-2] for tensor in (k, v, k_cache, v_cache) if tensor.ndim > 2), 1)
    k_pages = _paged(op, k_name, k.shape, k_cache_name, k_cache.shape, heads)
    v_pages = _paged(op, v_name, v.shape, v_cache_name, v_cache.shape, heads)
    if k_pages[:2] != v_pages[:2]:
        raise ValueError(
            f"{op}: {k_cache_name} and {v_cache_name} must have the same slots, or pages and page size, "
            f"got shapes {list(k_cache.shape)} and {list(v_cache.shape)}"
        )
    shapes = (tokens, *k_pages[2:]), (tokens, *v_pages[2:]), k_pages, v_pages, (tokens,)
    return dict(zip(names, shapes, strict=True)) | scale_views(
        op, a, "k_scale", "v_scale", heads=1 if is_fused else heads
    )


def _paged(op: str, name: str, source: torch.Size, cache_name: str, cache: torch.Size, heads: int) -> tuple[int, ...]:
    """A cache's shape as kernels take it: [pages, page size, heads, channels]."""
    size = source[1:].numel() // max(heads, 1)
    rows, paged = ((heads, size), (heads * size,)), len(cache) == 4
    if source[1:] not in rows:
        raise ValueError(f"{op}: {name} must hold {heads} heads, got shape {list(source)}")
    if cache[1 + paged :] not in rows:
        raise ValueError(
            f"{op}: {cache_name} must be [slots, {heads}, {size}], [slots, {heads * size}] or "
            f"[pages, page size, {heads}, {size}] to take {name} of shape {list(source)}, got shape {list(cache)}"
        )
    return cache[0], cache[1] if paged else 1, heads, size
