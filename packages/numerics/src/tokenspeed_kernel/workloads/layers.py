"""A model's blocks on the public ops, with random weights at a rank's sizes. `calls.py` lists the same calls."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import attrs
import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.moe.formats import ROUTING_MODES
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.platform import platform_for_device
from tokenspeed_kernel.registry import KernelRegistry
from tokenspeed_kernel.workloads.model import (
    Activation,
    Attention,
    Cache,
    Experts,
    LatentAttention,
    Linear,
    Model,
    Norm,
    Product,
    Router,
)
from tokenspeed_kernel.workloads.steps import Step
from tokenspeed_kernel.workloads.weights import fused_options

Rows = tuple[Tensor, Tensor | None]
"""Activations, with their scales if they are quantized."""
Scale = Tensor | float | None

EPS = 1e-6
_SPREAD = 0.02
# The bytes of one-byte block scales: 2^-7 in UE8M0, and 2^-6 in e4m3.
_SCALE_BYTES = {"mxfp8": 120, "mxfp4": 120, "nvfp4": 8}
_FILTERS = {"temperature": 0.8, "top_k": 2, "top_p": 0.9, "min_p": 0.05}


class Maker:
    """Makes the tensors of one model on one device, and leaves torch's own random state alone."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.device, self.dtype = device, model.dtype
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

    def like(self, name: str, meta: Tensor, form: str) -> Tensor:
        """A tensor of a prepared weight or of prepared experts, in the format `form`, with its strides."""
        size = 1 + sum((length - 1) * stride for length, stride in zip(meta.shape, meta.stride(), strict=True))
        if name.endswith("order"):
            flat = torch.arange(size, dtype=meta.dtype, device=self.device)
        elif "scale" not in name:
            flat = self.normal(size, dtype=meta.dtype)
        elif meta.itemsize == 1:
            flat = self.full(_SCALE_BYTES[form], size, dtype=torch.uint8).view(meta.dtype)
        else:  # Integer codes are large.
            flat = self.full(_SPREAD**2 if form.startswith("int") else _SPREAD, size, dtype=meta.dtype)
        return flat.as_strided(meta.shape, meta.stride())


class Projection:
    def __init__(self, linear: Linear, make: Maker, out_dtype: torch.dtype | None = None) -> None:
        meta = linear.prepared(make.dtype, make.platform)
        tensors: dict[str, Any] = {name: make.like(name, each, meta.format) for name, each in meta.tensors().items()}
        self.linear, self._weight, self._out_dtype = linear, attrs.evolve(meta, **tensors), out_dtype or make.dtype
        self.fused = fused_options(self._weight, self._weight.input_scale)

    def __call__(self, x: Tensor, scales: Tensor | None = None, *, pdl: bool) -> Tensor:
        return tk.mm(x, self._weight, A_scales=scales, out_dtype=self._out_dtype, enable_pdl=pdl)


class NormBlock:
    """Its result is in the form that the GEMM `into` takes."""

    def __init__(self, norm: Norm, make: Maker, into: Projection | None = None) -> None:
        self._norm, self._make, self._weight = norm, make, make.full(1, norm.width, dtype=make.dtype)
        self._fused = None if into is None else into.fused

    def __call__(self, tokens: int, pdl: bool) -> Rows:
        x = self._make.normal(tokens * self._norm.rows, self._norm.width)
        residual = self._make.normal(*x.shape) if self._norm.residual else None
        options: dict[str, Any] = {"gemma": self._norm.gemma, "enable_pdl": pdl}
        if self._fused is not None:
            result = tk.rmsnorm_quantize_fp8(
                x, self._weight, EPS, residual, residual_out=residual, **options, **self._fused
            )
            return result[0], result[1]
        if residual is None:
            return tk.rmsnorm(x, self._weight, EPS, **options), None
        return tk.rmsnorm(x, self._weight, EPS, residual, out=x, residual_out=residual, **options)[0], None


class ProductBlock:
    def __init__(self, product: Product, make: Maker) -> None:
        self._before, self._make = product.before, make
        self._projection = Projection(product.linear, make, torch.float32 if product.is_wide else None)
        self._norm = NormBlock(self._before, make, self._projection) if isinstance(self._before, Norm) else None

    def __call__(self, tokens: int, pdl: bool) -> Tensor:
        return self._projection(*self._rows(tokens, pdl), pdl=pdl)

    def _rows(self, tokens: int, pdl: bool) -> Rows:
        linear = self._projection.linear
        if self._norm is not None:
            return self._norm(tokens, pdl)
        if not isinstance(self._before, Activation):
            return self._make.normal(tokens, linear.inputs), None
        gate_up, name = self._make.normal(tokens, 2 * linear.inputs), self._before.name
        if self._projection.fused is not None:
            return tk.act_and_mul_quantize_fp8(gate_up, name, enable_pdl=pdl, **self._projection.fused)
        return getattr(tk, f"{name}_and_mul")(gate_up, enable_pdl=pdl), None


