"""MXFP8, MXFP4 and NVFP4 quantization worked out in float64, without the bit tricks and reshapes of the references."""

import math

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32, power_of_two_below, round_to_fp8
from tokenspeed_kernel.ops.quantization.formats import block_scale_shape
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS


def _packed_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs().clamp_max(6)
    step = power_of_two_below(size).clamp_min(1) / 2
    # The octaves from 2 and from 4 each start two codes later.
    codes = ((size / step).round() + 2 * (step >= 1) + 2 * (step >= 2) + 8 * values.signbit()).long().flatten(1)
    return codes[:, 0::2] + 16 * codes[:, 1::2]


def _laid_out(scales: torch.Tensor, layout: str) -> torch.Tensor:
    if layout == "linear":
        return scales
    rows, groups = (torch.arange(size, device=scales.device) for size in scales.shape)
    height, within = (8, rows % 8 * 4) if layout == "8x4" else (128, rows % 32 * 16 + rows % 128 // 32 * 4)
    tile = rows[:, None] // height * math.ceil(len(groups) / 4) + groups // 4
    result = scales.new_zeros(block_scale_shape(len(rows), len(groups), layout))
    result.view(-1)[tile * height * 4 + within[:, None] + groups % 4] = scales
    return result


def _with_powers_of_two(mode: str, blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    octave = power_of_two_below(amax)
    if mode == "mxfp8":
        scales = torch.where(amax > 448 * octave / 256, octave / 128, octave / 256)
    else:
        scales = torch.where(amax >= 1.75 * octave, octave / 2, octave / 4)
    scales, finite = scales.clamp_min(2.0**-127), amax.isfinite()
    return torch.where(finite, blocks / scales, 0), torch.where(finite, scales.log2().round() + 127, 255).long()


def _with_e4m3(blocks: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    wanted = torch.where(amax > 0, divide_in_fp32(amax, (6 * global_scale).float()), 0)
    scales = torch.where(amax.isfinite() & (global_scale >= 0), round_to_fp8(wanted, torch.float8_e4m3fn), math.nan)
    steps = (scales * global_scale).float()
    return torch.where(steps > 0, divide_in_fp32(blocks, steps), 0), scales


def evaluate(mode: str, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The elements and the scales: as numbers if they are e4m3, else as bytes."""
    x = inputs["x"].double()
    blocks = x.reshape(len(x), -1, inputs.get("scale_size", FORMATS[mode].block))
    if mode == "nvfp4":
        quotients, scales = _with_e4m3(blocks, x.new_ones(1) if inputs["scale"] is None else inputs["scale"].double())
    else:
        divisor = inputs.get("global_scale")
        quotients, scales = _with_powers_of_two(mode, blocks if divisor is None else divide_in_fp32(blocks, divisor))
    elements = round_to_fp8(quotients, torch.float8_e4m3fn).flatten(1) if mode == "mxfp8" else _packed_e2m1(quotients)
    return elements, _laid_out(scales[..., 0], inputs.get("scale_layout", "linear"))
