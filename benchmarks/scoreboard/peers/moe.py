"""Whole fused MoE layers as vLLM launches them, from the router's logits to the combined output."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from scoreboard.peers import marlin, wheels
from scoreboard.peers.loader import file, ops, package, vllm_function
from scoreboard.row import Call, Operands

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
GROUP = 128  # the channels that share an FP8 scale
PROJECTIONS = ("w13", "w2")


def _route(logits: torch.Tensor, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights, normalised over the winners, and the ids."""
    weights = logits.new_empty((len(logits), top_k), dtype=torch.float32)
    ids, sources = (torch.empty_like(weights, dtype=torch.int32) for _ in range(2))
    ops("_moe_C").topk_softmax(weights, ids, sources, logits, True, None)
    return weights, ids


def _sort_routes(ids: torch.Tensor, experts: int, block: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The routes in blocks of one expert each, every block's expert, and the number of slots in use."""
    routes = ids.numel()
    slots = routes * block if routes < experts else routes + experts * (block - 1)
    order, owners, used = ids.new_empty(slots), ids.new_empty(-(-slots // block)), ids.new_empty(1)
    ops("_moe_C").moe_align_block_size(ids, experts, block, order, owners, used, None)
    return order, owners, used


def _combine(rows: torch.Tensor) -> torch.Tensor:
    """The sum over the middle axis of [tokens, top-k, hidden]."""
    out = rows.new_empty((len(rows), rows.shape[2]))
    ops("_moe_C").moe_sum(rows, out)
    return out


def _triton_config(form: str, origin: str | None, tokens: int, w: Any) -> dict[str, int]:
    """The tuned tiles for the nearest batch, or with no origin those that vLLM takes for an untuned layer."""
    if origin is None:
        quantization = ("fp8_w8a8", [GROUP, GROUP]) if form == "fp8-block" else (None, None)
        sizes = tokens, w.num_experts, w.intermediate_size, w.hidden_size, w.top_k
        config = vllm_function("fused_moe", "get_default_config")(*sizes, *quantization)
    else:
        tuned = json.loads(file(wheels.moe_config_file(form, origin)).read_bytes())
        config = tuned[min(filter(str.isdigit, tuned), key=lambda batch: abs(int(batch) - tokens))]
    return dict(config)


def _fp8_buffers(like: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    values = like.new_empty((len(like), width), dtype=FP8)
    return values, like.new_empty((len(like), width // GROUP), dtype=torch.float32)


def _triton_layer(x: torch.Tensor, logits: torch.Tensor, w: Any, config: Mapping[str, int]) -> torch.Tensor:
    core, tokens, is_fp8 = ops("_C"), len(x), w.w13_weight.dtype == FP8
    gate_up, rows = (x.new_empty((tokens, w.top_k, width)) for width in (2 * w.intermediate_size, w.hidden_size))
    weights, ids = _route(logits, w.top_k)
    x_scales = h_scales = None
    if is_fp8:
        values, x_scales = _fp8_buffers(x, w.hidden_size)
        core.per_token_group_fp8_quant(x, values, x_scales, GROUP, 1e-10, -448.0, 448.0, False, False, False)
        x = values
    order: torch.Tensor | None
    if 4 * ids.numel() <= w.num_experts:  # So few routes get a block each, unsorted.
        order, owners, used = None, ids.view(-1), ids.new_full((1,), ids.numel() * config["BLOCK_SIZE_M"])
    else:
        order, owners, used = _sort_routes(ids, w.num_experts, config["BLOCK_SIZE_M"])
    project = partial(
        vllm_function("fused_moe", "invoke_fused_moe_triton_kernel"),
        topk_weights=weights,
        sorted_token_ids=order,
        expert_ids=owners,
        num_tokens_post_padded=used,
        config=config,
        compute_type=package("triton.language").bfloat16,
        use_fp8_w8a8=is_fp8,
        block_shape=[GROUP, GROUP] if is_fp8 else None,
        **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False),
    )
    w13_scales, w2_scales = (getattr(w, f"{name}_weight_scale_inv", None) for name in PROJECTIONS)
    project(x, w.w13_weight, gate_up, x_scales, w13_scales, mul_routed_weight=False, top_k=w.top_k)
    gate_up = gate_up.flatten(0, 1)
    if is_fp8:
        h, h_scales = _fp8_buffers(gate_up, w.intermediate_size)
        core.silu_and_mul_per_block_quant(h, gate_up, h_scales, GROUP, None, False)
    else:
        h = gate_up.new_empty((len(gate_up), w.intermediate_size))
        core.silu_and_mul(h, gate_up)
    project(h, w.w2_weight, rows, h_scales, w2_scales, mul_routed_weight=True, top_k=1)
    return _combine(rows)


def vllm_triton(form: str, origin: str | None, x: Operands) -> Call:
    w = x["layer"].w
    return partial(_triton_layer, x["x"], x["router_logits"], w, _triton_config(form, origin, len(x["x"]), w))


def _marlin_sizes(w: Any) -> tuple[int, int]:
    """The hidden and intermediate sizes, as vLLM pads them."""
    return w.hidden_size + -w.hidden_size % 256, w.intermediate_size + -w.intermediate_size % 128


def _marlin_weights(form: str, w: Any) -> list[tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]]:
    """For each projection, the weight, the bias and the scales. Padding goes last, as interleaved rows need it."""
    hidden, inner = _marlin_sizes(w)
    assert inner == w.intermediate_size or w.w13_input_layout == "interleaved"
    projections = []
    for name, N, K in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        codes, scales, bias = (getattr(w, f"{name}_weight{end}", None) for end in ("", "_scale", "_bias"))
        assert codes is not None and scales is not None
        rows = N - codes.shape[1]
        codes = pad(codes, (0, K // 2 - codes.shape[2], 0, rows))
        if form == "int4":
            scales = marlin.int4_scales(pad(scales, (0, K // marlin.INT4_GROUP - scales.shape[2], 0, rows)))
        else:
            scales = marlin.mxfp4_scales(pad(scales, (0, K // 32 - scales.shape[2], 0, rows), value=127))
        bias = None if bias is None else marlin.bias(pad(bias, (0, rows)))
        projections.append((marlin.weight(codes), bias, scales))
    return projections


def vllm_marlin(form: str, x: Operands) -> Call:
    """MXFP4 or INT4 weights. Padding the tokens is not timed."""
    w, logits, kind = x["layer"].w, x["router_logits"], marlin.UINT4B8 if form == "int4" else marlin.E2M1
    (w13, w2), (hidden, inner) = x["layer"].converted("Marlin", partial(_marlin_weights, form)), _marlin_sizes(w)
    tokens, routes = pad(x["x"], (0, hidden - w.hidden_size)), len(logits) * w.top_k
    block = next((size for size in (8, 16, 32, 48) if routes / w.num_experts < 0.9 * size), 64)
    locks, gemm = marlin.locks(4, logits.device), ops("_moe_C").moe_wna16_marlin_gemm
    activate = ops("_C").swigluoai_and_mul if w.activation == "swiglu" else ops("_C").silu_and_mul
    unused, settings = [None] * 5, (*marlin.FLAGS, -1, -1, -1)  # The last three leave the tiles to the kernel.

    def run() -> torch.Tensor:
        weights, ids = _route(logits, w.top_k)
        routing = locks, *_sort_routes(ids, w.num_experts, block), weights, block
        gate_up, h, rows = (tokens.new_empty((routes, width)) for width in (2 * inner, inner, hidden))
        sizes = len(tokens), 2 * inner, hidden
        gemm(tokens, gate_up, *w13, *unused, *routing, w.top_k, False, kind, *sizes, *settings)
        activate(h, gate_up)
        gemm(h, rows, *w2, *unused, *routing, 1, True, kind, routes, hidden, inner, *settings)
        return _combine(rows.view(len(tokens), w.top_k, hidden))[:, : w.hidden_size]

    return run


def _triton_kernels_weights(w: Any) -> list[tuple[Any, torch.Tensor, Any]]:
    """For each projection, the weight, the bias and the configuration that holds the scales."""
    library, projections = package("triton_kernels.matmul_ogs"), []
    for name in PROJECTIONS:
        codes, scales, bias = (getattr(w, f"{name}_weight{end}") for end in ("", "_scale", "_bias"))
        weight, flex, scales = vllm_function("mxfp4_utils", "_swizzle_mxfp4")(codes.clone(), scales.clone())
        precision = library.PrecisionConfig(weight_scale=scales, flex_ctx=library.FlexCtx(rhs_data=flex))
        projections.append((weight, bias.float(), precision))
    return projections


def triton_kernels(x: Operands) -> Call:
    """GPT-OSS's layer, which vLLM serves with OpenAI's kernels on Hopper."""
    library, route = package("triton_kernels.matmul_ogs"), package("triton_kernels.routing").routing
    w, tokens, logits = x["layer"].w, x["x"], x["router_logits"]
    (*w13, w13_precision), (*w2, w2_precision) = x["layer"].converted("triton_kernels", _triton_kernels_weights)
    swiglu = library.FnSpecs("swiglu", package("triton_kernels.swiglu").swiglu_fn, ("alpha", "limit"))
    activation = library.FusedActivation(swiglu, (w.swiglu_arg.alpha, w.swiglu_arg.limit), 2)
    up = partial(library.matmul_ogs, precision_config=w13_precision, fused_activation=activation)
    down = partial(library.matmul_ogs, precision_config=w2_precision)

    def run() -> torch.Tensor:
        routing, gather, scatter = route(logits, w.top_k, sm_first=False)
        h = tokens.new_empty((1, len(tokens) * w.top_k, w.intermediate_size))
        out: torch.Tensor = tokens.new_empty((1, *tokens.shape))
        up(tokens, *w13, routing, gather_indx=gather, y=h)
        down(h[0], *w2, routing, scatter_indx=scatter, gammas=routing.gate_scal, y=out)
        return out[0]

    return run
