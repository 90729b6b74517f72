"""The names under which tokenspeed-kernel's engines import the public norms."""

import torch
from torch.compiler import is_compiling

from tokenspeed_kernel.ops.core.aliasing import check_apart, may_share_elements
from tokenspeed_kernel.ops.core.mutation import copy_each
from tokenspeed_kernel.ops.core.plain import are_plain, call_plain
from tokenspeed_kernel.ops.core.shapes import check_dtype, check_shape
from tokenspeed_kernel.ops.layernorm import qk_rmsnorm, rmsnorm
from tokenspeed_kernel.ops.tensors import check_tensors, check_writable

__all__ = ["qk_rmsnorm", "rmsnorm", "rmsnorm_fused_parallel"]

_PARALLEL = "rmsnorm_fused_parallel"


def _store(outputs: dict[str, torch.Tensor], results: dict[str, torch.Tensor]) -> None:
    """`results` are named after their inputs. Nothing is written unless both fit."""
    check_tensors(_PARALLEL, {**results, **outputs}, {})
    for (name, output), like in zip(outputs.items(), results, strict=True):
        check_dtype(_PARALLEL, name, output, like, results)
        check_shape(_PARALLEL, name, output, results[like].shape)
        check_writable(_PARALLEL, name, output)
    if is_compiling():
        copy_each(_PARALLEL, outputs, list(results.values()))
    else:
        for output, result in zip(outputs.values(), results.values(), strict=True):
            output.detach().copy_(result)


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
            first = rmsnorm(input1, weight1, eps, enable_pdl=enable_pdl)
            second = rmsnorm(input2, weight2, eps, enable_pdl=enable_pdl)
            _store(outputs, {"input1": first, "input2": second})
            return None
    rmsnorm(input1, weight1, eps, out=output1, enable_pdl=enable_pdl)
    rmsnorm(input2, weight2, eps, out=output2, enable_pdl=enable_pdl)
    return None
