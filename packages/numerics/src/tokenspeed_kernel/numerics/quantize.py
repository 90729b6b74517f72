"""The `quantize` family, registered on import: kernels that take `x` and give its FP8 values as float32.

It is for checking other libraries' quantizers, which may multiply by a reciprocal where `quantization` divides.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import (
    Case,
    Cost,
    Inputs,
    Params,
    sized,
    sizes,
)
from tokenspeed_kernel.numerics.harness.options import define
from tokenspeed_kernel.numerics.quantization.exact import fp8_step, round_to_fp8, scaled
from tokenspeed_kernel.numerics.quantization.fp8 import (
    QuantizationInputGenerator,
    cost,
    reference_quantizer,
    torch_quantize_fp8_with_scale,
)
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.platform import PlatformInfo, platform_for_device
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_MODES = {"fp8_token_group_128": ("token_group", 128), "fp8_token": ("token", None), "fp8_tensor": ("tensor", None)}
_SHAPES = [(1, 128), (1, 7168), (8, 128), (8, 7168), (32, 1536), (128, 4096), (128, 7168), (512, 4096)]
# How far approximate fp32 divisions, for the scale and then the value, can move a quotient.
_DIVISION_ERROR = 2.0**-20


class QuantizeInputGenerator(QuantizationInputGenerator):
    """Shape keys M and K."""

    def generate(self, **shape: Any) -> Inputs:
        M, K = sizes(shape, "M", "K", options=())
        return {"x": self.matrix(M, K)}


def _stored(granularity: str, group_size: int | None, x: torch.Tensor) -> torch.Tensor:
    dtype = platform_for_device(x.device).fp8e4m3fn.dtype
    return torch_quantize_fp8_with_scale(x, granularity=granularity, group_size=group_size, dtype=dtype)[0].float()


torch_fp8_token_group_128, torch_fp8_token, torch_fp8_tensor = (
    reference_quantizer(f"quantize.{mode}", name=f"torch_{mode}")(partial(_stored, *how))
    for mode, how in _MODES.items()
)


def _quotients(mode: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.dtype]:
    fp8 = platform_for_device(x.device).fp8e4m3fn.dtype
    return scaled(x, *_MODES[mode], "float32", fp8)[0], fp8


def _evaluate(mode: str, inputs: Inputs) -> torch.Tensor:
    return round_to_fp8(*_quotients(mode, inputs["x"]))


def tolerance(dtype: torch.dtype, *, inputs: Inputs | None = None, mode: str | None = None, **shape: Any) -> Tolerance:
    """One FP8 step. Given the call's inputs and mode, only where the quotient all but lies between two FP8 numbers."""
    if inputs is None or mode is None:
        return Tolerance(2.0**-9, 2.0**-3)
    quotients, fp8 = _quotients(mode, inputs["x"])
    low, high = (round_to_fp8(quotients * (1 + side * _DIVISION_ERROR), fp8) for side in (-1, 1))
    return Tolerance(fp8_step(quotients, fp8) * (low != high), 0.0)


def _traits(signature: FormatSignature, params: Params) -> dict[str, Any]:
    sizes(params, "M", "K", options=())
    return {}


def _cost(signature: FormatSignature, params: Params) -> Cost:
    base = cost(signature, params, 0)
    return Cost(base.flops, {"x": base.operand_bytes["x"], "out": 4 * base.operand_bytes["out"]})


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    return [] if platform.is_cpu else [Case({"M": 70001, "K": 128}, name="more rows than a grid axis")]


for _mode in _MODES:
    define(
        f"quantize.{_mode}",
        signature,
        generator=QuantizeInputGenerator,
        tolerance=partial(tolerance, mode=_mode),
        standard_shapes=sized(_SHAPES, cpu=_SHAPES[:5], keys=("M", "K")),
        hazards=_edge_cases,
        traits=_traits,
        cost=_cost,
        output_dtypes=lambda inputs: (torch.float32,),
        evaluate=partial(_evaluate, _mode),
    )
