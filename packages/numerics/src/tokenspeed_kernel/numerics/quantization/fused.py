"""The quantizing half of a row-wise op that stores its result as FP8: its options, outputs, reference and cases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, dtype_option
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, number_option
from tokenspeed_kernel.numerics.quantization.fp8 import scaling_keys, to_fp8, torch_quantize_fp8_with_scale
from tokenspeed_kernel.numerics.rowwise import Plan, Variant
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, SCALE_ENCODINGS
from tokenspeed_kernel.ops.quantization.fused import GROUP_SIZES, Quantization
from tokenspeed_kernel.ops.tensors import ceil_div

OPTIONS = ("group_size", "scale", "scale_encoding", "dtype", "column_major_scales")
# The static scale saturates results above about 3, and its reciprocal is inexact.
GRANULARITIES: list[dict[str, Any]] = [{}, {"group_size": 128}, {"scale": 7 / 1024}]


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


def quantize_into(
    result: torch.Tensor,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    group_size: int | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The last step of a reference."""
    if scales is None:
        assert scale is not None
        return out.copy_(to_fp8(result / scale, out.dtype)), None
    values, found = torch_quantize_fp8_with_scale(
        result,
        granularity="token" if group_size is None else "token_group",
        group_size=group_size,
        scale_encoding="ue8m0" if scales.dtype == torch.uint8 else "float32",
        dtype=out.dtype,
    )
    return out.copy_(values), scales.copy_(found)


def keys_for(call: Params) -> dict[str, Any]:
    return scaling_keys(call) | (GRANULARITIES[-1] if call.get("granularity") == "static" else {})


def stored_bytes(params: Params, M: int, K: int) -> dict[str, int]:
    options = quantization(params)
    count = 1 if options.static else M * ceil_div(K, options.group_size or K)
    return {"out": M * K, "scales": count * SCALE_ENCODINGS[options.scale_encoding].itemsize}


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
