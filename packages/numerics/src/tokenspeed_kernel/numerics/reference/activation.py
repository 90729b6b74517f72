"""Reference gated activations."""

import math

import torch

from tokenspeed_kernel.numerics.reference.rows import quantize_into, reference, widened
from tokenspeed_kernel.ops.rows import copied

__all__ = [
    "torch_act_and_mul_quantize_fp8",
    "torch_gelu_and_mul",
    "torch_gelu_tanh_and_mul",
    "torch_silu_and_mul",
    "torch_swiglu_oai",
]


def _gated(x: torch.Tensor, activation: str, alpha: float = 1.0, limit: float = math.inf) -> torch.Tensor:
    """Each is the gate times a function that rises from 0 to 1, written so that its lower tail does not cancel."""
    gate, up = x.chunk(2, dim=-1)
    if limit < torch.finfo(x.dtype).max:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gelu":
        share = torch.erfc(-math.sqrt(0.5) * gate) / 2
    elif activation == "gelu_tanh":
        share = torch.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3))
    else:
        share = torch.sigmoid(alpha * gate)
    return gate * share * (up + 1 if activation == "swiglu_oai" else up)


@reference("activation", "silu_and_mul")
def torch_silu_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return copied(_gated(widened(x, out), "silu"), out)


@reference("activation", "gelu_and_mul")
def torch_gelu_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return copied(_gated(widened(x, out), "gelu"), out)


@reference("activation", "gelu_tanh_and_mul")
def torch_gelu_tanh_and_mul(*, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    return copied(_gated(widened(x, out), "gelu_tanh"), out)


@reference("activation", "swiglu_oai")
def torch_swiglu_oai(*, x: torch.Tensor, out: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    return copied(_gated(widened(x, out), "swiglu_oai", alpha, limit), out)


@reference("activation", "act_and_mul_quantize_fp8")
def torch_act_and_mul_quantize_fp8(
    *,
    x: torch.Tensor,
    activation: str,
    alpha: float,
    limit: float,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return quantize_into(_gated(widened(x, out), activation, alpha, limit), out, scales, scale, group_size)
