"""`mha_prefill` on Hopper with TMA and warp specialisation."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from tokenspeed_kernel.ops.attention.formats import Result, plain_signatures
from tokenspeed_kernel.ops.attention.triton.bounds import UNLIMITED
from tokenspeed_kernel.ops.attention.triton.problem import Problem, mha_prefill
from tokenspeed_kernel.ops.sm90 import sm90_kernel
from tokenspeed_kernel.ops.sm90.layouts import for_tma, strides_of
from tokenspeed_kernel.ops.triton_support import launching
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import MAY_HANG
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


def _run(p: Problem, platform: PlatformInfo, take_turns: bool) -> None:
    # These import Gluon, which a process that runs none of its kernels need not wait for.
    from tokenspeed_kernel.ops.attention.gluon_sm90.prefill_kernel import prefill_kernel
    from tokenspeed_kernel.ops.sm90.language import GROUP_ROWS, described, tiles_of
    from tokenspeed_kernel.ops.triton_support.gluon import require_gluon

    def sliding(x: torch.Tensor) -> Any:
        token, head, _ = strides_of(x)
        return described(x, (p.tokens, p.kv_heads, _TILE, size), (token, head, token, 1), (1, 1, _TILE, size))

    require_gluon()
    (q, k, v), size = (for_tma(view.data) for view in p.views), p.form.v_size
    programs = min((p.tokens // _TILE + p.batch + 1) * p.q_heads, platform.sm_count)
    with launching(q):
        prefill_kernel[(programs,)](
            tiles_of(q.transpose(0, 1), 1, GROUP_ROWS, size),
            *(sliding(k), sliding(v), p.q_offsets, q.new_zeros(1, dtype=torch.int32), p.out, p.lse, p.sinks, p.scale),
            *(p.batch, p.tokens, p.q_heads, p.form.group, p.behind),
            Form(p.form.late_scale, p.behind < UNLIMITED, take_turns),
            num_warps=4,
        )


@sm90_kernel(
    "attention.mha_prefill",
    name="gluon_mha_prefill",
    formats=plain_signatures("mha_prefill"),
    traits={"head_dim": {64, 128}, "support_logit_cap": {False}, "support_scales": {False}},
    tags={"throughput", MAY_HANG},
    launch_configs=_launch_configs,
)
def gluon_mha_prefill(*operands: Any, config: Mapping[str, int] | None = None, **call: Any) -> Result:
    """It reads the lengths on the device alone, so one captured graph serves any."""
    take_turns = bool(config["take_turns"]) if config else True
    return mha_prefill(partial(_run, take_turns=take_turns), *operands, **call)
