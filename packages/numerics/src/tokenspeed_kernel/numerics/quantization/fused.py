"""The quantizing half of a row-wise op that stores its result as FP8: its options, outputs, reference and cases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tokenspeed_kernel.numerics.definition import Inputs, Params, meta
from tokenspeed_kernel.numerics.harness.memory import poison
from tokenspeed_kernel.numerics.harness.options import flag_option, positive_option
from tokenspeed_kernel.numerics.quantization.fp8 import (
    encoding_options,
    scaling_keys,
    to_fp8,
    torch_quantize_fp8_with_scale,
)
from tokenspeed_kernel.numerics.rowwise import Plan, Variant
from tokenspeed_kernel.ops.core.arguments import Call
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, SCALE_ENCODINGS
from tokenspeed_kernel.ops.quantization.fp8 import scales_layout
from tokenspeed_kernel.ops.quantization.fused import GROUP_SIZES, check_options, checked_group_size

OPTIONS = ("group_size", "scale", "scale_encoding", "dtype", "column_major_scales")
# The static scale saturates results above about 3, and its reciprocal is inexact.
GRANULARITIES: list[dict[str, Any]] = [{}, {"group_size": 128}, {"scale": 7 / 1024}]


def keywords(params: Params) -> dict[str, Any]:
    """A shape's options as the op's keywords, with a meta tensor as the scale. Kernels never see packed scales."""
    scale = positive_option(params, "scale")
    return {
        "group_size": checked_group_size("shape", "group_size", params.get("group_size")),
        "scale": None if scale is None else meta([1], torch.float32),
        "column_major_scales": flag_option(params, "column_major_scales") if "column_major_scales" in params else None,
        **encoding_options(params),
    }


def _checked(params: Params, K: int) -> Call:
    call = Call(**keywords(params))
    check_options("shape", call, K)
    return call


def arguments(params: Params, x: torch.Tensor, K: int) -> Inputs:
    """What the op would pass, with the outputs poisoned."""
    call, M, scales, scale = _checked(params, K), len(x), None, None
    if call.scale is None:
        scales = poison(scales_layout(call, (M, call.groups)).allocate(x))
    else:
        scale = x.new_full((1,), params["scale"], dtype=torch.float32)
    out = poison(x.new_empty(M, K, dtype=call.dtype))
    return {"out": out, "scales": scales, "scale": scale, "group_size": call.group_size}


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
    call = _checked(params, K)
    count = M * call.groups if call.scale is None else 1
    return {"out": M * K, "scales": count * SCALE_ENCODINGS[call.scale_encoding].itemsize}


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
    options = Call(**keywords(plan.options))
    other = next(dtype for dtype in FP8_MAX if dtype != options.dtype)
    yield "other FP8 type", {"dtype": other, "values": "nonfinite"}
    if options.scale is not None:
        yield "large scale", {"scale": 3.0}
        return
    for values in "normal", "zeros", "huge", "nonfinite":
        yield f"ue8m0 {values} values", {"scale_encoding": "ue8m0", "values": values}
    if options.group_size is not None:
        yield "row-major scales", {"column_major_scales": False}
        yield "MXFP8", {"group_size": 32, "scale_encoding": "ue8m0"}
        for size in (16, 1024) if plan.platform.is_cpu else GROUP_SIZES:
            yield f"of {size}", {"group_size": size}
