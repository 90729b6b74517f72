"""Dense products through torch: cuBLAS on NVIDIA, hipBLAS on AMD."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.tensors import add_bias
from tokenspeed_kernel.platform import CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel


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
    product = torch.mm if A.ndim == 2 else torch.bmm
    if alpha is None and out_dtype == A.dtype:
        if bias is None:
            return product(A, B, out=out)
        if bias.dtype == out_dtype and A.ndim == 2:
            return torch.addmm(bias.detach(), A, B, out=out)

    # BLAS takes alpha only from the host and a bias only in its own dtype. Apply them in float32 and round once.
    wide = A.new_empty(out.shape, dtype=torch.float32)
    if A.dtype == torch.float32:
        product(A, B, out=wide)
    else:
        product(A, B, out_dtype=torch.float32, out=wide)
    if alpha is not None:
        wide.mul_(alpha.detach())
    return out.copy_(add_bias(wide, bias))


_ANY_GPU = CapabilityRequirement(vendors=frozenset({"nvidia", "amd"}))
for _mode in "mm", "bmm":
    register_kernel(
        "gemm",
        _mode,
        name=f"torch_blas_{_mode}",
        solution="torch",
        features={"bias", "out"},
        capability=_ANY_GPU,
        evidence=wrapper_evidence(_ANY_GPU),
        signatures=[formats.dense(dtype) for dtype in formats.FLOAT_DTYPES],
        priority=Priority.PERFORMANT + 1,
        tags={"throughput"},
    )(torch_blas)
