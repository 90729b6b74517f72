"""Block FP8 experts through aiter, which quantizes the activations too."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.ops.aiter_library import FP8_FORMS
from tokenspeed_kernel.ops.moe.aiter.layer import HIDDEN_STEP, INNER_STEP, Format, register, shuffled
from tokenspeed_kernel.ops.moe.formats import FP8_BLOCK
from tokenspeed_kernel.ops.moe.layer import layer_of
from tokenspeed_kernel.ops.moe.padding import Projection, projections, refusal

_SIGN, _MAGNITUDE = 0x80, 0x7F


def _for_chip(projection: Projection, dtype: torch.dtype) -> Projection:
    """The bytes keep the checkpoint's dtype, so that a loader can copy new weights over them."""
    codes, scales, _ = projection
    assert scales is not None
    if dtype == torch.float8_e4m3fnuz:
        # A byte means half as much in e4m3fnuz, whose only NaN is e4m3fn's negative zero.
        for expert in codes:
            expert.masked_fill_(expert == _SIGN, 0).masked_fill_(expert & _MAGNITUDE == _MAGNITUDE, _SIGN)
        scales = scales * 2
    return Projection(shuffled(codes).view(torch.float8_e4m3fn), scales, None)


def _arrange(dtype: torch.dtype, w: Any) -> tuple[Projection, Projection]:
    if layer_of(w).interleaved:
        raise refusal("interleaved FP8 rows have a scale for each 64 gate rows, and aiter takes one for each 128")
    first, second = projections(w, HIDDEN_STEP, INNER_STEP, gate_first=True)
    return _for_chip(first, dtype), _for_chip(second, dtype)


for _chips, _dtype, _suffix in FP8_FORMS:
    register(
        f"fp8_moe_apply{_suffix}",
        _chips,
        Format(
            arrange=partial(_arrange, _dtype), quant_type="per_1x128", values_dtype=_dtype, scales="weight_scale_inv"
        ),
        (torch.bfloat16,),
        {"weight_dtype": {"fp8"}, "fp8_scale_block_shape": {FP8_BLOCK}, "activation_rounding": {"fp8"}},
    )
