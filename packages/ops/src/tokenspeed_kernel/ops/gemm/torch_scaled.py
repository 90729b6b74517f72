"""FP8 products with a scale per tensor or channel, through torch's scaled mm (cuBLASLt or CUTLASS)."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.evidence import wrapper_evidence
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.internals import scaled_mm
from tokenspeed_kernel.ops.tensors import add_bias, fresh_copy, with_aligned_rows
from tokenspeed_kernel.platform import ArchVersion, CapabilityRequirement
from tokenspeed_kernel.registry import Priority, register_kernel

_SINCE_ADA = CapabilityRequirement(vendors=frozenset({"nvidia"}), min_arch_version=ArchVersion(8, 9))


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous from a 16-byte boundary: torch's kernels read these without looking at their strides."""
    tensor = tensor.detach()
    return tensor if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 else fresh_copy(tensor)


@register_kernel(
    "gemm",
    "mm",
    name="torch_scaled_mm",
    solution="torch",
    features={"bias", "out"},
    capability=_SINCE_ADA,
    evidence=wrapper_evidence(_SINCE_ADA),
    signatures=[formats.per_tensor(torch.float8_e4m3fn), formats.per_channel(torch.float8_e4m3fn)],
    traits={"n_align_16": {True}, "k_align_16": {True}, "out_dtype": {torch.bfloat16, torch.float16}},
    priority=Priority.PERFORMANT + 1,
    tags={"throughput"},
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
