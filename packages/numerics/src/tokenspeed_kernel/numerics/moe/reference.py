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
    ALL,
    BF16,
    FP16,
    FP32,
    INTEGERS,
    WEIGHT_DTYPES,
    Result,
)
from tokenspeed_kernel.ops.moe.layer import Layer, correction_bias_of, layer_of, scales_of
from tokenspeed_kernel.ops.quantization.microscaling import dequantize


def _halves(rows: torch.Tensor, layer: Layer, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the gate and the up entries."""
    gate, up = rows.unflatten(axis, (-1, 2)).unbind(axis + 1) if layer.interleaved else rows.chunk(2, axis)
    return gate, up


def _per_weight(scales: torch.Tensor, layer: Layer, name: str, rows: int, columns: int) -> torch.Tensor:
    """One expert's scales or zero points, repeated for each of the weights that they serve."""
    (parts, outputs, _), (height, width) = layer.sizes(name), layer.scaling(name).block
    scales = scales.float() if scales.ndim == 2 else scales.float().reshape(-1, 1)
    scales = scales.repeat_interleave(columns if width == ALL else width, 1)[:, :columns]
    alternates = parts == 2 and layer.interleaved
    if height == ALL:
        scales = scales.expand(parts, -1)
        return scales.repeat(outputs, 1) if alternates else scales.repeat_interleave(outputs, 0)
    if alternates:
        return scales.repeat_interleave(height, 0)[:rows]
    return torch.cat([part.repeat_interleave(height, 0)[:outputs] for part in scales.chunk(parts)])


def _integers(w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    codes, scaling, inputs = getattr(w, f"{name}_weight")[expert], layer.scaling(name), layer.sizes(name)[2]
    if layer.weight_dtype == "int4":
        codes = torch.stack((codes & 15, codes >> 4), dim=2).flatten(1)[:, : scaling.order or inputs]
    zeros: Any = 8 if layer.weight_dtype == "int4" else 0
    if scaling.zeros:
        zeros = _per_weight(getattr(w, f"{name}_weight_zero_point")[expert], layer, name, *codes.shape)
    matrix: torch.Tensor = (codes.float() - zeros) * _per_weight(scales_of(w, name)[expert], layer, name, *codes.shape)
    if not scaling.order:
        return matrix
    order = getattr(w, f"{name}_weight_order")[expert]
    spare = order.where((order >= 0) & (order < inputs), inputs)
    return matrix.new_zeros(len(matrix), inputs + 1).index_add_(1, spare, matrix)[:, :inputs]


def _matrix(w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    """One expert's `w13` or `w2`, dequantized."""
    values: torch.Tensor = getattr(w, f"{name}_weight")[expert]
    if layer.weight_dtype == "unquant":
        return values
    if layer.weight_dtype == "fp8":
        return values.float() * _per_weight(scales_of(w, name)[expert], layer, name, *values.shape)
    if layer.weight_dtype in INTEGERS:
        return _integers(w, layer, name, expert)
    matrix = dequantize(values, getattr(w, f"{name}_weight_scale")[expert])
    if layer.weight_dtype == "nvfp4":
        parts = _halves(matrix, layer, 0) if layer.sizes(name)[0] == 2 else (matrix,)
        for part, scale in zip(parts, getattr(w, f"{name}_weight_scale_2")[expert].reshape(-1), strict=True):
            part.mul_(scale)
    return matrix


def _project(rows: torch.Tensor, w: Any, layer: Layer, name: str, expert: int) -> torch.Tensor:
    matrix, bias = _matrix(w, layer, name, expert), getattr(w, f"{name}_weight_bias", None)
    # Autocast would lower the precision of a matmul that has no `out`.
    result = torch.matmul(rows, matrix.to(rows.dtype).T, out=rows.new_empty(len(rows), len(matrix)))
    return result if bias is None else result + bias[expert].to(rows.dtype)


def _activate(projected: torch.Tensor, layer: Layer) -> torch.Tensor:
    activation = layer.activation
    if activation.function == "relu2":
        return projected.relu().square()
    gate, up = _halves(projected, layer, 1)
    if activation.function == "gelu_tanh":
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (activation.alpha * gate).sigmoid() * (up + activation.beta)


def _expert(rows: torch.Tensor, w: Any, layer: Layer, expert: int) -> torch.Tensor:
    return _project(_activate(_project(rows, w, layer, "w13", expert), layer), w, layer, "w2", expert)


@reference_kernel(
    "moe.apply",
    name="torch_moe_apply",
    formats=(BF16, FP16, FP32),
    traits={
        "weight_dtype": frozenset(WEIGHT_DTYPES),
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
