"""The calls that one step of a model makes, as workloads. `layers.py` makes the same calls on tensors."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from tokenspeed_kernel.benchmark.config import CONTEXT, PAGE_SIZE
from tokenspeed_kernel.benchmark.measure import Usage, Workload
from tokenspeed_kernel.numerics.definition import dtype_name, get_definition, meta
from tokenspeed_kernel.numerics.gemm.weight_only import OPTIONS
from tokenspeed_kernel.ops.gemm.mm import MM
from tokenspeed_kernel.ops.gemm.quantized_weight import QuantizedWeight
from tokenspeed_kernel.ops.moe.formats import ALL, FP8_BLOCK, INTEGERS
from tokenspeed_kernel.ops.quantization.microscaling import FORMATS
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature
from tokenspeed_kernel.workloads.model import (
    Activation,
    Attention,
    Block,
    Cache,
    Experts,
    LatentAttention,
    Linear,
    Model,
    Norm,
    Product,
    Router,
    check_sizes,
    step_sizes,
)
from tokenspeed_kernel.workloads.weights import fused_options

__all__ = ["model_workloads"]

# Stands for each calibrated scale of a checkpoint, whose value changes no choice.
_SCALE = 2.0**-5

_Call = tuple[str, str, str | FormatSignature, tuple[tuple[str, Any], ...]]
"""The part, the op, the format or its name, and the shape."""


def model_workloads(
    model: Model,
    platform: PlatformInfo,
    batches: Sequence[int] | None = None,
    prefills: Sequence[int] | None = None,
    *,
    context: int = CONTEXT,
    page_size: int = PAGE_SIZE,
    kv_dtype: str | None = None,
) -> list[Workload]:
    """Every call of a decode step of each of `batches` requests, and of one prompt of each of `prefills` tokens.

    A decoding request has `context` keys. Layers that make the same call share a workload, whose usage counts them.
    """
    batches, prefills = step_sizes(platform, batches, prefills)
    check_sizes(context=[context])
    cache = Cache.of(model, platform, page_size, kv_dtype)
    steps = [*(("decode", size) for size in batches), *(("prefill", size) for size in prefills)]
    prepared = functools.cache(functools.partial(Linear.prepared, dtype=model.dtype, platform=platform))
    return [
        workload
        for phase, tokens in dict.fromkeys(steps)
        for workload in _Step(model, platform, prepared, cache, context, phase, tokens).workloads()
    ]


@attrs.frozen
class _Step:
    model: Model
    platform: PlatformInfo
    prepared: Callable[[Linear], QuantizedWeight]
    cache: Cache
    context: int
    phase: str
    tokens: int
    calls: Counter[_Call] = attrs.field(factory=Counter, init=False)

    @property
    def dtype(self) -> str:
        return dtype_name(self.model.dtype)

    @property
    def paged(self) -> str:
        return f"{self.dtype}-fp8kv" if self.cache.is_fp8 else self.dtype

    @property
    def store(self) -> dict[str, Any]:
        stored = dtype_name(self.cache.dtype) if self.cache.is_fp8 else "same"
        return {"cache_dtype": stored, "page_size": self.cache.page_size, **self.scales("k_scale", "v_scale")}

    def scales(self, *names: str) -> dict[str, float]:
        return dict.fromkeys(names, _SCALE) if self.cache.is_fp8 else {}

    def workloads(self) -> list[Workload]:
        for block, count in Counter(block for layer in self.model.layers for block in layer).items():
            once = attrs.evolve(self)
            once.block(block)
            self.calls.update({call: calls * count for call, calls in once.calls.items()})
        rows = self.tokens if self.phase == "decode" else 1
        if self.model.norm is not None:
            self.norm(self.model.norm, tokens=rows)
        self.linear("LM head", self.model.head, rows=rows)
        self.add("argmax", "sampling.argmax", M=rows, V=self.model.vocab_size)

        workloads, source = [], self.model.name + (f", tp={self.model.tp}" if self.model.tp > 1 else "")
        for (part, op, form, shape), calls in self.calls.items():
            definition = get_definition(*op.split("."))
            usage = Usage(source=source, part=part, phase=self.phase, batch=self.tokens, calls=calls)
            signature = definition.formats(self.platform)[form] if isinstance(form, str) else form
            workloads.append(Workload(definition, signature, dict(shape), usage=usage))
        return workloads

    def add(self, part: str, op: str, form: str | FormatSignature | None = None, /, **shape: Any) -> None:
        """An option that is None is left out."""
        self.calls[part, op, form or self.dtype, tuple(item for item in shape.items() if item[1] is not None)] += 1

    def block(self, block: Block) -> None:
        match block:
            case Norm():
                self.norm(block)
            case Product():
                self.product(block)
            case Attention():
                self.attention(block)
            case LatentAttention():
                self.latent(block)
            case Router():
                self.product(block.product)
                op = "moe.sigmoid_bias_topk" if block.groups else "moe.softmax_topk"
                sizes = {"tokens": self.tokens, "num_experts": block.linear.outputs, "top_k": block.top_k}
                self.add("routing", op, "fp32" if block.is_wide else None, **sizes, **_routing(block))
            case Experts():
                self.experts(block)

    def norm(self, norm: Norm, fused: dict[str, Any] | None = None, tokens: int | None = None) -> None:
        shape = {"M": (tokens or self.tokens) * norm.rows, "K": norm.width}
        options = {"residual": norm.residual or None, "gemma": norm.gemma or None}
        if fused is not None:
            self.add(norm.part, "layernorm.rmsnorm_quantize_fp8", **shape, **options, **fused)
        else:
            self.add(norm.part, "layernorm.rmsnorm", **shape, **options)

    def product(self, product: Product) -> None:
        before, linear = product.before, product.linear
        fused = None if before is None else fused_options(self.prepared(linear), _SCALE)
        if isinstance(before, Norm):
            self.norm(before, fused)
        elif isinstance(before, Activation):
            shape: dict[str, Any] = {"M": self.tokens, "K": linear.inputs}
            if fused is not None:
                shape["activation"] = None if before.name == "silu" else before.name
                self.add(before.part, "activation.act_and_mul_quantize_fp8", **shape, **fused)
            else:
                self.add(before.part, f"activation.{before.name}_and_mul", **shape)
        self.linear(product.part, linear, is_fused=fused is not None, is_wide=product.is_wide)

    def linear(
        self, part: str, linear: Linear, *, is_fused: bool = False, rows: int | None = None, is_wide: bool = False
    ) -> None:
        """With `is_fused`, the op before has quantized x."""
        M, weight = rows or self.tokens, self.prepared(linear)
        if weight.quantizes_here and not is_fused:
            self.quantizer(f"{part} quantizer", weight, M=M, K=linear.inputs)
        x = {"A": meta((M, weight.columns), self.model.dtype)}
        if weight.quantizes_here and weight.format in FORMATS:
            x = {"A": meta((M, weight.values.shape[1]), weight.values.dtype)}
            x["A_scales"] = meta((M, weight.columns // weight.block[1]), FORMATS[weight.format].scale_dtype)
        elif weight.quantizes_here and weight.is_per_channel and weight.input_scale is not None:
            x = {"A": meta((M, weight.columns), weight.values.dtype), "A_scales": weight.input_scale}
        reading = dict(zip(("quant", "block_size", "scale_layout", "weight_only"), weight.reading, strict=True))
        alpha = None if weight.global_scale is None else _SCALE
        operands = {**x, "B": weight.values, "B_scales": weight.scales, "B_zeros": weight.zeros}
        problem = MM.problem(**operands, **reading, b_layout="NK", alpha=alpha)

        usual = "bf16" if weight.quantizes_here else self.dtype
        options: dict[str, Any] = {name: problem.options.get(name) or None for name in OPTIONS}
        options["out_dtype"] = None if (out := "fp32" if is_wide else self.dtype) == usual else out
        bias, sizes = self.dtype if linear.bias else None, {"M": M, "N": linear.outputs, "K": weight.columns}
        self.add(part, "gemm.mm", problem.signature, **sizes, bias=bias, alpha=alpha, **options)

    def quantizer(self, part: str, weight: QuantizedWeight, **x: int) -> None:
        """The one that `mm` calls for this weight."""
        scale = None if weight.input_scale is None else _SCALE
        if weight.format != "fp8":
            layout = "linear" if weight.format in FORMATS else None
            self.add(part, f"quantization.{weight.format}", **x, scale=scale, scale_layout=layout)
        elif not weight.is_per_channel:
            self.add(part, "quantization.fp8_with_scale", **x, granularity="token_group", group_size=weight.block[1])
        elif scale is None:
            self.add(part, "quantization.fp8_with_scale", **x, granularity="token")
        else:
            self.add(part, "quantization.fp8", **x, scale=scale)

    def attention(self, a: Attention) -> None:
        T, heads = self.tokens, {"num_q_heads": a.q_heads, "num_kv_heads": a.kv_heads}
        dims = {"head_dim": a.head_dim, "v_head_dim": None if a.v_dim == a.head_dim else a.v_dim}
        if a.qk_norm:
            self.add(a.qk_norm.part, "layernorm.qk_rmsnorm", tokens=T, **heads, **dims, gemma=a.qk_norm.gemma or None)
        if a.rope is None:
            self.add("KV store", "kvcache.store_kv_cache", tokens=T, num_kv_heads=a.kv_heads, **dims, **self.store)
        else:
            rotation = {
                "head_size": a.head_dim,
                "rotary_dim": None if a.rope.rotary_dim == a.head_dim else a.rope.rotary_dim,
                "is_neox": None if a.rope.is_neox else False,
            }
            self.add("rope and KV store", "embedding.rope", tokens=T, **heads, **rotation, **self.store)
        slides = a.window_left >= 0
        part = "sliding attention" if slides else "attention"
        options: dict[str, Any] = {
            "window_left": a.window_left if slides else None,
            "sinks": self.dtype if a.sinks else None,
        }
        options["logit_cap"] = a.cap or None
        if self.phase == "prefill":
            self.add(part, "attention.mha_prefill", batch=1, seq_len=T, **heads, **dims, **options)
        else:
            sizes = {"batch": T, "kv_len": self.context, **heads, **dims}
            paging = {"page_size": self.cache.page_size, **self.scales("k_scale", "v_scale")}
            self.add(part, "attention.mha_decode_with_kvcache", self.paged, **sizes, **paging, **options)

    def latent(self, a: LatentAttention) -> None:
        T, rank = self.tokens, a.kv_lora_rank
        if a.is_neox is not None:
            rotation = {"num_q_heads": a.heads, "num_kv_heads": 1, "head_size": a.rope_dim, "is_neox": a.is_neox}
            self.add("rope", "embedding.rope", tokens=T, **rotation)
        row = {"num_kv_heads": 1, "head_dim": rank, "v_head_dim": a.rope_dim}
        self.add("KV store", "kvcache.store_kv_cache", tokens=T, **row, **self.store)
        if self.phase == "prefill":
            self.linear("kv projection", a.kv_up)
            heads = {"num_q_heads": a.heads, "num_kv_heads": a.heads}
            dims = {"qk_head_dim": a.nope_dim + a.rope_dim, "v_head_dim": a.v_dim}
            self.add("attention", "attention.mla_prefill", batch=1, q_len=T, kv_len=T, **heads, **dims)
        else:
            self.add("absorbed k projection", "gemm.bmm", B=a.heads, M=T, N=rank, K=a.nope_dim)
            sizes = {"batch": T, "kv_len": self.context, "num_q_heads": a.heads, "kv_lora_rank": rank}
            sizes |= {"qk_rope_head_dim": a.rope_dim, "qk_nope_head_dim": a.nope_dim, "page_size": self.cache.page_size}
            self.add("attention", "attention.mla_decode_with_kvcache", self.paged, **sizes, **self.scales("k_scale"))
            self.add("absorbed v projection", "gemm.bmm", B=a.heads, M=T, N=a.v_dim, K=rank)

    def experts(self, e: Experts) -> None:
        shape: dict[str, Any] = {"tokens": self.tokens, "num_experts": e.count, "top_k": e.top_k}
        shape |= {"hidden_size": e.hidden_size, "intermediate_size": e.intermediate_size}
        shape |= _expert_format(e, self.model.dtype)
        shape["activation"] = None if e.swiglu or e.activation == "silu" else e.activation
        if e.router is None:
            shape["topk_ids"] = "distinct"
        else:
            self.product(e.router.product)
            shape |= {"scoring": "sigmoid" if e.router.groups else None, **_routing(e.router)}
            shape["logits_dtype"] = "fp32" if e.router.is_wide else None
        if e.swiglu:
            shape |= dict(zip(("alpha", "limit", "beta"), e.swiglu, strict=True))
        self.add(
            "experts", "moe.apply", **shape, interleaved=e.interleaved or None, bias=self.dtype if e.bias else None
        )


def _expert_format(e: Experts, dtype: torch.dtype) -> dict[str, Any]:
    w = e.prepared(dtype)
    found = {"weight_dtype": w.plan_arguments["weight_dtype"]}
    if (block := w.plan_arguments.get("fp8_scale_block_shape", FP8_BLOCK)) != FP8_BLOCK:
        found["fp8_scale_block_shape"] = block
    if found["weight_dtype"] in INTEGERS:
        found |= {"group_size": e.weights.scheme.block[1] or ALL, "scale_dtype": dtype_name(w.w13_weight_scale.dtype)}
        found["zero_points"] = hasattr(w, "w13_weight_zero_point") or None
        found["act_order"] = hasattr(w, "w13_weight_order") or None
    return found


def _routing(router: Router) -> dict[str, Any]:
    groups, factor = router.groups or (None, None), router.routed_scaling_factor
    return {
        "n_group": groups[0],
        "topk_group": groups[1],
        "routed_scaling_factor": factor if router.groups or factor != 1 else None,
        "normalize": None if router.normalize else False,
    }
