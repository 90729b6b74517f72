"""RMS norms through aiter's HIP kernel. It holds a whole row in registers, so outputs may be the inputs."""

from __future__ import annotations

from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import call
from tokenspeed_kernel.ops.aiter_pointwise import bf16_kernel, fp16_kernel, writing
from tokenspeed_kernel.ops.core.vendor import with_aligned_heads

# aiter's kernel for longer rows normalises the rounded sum of x and the residual.
_TRAITS = {name: {True} for name in ("k_align_8", "k_max_8192", "same_weight_dtype")}


@fp16_kernel("layernorm.rmsnorm", name="aiter_rmsnorm_fp16", traits=_TRAITS)
@bf16_kernel("layernorm.rmsnorm", name="aiter_rmsnorm_bf16", traits=_TRAITS)
def aiter_rmsnorm(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    residual_out: torch.Tensor | None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    shared: dict[str, Any] = {"input": with_aligned_heads(x), "weight": with_aligned_heads(weight)}
    shared |= {"epsilon": eps, "gemma_norm": gemma}
    if residual is None or residual_out is None:
        with writing(out) as normed:
            call("rmsnorm", (), x, out=normed, **shared)
        return out
    with writing(out) as normed, writing(residual_out) as total:
        call("add_rmsnorm", (), x, out=normed, residual_in=with_aligned_heads(residual), residual_out=total, **shared)
    return out, residual_out
