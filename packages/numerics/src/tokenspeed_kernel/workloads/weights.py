"""Random weights at a rank's sizes, each with the public ops that apply it."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS, swizzled_shape
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.workloads.model import FP8_BLOCK, MXFP8_OPTIONS, Experts, Linear, Model

Rows = tuple[Tensor, Tensor | None]
"""Activations, with their scales if they are quantized."""

EPS = 1e-6
_SPREAD = 0.02
# The bytes of one-byte block scales: 2^-7 in UE8M0, and 2^-6 in e4m3.
_SCALE_BYTES = {"mxfp8": 120, "mxfp4": 120, "nvfp4": 8}


class Maker:
    """Makes the tensors of one model on one device, and leaves torch's own random state alone."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.device, self.dtype, self.hidden_size = device, model.dtype, model.hidden_size
        self.platform = platform_for_device(device)
        self._generator = torch.Generator(device)

    def normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        if values.itemsize > 1:
            return values.normal_(std=_SPREAD, generator=self._generator)
        # These bytes are small and finite, in FP8 and as pairs of FP4.
        values.view(torch.uint8).random_(0, 64, generator=self._generator)
        return values

    def full(self, value: float, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=self.device)

    def block_scales(self, name: str, *shape: int) -> Tensor:
        return self.full(_SCALE_BYTES[name], *shape, dtype=torch.uint8).view(FORMATS[name].scale_dtype)