class RouterBlock:
    def __init__(self, router: Router, make: Maker) -> None:
        self._router, self.logits = router, ProductBlock(router.product, make)
        self._correction = make.normal(router.linear.outputs, dtype=torch.float32)

    @property
    def config(self) -> dict[str, Any]:
        """The `routing_config` of experts that route as it does."""
        r = self._router
        found = {"normalize_topk_weights": r.normalize, "routed_scaling_factor": r.routed_scaling_factor}
        if r.groups is None:
            return found
        groups = {"n_group": r.groups[0], "topk_group": r.groups[1]}
        return {**found, **groups, "routing_method_type": 2, "correction_bias": self._correction}

    def __call__(self, tokens: int, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and each token's weights and ids."""
        r, logits = self._router, self.logits(tokens, pdl)
        options: dict[str, Any] = {"routed_scaling_factor": r.routed_scaling_factor, "enable_pdl": pdl}
        if r.groups is None:
            return logits, *tk.moe_softmax_topk(logits, r.top_k, renormalize=r.normalize, **options)
        options |= {"normalize_topk_weights": r.normalize, "n_group": r.groups[0], "topk_group": r.groups[1]}
        return logits, *tk.moe_sigmoid_bias_topk(logits, self._correction, r.top_k, **options)


def expert_layer(e: Experts, make: Maker, router: RouterBlock | None) -> tuple[dict[str, Any], SimpleNamespace]:
    """The plan and the prepared weights."""
    w = e.prepared(make.dtype)
    plan = tk.moe_plan(
        **w.plan_arguments,
        input_dtype=make.dtype,
        activation=e.activation,
        ep_size=1,
        ispp=e.intermediate_size,
        routing_mode=None if router else "precomputed_topk",
    )
    for name, meta in vars(w).items():
        if isinstance(meta, Tensor):
            one = make.like(name, meta, e.weights.format).expand(e.count, *meta.shape[1:])
            if not (make.platform.is_cpu and name.endswith("weight")):  # A CPU compiles nothing, so they can share.
                strides = meta.numel(), *meta.stride()[1:]
                one = torch.empty_strided(one.shape, strides, dtype=one.dtype, device=one.device).copy_(one)
            setattr(w, name, one)
    w.top_k, w.w13_input_layout = e.top_k, "interleaved" if e.interleaved else "concatenated"
    if router is not None:
        w.routing_config = router.config
    if e.swiglu:
        w.swiglu_arg, w.swiglu_beta = {"alpha": e.swiglu[0], "limit": e.swiglu[1]}, e.swiglu[2]
    tk.moe_process_weights(plan, w)
    return plan, w


class AttentionBlock:
    """For requests of up to `capacity` tokens. `attend` is the part that depends on more than the number of tokens."""

    def __init__(self, make: Maker, cache: Cache, capacity: int, rotary_dim: int) -> None:
        self._make, self._capacity = make, capacity
        self._pages = (ceil_div(capacity, cache.page_size), cache.page_size)
        self._cos_sin = make.normal(capacity, rotary_dim, dtype=torch.float32)
        # Each way to give the cache's scales compiles its own kernels.
        self.scales: list[Scale] = [1.0, make.full(1, 1), None] if cache.is_fp8 else [None]

    def __call__(self, step: Step, pdl: bool) -> Tensor:
        return self.attend(self.inputs(step.batch.tokens, pdl), step, self.scales[0], pdl)

    def inputs(self, tokens: int, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        raise NotImplementedError


class MhaBlock(AttentionBlock):
    def __init__(self, a: Attention, make: Maker, cache: Cache, capacity: int) -> None:
        super().__init__(make, cache, capacity, a.rope.rotary_dim if a.rope else 0)
        self._a, self._head_weight = a, make.full(1, a.head_dim, dtype=make.dtype)
        self._caches = [make.normal(*self._pages, a.kv_heads, dim, dtype=cache.dtype) for dim in (a.head_dim, a.v_dim)]
        self._options: dict[str, Any] = {"window_left": a.window_left, "logit_cap": a.cap}
        self._options["sinks"] = make.normal(a.q_heads) if a.sinks else None

    def inputs(self, tokens: int, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v are views of one projection's result."""
        a = self._a
        shapes = (a.q_heads, a.head_dim), (a.kv_heads, a.head_dim), (a.kv_heads, a.v_dim)
        widths = [heads * dim for heads, dim in shapes]
        parts = self._make.normal(tokens, sum(widths)).split_with_sizes(widths, dim=1)
        q, k, v = (part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))
        if a.qk_norm:
            weight = self._head_weight
            q, k = tk.qk_rmsnorm(q, k, weight, weight, EPS, gemma=a.qk_norm.gemma, enable_pdl=pdl)
        return q, k, v

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        (q, k, v), (k_cache, v_cache), batch, rope = parts, self._caches, step.batch, self._a.rope
        if rope is None:
            tk.store_kv_cache(k, v, k_cache, v_cache, step.slots, k_scale=scale, v_scale=scale, enable_pdl=pdl)
        else:
            store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, k_scale=scale, v_scale=scale, cache_loc=step.slots)
            tk.apply_rope(step.positions, q, k, q.shape[2], self._cos_sin, rope.is_neox, store, enable_pdl=pdl)
        paged = k_cache, v_cache, step.page_table, step.lengths
        options: dict[str, Any] = {**self._options, "k_scale": scale, "v_scale": scale}
        if batch.phase == "prefill":
            out = tk.mha_prefill(q, k, v, step.offsets, step.host_offsets, batch.longest, **self._options)
        elif batch.phase == "decode":
            out = tk.mha_decode_with_kvcache(q, *paged, self._capacity, 1, **options)
        else:
            hints = batch.longest, self._capacity
            out = tk.mha_extend_with_kvcache(q, step.offsets, None, *paged, *hints, True, **options)
        assert isinstance(out, Tensor)  # a pair only with return_lse
        return out


class MlaBlock(AttentionBlock):
    def __init__(self, a: LatentAttention, make: Maker, cache: Cache, capacity: int) -> None:
        super().__init__(make, cache, capacity, a.rope_dim)
        self._a, self._softmax_scale = a, (a.nope_dim + a.rope_dim) ** -0.5
        self._kv_up = Projection(a.kv_up, make)
        self._cache = make.normal(*self._pages, 1, a.kv_lora_rank + a.rope_dim, dtype=cache.dtype)
        self._prefix = make.normal(capacity, a.kv_lora_rank), make.normal(capacity, 1, a.rope_dim)
        # The two halves of `kv_up`, which engines dequantize for decoding.
        self._absorbed_k = make.normal(a.heads, a.kv_lora_rank, a.nope_dim)
        self._absorbed_v = make.normal(a.heads, a.v_dim, a.kv_lora_rank)

    def inputs(self, tokens: int, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the normed latent, and the rotary key, which is a view of a projection's result."""
        a, normal = self._a, self._make.normal
        k_rope = normal(tokens, a.kv_lora_rank + a.rope_dim)[:, None, a.kv_lora_rank :]
        return normal(tokens, a.heads, a.nope_dim + a.rope_dim), normal(tokens, a.kv_lora_rank), k_rope

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        (q, latent, k_rope), a, batch = parts, self._a, step.batch
        q_nope, q_rope = q.split_with_sizes([a.nope_dim, a.rope_dim], 2)
        if a.is_neox is not None:
            tk.apply_rope(step.positions, q_rope, k_rope, a.rope_dim, self._cos_sin, a.is_neox, enable_pdl=pdl)
        stored, to = self._cache.split_with_sizes([a.kv_lora_rank, a.rope_dim], 3), step.slots
        tk.store_kv_cache(
            latent[:, None], k_rope, stored[0], stored[1], to, k_scale=scale, v_scale=scale, enable_pdl=pdl
        )
        if batch.phase == "decode":
            return self._decode(q_nope, q_rope, step, scale, pdl)
        new = (q, *self._expand(latent, k_rope, pdl), step.offsets, step.offsets, batch.longest, batch.longest)
        own = tk.mla_prefill(*new, self._softmax_scale, return_lse=batch.phase == "extend")
        if isinstance(own, Tensor):
            return own
        # The cached tokens are expanded too, attended to on their own, and merged in.
        cached = batch.cached * batch.requests
        k, v = self._expand(self._prefix[0][:cached], self._prefix[1][:cached], pdl)
        offsets = torch.arange(0, cached + 1, batch.cached, dtype=torch.int32, device=q.device)
        old = (q, k, v, step.offsets, offsets, batch.longest, batch.cached)
        out, lse = tk.mla_prefill(*old, self._softmax_scale, is_causal=False, return_lse=True)
        return tk.attn_merge_state(own[0], own[1], out, lse, enable_pdl=pdl)[0]

    def _expand(self, latent: Tensor, k_rope: Tensor, pdl: bool) -> tuple[Tensor, Tensor]:
        a = self._a
        both = self._kv_up(latent, pdl=pdl).view(len(latent), a.heads, -1)
        k_nope, v = both.split_with_sizes([a.nope_dim, a.v_dim], 2)
        return torch.cat([k_nope, k_rope.expand(-1, a.heads, -1)], 2), v

    def _decode(self, q_nope: Tensor, q_rope: Tensor, step: Step, scale: Scale, pdl: bool) -> Tensor:
        a, absorbed = self._a, tk.bmm(q_nope.transpose(0, 1), self._absorbed_k, enable_pdl=pdl)
        q = torch.cat([absorbed.transpose(0, 1), q_rope], 2).unsqueeze(1)
        paged, dims = (self._cache, step.page_table, step.lengths), (a.nope_dim, a.kv_lora_rank, a.rope_dim)
        out = tk.mla_decode_with_kvcache(q, *paged, self._capacity, *dims, self._softmax_scale, k_scale=scale)
        assert isinstance(out, Tensor)  # a pair only with return_lse
        return tk.bmm(out.squeeze(1).transpose(0, 1), self._absorbed_v, enable_pdl=pdl).transpose(0, 1)


def attention_block(a: Attention | LatentAttention, make: Maker, cache: Cache, capacity: int) -> AttentionBlock:
    return MhaBlock(a, make, cache, capacity) if isinstance(a, Attention) else MlaBlock(a, make, cache, capacity)


class ExpertBlock:
    def __init__(self, e: Experts, make: Maker) -> None:
        self._e, self._make, self._router = e, make, RouterBlock(e.router, make) if e.router else None
        self._plan, self._w = expert_layer(e, make, self._router)

    def __call__(self, tokens: int, pdl: bool) -> None:
        e, make = self._e, self._make
        x = make.normal(tokens, e.hidden_size)
        if self._router is not None:
            tk.moe_apply(self._plan, x, self._w, self._router.logits(tokens, pdl), enable_pdl=pdl)
        else:
            weights, ids = make.normal(tokens, e.count, dtype=torch.float32).topk(e.top_k)
            tk.moe_apply(self._plan, x, self._w, None, weights, ids, enable_pdl=pdl)

    def route_first(self, tokens: int, pdl: bool) -> None:
        """The experts as an engine runs them that calls the router itself, if their kernel allows that."""
        if self._router is not None and self._takes_routes:
            x = self._make.normal(tokens, self._e.hidden_size)
            tk.moe_apply(self._plan, x, self._w, *self._router(tokens, pdl), enable_pdl=pdl)

    @property
    def _takes_routes(self) -> bool:
        spec = KernelRegistry.get().get_by_name(self._plan["apply_kernel_name"])
        return spec is not None and "precomputed_topk" in spec.traits.get("routing_mode", ROUTING_MODES)


TokenBlock = NormBlock | ProductBlock | RouterBlock | ExpertBlock
"""One whose calls depend only on the number of tokens."""


def token_block(block: Norm | Product | Router | Experts, make: Maker) -> TokenBlock:
    match block:
        case Norm():
            return NormBlock(block, make)
        case Product():
            return ProductBlock(block, make)
        case Router():
            return RouterBlock(block, make)
    return ExpertBlock(block, make)


class Head:
    def __init__(self, model: Model, make: Maker) -> None:
        self._model, self._make = model, make
        self._norm, self._weight = NormBlock(model.norm, make) if model.norm else None, Projection(model.head, make)

    def __call__(self, tokens: int, pdl: bool) -> Tensor:
        """Takes the best tokens, and returns the logits."""
        if self._norm is not None:
            self._norm(tokens, pdl)
        logits = self._weight(self._make.normal(tokens, self._model.head.inputs), pdl=pdl)
        if self._model.tp > 1:  # as if gathered from the ranks
            logits = logits.repeat(1, self._model.tp)[:, : self._model.vocab_size]
        tk.argmax(logits, enable_pdl=pdl)
        return logits

    def sample(self, logits: Tensor, form: str, pdl: bool) -> None:
        """The seeds and offsets are always tensors, as a CUDA graph needs."""
        rows, full = len(logits), self._make.full
        settings: dict[str, Any] = dict(_FILTERS)
        if form == "tensors":
            dtypes = {int: torch.int32, float: torch.float32}
            settings = {name: full(value, rows, dtype=dtypes[type(value)]) for name, value in settings.items()}
        seed, offset = full(1, rows, dtype=torch.int64), full(1, rows, dtype=torch.int32)
        tk.sample(logits, **settings, seed=seed, offset=offset, enable_pdl=pdl)
