"""`mha_prefill` on Hopper with TMA and warp specialisation. It has not run on a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import plain_signatures
from tokenspeed_kernel.ops.attention.triton.kernels import Result
from tokenspeed_kernel.ops.attention.triton.operands import UNLIMITED
from tokenspeed_kernel.ops.attention.triton.problem import Options
from tokenspeed_kernel.ops.hopper_support.declare import declare
from tokenspeed_kernel.ops.hopper_support.layouts import for_tma, strides_of
from tokenspeed_kernel.ops.triton_support import launching
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.signature import FormatSignature

_TILE = 128


class Form(NamedTuple):
    """What the kernel is compiled for."""

    late_scale: bool  # the scale is positive, so it can wait until after the row maximum
    windowed: bool
    take_turns: bool


def _launch_configs(
    signature: FormatSignature, call: Mapping[str, Any], platform: PlatformInfo
) -> list[dict[str, int]]:
    return [{"take_turns": 0}]


@declare(
    "attention.mha_prefill",
    "gluon_mha_prefill",
    signatures=plain_signatures("mha_prefill"),
    traits={"head_dim": {64, 128}, "support_logit_cap": {False}, "support_scales": {False}},
    launch_configs=_launch_configs,
)
def gluon_mha_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_seqlens_cpu: Sequence[int],
    max_seqlen: int,
    config: Mapping[str, int] | None = None,
    **options: Any,
) -> Result:
    """It reads the lengths on the device alone, so one captured graph serves any."""
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon.prefill_kernel import prefill_kernel
    from tokenspeed_kernel.ops.hopper_support.language import GROUP_ROWS, described, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    def sliding(x: torch.Tensor) -> Any:
        token, head, _ = strides_of(x)
        return described(x, (tokens, x.shape[1], _TILE, size), (token, head, token, 1), (1, 1, _TILE, size))

    require_gluon()
    o, (tokens, heads, size), batch = Options(**options), q.shape, len(cu_seqlens) - 1
    q, k, v = for_tma(q), for_tma(k), for_tma(v)
    out = q.new_empty(q.shape)
    lse = q.new_empty((tokens, heads), dtype=torch.float32) if o.return_lse else None
    scale, behind = o.softmax_scale * math.log2(math.e), min(o.window_left, UNLIMITED)
    programs = min((tokens // _TILE + batch + 1) * heads, platform_for_device(q.device).sm_count)
    with launching(q):
        prefill_kernel[(programs,)](
            tiles_of(q.transpose(0, 1), 1, GROUP_ROWS, size),
            *(sliding(k), sliding(v), cu_seqlens, q.new_zeros(1, dtype=torch.int32), out, lse, o.sinks, scale),
            *(batch, tokens, heads, heads // k.shape[1], behind if behind >= 0 else UNLIMITED),
            Form(scale > 1e-30, behind >= 0, bool(config["take_turns"]) if config else True),
            num_warps=4,
        )
    return out if lse is None else (out, lse)
