"""A GEMM in float64, and how far a right kernel can be from it. docs/numerics.md explains it."""

import math
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs
from tokenspeed_kernel.numerics.gemm.inputs import is_microscaled
from tokenspeed_kernel.numerics.gemm.weight_only import is_weight_only
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.gemm.formats import FLOAT_DTYPES, FP8_DTYPES

# One fp32 addition that truncates, as tensor cores do, loses up to this share of the running sum.
FP32_STEP = 2.0**-23
# Roundings outside the sum: products, scales, alpha, and the additions that join splits.
_OTHER_FP32_STEPS = 16
# Hopper's FP8 instruction adds 32 products and cuts each to 14 bits, losing half of the last one on average. Its
# accumulator must move to fp32 after 128 products.
_FP8_STEP, _FP8_INSTRUCTION, _FP8_CHUNK = 2.0**-14, 32, 128


def accumulation_step(K: int, *, fp8: bool) -> float:
    """The share of the running sum that a dot product of length K may lose."""
    step = (K + _OTHER_FP32_STEPS) * FP32_STEP
    return step + min(max(K, _FP8_INSTRUCTION), _FP8_CHUNK) * _FP8_STEP if fp8 else step


def _elements(stored: torch.Tensor) -> torch.Tensor:
    if stored.dtype != torch.uint8:
        return stored.double()
    sizes = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    nibbles = [*sizes, *(-size for size in sizes)]
    pairs = stored.new_tensor([(low, high) for high in nibbles for low in nibbles], dtype=torch.float64)
    return pairs[stored.int()].flatten(-2)


def _int4_codes(stored: torch.Tensor, K: int) -> torch.Tensor:
    columns = torch.arange(K, device=stored.device)
    return (stored[:, columns // 2] // 16 ** (columns % 2) % 16).double()


def _dequantize(inputs: Inputs, name: str) -> torch.Tensor:
    is_int4 = name == "B" and is_weight_only(inputs) and inputs["B"].dtype == torch.uint8
    values = _int4_codes(inputs["B"], inputs["A"].shape[-1]) if is_int4 else _elements(inputs[name])
    scales: torch.Tensor | None = inputs.get(f"{name}_scales")
    if scales is None:
        return values
    if scales.dtype == torch.uint8:
        powers = [*(2.0 ** (byte - 127) for byte in range(255)), math.nan]
        scales = values.new_tensor(powers)[scales.int()]
    if scales.ndim < values.ndim:
        return values * scales.double()[..., None]
    block_n, block_k = inputs["block_size"]
    rows, columns = (torch.arange(size, device=values.device) for size in values.shape[-2:])
    rows, columns = rows // (block_n if name == "B" else 1), columns // block_k
    zeros = inputs.get(f"{name}_zeros")
    values = values - (8 * is_int4 if zeros is None else zeros[rows][:, columns])
    return values * scales.double()[..., rows, :][..., columns]


def _factors(inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    a, alpha = _dequantize(inputs, "A"), inputs.get("alpha")
    return a if alpha is None else a * alpha.double(), _dequantize(inputs, "B")


def _dot(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.einsum("...mk,...nk->...mn", a, b)


def evaluate(inputs: Inputs) -> torch.Tensor:
    product, bias = _dot(*_factors(inputs)), inputs.get("bias")
    return product if bias is None else product + bias.double()[..., None, :]


def _bound(inputs: Inputs) -> torch.Tensor:
    a, b = _factors(inputs)
    K, out_dtype, bias = a.shape[-1], inputs["out_dtype"], inputs.get("bias")
    product = _dot(a, b)
    size, spread = product.abs(), _dot(a * a, b * b).sqrt()

    # A microscaled operand is exact in bfloat16, and its blocks are too short for Hopper's FP8 instruction to pay.
    exact = is_microscaled(inputs) or is_weight_only(inputs)
    accumulation = accumulation_step(K, fp8=inputs["A"].dtype in FP8_DTYPES and not exact) * (size + 2 * spread)
    if is_weight_only(inputs):
        # A kernel may round each scale to A's dtype, and then each weight. Those errors are independent of each other.
        weights = torch.finfo(inputs["A"].dtype)
        sizes = torch.minimum(_dot(a.abs(), b.abs()), size + 3 * spread)
        subnormal = weights.smallest_normal / 2 * a.abs().sum(dim=-1, keepdim=True)
        accumulation += weights.eps * (1 + weights.eps) * (sizes + subnormal)

    # Everything that a right kernel may round to the output dtype.
    rounded = [size]
    if inputs["A"].dtype == out_dtype != torch.float32 and K > _FP8_CHUNK and not exact:
        rounded.append(size + 4 * spread)  # The splits of K, which cuBLAS stores that way under torch's defaults.
    if inputs.get("alpha") is not None:
        rounded.append(size)
    if bias is not None:
        bias = bias.double()[..., None, :]
        rounded += [bias.abs(), (product + bias).abs()]
    limits = torch.finfo(out_dtype)
    rounding = sum(limits.eps / 2 * value.clamp_min(limits.smallest_normal) for value in rounded)
    # Each rounding also applies to the error made before it.
    bound: torch.Tensor = (accumulation + rounding) * (1 + limits.eps / 2) ** len(rounded)
    return bound


def tolerance(
    dtype: torch.dtype,
    *,
    K: int | None = None,
    inputs: Inputs | None = None,
    acc_dtype: torch.dtype = torch.float32,
    **shape: Any,
) -> Tolerance:
    """A bound for each output element of the call `inputs`, in which A is [M, K] and B is [N, K].

    Given only K, this is a flat tolerance for outputs of about unit size. An accumulator other than fp32 gets 8 times
    as much.
    """
    if dtype not in (*FLOAT_DTYPES, *FP8_DTYPES, torch.uint8, torch.int8):
        raise KeyError(f"No GEMM tolerance for {dtype}; there is one for bf16, fp16, fp32, e4m3, FP4 and int8 operands")
    slack = 1.0 if acc_dtype == torch.float32 else 8.0
    inputs = inputs or {}
    if inputs.keys() >= {"A", "B", "out_dtype"}:
        bound = _bound(inputs)
        has_nan = bool(bound.isnan().any() if is_microscaled(inputs) else inputs["A"].float().isnan().any())
        return Tolerance(finite_part(bound) * slack, 0.0, match_nonfinite=has_nan)
    if K is None and "A" not in inputs:
        raise ValueError("the GEMM tolerance requires K or inputs")
    length = inputs["A"].shape[-1] if K is None else K
    flat = (1e-5 * math.sqrt(length / 128) if dtype == torch.float32 else 0.015) * slack
    return Tolerance(flat, flat)
