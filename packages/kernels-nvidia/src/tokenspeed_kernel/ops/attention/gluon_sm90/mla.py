"""`mla_decode_with_kvcache` on Hopper with TMA and warp specialisation."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.attention.gluon_sm90.decode import NARROW_ROWS, TRAITS, is_readable, narrow, share_out
from tokenspeed_kernel.ops.attention.triton import kernels
from tokenspeed_kernel.ops.attention.triton.problem import Problem
from tokenspeed_kernel.ops.sm90.declare import declare
from tokenspeed_kernel.ops.sm90.layouts import for_tma
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import PlatformInfo


class Form(NamedTuple):
    """What the kernel for many rows is compiled for."""

    page_size: int
    late_scale: bool


def _run(p: Problem, platform: PlatformInfo) -> None:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon_sm90.mla_kernel import latent_decode_kernel
    from tokenspeed_kernel.ops.sm90.language import GROUP_ROWS, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    rows, cache = p.q_len * p.q_heads, p.views[1].data[:, :, 0]
    if rows <= NARROW_ROWS or not is_readable(cache):
        narrow(p, platform)
        return
    require_gluon()
    programs, q = ceil_div(rows, GROUP_ROWS), for_tma(p.q.flatten(1, 2))
    share_out(
        latent_decode_kernel,
        (programs, platform.sm_count // programs),
        [tiles_of(x, 1, 64, width) for x in (q, cache) for width in (256, 64)],
        *(p, platform),
        F=Form(p.form.page_size, p.form.late_scale),
    )


@declare(
    "attention.mla_decode_with_kvcache",
    "gluon_mla_decode",
    features={"out"},
    signatures=plain_signatures("mla_decode_with_kvcache"),
    traits={"kv_lora_rank": {512}, "qk_rope_head_dim": {64}, **TRAITS},
    tags={"latency", "throughput"},
)
def gluon_mla_decode(q: torch.Tensor, kv_cache: torch.Tensor, **call: Any) -> kernels.Result:
    return kernels.mla_decode(_run, q, kv_cache, **call)
