"""Reference GEMMs. They compute in fp32 and round once, or in float64 when that is the output dtype.

BLAS picks its order of summation by the problem's size, so only those that go row by row are tagged determinism.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.core.kernel import reference_kernel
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
from tokenspeed_kernel.ops.gemm.scaled_formats import (
    SMALL_BLOCK,
    W8A8,
    WEIGHT_ONLY,
    dequantize_scaled,
    spread,
    weight_only_signatures,
)
from tokenspeed_kernel.ops.quantization.microscaling import dequantize
from tokenspeed_kernel.platform import CapabilityRequirement

_DENSE = [dense(dtype) for dtype in FLOAT_DTYPES]
_SCALED = [form(b, a_dtype=a) for form in (per_tensor, per_channel) for a in FP8_DTYPES for b in FP8_DTYPES]
_BLOCK = [per_block(b, a_dtype=a) for a in FP8_DTYPES for b in FP8_DTYPES]
_MICROSCALED = [microscaled(name, dtype) for name in MICROSCALED for dtype in (None, torch.bfloat16, torch.float16)]
_SMALL_BLOCK = [per_block(b, SMALL_BLOCK, a_dtype=a) for a in FP8_DTYPES for b in FP8_DTYPES]
_WEIGHT_ONLY = [signature for name in WEIGHT_ONLY for signature in weight_only_signatures(name)]


def _at_once(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    # Autocast would lower the precision of a GEMM that has no `out`.
    return torch.matmul(a, b.mT, out=a.new_empty((*a.shape[:-1], b.shape[-2])))


def _by_row(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Every row makes the same BLAS call on freshly aligned memory, whatever else is in the batch."""
    if a.ndim == 3:
        return torch.stack([_by_row(left, right) for left, right in zip(a, b, strict=True)])
    b = b.clone(memory_format=torch.contiguous_format)
    return torch.cat([_at_once(row.clone()[None], b) for row in a])


@torch.no_grad()
def torch_mm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor | None,
    B_scales: torch.Tensor | None,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    bias: torch.Tensor | None = None,
    B_zeros: torch.Tensor | None = None,
    matmul: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] = _at_once,
) -> torch.Tensor:
    """alpha * dequant(A) @ dequant(B).T + bias, with or without a batch axis."""
    wide = torch.float64 if out_dtype == torch.float64 else torch.float32
    if B_scales is not None and B_scales.element_size() == 1:
        A, B = A if A_scales is None else dequantize(A, A_scales, wide), dequantize(B, B_scales, wide)
        A_scales = B_scales = None
    elif A_scales is None and B_scales is not None and block_size is not None:
        B = dequantize_scaled(B, B_scales, B_zeros, (block_size[0], block_size[1]), A.shape[-1], wide)
    a, b = A.to(wide), B.to(wide)
    if A_scales is None or B_scales is None:
        result = matmul(a, b)
    elif block_size is None:
        result = matmul(a, b) * A_scales.unsqueeze(-1) * B_scales.unsqueeze(-2)
    else:
        block_n, block_k = block_size
        a = a * spread(A_scales, (1, block_k), *a.shape[-2:])
        result = matmul(a, b * spread(B_scales, (block_n, block_k), *b.shape[-2:]))
    if alpha is not None:
        result = result * alpha
    if bias is not None:
        result = result + bias.to(wide).unsqueeze(-2)
    return result.to(out_dtype)


def _mm_kn(A: torch.Tensor, B: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    return torch_mm(A, B.mT, *args, **options)


_mm = partial(reference_kernel, "gemm.mm", features={"bias"})
_bmm = partial(reference_kernel, "gemm.bmm", features={"bias"})

_mm(name="torch_mm", formats=_DENSE)(torch_mm)
_mm(name="torch_mm_microscaled", formats=_MICROSCALED, traits={"block_scale_layout": {"linear"}})(torch_mm)
_mm(name="torch_mm_fp8_blockscale", formats=_BLOCK + _SMALL_BLOCK)(torch_mm)
_mm(name="torch_mm_int8", formats=W8A8)(torch_mm)
_mm(name="torch_mm_weight_only", formats=_WEIGHT_ONLY)(torch_mm)
_mm(name="torch_mm_fp8_scaled_mnk", formats=_SCALED, traits={"b_layout": {"NK"}})(torch_mm)
_mm(name="torch_mm_fp8_scaled_nkm", formats=_SCALED, traits={"b_layout": {"KN"}})(_mm_kn)
_bmm(name="torch_bmm", formats=_DENSE)(torch_mm)
_bmm(name="torch_bmm_fp8_blockscale", formats=_BLOCK)(torch_mm)
_bmm(name="torch_bmm_fp8_scaled", formats=_SCALED)(torch_mm)

# These lose every tie to the ones above, so only the determinism objective picks them. GPUs have Triton for that.
_CPU, _BATCHED = CapabilityRequirement(vendors=frozenset({"cpu"})), [*_DENSE, *_SCALED, *_BLOCK]
_mm_by_row = partial(torch_mm, matmul=_by_row)
_EVERY = [*_BATCHED, *_MICROSCALED, *_SMALL_BLOCK, W8A8, *_WEIGHT_ONLY]
_mm(name="torch_mm_by_row", on=_CPU, formats=_EVERY, tags={"determinism"})(_mm_by_row)
_bmm(name="torch_bmm_by_row", on=_CPU, formats=_BATCHED, tags={"determinism"})(_mm_by_row)
