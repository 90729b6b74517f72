"""4-bit weights in the layout of vLLM's Marlin kernels. Each function takes one matrix, or a stack of them."""

from __future__ import annotations

import torch

from scoreboard.peers.loader import ops, vllm_function
from tokenspeed_kernel.ops.quantization.microscaling import ue8m0_to_float
from tokenspeed_kernel.platform import current_platform

E2M1, UINT4B8 = 562949953487106, 1125899907892224  # the ids of vLLM's ScalarTypes
INT4_GROUP = 128
# As vLLM sets them: all of K is here, no atomic adds, a float32 reduction, and no float zero points.
FLAGS = (True, False, True, False)


def locks(blocks_per_sm: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(blocks_per_sm * current_platform().sm_count, dtype=torch.int32, device=device)


def weight(codes: torch.Tensor) -> torch.Tensor:
    """From bytes [..., N, K / 2]. The repacking kernel takes GPTQ's layout: int32 [K / 8, N]."""
    *stack, N, half = codes.shape
    words = codes.view(torch.int32).mT.reshape(-1, half // 4, N).contiguous()
    no_reordering = words.new_empty(0)
    packed = torch.stack([ops("_C").gptq_marlin_repack(each, no_reordering, 2 * half, N, 4, False) for each in words])
    return packed.view(*stack, *packed.shape[1:])


def _permuted(scales: torch.Tensor, block: int) -> torch.Tensor:
    """From [..., N, groups] to bf16 rows of N. The permutation stays within a row, so a stack takes one call."""
    N, groups = scales.shape[-2:]
    rows = scales.bfloat16().mT.reshape(-1, N)
    result: torch.Tensor = vllm_function("marlin_utils", "marlin_permute_scales")(rows, groups * block, N, block)
    return result


def int4_scales(scales: torch.Tensor) -> torch.Tensor:
    return _permuted(scales, INT4_GROUP).view(scales.mT.shape)


def mxfp4_scales(exponents: torch.Tensor) -> torch.Tensor:
    process = vllm_function("marlin_utils_fp4", "mxfp4_marlin_process_scales")
    result: torch.Tensor = process(_permuted(ue8m0_to_float(exponents), 32))
    return result.view(exponents.mT.shape)


def nvfp4_scales(scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Those of one matrix, and a global scale of 1 with the factor that Marlin has taken out of them."""
    processed, factor = vllm_function("marlin_utils_fp4", "nvfp4_marlin_process_scales")(_permuted(scales, 16))
    one = torch.ones((), dtype=torch.bfloat16, device=scales.device)
    return processed, vllm_function("marlin_utils_fp4", "nvfp4_marlin_process_global_scale")(one).float() / factor


def bias(values: torch.Tensor) -> torch.Tensor:
    result: torch.Tensor = vllm_function("marlin_utils", "marlin_permute_bias")(values)
    return result