class Projection:
    def __init__(self, linear: Linear, make: Maker, out_dtype: torch.dtype | None = None) -> None:
        N, K, weights = linear.outputs, linear.inputs, linear.weights
        self.linear, self._fp8, self._takes_fp4 = linear, make.platform.fp8e4m3fn.dtype, linear.takes_fp4(make.platform)
        self._input_scale = make.full(_SPREAD, 1)
        self._options: dict[str, Any] = {"out_dtype": out_dtype or make.dtype}
        if linear.bias:
            self._options["bias"] = make.normal(N)
        if weights == "unquant":
            self._weight = make.normal(N, K)
        elif weights == "fp8-block":
            self._weight = make.normal(N, K, dtype=self._fp8)
            scales = make.full(_SPREAD, ceil_div(N, FP8_BLOCK), ceil_div(K, FP8_BLOCK))
            self._options |= {"B_scales": scales, "block_size": (FP8_BLOCK, FP8_BLOCK)}
        elif weights.startswith("mxfp8"):
            self._weight = make.normal(N, K, dtype=FORMATS["mxfp8"].dtype)
            self._options["B_scales"] = make.block_scales("mxfp8", N, K // FORMATS["mxfp8"].block)
            self._options["scale_layout"] = "linear"
        elif linear.is_fp8:
            self._weight = make.normal(N, K, dtype=self._fp8).T
            self._options["B_scales"] = make.full(_SPREAD, N if weights == "fp8-channel" else 1)
        elif weights == "mxfp4":
            self._weight = make.normal(N, K // 2, dtype=torch.uint8)
            self._options["B_scales"] = make.block_scales("mxfp4", N, K // FORMATS["mxfp4"].block)
            self._options["scale_layout"] = "linear"
        else:
            self._weight = make.normal(N, K // 2, dtype=torch.uint8).T
            scales = make.block_scales("nvfp4", *swizzled_shape(N, K // FORMATS["nvfp4"].block))
            self._options |= {"B_scales": scales.T, "scale_layout": "swizzled", "alpha": make.full(1, 1)}

    @property
    def fused(self) -> dict[str, Any]:
        """The options of an op that quantizes its own result for this FP8 product."""
        if self.linear.weights == "fp8-block":
            return {"group_size": FP8_BLOCK}
        if self.linear.weights == "mxfp8":
            return {**MXFP8_OPTIONS, "dtype": FORMATS["mxfp8"].dtype}
        return {"scale": self._input_scale} if self.linear.weights == "fp8-tensor" else {}

    def __call__(self, x: Tensor, scales: Tensor | None = None, *, pdl: bool) -> Tensor:
        """`mm` itself quantizes x for the other FP8 formats."""
        if self._takes_fp4:
            x, scales = tk.quantize_nvfp4(x, self._input_scale, enable_pdl=pdl)
        elif scales is None and self.linear.weights == "mxfp8":
            x, scales = tk.quantize_mxfp8(x, enable_pdl=pdl)
        elif scales is None and self.linear.weights == "fp8-tensor":
            if self._fp8 == torch.float8_e4m3fn:
                x, scales = tk.quantize_fp8(x, self._input_scale, enable_pdl=pdl), self._input_scale
            else:  # `quantize_fp8` has no other type
                x, scales = tk.quantize_fp8_with_scale(x, "tensor", enable_pdl=pdl)
        return tk.mm(x, self._weight, A_scales=scales, enable_pdl=pdl, **self._options)


class Norm:
    """An RMS norm whose result is in the form that the product `into` takes."""

    def __init__(self, width: int, make: Maker, into: Projection | None = None) -> None:
        self._weight = make.full(1, width, dtype=make.dtype)
        self._fused = into.fused if into is not None and into.linear.is_fp8 else None

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, pdl: bool) -> Rows:
        """With a residual, it overwrites that and x."""
        if self._fused is not None:
            result = tk.rmsnorm_quantize_fp8(
                x, self._weight, EPS, residual, residual_out=residual, enable_pdl=pdl, **self._fused
            )
            return result[0], result[1]
        if residual is None:
            return tk.rmsnorm(x, self._weight, EPS, enable_pdl=pdl), None
        return tk.rmsnorm(x, self._weight, EPS, residual, out=x, residual_out=residual, enable_pdl=pdl)[0], None


def expert_layer(e: Experts, make: Maker) -> tuple[dict[str, Any], SimpleNamespace]:
    """The plan and the prepared weights."""
    plan = tk.moe_plan(
        e.weight_dtype,
        make.dtype,
        "swiglu" if e.swiglu else "silu",
        ep_size=1,
        ispp=e.intermediate_size,
        fp8_scale_block_shape=(FP8_BLOCK, FP8_BLOCK) if e.weight_dtype == "fp8" else None,
        with_bias=e.bias,
    )
    found: dict[str, Any] = {"top_k": e.top_k, "routing_config": {"normalize_topk_weights": e.normalize}}
    if e.groups:
        found["routing_config"] |= {
            "routing_method_type": 2,
            "routed_scaling_factor": e.routed_scaling_factor,
            "correction_bias": make.normal(e.count, dtype=torch.float32),
            "n_group": e.groups[0],
            "topk_group": e.groups[1],
        }
    if e.swiglu:
        found["swiglu_arg"] = {"alpha": e.swiglu[0], "limit": e.swiglu[1]}
        found |= {"swiglu_beta": 1.0, "w13_input_layout": "interleaved"}
    hidden, inner = make.hidden_size, e.intermediate_size
    for name, sizes in ("w13", (2, inner, hidden)), ("w2", (1, hidden, inner)):
        found |= {f"{name}_{key}": tensor for key, tensor in _expert_tensors(e, make, *sizes).items()}
    w = SimpleNamespace(**found)
    tk.moe_process_weights(plan, w)
    return plan, w


def _expert_tensors(e: Experts, make: Maker, parts: int, rows: int, columns: int) -> dict[str, Tensor]:
    """Those of `parts` stacked projections."""
    E, N, packed = e.count, parts * rows, e.weight_dtype in FORMATS
    dtype = torch.uint8 if packed else torch.float8_e4m3fn if e.weight_dtype == "fp8" else make.dtype
    # A CPU compiles nothing, so its experts can share their memory.
    weight = make.normal(1 if make.platform.is_cpu else E, N, columns // 2 if packed else columns, dtype=dtype)
    tensors = {"weight": weight.expand(E, -1, -1)}
    if e.weight_dtype == "fp8":
        blocks = ceil_div(N, FP8_BLOCK) if e.swiglu else parts * ceil_div(rows, FP8_BLOCK)
        tensors["weight_scale_inv"] = make.full(_SPREAD, E, blocks, ceil_div(columns, FP8_BLOCK))
    elif packed:
        is_nvfp4 = e.weight_dtype == "nvfp4"
        each = (E, parts) if is_nvfp4 and parts > 1 else (E,)
        tensors["weight_scale"] = make.block_scales(e.weight_dtype, E, N, columns // FORMATS[e.weight_dtype].block)
        tensors["input_scale"] = make.full(_SPREAD, *each)
        if is_nvfp4:
            tensors["weight_scale_2"] = make.full(1, *each)
    if e.bias:
        tensors["weight_bias"] = make.normal(E, N)
    return tensors
