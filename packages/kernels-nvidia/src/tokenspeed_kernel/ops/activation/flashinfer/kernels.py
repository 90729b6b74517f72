"""Gated activations through FlashInfer, which takes bare pointers and loads 16 bytes at a time from each half.

Its `gelu_tanh_and_mul` is left out. It adds 1 to `tanh.approx`, and for a negative gate little but the error remains.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from tokenspeed_kernel.ops.core.vendor import calling, dense, is_dense, writing
from tokenspeed_kernel.ops.flashinfer_pointwise import pdl, pointwise_kernel


def _wrap(mode: str) -> Callable[..., torch.Tensor]:
    @pointwise_kernel(f"activation.{mode}", traits={"k_align_8": {True}})
    def act_and_mul(*, x: torch.Tensor, out: torch.Tensor, enable_pdl: bool = False) -> torch.Tensor:
        x = dense(x)
        with writing(out, is_dense(out)) as result, calling("flashinfer", mode, x) as flashinfer:
            getattr(flashinfer, mode)(input=x, out=result, enable_pdl=pdl(enable_pdl, x))
        return out

    return act_and_mul


flashinfer_silu_and_mul = _wrap("silu_and_mul")
flashinfer_gelu_and_mul = _wrap("gelu_and_mul")
