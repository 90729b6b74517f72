"""The import path that engines use on NVIDIA. These call the public `rmsnorm`, which selects its kernel as usual."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops import layernorm

__all__ = ["fused_add_rmsnorm", "gemma_fused_add_rmsnorm", "gemma_rmsnorm", "rmsnorm"]


def rmsnorm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor | None = None, enable_pdl: bool = False
) -> torch.Tensor:
    """The norm of x, without a residual."""
    return layernorm.rmsnorm(x, weight, eps, out=out, enable_pdl=enable_pdl)


def gemma_rmsnorm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, out: torch.Tensor | None = None, enable_pdl: bool = False
) -> torch.Tensor:
    """`rmsnorm` with 1 + weight."""
    return layernorm.rmsnorm(x, weight, eps, out=out, gemma=True, enable_pdl=enable_pdl)


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, enable_pdl: bool = False
) -> None:
    """Overwrite residual with x + residual, and x with the norm of that sum."""
    layernorm.rmsnorm(x, weight, eps, residual, x, residual_out=residual, enable_pdl=enable_pdl)


def gemma_fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, enable_pdl: bool = False
) -> None:
    """`fused_add_rmsnorm` with 1 + weight."""
    layernorm.rmsnorm(x, weight, eps, residual, x, residual_out=residual, gemma=True, enable_pdl=enable_pdl)
