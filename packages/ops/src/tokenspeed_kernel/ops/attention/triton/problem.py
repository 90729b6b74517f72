"""One description for every attention call, and each op's arguments as such a `Problem`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Result, Scale, is_dense, output_dtype
from tokenspeed_kernel.ops.attention.triton.bounds import UNLIMITED
from tokenspeed_kernel.ops.attention.triton.configs import DENSE, Form
from tokenspeed_kernel.ops.attention.triton.factors import HeadFactors, split_scale
from tokenspeed_kernel.ops.tensors import ceil_div, next_power_of_2
from tokenspeed_kernel.ops.triton_support import replayed
from tokenspeed_kernel.ops.triton_support.e4m3 import for_kernel
from tokenspeed_kernel.platform import platform_for_device

Run = Callable[..., None]
"""A launcher. It takes the problem, the platform and the entries of a tuned launch configuration."""

# The arguments of the tiled and the balanced kernel that change from call to call.
VARYING = ("batch", "q_len", "table_stride", "capacity", "pages", "behind", "ahead", "q_heads")
_LOG2_E = math.log2(math.e)


class Heads(NamedTuple):
    """A tensor of [pages, tokens, heads, channels]. For queries, a page is a request of a uniform batch."""

    data: Any
    page_stride: int
    token_stride: int
    head_stride: int
    channel_stride: int


def heads(tensor: torch.Tensor) -> Heads:
    """The view of a paged tensor, or of [tokens, heads, channels] as one page."""
    strides = (0, *tensor.stride())
    return Heads(tensor, strides[-4], strides[-3], strides[-2], strides[-1])


def _alignment(*views: Heads) -> int:
    """How many elements every head's start is a multiple of. Triton itself only tells 16 from 1."""
    return math.gcd(16, *(stride for view in views for stride in view[1:4]))


class Options(NamedTuple):
    softmax_scale: float
    is_causal: bool = True
    window_left: int = -1
    window_right: int = -1
    logit_cap: float = 0.0
    sinks: torch.Tensor | None = None
    return_lse: bool = False
    q_scale: Scale = None
    k_scale: Scale = None
    v_scale: Scale = None
    cache_leftpad: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None
    out: torch.Tensor | None = None


class Problem:
    """`q` is [tokens, heads, channels] with `q_offsets`, and [batch, tokens, heads, channels] without.

    If k and v have an axis of pages, `kv_lengths` has each request's length, and without a `table` request b has page
    b. Otherwise it has their offsets. A `latent` v is the first channels of k.

    A query sees `behind` keys before its position and `ahead` after it, but none before its request's `leftpad`.
    `scale` and `v_scale` are the numbers for its base-2 scores and its result, and `factors` the scales of q, k and v
    that lie on the device, for `load_factor`.
    """

    def __init__(
        self,
        q: torch.Tensor,
        q_offsets: torch.Tensor | None,
        k: torch.Tensor,
        v: torch.Tensor,
        kv_lengths: torch.Tensor,
        table: torch.Tensor | None,
        options: Options,
        latent: bool = False,
    ) -> None:
        self.q, self.q_offsets, self.kv_lengths, self.table, self.sinks = q, q_offsets, kv_lengths, table, options.sinks
        self.views = heads(for_kernel(q)), heads(for_kernel(k)), heads(for_kernel(v))
        self.batch, self.q_len = q.shape[:2] if q_offsets is None else (q_offsets.shape[0] - 1, 0)
        self.tokens = self.batch * self.q_len if q_offsets is None else q.shape[0]
        self.q_heads, self.kv_heads = q.shape[-2], k.shape[-2]

        size, value = q.shape[-1], v.shape[-1]
        out = options.out
        self.out = q.new_empty((*q.shape[:-1], value), dtype=output_dtype(q.dtype)) if out is None else out
        self.lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if options.return_lse else None

        (q_number, q_factor), (k_number, k_factor), (v_number, v_factor) = map(
            split_scale, (options.q_scale, options.k_scale, options.v_scale)
        )
        self.scale = scale = options.softmax_scale * q_number * k_number * _LOG2_E
        self.factors, self.v_scale = (q_factor, k_factor, v_factor), v_number
        self.leftpad, self.tree = options.cache_leftpad, options.tree_mask
        self.cap = options.logit_cap * _LOG2_E
        (stored, page_size), paged = k.shape[:2], k.ndim == 4
        width, table_stride = (1, 0) if table is None else (table.shape[1], table.stride(0))
        self.capacity = min(width * page_size, UNLIMITED) if paged else stored
        self.behind = _reach(options.window_left)
        self.ahead = 0 if options.is_causal else _reach(options.window_right)
        # The run of arguments that both kernels take.
        self.scalars = (
            *(*self.factors, scale, v_number, self.cap),
            *(self.batch, self.q_len, table_stride, self.capacity, stored, self.behind, self.ahead, self.q_heads),
        )

        main, aligned = value if latent else _main_piece(size), _alignment(*self.views)
        in_words = math.gcd(aligned, size, main, value) * k.itemsize % 4 == 0
        self.form = Form(
            group=self.q_heads // self.kv_heads,
            main=main,
            rest=size - main,
            v_size=value,
            latent=latent,
            page_size=0 if not paged else DENSE if is_dense(k, table) else page_size,
            k_token_stride=k.stride(-3),
            v_token_stride=v.stride(-3),
            itemsize=k.itemsize,
            alignment=aligned,
            contiguous=in_words and k.stride(-1) == v.stride(-1) == 1 and (k.data_ptr() | v.data_ptr()) % 16 == 0,
            capped=options.logit_cap > 0,
            late_scale=scale > 1e-30 and k.itemsize == 2 and q_factor is k_factor is None and not options.logit_cap,
            head_scales=HeadFactors in map(type, self.factors),
            tree_words=0 if self.tree is None else ceil_div(self.q_len, 32),
        )


