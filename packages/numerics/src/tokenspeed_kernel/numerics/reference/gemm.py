"""Reference GEMMs. They compute in fp32 and round once, or in float64 when that is the output dtype.

None is tagged determinism: a BLAS library picks its summation order by the problem's size.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.formats import FLOAT_DTYPES, FP8_DTYPES, dense, per_block, per_channel, per_tensor
from tokenspeed_kernel.registry import Priority, register_kernel
from tokenspeed_kernel.signature import FormatSignature

__all__ = [
    "torch_bmm",
    "torch_bmm_fp8_blockscale",
    "torch_bmm_fp8_scaled",
    "torch_mm",
    "torch_mm_fp8_blockscale",
    "torch_mm_fp8_scaled_mnk",
    "torch_mm_fp8_scaled_nkm",
]

_DENSE = [dense(dtype) for dtype in FLOAT_DTYPES]
_SCALED = [form(dtype) for form in (per_tensor, per_channel) for dtype in FP8_DTYPES]
_BLOCK = [per_block(dtype) for dtype in FP8_DTYPES]


def _per_element(scales: torch.Tensor, rows: int, columns: int, like: torch.Tensor) -> torch.Tensor:
    spread = scales.repeat_interleave(rows, dim=-2).repeat_interleave(columns, dim=-1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def _gemm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """alpha * dequant(A) @ dequant(B).T + bias, with or without a batch axis."""
    wide = torch.float64 if out_dtype == torch.float64 else torch.float32
    a, b = A.to(wide), B.to(wide)
    if A_scales is None or B_scales is None:
        result = a @ b.mT
    elif block_size is None:
        result = (a @ b.mT) * A_scales.unsqueeze(-1) * B_scales.unsqueeze(-2)
    else:
        block_n, block_k = block_size
        result = (a * _per_element(A_scales, 1, block_k, a)) @ (b * _per_element(B_scales, block_n, block_k, b)).mT
    if alpha is not None:
        result = result * alpha
    if bias is not None:
        result = result + bias.to(wide).unsqueeze(-2)
    return result.to(out_dtype)


def _gemm_kn(A: torch.Tensor, B: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    return _gemm(A, B.mT, *args, **options)


def _register(
    name: str,
    mode: str,
    signatures: Iterable[FormatSignature],
    kernel: Callable[..., torch.Tensor] = _gemm,
    **traits: frozenset[str],
) -> Callable[..., torch.Tensor]:
    return register_kernel(
        "gemm",
        mode,
        name=name,
        solution="reference",
        signatures=signatures,
        features={"bias"},
        traits=traits,
        priority=Priority.REFERENCE,
        tags={"portability"},
    )(kernel)


torch_mm = _register("torch_mm", "mm", _DENSE)
torch_mm_fp8_blockscale = _register("torch_mm_fp8_blockscale", "mm", _BLOCK)
torch_mm_fp8_scaled_mnk = _register("torch_mm_fp8_scaled_mnk", "mm", _SCALED, b_layout=frozenset({"NK"}))
torch_mm_fp8_scaled_nkm = _register("torch_mm_fp8_scaled_nkm", "mm", _SCALED, _gemm_kn, b_layout=frozenset({"KN"}))
torch_bmm = _register("torch_bmm", "bmm", _DENSE)
torch_bmm_fp8_blockscale = _register("torch_bmm_fp8_blockscale", "bmm", _BLOCK)
torch_bmm_fp8_scaled = _register("torch_bmm_fp8_scaled", "bmm", _SCALED)
