"""The portable norms, and the names under which tokenspeed-kernel's engines import the public ops."""

import torch

from tokenspeed_kernel.ops.aliasing import check_apart
from tokenspeed_kernel.ops.layernorm import formats, qk_rmsnorm, rmsnorm
from tokenspeed_kernel.ops.layernorm.triton import heads, rms
from tokenspeed_kernel.ops.triton_support import TRITON
from tokenspeed_kernel.ops.triton_support.declare import declare

__all__ = ["qk_rmsnorm", "rmsnorm", "rmsnorm_fused_parallel"]

QUANTIZING = "layernorm.rmsnorm_quantize_fp8", rms.rmsnorm_quantize_fp8, formats.signature

declare("layernorm.rmsnorm", rms.rmsnorm, formats.signature)
declare("layernorm.qk_rmsnorm", heads.qk_rmsnorm, formats.qk_signature)
declare(*QUANTIZING, TRITON, {"dtype": {torch.float8_e4m3fn}})


def rmsnorm_fused_parallel(
    input1: torch.Tensor,
    weight1: torch.Tensor,
    output1: torch.Tensor,
    input2: torch.Tensor,
    weight2: torch.Tensor,
    output2: torch.Tensor,
    eps: float,
    enable_pdl: bool = False,
) -> None:
    """Two calls of `rmsnorm`."""
    if isinstance(output1, torch.Tensor) and isinstance(output2, torch.Tensor):  # Otherwise `rmsnorm` names the fault.
        check_apart("rmsnorm_fused_parallel", {"output1": output1, "output2": output2})
    rmsnorm(input1, weight1, eps, out=output1, enable_pdl=enable_pdl)
    rmsnorm(input2, weight2, eps, out=output2, enable_pdl=enable_pdl)
