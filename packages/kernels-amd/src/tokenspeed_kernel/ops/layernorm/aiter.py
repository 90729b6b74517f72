"""RMS norms through aiter's HIP kernel. It holds a whole row in registers, so outputs may be the inputs."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import GFX950, aiter_kernel, call, requiring
from tokenspeed_kernel.ops.core.vendor import is_dense, with_aligned_heads, writing
from tokenspeed_kernel.ops.layernorm.formats import signature

# aiter's kernel for longer rows normalises the rounded sum of x and the residual.
_kernel = partial(
    aiter_kernel,
    "layernorm.rmsnorm",
    traits={name: {True} for name in ("k_align_8", "k_max_8192", "same_weight_dtype")},
)


# On gfx942 aiter truncates to bf16, which is twice the op's bound.
@_kernel(name="aiter_rmsnorm_fp16", formats=signature(torch.float16))
@_kernel(name="aiter_rmsnorm_bf16", formats=signature(torch.bfloat16), on=requiring(GFX950))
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
        with writing(out, is_dense(out)) as normed:
            call("rmsnorm", (), x, out=normed, **shared)
        return out
    with writing(out, is_dense(out)) as normed, writing(residual_out, is_dense(residual_out)) as total:
        call("add_rmsnorm", (), x, out=normed, residual_in=with_aligned_heads(residual), residual_out=total, **shared)
    return out, residual_out
