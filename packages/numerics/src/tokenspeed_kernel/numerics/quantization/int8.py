"""The definition of `quantization.int8`. As for FP8, it holds to the bit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Case, Inputs, Params, meta, sized, sizes
from tokenspeed_kernel.numerics.harness.options import choice, define, positive_option
from tokenspeed_kernel.numerics.quantization.exact import divide_in_fp32
from tokenspeed_kernel.numerics.quantization.fp8 import (
    QuantizationInputGenerator,
    cost,
    reference_quantizer,
    stored_dtype,
    tolerance,
)
from tokenspeed_kernel.numerics.rowwise import Operands, Plan, RowInputGenerator, copied, in_a_projection, memory_cases
from tokenspeed_kernel.ops.quantization.formats import signature
from tokenspeed_kernel.ops.quantization.fp8 import Quantized
from tokenspeed_kernel.ops.quantization.int8 import QUANTIZE_INT8
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.registry import KernelSpec
from tokenspeed_kernel.signature import FormatSignature

_VALUES = ("normal", "ties", "special", "huge", "zeros")
_OPERANDS = Operands(("x",), ("values", "scales"), ("scale",))


def _dimensions(params: Params) -> tuple[int, ...]:
    choice("values", params.get("values", "normal"), _VALUES)
    positive_option(params, "scale")
    return sizes(params, "M", "K", options=("values", "scale", "enable_pdl"))


class Int8InputGenerator(QuantizationInputGenerator, RowInputGenerator):
    """Shape keys M and K. Options: `scale` (a number) and `values`."""

    def generate(self, **shape: Any) -> Inputs:
        (M, K), values, scale = _dimensions(shape), shape.get("values", "normal"), shape.get("scale")
        x = self.matrix(M, K, values)
        if values == "ties":  # With 127 in every row, its scale is 1.
            x[:] = torch.arange(K, device=x.device) % 254 - 126.5
            x[:, -1] = 127
        return {
            "x": x,
            "scale": None if scale is None else x.new_full((1,), scale, dtype=torch.float32),
            "values": self.unwritten(M, K, dtype=torch.int8),
            "scales": self.unwritten(M, 1, dtype=torch.float32),
        } | self.hints(shape)


@reference_quantizer(QUANTIZE_INT8.id, name="torch_quantize_int8")
def torch_quantize_int8(
    x: torch.Tensor, scale: torch.Tensor | None, *, values: torch.Tensor, scales: torch.Tensor
) -> Quantized:
    x = x.detach().float()
    amax = x.abs().amax(dim=1, keepdim=True)
    wanted = amax.clamp_min(1e-10) / amax.new_full((1,), 127) if scale is None else scale.detach()
    wanted = torch.where(amax.isfinite(), wanted, math.nan)
    return copied((x / wanted).clamp(-128, 127).round().nan_to_num(0), values), copied(wanted, scales)


def _evaluate(inputs: Inputs) -> Quantized:
    x, is_bad = inputs["x"].float(), ~inputs["x"].isfinite().all(dim=1, keepdim=True)
    sizes = x.abs().clamp_min(1e-10).max(dim=1, keepdim=True).values
    scales = divide_in_fp32(sizes, torch.full_like(sizes, 127)) if inputs["scale"] is None else inputs["scale"]
    codes = divide_in_fp32(x, scales).round().clamp(-128, 127).masked_fill(is_bad, 0)
    return inputs["values"].copy_(codes), inputs["scales"].copy_(scales).masked_fill_(is_bad, math.nan)


def _cases(plan: Plan) -> Iterator[Case]:
    yield from plan.values("ties", "special", "huge", "zeros")
    # Dividing by 3/256 saturates some values, and differs from multiplying by its reciprocal.
    for values in "normal", "special", "huge":
        yield plan.case(f"scaled {values} values", {"scale": 3 / 256, "values": values})
    yield plan.case("long rows", {"values": "special"}, {"K": 16411 if plan.platform.is_cpu else 70001})
    yield from memory_cases(plan, _OPERANDS) if plan.is_main else [in_a_projection(plan, _OPERANDS)]
    if not plan.platform.is_cpu:
        yield plan.case("more rows than a grid axis", shape={"M": 70001})


def _edge_cases(spec: KernelSpec, signature: FormatSignature, platform: PlatformInfo) -> list[Case]:
    plan = Plan(spec, signature, platform, {"M": 7, "K": 333})
    return list(filter(plan.takes, _cases(plan)))


define(
    QUANTIZE_INT8.id,
    signature,
    generator=Int8InputGenerator,
    tolerance=tolerance,
    standard_shapes=sized([(1, 1), (128, 7168), (515, 4099)], cpu=[(1, 1), (19, 1031)], keys=("M", "K")),
    timing_shapes=sized(
        [(1, 7168), (128, 7168), (4096, 7168)], [(1, 1024), (128, 1024)], [(1, 256), (16, 256)], keys=("M", "K")
    ),
    hazards=_edge_cases,
    problem=lambda signature, params: QUANTIZE_INT8.problem(
        x=meta(_dimensions(params), stored_dtype(signature)), scale=params.get("scale")
    ),
    keys_for=lambda call, platform: {"scale": 3 / 256} if call.get("has_scale") else {},
    cost=lambda signature, params: cost(signature, params, 4 * params["M"]),
    writes=frozenset(_OPERANDS.outputs),
    evaluate=_evaluate,
)
