"""Reference norms."""

import torch

from tokenspeed_kernel.numerics.reference.rows import quantize_into, reference, widened
from tokenspeed_kernel.ops.layernorm.formats import qk_signature
from tokenspeed_kernel.ops.rows import copied

__all__ = ["torch_qk_rmsnorm", "torch_rmsnorm", "torch_rmsnorm_quantize_fp8"]


def _norm(x: torch.Tensor, weight: torch.Tensor, eps: float, gemma: bool) -> torch.Tensor:
    factors = weight.detach().to(x.dtype)
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (1 + factors if gemma else factors)


def _sum(x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return x if residual is None else x.detach().float() + residual.detach().float()


@reference("layernorm", "rmsnorm")
def torch_rmsnorm(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    out: torch.Tensor,
    residual_out: torch.Tensor | None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    total = _sum(x, residual)
    copied(_norm(widened(total, out), weight, eps, gemma), out)
    return out if residual_out is None else (out, copied(total, residual_out))


@reference("layernorm", "qk_rmsnorm", qk_signature)
def torch_qk_rmsnorm(
    *,
    q: torch.Tensor,
    k: torch.Tensor,
    q_weight: torch.Tensor,
    k_weight: torch.Tensor,
    eps: float,
    gemma: bool,
    q_out: torch.Tensor,
    k_out: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    return (
        copied(_norm(widened(q, q_out), q_weight, eps, gemma), q_out),
        copied(_norm(widened(k, k_out), k_weight, eps, gemma), k_out),
    )


@reference("layernorm", "rmsnorm_quantize_fp8")
def torch_rmsnorm_quantize_fp8(
    *,
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    gemma: bool,
    residual: torch.Tensor | None,
    residual_out: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor | None, ...]:
    total = _sum(x, residual)
    quantized = quantize_into(_norm(widened(total, out), weight, eps, gemma), out, scales, scale, group_size)
    return quantized if residual_out is None else (*quantized, copied(total, residual_out))
