"""The reference kernel of `moe.apply`.

It computes in fp32, or in float64 for such an x, and rounds once. It visits the experts in use one by one, so it reads
the ids on the host and cannot be captured in a graph.
"""

from typing import Any

import torch

from tokenspeed_kernel.numerics.moe.routers import (
    reference_routes,
)
from tokenspeed_kernel.ops.core.kernel import reference_kernel
from tokenspeed_kernel.ops.moe.formats import (
    BF16,
    FP8_BLOCK,
    FP16,
    FP32,
    WEIGHT_DTYPES,
    Result,
)
from tokenspeed_kernel.ops.moe.layer import Layer, correction_bias_of, layer_of
from tokenspeed_kernel.ops.quantization.microscaling import dequantize


def _halves(rows: torch.Tensor, layer: Layer, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the gate and the up entries."""
    gate, up = rows.unflatten(axis, (-1, 2)).unbind(axis + 1) if layer.interleaved else rows.chunk(2, axis)
    return gate, up


def _unblock(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    spread = scales.repeat_interleave(FP8_BLOCK[0], 0).repeat_interleave(FP8_BLOCK[1], 1)
    return values.float() * spread[: values.shape[0], : values.shape[1]]


def _matrix(w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    """One expert's `w13` or `w2`, dequantized."""
    values: torch.Tensor = getattr(w, f"{name}_weight")[expert]
    if layer.weight_dtype == "unquant":
        return values
    if layer.weight_dtype == "fp8":
        scales = getattr(w, f"{name}_weight_scale_inv")[expert]
        if name == "w2" or layer.interleaved:
            return _unblock(values, scales)
        return torch.cat([_unblock(*half) for half in zip(values.chunk(2), scales.chunk(2), strict=True)])
    matrix = dequantize(values, getattr(w, f"{name}_weight_scale")[expert])
    if layer.weight_dtype == "nvfp4":
        parts = _halves(matrix, layer, 0) if name == "w13" else (matrix,)
        for part, scale in zip(parts, getattr(w, f"{name}_weight_scale_2")[expert].reshape(-1), strict=True):
            part.mul_(scale)
    return matrix


def _project(rows: torch.Tensor, w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    matrix, bias = _matrix(w, layer, name, expert), getattr(w, f"{name}_weight_bias", None)
    # Autocast would lower the precision of a matmul that has no `out`.
    result = torch.matmul(rows, matrix.to(rows.dtype).T, out=rows.new_empty(len(rows), len(matrix)))
    return result if bias is None else result + bias[expert].to(rows.dtype)


def _expert(rows: torch.Tensor, w: Any, layer: Layer, expert: int) -> torch.Tensor:
    activation = layer.activation
    gate, up = _halves(_project(rows, w, layer, "w13", expert), layer, 1)
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return _project(gate * (activation.alpha * gate).sigmoid() * (up + activation.beta), w, layer, "w2", expert)


@reference_kernel(
    "moe.apply",
    name="torch_moe_apply",
    formats=(BF16, FP16, FP32),
    traits={
        "weight_dtype": frozenset(WEIGHT_DTYPES),
        "fp8_scale_block_shape": {FP8_BLOCK},
        "routing_mode": {"kernel_routing", "precomputed_topk"},
        "supports_all_to_all_ep": {False},
        "supports_deferred_finalize": {False, True},
    },
)
@torch.no_grad()
def torch_moe_apply(
    *,
    plan: Any,
    x: torch.Tensor,
    w: Any,
    router_logits: torch.Tensor | None,
    topk_weights: torch.Tensor | None = None,
    topk_ids: torch.Tensor | None = None,
    num_tokens_global: int | None = None,
    max_num_tokens_per_gpu: int | None = None,
    do_finalize: bool = True,
    enable_pdl: bool = False,
) -> Result:
    layer = layer_of(w)
    if topk_weights is None or topk_ids is None:
        assert router_logits is not None
        topk_weights, topk_ids = reference_routes(router_logits, layer.routing, correction_bias_of(w))
    wide = torch.promote_types(x.dtype, torch.float32)
    local = topk_ids.long() - layer.first_expert
    present = (local >= 0) & (local < layer.local_experts)
    rows = x.new_zeros((*local.shape, layer.hidden), dtype=wide)
    for expert in local[present].unique().tolist():
        tokens, slots = torch.where(local == expert)
        rows[tokens, slots] = _expert(x[tokens].to(wide), w, layer, expert)
    if do_finalize:
        return (rows * topk_weights.to(wide).where(present, 0.0)[..., None]).sum(1).to(x.dtype)
    index = torch.arange(local.numel(), dtype=torch.int32, device=x.device).where(present.flatten(), -1)
    return rows.flatten(0, 1).to(x.dtype), topk_weights.float().contiguous(), index
