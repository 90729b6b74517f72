"""GEMMs through torch: cuBLAS or hipBLAS, and for FP8 with a scale per tensor or channel, cuBLASLt or CUTLASS."""

from __future__ import annotations

from functools import partial

import torch

from tokenspeed_kernel.ops.core.kernel import WRAPPED, kernel
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.internals import scaled_mm
from tokenspeed_kernel.ops.tensors import add_bias, fresh_copy, with_aligned_rows
from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement
from tokenspeed_kernel.registry import Priority

_ANY_GPU = CapabilityRequirement(vendors=frozenset({"nvidia", "amd"}))
_SINCE_ADA = CapabilityRequirement(vendors=frozenset({"nvidia"}), min_arch_version=ArchVersion(8, 9))
_DENSE = [formats.dense(dtype) for dtype in formats.FLOAT_DTYPES]
_torch_kernel = partial(
    kernel,
    solution="torch",
    shown=WRAPPED,
    priority=Priority.PERFORMANT + 1,
    features={"bias", "out"},
    tags={"throughput"},
)


@_torch_kernel("gemm.bmm", name="torch_blas_bmm", on=_ANY_GPU, formats=_DENSE)
@_torch_kernel("gemm.mm", name="torch_blas_mm", on=_ANY_GPU, formats=_DENSE)
def torch_blas(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: None,
    B_scales: None,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    # Writing to `out` also keeps autocast from changing the dtype.
    if out is None:
        out = A.new_empty((*A.shape[:-1], B.shape[-2]), dtype=out_dtype)
    A, B = A.detach(), B.detach().mT
    matmul = torch.mm if A.ndim == 2 else torch.bmm
    if alpha is None and out_dtype == A.dtype:
        if bias is None:
            return matmul(A, B, out=out)
        if bias.dtype == out_dtype and A.ndim == 2:
            return torch.addmm(bias.detach(), A, B, out=out)

    # BLAS takes alpha only from the host and a bias only in its own dtype. Apply them in float32 and round once.
    wide = A.new_empty(out.shape, dtype=torch.float32)
    if A.dtype == torch.float32:
        matmul(A, B, out=wide)
    else:
        matmul(A, B, out_dtype=torch.float32, out=wide)
    if alpha is not None:
        wide.mul_(alpha.detach())
    return out.copy_(add_bias(wide, bias))


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous from a 16-byte boundary: torch's kernels read these without looking at their strides."""
    tensor = tensor.detach()
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else fresh_copy(tensor)


@_torch_kernel(
    "gemm.mm",
    name="torch_scaled_mm",
    on=_SINCE_ADA,
    formats=[formats.per_tensor(torch.float8_e4m3fn), formats.per_channel(torch.float8_e4m3fn)],
    traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": {torch.bfloat16, torch.float16}},
)
def torch_scaled_mm(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    if alpha is not None:
        A_scales = A_scales * alpha
    fuse_bias = bias is not None and bias.dtype == out_dtype
    direct = out is not None and out.is_contiguous() and out.data_ptr() % 16 == 0
    result = scaled_mm(
        with_aligned_rows(A.detach()),
        with_aligned_rows(B.detach()).T,
        _packed(A_scales).as_strided((len(A_scales), 1), (1, 1)),
        _packed(B_scales).as_strided((1, len(B_scales)), (len(B_scales), 1)),
        bias=_packed(bias) if bias is not None and fuse_bias else None,
        out_dtype=out_dtype,
        out=out if direct else None,
    )
    result = add_bias(result, None if fuse_bias else bias)
    return result if out is None or direct else out.copy_(result)
