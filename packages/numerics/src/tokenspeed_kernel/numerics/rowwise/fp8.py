"""The quantizing half of an op that stores its result as FP8: options, outputs, truth, bound and cases."""

from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.quantization.exact import round_to_fp8, scaled
from tokenspeed_kernel.numerics.rowwise.bound import APPROXIMATION, FLUSHED, ROUNDING, Exact
from tokenspeed_kernel.numerics.rowwise.cases import Plan, Variant
from tokenspeed_kernel.numerics.tolerance import Tolerance, finite_part
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, SCALE_ENCODINGS
from tokenspeed_kernel.ops.quantization.fused import GROUP_SIZES, Quantization
from tokenspeed_kernel.ops.tensors import ceil_div

OPTIONS = ("group_size", "scale", "scale_encoding", "dtype", "column_major_scales")
# The static scale saturates results above about 3, and its reciprocal is inexact.
GRANULARITIES: list[dict[str, Any]] = [{}, {"group_size": 128}, {"scale": 7 / 1024}]

# Finding a scale, inverting it, and multiplying by that.
_SCALING = 2 * APPROXIMATION + 2 * ROUNDING


def quantization(params: Params) -> Quantization:
    """A shape's options, checked as the op checks them. Kernels never see packed scales."""
    scale, group_size = number_option(params, "scale"), params.get("group_size")
    if scale is not None and scale <= 0:
        raise ValueError(f"shape entry 'scale' must be positive, got {scale!r}")
    encoding = choice("scale_encoding", params.get("scale_encoding", "float32"), ("float32", "ue8m0"))
    dtype = choice("dtype", dtype_option(params.get("dtype", torch.float8_e4m3fn)), tuple(FP8_MAX))
    column_major = flag_option(params, "column_major_scales") if "column_major_scales" in params else None
    return Quantization.checked("shape", torch.empty(0), scale is not None, (group_size, encoding, dtype, column_major))


def arguments(params: Params, x: torch.Tensor, K: int) -> Inputs:
    """What the op would pass, with the outputs poisoned."""
    scale = params.get("scale")
    given = quantization(params).arguments(
        x, K, None if scale is None else x.new_full((1,), scale, dtype=torch.float32)
    )
    for output in given["out"], given["scales"]:
        if output is not None:
            poison(output)
    return given


def stored_bytes(params: Params, M: int, K: int) -> dict[str, int]:
    options = quantization(params)
    count = 1 if options.static else M * ceil_div(K, options.group_size or K)
    return {"out": M * K, "scales": count * SCALE_ENCODINGS[options.scale_encoding].itemsize}


def _scales(values: torch.Tensor, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales that go with these values: as the op stores them, and for each element."""
    if inputs["scales"] is None:
        return inputs["scale"].double(), inputs["scale"].double()
    size, exponents = inputs["group_size"] or values.shape[1], inputs["scales"].dtype == torch.uint8
    _, scales = scaled(values, "token_group", size, "ue8m0" if exponents else "float32", inputs["out"].dtype)
    each = scales[:, torch.arange(values.shape[1], device=values.device) // size]
    return scales.log2().round() + 127 if exponents else scales, each


def evaluate(value: torch.Tensor, inputs: Inputs) -> dict[str, torch.Tensor]:
    stored, each = _scales(value, inputs)
    return {"out": round_to_fp8(value / each, inputs["out"].dtype), "scales": stored}


def tolerances(exact: Exact, inputs: Inputs) -> dict[str, Tolerance]:
    """The span of the scales and of the codes that results within the bound can give.

    It is zero for a code or an exponent, unless the result is within its bound of a tie.
    """
    value, dtype = exact.value, inputs["out"].dtype
    error = finite_part(exact.error + _SCALING * value.abs()) + FLUSHED
    (least, small), (most, large) = (_scales((value.abs() + e).clamp_min(0), inputs) for e in (-error, error))
    low, high = (value - error, value + error)
    lowest = round_to_fp8(torch.minimum(low / small, low / large), dtype)
    highest = round_to_fp8(torch.maximum(high / small, high / large), dtype)
    # The scales' relative term is for groups of zeros, which have a constant scale.
    return {
        "out": Tolerance(finite_part(highest - lowest), 0.0),
        "scales": Tolerance(most - least, APPROXIMATION),
    }


def _encodings(platform_dtype: torch.dtype) -> list[dict[str, Any]]:
    """Ways to store scales and values, the usual one first."""
    dtypes = sorted(FP8_MAX, key=lambda dtype: dtype != platform_dtype)
    return [{"scale_encoding": name, "dtype": dtype} for dtype in dtypes for name in ("float32", "ue8m0")]


def granularities(plan: Plan) -> list[Plan]:
    """The plan in each granularity that its kernel takes, in the first encoding that it takes there."""
    declared = plan.spec.traits.get("granularity", ())
    sizes = sorted(int(name.rpartition("_")[2]) for name in declared if name.startswith("token_group_"))
    token, grouped, static = GRANULARITIES
    found = []
    for name, options in (
        ("groups", {"group_size": sizes[0]} if sizes else grouped),
        ("token", token),
        ("static", static),
    ):
        choices = _encodings(plan.platform.fp8e4m3fn.dtype)[:: 2 if name == "static" else 1]
        tried = [options | encoding for encoding in choices]
        if narrowed := plan.narrowed(name, tried):
            found.append(narrowed)
    return found


def variants(plan: Plan) -> Iterator[Variant]:
    """Each quantization option changed alone, for one of `granularities`."""
    options = quantization(plan.options)
    other = next(dtype for dtype in FP8_MAX if dtype != options.dtype)
    yield "other FP8 type", {"dtype": other, "values": "nonfinite"}
    if options.static:
        yield "large scale", {"scale": 3.0}
        return
    for values in "normal", "zeros", "huge", "nonfinite":
        yield f"ue8m0 {values} values", {"scale_encoding": "ue8m0", "values": values}
    if options.group_size is not None:
        yield "row-major scales", {"column_major_scales": False}
        yield "MXFP8", {"group_size": 32, "scale_encoding": "ue8m0"}
        for size in (16, 1024) if plan.platform.is_cpu else GROUP_SIZES:
            yield f"of {size}", {"group_size": size}
