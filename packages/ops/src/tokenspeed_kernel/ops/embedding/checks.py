"""Checks that the two rotary embeddings share."""

from __future__ import annotations

import torch

from tokenspeed_kernel.ops.core.scalars import flag
from tokenspeed_kernel.ops.kvcache.operands import check_indices, check_rows
from tokenspeed_kernel.ops.quantization.formats import FLOAT_DTYPES


def check_rotation(
    op: str, positions: torch.Tensor, is_neox: object, inputs: dict[str, torch.Tensor], table: torch.Tensor
) -> int:
    """Returns the number of rotary channels."""
    flag(op, "is_neox", is_neox)
    check_indices(op, "positions", positions, check_rows(op, inputs))
    for name, tensor in (inputs | {"cos_sin_cache": table}).items():
        if tensor.dtype not in FLOAT_DTYPES:
            raise ValueError(f"{op}: {name} must be bfloat16, float16 or float32, got {tensor.dtype}")
    if table.ndim != 2 or 0 in table.shape or table.shape[1] % 2:
        raise ValueError(
            f"{op}: cos_sin_cache must be [positions, rotary channels] and not empty, with the cosines and then as "
            f"many sines in each row, got shape {list(table.shape)}"
        )
    return table.shape[1]


def count_heads(op: str, name: str, tensor: torch.Tensor, size: int, source: str) -> int:
    """Of [tokens, heads, size] or [tokens, heads * size]. `source` says where the size comes from."""
    heads = tensor.shape[1:].numel() // size
    if tensor.shape[1:] not in ((heads, size), (heads * size,)):
        raise ValueError(
            f"{op}: {name} must be [tokens, heads, {size}] or [tokens, heads * {size}], as {source} is {size}, "
            f"got shape {list(tensor.shape)}"
        )
    return heads
