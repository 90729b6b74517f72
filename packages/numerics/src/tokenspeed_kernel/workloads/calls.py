"""The calls that one step of a model makes, as workloads. `layers.py` makes the same calls on tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from tokenspeed_kernel.benchmark.config import CONTEXT, PAGE_SIZE
from tokenspeed_kernel.benchmark.measure import Usage, Workload
from tokenspeed_kernel.numerics.definition import dtype_name, get_definition
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.workloads.model import (
    FP8_BLOCK,
    MXFP8_OPTIONS,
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

__all__ = ["model_workloads"]

# Stands for each calibrated scale of a checkpoint, whose value changes no choice.
_SCALE = 2.0**-5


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
    return [
        workload
        for phase, tokens in dict.fromkeys(steps)
        for workload in _Step(model, platform, cache, context, phase, tokens).workloads()
    ]


@attrs.frozen
class _Step:
    model: Model
    platform: PlatformInfo
    cache: Cache
    context: int
    phase: str
    tokens: int
    calls: Counter[tuple[str, str, str, tuple[tuple[str, Any], ...]]] = attrs.field(factory=Counter, init=False)

    @property
    def dtype(self) -> str:
        return dtype_name(self.model.dtype)

    @property
    def fp8(self) -> dict[str, str]:
        """The option of a quantizer, where the platform's type is not the default one."""
        dtype = self.platform.fp8e4m3fn.dtype
        return {} if dtype == torch.float8_e4m3fn else {"dtype": dtype_name(dtype)}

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
            workloads.append(Workload(definition, definition.formats(self.platform)[form], dict(shape), usage=usage))
        return workloads

    def add(self, part: str, op: str, form: str | None = None, /, **shape: Any) -> None:
        """An option that is None is left out."""
        self.calls[part, op, form or self.dtype, tuple(item for item in shape.items() if item[1] is not None)] += 1

    def fused(self, into: Linear) -> dict[str, Any]:
        """The options of an op that quantizes its own result for this FP8 GEMM."""
        if into.weights == "mxfp8":  # which is e4m3fn on every platform
            return dict(MXFP8_OPTIONS)
        options: dict[str, dict[str, Any]] = {"fp8-block": {"group_size": FP8_BLOCK}, "fp8-tensor": {"scale": _SCALE}}
        return {**options.get(into.weights, {}), **self.fp8}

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

    def norm(self, norm: Norm, into: Linear | None = None, tokens: int | None = None) -> None:
        shape = {"M": (tokens or self.tokens) * norm.rows, "K": norm.width}
        options = {"residual": norm.residual or None, "gemma": norm.gemma or None}
        if into is not None and into.is_fp8:
            self.add(norm.part, "layernorm.rmsnorm_quantize_fp8", **shape, **options, **self.fused(into))
        else:
            self.add(norm.part, "layernorm.rmsnorm", **shape, **options)

    def product(self, product: Product) -> None:
        before, linear = product.before, product.linear
        if isinstance(before, Norm):
            self.norm(before, linear)
        elif isinstance(before, Activation):
            shape: dict[str, Any] = {"M": self.tokens, "K": linear.inputs}
            if linear.is_fp8:
                shape["activation"] = None if before.name == "silu" else before.name
                self.add(before.part, "activation.act_and_mul_quantize_fp8", **shape, **self.fused(linear))
            else:
                self.add(before.part, f"activation.{before.name}_and_mul", **shape)
        quantized = before is not None and linear.is_fp8
        self.linear(product.part, linear, quantized, out_dtype="fp32" if product.is_wide else None)

    def linear(
        self, part: str, linear: Linear, quantized: bool = False, rows: int | None = None, out_dtype: str | None = None
    ) -> None:
        M, weights, alpha = rows or self.tokens, linear.weights, None
        quantizer, x = f"{part} quantizer", {"M": M, "K": linear.inputs}
        if weights == "mxfp8":
            form = weights
            if not quantized:
                self.add(quantizer, "quantization.mxfp8", **x)
        elif linear.is_fp8:
            form = "fp8-channel" if weights == "fp8-tensor-dynamic" else weights
            if not quantized and form == "fp8-tensor" and not self.fp8:
                self.add(quantizer, "quantization.fp8", **x, scale=_SCALE)
            elif not quantized:
                granularity = {"fp8-tensor": "tensor", "fp8-channel": "token", "fp8-block": "token_group"}[form]
                options = {"granularity": granularity, "group_size": FP8_BLOCK if form == "fp8-block" else None}
                self.add(quantizer, "quantization.fp8_with_scale", **x, **options, **self.fp8)
        elif linear.takes_fp4(self.platform):
            self.add(quantizer, "quantization.nvfp4", **x, scale=_SCALE)
            form = "nvfp4"
        else:
            form = self.dtype if weights == "unquant" else f"{self.dtype}-{weights.removesuffix('-a16')}"
        if weights.startswith("nvfp4"):
            alpha = _SCALE
        if self.dtype != "bf16" and not form.startswith(self.dtype):  # a quantized A gives bf16 by default
            out_dtype = self.dtype
        bias = self.dtype if linear.bias else None
        self.add(
            part, "gemm.mm", form, M=M, N=linear.outputs, K=linear.inputs, bias=bias, alpha=alpha, out_dtype=out_dtype
        )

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
        shape["weight_dtype"] = e.weight_dtype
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


def _routing(router: Router) -> dict[str, Any]:
    groups, factor = router.groups or (None, None), router.routed_scaling_factor
    return {
        "n_group": groups[0],
        "topk_group": groups[1],
        "routed_scaling_factor": factor if router.groups or factor != 1 else None,
        "normalize": None if router.normalize else False,
    }
