"""The names under which tokenspeed-kernel's engines import the public norms."""

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.aliasing import check_apart, may_share_elements
from tokenspeed_kernel.ops.core.mutation import copy_each
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.layernorm import qk_rmsnorm, rmsnorm
from tokenspeed_kernel.ops.layernorm.checks import check_norm
from tokenspeed_kernel.ops.rows import copied

__all__ = ["qk_rmsnorm", "rmsnorm", "rmsnorm_fused_parallel"]

_PARALLEL = "rmsnorm_fused_parallel"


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
    """Two calls of `rmsnorm`. Either output may overlap any input."""
    if not are_plain(input1, weight1, output1, input2, weight2, output2):
        return call_plain(rmsnorm_fused_parallel, locals(), ("output1", "output2"))
    if all(isinstance(x, torch.Tensor) for x in (output1, input2, weight2, output2)):  # Else `rmsnorm` names the fault.
        outputs = {"output1": output1, "output2": output2}
        check_apart(_PARALLEL, outputs)
        if is_compiling() or may_share_elements(output1, input2) or may_share_elements(output1, weight2):
            check_norm(_PARALLEL, input1, weight1, None, output1, None)
            check_norm(_PARALLEL, input2, weight2, None, output2, None)
            first = rmsnorm(input1, weight1, eps, enable_pdl=enable_pdl)
            second = rmsnorm(input2, weight2, eps, enable_pdl=enable_pdl)
            if is_compiling():
                copy_each(_PARALLEL, outputs, (first, second))
            else:
                copied(first, output1)
                copied(second, output2)
            return None
    rmsnorm(input1, weight1, eps, out=output1, enable_pdl=enable_pdl)
    rmsnorm(input2, weight2, eps, out=output2, enable_pdl=enable_pdl)
    return None
