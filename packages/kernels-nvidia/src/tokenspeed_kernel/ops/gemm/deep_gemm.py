"""Block FP8 GEMMs through DeepGEMM, which compiles a kernel with nvcc for each new N, K and size of M."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from tokenspeed_kernel.ops.core.kernel import WRAPPED, kernel
from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.ops.quantization.formats import to_column_major
from tokenspeed_kernel.ops.tensors import fresh_copy, has_aligned_rows, with_aligned_rows
from tokenspeed_kernel.registry import Priority


@contextmanager
def _starting_early(deep_gemm: ModuleType, enable_pdl: bool) -> Iterator[None]:
    """DeepGEMM's PDL is a switch for the whole process, and its older versions have none."""
    switch = enable_pdl and hasattr(deep_gemm, "set_pdl") and not deep_gemm.get_pdl()
    if switch:
        deep_gemm.set_pdl(True)
    try:
        yield
    finally:
        if switch:
            deep_gemm.set_pdl(False)


@kernel(
    "gemm.mm",
    name="deep_gemm_mm_fp8_blockscale",
    solution="deep_gemm",
    features={"column_major_scales", "out", "pdl"},
    # On Blackwell DeepGEMM needs scales that are powers of two, so it would give another answer for these.
    on=requiring((9, 0), (9, 0), "deep_gemm"),
    shown=WRAPPED,
    formats=formats.per_block(torch.float8_e4m3fn),
    traits={"n_align_16": {True}, "k_align_128": {True}, "out_dtype": {torch.bfloat16}},
    priority=Priority.SPECIALIZED,
    tags={"throughput"},
)
def deep_gemm_mm_fp8_blockscale(
    A: torch.Tensor,
    B: torch.Tensor,
    A_scales: torch.Tensor,
    B_scales: torch.Tensor,
    out_dtype: torch.dtype,
    *,
    alpha: torch.Tensor | None = None,
    block_size: list[int] | None = None,
    out: torch.Tensor | None = None,
    enable_pdl: bool = False,
) -> torch.Tensor:
    if alpha is not None:
        B_scales = B_scales * alpha
    if B_scales.stride() != (B_scales.shape[1], 1):
        B_scales = fresh_copy(B_scales)
    a = with_aligned_rows(A.detach()), to_column_major(A_scales.detach())
    b = with_aligned_rows(B.detach()), B_scales.detach()
    result = out if out is not None and has_aligned_rows(out) else A.new_empty((len(A), len(B)), dtype=out_dtype)
    # The import succeeds without a working nvcc. That shows in the first compile, whatever its sizes.
    with calling("deep_gemm", "fp8_gemm_nt", A) as deep_gemm, _starting_early(deep_gemm, enable_pdl):
        deep_gemm.fp8_gemm_nt(a, b, result, compiled_dims="nk")
    return result if out is None or out is result else out.copy_(result)
