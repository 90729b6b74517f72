"""NVFP4 experts across ranks: DeepEP's dispatch, FlashInfer's masked CuTe DSL GEMM twice, and DeepEP's combine."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from tokenspeed_kernel.ops.core.vendor import calling
from tokenspeed_kernel.ops.moe.flashinfer import LIBRARY, deepep, moe_kernel
from tokenspeed_kernel.ops.moe.flashinfer.weights import global_scales, store, swizzled
from tokenspeed_kernel.ops.moe.formats import kernel_traits
from tokenspeed_kernel.ops.moe.layer import SILU, layer_of
from tokenspeed_kernel.ops.moe.padding import pad_hidden, projections, unpad_hidden
from tokenspeed_kernel.ops.moe.topk_ids import routes_of
from tokenspeed_kernel.ops.nvidia_libraries import requiring
from tokenspeed_kernel.platform import load_library
from tokenspeed_kernel.registry import Priority

_INNER_STEP = 128


def prepare(plan: Mapping[str, Any], w: Any) -> None:
    layer = layer_of(w)
    hidden = deepep.exchange_for(plan, layer).hidden
    scales = global_scales(w)
    first, second = projections(w, hidden, _INNER_STEP, gate_first=True)
    # The first GEMM has one factor per expert. With the gate's, up comes out in this unit.
    unit = scales.up / scales.gate
    fused = layer.activation == SILU and first.bias is None
    store(
        w,
        swizzled(first),
        swizzled(second),
        x_factor=1 / scales.x,
        w13_factor=scales.x * scales.gate,
        up_unit=None if fused else unit,
        h_factor=(unit if fused else 1) / scales.h,
        w2_factor=scales.h * scales.down,
    )


def _project(
    flashinfer: ModuleType,
    rows: tuple[torch.Tensor, torch.Tensor],
    counts: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    factor: torch.Tensor,
) -> torch.Tensor:
    """Every operand lies expert by expert in memory, and is passed as a view that has the experts last."""
    experts, width, groups = scales.shape
    out = values.new_empty((experts, len(rows[0]), width), dtype=torch.bfloat16)
    tiles = scales.view(experts, width // 128, groups // 4, 32, 4, 4)
    flashinfer.gemm.grouped_gemm_nt_masked(
        lhs=rows,
        rhs=(values.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)),
        out=out.permute(1, 2, 0),
        masked_m=counts,
        ab_dtype="float4_e2m1fn",
        sf_dtype="float8_e4m3fn",
        c_dtype="bfloat16",
        sf_vec_size=16,
        alpha=factor,
        alpha_dtype="float32",
    )
    return out


def _activate(w: Any, gate_up: torch.Tensor) -> torch.Tensor:
    """FlashInfer fuses plain silu only. Anything else is computed here, on the unused rows too."""
    activation = layer_of(w).activation
    gate, up = gate_up.float().chunk(2, dim=2)
    up *= w.flashinfer_up_unit[:, None, None]
    if w.w13_weight_bias is not None:
        gate_bias, up_bias = w.w13_weight_bias[:, None].chunk(2, dim=2)
        gate += gate_bias
        up += up_bias
    gate.clamp_(max=activation.limit)
    up.clamp_(-activation.limit, activation.limit).add_(activation.beta)
    return (activation.alpha * gate).sigmoid_().mul_(gate).mul_(up).to(gate_up.dtype)


def _experts(w: Any, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    with calling(LIBRARY, ("CuTe DSL", "nvfp4"), rows):
        flashinfer = load_library("flashinfer")
        x = flashinfer.scaled_fp4_grouped_quantize(a=rows, mask=counts, a_global_sf=w.flashinfer_x_factor)
        gate_up = _project(flashinfer, x, counts, w.w13_weight, w.w13_weight_scale, w.flashinfer_w13_factor)
        keywords = {"mask": counts, "a_global_sf": w.flashinfer_h_factor}
        if w.flashinfer_up_unit is None:
            h = flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize(a=gate_up, **keywords)
        else:
            h = flashinfer.scaled_fp4_grouped_quantize(a=_activate(w, gate_up), **keywords)
        out = _project(flashinfer, h, counts, w.w2_weight, w.w2_weight_scale, w.flashinfer_w2_factor)
    return out if w.w2_weight_bias is None else out.add_(w.w2_weight_bias[:, None])


@moe_kernel(
    name="flashinfer_cutedsl_deepep_nvfp4_moe_apply",
    on=requiring((10, 0), (10, 3), LIBRARY, "deep_ep"),
    features={"low_latency", "overlap_fn"},
    priority=Priority.SPECIALIZED,
    traits=kernel_traits(
        "nvfp4",
        activation_rounding={"fp4"},
        has_input_scales={True},
        supports_all_to_all_ep={True},
        supports_deferred_finalize={False},
    ),
    weight_preprocessor=prepare,
)
def flashinfer_cutedsl_deepep_nvfp4_moe_apply(
    *,
    plan: Mapping[str, Any],
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    max_num_tokens_per_gpu: int | None = None,
    enable_pdl: bool = False,
    low_latency: bool | None = None,
    overlap_fn: Callable[[], object] | None = None,
    **_: object,
) -> torch.Tensor:
    if low_latency is False:
        raise ValueError(
            "moe_apply: only DeepEP's low-latency mode is wrapped, so low_latency cannot be False; "
            "a large batch takes several rounds if you pass max_num_tokens_per_gpu"
        )
    layer = layer_of(w)
    exchange = deepep.exchange_for(plan, layer)
    routes = routes_of(w, router_logits, topk_weights, topk_ids, enable_pdl)
    tokens, experts = pad_hidden(x, exchange.hidden), functools.partial(_experts, w)
    result = deepep.through_experts(exchange, tokens, routes, experts, max_num_tokens_per_gpu, overlap_fn)
    return unpad_hidden(result, layer.hidden)
