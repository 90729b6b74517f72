"""The rotary embeddings in float64, and their bounds.

`a * cos - b * sin` in fp32 rounds two products and a sum, each by at most 2^-24 of itself. So it is within 2^-23 of
`|a * cos| + |b * sin|` from the truth. Rounding keeps the order of values, so the output lies between the roundings of
that interval's ends. For a 16-bit or FP8 output they are the same number except next to a tie.
"""

from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.embedding.generator import PARTS
from tokenspeed_kernel.numerics.gemm.bound import FP32_STEP
from tokenspeed_kernel.numerics.kvcache import exact as kvcache
from tokenspeed_kernel.numerics.kvcache.exact import Interval, within
from tokenspeed_kernel.numerics.quantization.exact import round_to_fp8
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.tensors import as_factor

# Each of the two products and the sum may be flushed to zero.
_FLUSHED = 3 * 2.0**-126
_UNCHANGED = Tolerance(0.0, 0.0, match_nonfinite=True)


def _rotate(x: torch.Tensor, inputs: Inputs, roundings: int) -> tuple[torch.Tensor, torch.Tensor]:
    """x with its leading channels rotated, and the error of fp32 arithmetic that rounds each term that often."""
    table, positions = inputs["cos_sin_cache"], inputs["positions"].long()
    pairs = table.shape[1] // 2
    rows = table[positions % len(table)].double()
    rows[(positions < 0) | (positions >= len(table))] = torch.nan
    cos, sin = rows[:, None, :pairs], rows[:, None, pairs:]
    first = torch.arange(pairs, device=x.device) * (1 if inputs["is_neox"] else 2)
    second = first + (pairs if inputs["is_neox"] else 1)

    truth, error = x.to(torch.float64, copy=True), torch.zeros_like(x, dtype=torch.float64)
    a, b = truth[..., first], truth[..., second]
    for channels, one, other in (first, a * cos, -b * sin), (second, b * cos, a * sin):
        truth[..., channels] = one + other
        error[..., channels] = ((1 + FP32_STEP / 2) ** roundings - 1) * (one.abs() + other.abs()) + _FLUSHED
    return truth, finite_part(error)


def _narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return values.float().to(dtype)


def evaluate_rope(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    for name in "qk":
        inputs[f"{name}_out"].copy_(_narrow(_rotate(inputs[name], inputs, 0)[0], inputs[name].dtype))
    if inputs["v"] is not None:
        kvcache.evaluate(inputs | {"k": inputs["k_out"]})
    return inputs["q_out"], inputs["k_out"]


def rope_tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    """For the two results, and then for q, k, q_out, k_out and any caches as the call leaves them."""
    intervals: dict[str, Interval] = {}
    for name in "qk":
        truth, error = _rotate(inputs[name], inputs, 2)
        intervals[name] = _narrow(truth - error, inputs[name].dtype), _narrow(truth + error, inputs[name].dtype)
    results = [within(*interval) for interval in intervals.values()]
    in_place = [inputs[f"{name}_out"] is None or inputs[f"{name}_out"] is inputs[name] for name in "qk"]
    sources = [result if written else _UNCHANGED for result, written in zip(results, in_place, strict=True)]
    if inputs["v"] is None:
        return *results, *sources, *results
    k_cache = kvcache.cache_tolerance(inputs, "k", intervals["k"])
    return *results, *sources, *results, k_cache, kvcache.cache_tolerance(inputs, "v", (inputs["v"], inputs["v"]))


def _scaled(inputs: Inputs, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A part times its scale, and its error. The scale rounds a rotated term a third time, wherever it comes."""
    x = inputs[name]
    scale = as_factor(inputs["q_scale" if name.startswith("q") else "kv_scale"], x.device).double()
    truth, error = _rotate(x, inputs, 3) if name.endswith("rope") else (x.double(), scale.new_zeros(1))
    return truth * scale, error * scale


def _quantize(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return round_to_fp8(values.float().double(), dtype)


def evaluate_latent(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    outputs = tuple(inputs[f"{name}_out"] for name in PARTS)
    for name, out in zip(PARTS, outputs, strict=True):
        out.copy_(_narrow(_quantize(_scaled(inputs, name)[0], out.dtype), out.dtype))
    return outputs


def latent_tolerance(dtype: torch.dtype, *, inputs: Inputs, **shape: Any) -> tuple[Tolerance, ...]:
    """For the four results, and again for the arguments that receive them."""
    bounds = []
    for name in PARTS:
        (truth, error), fp8 = _scaled(inputs, name), inputs[f"{name}_out"].dtype
        bounds.append(within(_quantize(truth - error, fp8), _quantize(truth + error, fp8)))
    return tuple(bounds) * 2
