"""The definition of `moe.align_block_size`, registered on import, and helpers for comparing its kernels."""

from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, OpDefinition, register_definition, sized, sizes
from tokenspeed_kernel.numerics.inputs import InputGenerator
from tokenspeed_kernel.numerics.tolerance import Tolerance

_KEYS = ("total_tokens", "top_k", "num_experts", "block_size")
_SHAPES = [(16, 8, 256, 64), (128, 8, 256, 64), (16, 8, 64, 64), (128, 8, 64, 128), (1, 8, 64, 64)]


class MoeAlignBlockSizeInputGenerator(InputGenerator):
    """Each token picks `top_k` different experts, as a router does."""

    def generate(self, **shape: Any) -> Inputs:
        tokens, top_k, num_experts, block_size = sizes(shape, *_KEYS)
        if top_k > num_experts:
            raise ValueError(f"top_k ({top_k}) cannot exceed num_experts ({num_experts})")
        topk_ids = self.uniform(tokens, num_experts).topk(top_k).indices.to(torch.int32)
        return {"topk_ids": topk_ids, "block_size": block_size, "num_experts": num_experts}


def tolerance(dtype: torch.dtype, **shape: Any) -> Tolerance:
    """Indices are right or wrong."""
    return Tolerance(0.0, 0.0)


def compute_align_block_size_buffer_dims(pad_id: int, num_experts: int, block_size: int) -> tuple[int, int]:
    """The blocks and slots that hold `pad_id` routed tokens when every expert, and the absent one, pads a block."""
    blocks = -(-(pad_id + (num_experts + 1) * (block_size - 1)) // block_size)
    return blocks, blocks * block_size


def canonicalize_align_block_size(
    sorted_ids: torch.Tensor, expert_ids: torch.Tensor, num_tokens_post_pad: torch.Tensor, block_size: int
) -> torch.Tensor:
    """One int32 vector that ignores the order within a block: the count, the expert ids, each block's sorted ids."""
    if sorted_ids.numel() != expert_ids.numel() * block_size:
        raise ValueError(
            f"sorted_ids has {sorted_ids.numel()} slots, but {expert_ids.numel()} blocks of {block_size} need "
            f"{expert_ids.numel() * block_size}; size both with compute_align_block_size_buffer_dims"
        )
    blocks = sorted_ids.reshape(-1, block_size).sort(dim=1).values
    return torch.cat([part.flatten().to(torch.int32) for part in (num_tokens_post_pad, expert_ids, blocks)])


register_definition(
    OpDefinition(
        family="moe",
        mode="align_block_size",
        generator=MoeAlignBlockSizeInputGenerator,
        tolerance=tolerance,
        standard_shapes=sized(_SHAPES, keys=_KEYS),
    )
)
