"""The scales of FP8 and integer weights: which form a layer holds, and the shapes that each form may have."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tokenspeed_kernel.ops.core.scalars import count
from tokenspeed_kernel.ops.moe.attributes import Attributes
from tokenspeed_kernel.ops.moe.formats import ALL, FP8_BLOCK, INTEGERS, PER_CHANNEL, PER_TENSOR
from tokenspeed_kernel.ops.moe.layer import PROJECTIONS, Layer, Scaling, scale_name
from tokenspeed_kernel.ops.moe.plan import Plan
from tokenspeed_kernel.ops.tensors import ceil_div

# What a plan need not name. Where two of these give the same shape, they mean the same.
_FP8_FORMS = FP8_BLOCK, (64, 64), PER_CHANNEL, PER_TENSOR
GROUP_STEP = 4  # The kernels dequantize this many codes under one scale.


def read_scalings(op: str, plan: Plan, settings: Mapping[str, Any], layer: Layer, found: Attributes) -> tuple[Any, ...]:
    if layer.weight_dtype in INTEGERS:
        return tuple(_integers(op, settings, layer, name, found) for name in PROJECTIONS)
    if layer.weight_dtype != "fp8":
        return layer.scalings
    block = plan["fp8_scale_block_shape"]
    if block is None:
        shape = _shape(found.get(scale_name(found.get, "w13", "fp8")))
        block = next((form for form in _FP8_FORMS if shape in scale_shapes(layer, "w13", Scaling(form))), FP8_BLOCK)
    return Scaling(block), Scaling(block)


def scale_shapes(layer: Layer, name: str, scaling: Scaling) -> list[tuple[int, ...]]:
    """The shapes that one expert's scales may have. The first is the usual one."""
    (parts, rows, columns), (height, width) = layer.sizes(name), scaling.block
    across = 1 if width == ALL else ceil_div(scaling.order or columns, width)
    alternates = layer.interleaved and parts == 2
    if scaling.block == PER_TENSOR:  # One scale may serve both gate and up.
        return [*([(2,), ()] if parts == 2 else [(), (1,)]), *([] if alternates else [(parts, 1)])]
    if scaling.block == PER_CHANNEL:
        return [(parts * rows, 1), (parts * rows,)]
    if height == ALL:
        return [(parts, across)]
    # Each half starts a block of its own. Interleaved rows have no halves, and so may have one block fewer.
    return [(parts * ceil_div(rows, height), across), *([(ceil_div(2 * rows, height), across)] if alternates else [])]


def _integers(op: str, settings: Mapping[str, Any], layer: Layer, name: str, found: Attributes) -> Scaling:
    order, scales = _shape(found.get(f"{name}_weight_order")), _shape(found.get(f"{name}_weight_scale"))
    ordered = order[0] if order and len(order) == 1 else 0
    columns, groups = ordered or layer.sizes(name)[2], scales[1] if scales and len(scales) == 2 else 1
    setting = "w2_group_size" if name == "w2" and settings["w2_group_size"] is not None else "group_size"
    if (size := settings[setting]) is None:
        size = columns // max(groups, 1)
        # Any other number of groups could also come from larger ones, of which the last is short.
        if groups != 1 and (size * groups != columns or size.bit_count() != 1):
            raise ValueError(f"{op}: w.{name}_weight_scale has {groups} groups of {columns} columns; set w.group_size")
    elif size != ALL:
        size = count(op, f"w.{setting}", size, 1)
    size = ALL if size >= columns else size
    if size != ALL and size % GROUP_STEP:
        raise ValueError(f"{op}: w.{setting} must be a multiple of {GROUP_STEP}, or -1 for one group; got {size}")
    return Scaling((1, size), found.get(f"{name}_weight_zero_point") is not None, ordered)


def _shape(value: object) -> tuple[int, ...] | None:
    """That of one expert's part."""
    return tuple(value.shape[1:]) if isinstance(value, torch.Tensor) else None
