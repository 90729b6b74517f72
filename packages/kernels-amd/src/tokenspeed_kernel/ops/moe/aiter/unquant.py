"""16-bit experts through aiter."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import BOTH
from tokenspeed_kernel.ops.moe.aiter.layer import HIDDEN_STEP, INNER_STEP, Format, register, shuffled
from tokenspeed_kernel.ops.moe.padding import Projection, projections


def _arrange(w: Any) -> tuple[Projection, Projection]:
    first, second = projections(w, HIDDEN_STEP, INNER_STEP, gate_first=True)
    return first.map(shuffled), second.map(shuffled)


register(
    "unquant_moe_apply", BOTH, Format(arrange=_arrange), (torch.bfloat16, torch.float16), {"weight_dtype": {"unquant"}}
)
