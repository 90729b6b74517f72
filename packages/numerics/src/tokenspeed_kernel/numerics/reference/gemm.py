"""Reference GEMMs. They compute in fp32 and round once, or in float64 when that is the output dtype.

BLAS picks its order of summation by the problem's size, so only those that go row by row are tagged determinism.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.gemm.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    MICROSCALED,
    dense,
    microscaled,
    per_block,
    per_channel,
    per_tensor,
)
from tokenspeed_kernel.ops.quantization.microscaling import dequantize
from tokenspeed_kernel.platform import CapabilityRequirement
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
    "torch_mm_microscaled",
]

_DENSE = [dense(dtype) for dtype in FLOAT_DTYPES]
_SCALED = [form(b, a_dtype=a) for form in (per_tensor, per_channel) for a in FP8_DTYPES for b in FP8_DTYPES]
_BLOCK = [per_block(b, a_dtype=a) for a in FP8_DTYPES for b in FP8_DTYPES]
_MICROSCALED = [microscaled(name, dtype) for name in MICROSCALED for dtype in (None, torch.bfloat16, torch.float16)]


def _per_element(scales: torch.Tensor, rows: int, columns: int, like: torch.Tensor) -> torch.Tensor:
    spread = scales.repeat_interleave(rows, dim=-2).repeat_interleave(columns, dim=-1)
    return spread[..., : like.shape[-2], : like.shape[-1]]


def _at_once(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Autocast would lower the precision of a product that has no `out`.
    return torch.matmul(a, b.mT, out=a.new_empty((*a.shape[:-1], b.shape[-2])))


def _by_row(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Every row makes the same BLAS call on freshly aligned memory, whatever else is in the batch."""
    if a.ndim == 3:
        return torch.stack([_by_row(left, right) for left, right in zip(a, b, strict=True)])
    b = b.clone(memory_format=torch.contiguous_format)
    return torch.cat([_at_once(row.clone()[None], b) for row in a])


@torch.no_grad()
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
    product: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _at_once,
) -> torch.Tensor:
    """alpha * dequant(A) @ dequant(B).T + bias, with or without a batch axis."""
    wide = torch.float64 if out_dtype == torch.float64 else torch.float32
    if B_scales is not None and B_scales.element_size() == 1:
        A, B = A if A_scales is None else dequantize(A, A_scales, wide), dequantize(B, B_scales, wide)
        A_scales = B_scales = None
    a, b = A.to(wide), B.to(wide)
    if A_scales is None or B_scales is None:
        result = product(a, b)
    elif block_size is None:
        result = product(a, b) * A_scales.unsqueeze(-1) * B_scales.unsqueeze(-2)
    else:
        block_n, block_k = block_size
        result = product(a * _per_element(A_scales, 1, block_k, a), b * _per_element(B_scales, block_n, block_k, b))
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
torch_mm_microscaled = _register("torch_mm_microscaled", "mm", _MICROSCALED, block_scale_layout=frozenset({"linear"}))
torch_bmm = _register("torch_bmm", "bmm", _DENSE)
torch_bmm_fp8_blockscale = _register("torch_bmm_fp8_blockscale", "bmm", _BLOCK)
torch_bmm_fp8_scaled = _register("torch_bmm_fp8_scaled", "bmm", _SCALED)

# These lose every tie to the ones above, so only the determinism objective picks them. GPUs have Triton for that.
for _mode in "mm", "bmm":
    register_kernel(
        "gemm",
        _mode,
        name=f"torch_{_mode}_by_row",
        solution="reference",
        capability=CapabilityRequirement(vendors=frozenset({"cpu"})),
        signatures=[*_DENSE, *_SCALED, *_BLOCK, *(_MICROSCALED if _mode == "mm" else ())],
        features={"bias"},
        priority=Priority.REFERENCE,
        tags={"determinism"},
    )(partial(_gemm, product=_by_row))
