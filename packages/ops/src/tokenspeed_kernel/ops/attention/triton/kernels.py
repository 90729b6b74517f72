"""Each op's kernel call, turned into a `Problem`. `run` is one of the ways in `launch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tokenspeed_kernel.ops.attention.options import Scale
from tokenspeed_kernel.ops.attention.triton.problem import Options, Problem
from tokenspeed_kernel.ops.triton_support import replayed
from tokenspeed_kernel.platform import platform_for_device

Run = Callable[..., None]
"""Takes the problem, the platform and the entries of a tuned launch configuration."""
Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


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
    page_table: torch.Tensor,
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
    page_table: torch.Tensor,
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
    page_table: torch.Tensor,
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