def _reach(window: int) -> int:
    return min(window, UNLIMITED) if window >= 0 else UNLIMITED


def _main_piece(size: int) -> int:
    """The whole head, unless two padded pieces are narrower than one."""
    half = next_power_of_2(size) // 2
    return half if half >= 64 and size - half <= half // 2 else size


def _solve(run: Run, p: Problem, config: Mapping[str, int] | None = None) -> Result:
    run(p, platform_for_device(p.q.device), **config or {})
    return p.out if p.lse is None else (p.out, p.lse)


def mha_prefill(
    run: Run,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    max_seqlen: int,
    **options: Any,
) -> Result:
    return _solve(run, Problem(q, cu_seqlens, k, v, cu_seqlens, None, Options(**options)))


def mha_extend(
    run: Run,
    q: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    **options: Any,
) -> Result:
    return _solve(run, Problem(q, cu_seqlens_q, k_cache, v_cache, cache_seqlens, page_table, Options(**options)))


@replayed(unused=("max_seqlen_k",))
def mha_decode(
    run: Run,
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    max_seqlen_q: int,
    config: Mapping[str, int] | None = None,
    **options: Any,
) -> Result:
    requests = q.unflatten(0, (-1, max_seqlen_q))
    p = Problem(requests, None, k_cache, v_cache, cache_seqlens, page_table, Options(**options))
    run(p, platform_for_device(q.device), **config or {})
    return p.out.flatten(0, 1) if p.lse is None else (p.out.flatten(0, 1), p.lse.flatten(0, 1))


def mla_prefill(
    run: Run,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_kv: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    **options: Any,
) -> Result:
    return _solve(run, Problem(q, cu_seqlens_q, k, v, cu_seqlens_kv, None, Options(**options)))


@replayed(unused=("max_seqlen_k",))
def mla_decode(
    run: Run,
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    page_table: torch.Tensor | None,
    cache_seqlens: torch.Tensor,
    max_seqlen_k: int,
    kv_lora_rank: int,
    k_scale: Scale = None,
    config: Mapping[str, int] | None = None,
    **options: Any,
) -> Result:
    settings = Options(k_scale=k_scale, v_scale=k_scale, **options)
    values = kv_cache[..., :kv_lora_rank]
    return _solve(run, Problem(q, None, kv_cache, values, cache_seqlens, page_table, settings, latent=True), config)
