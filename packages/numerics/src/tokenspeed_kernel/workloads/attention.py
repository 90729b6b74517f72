"""The attention half of a layer, on the public ops. `calls.py` lists the same calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.tensors import ceil_div
from tokenspeed_kernel.workloads.model import Attention, Cache, LatentAttention
from tokenspeed_kernel.workloads.steps import Step
from tokenspeed_kernel.workloads.weights import EPS, Maker, Norm, Projection

Scale = Tensor | float | None


class AttentionBlock:
    """For requests of up to `capacity` tokens. `attend` is the part that depends on more than the number of tokens."""

    norm: Norm
    out: Projection

    def __init__(self, make: Maker, cache: Cache, capacity: int, rotary_dim: int) -> None:
        self._capacity, self._pages = capacity, (ceil_div(capacity, cache.page_size), cache.page_size)
        self._cos_sin = make.normal(capacity, rotary_dim, dtype=torch.float32)
        # Each way to give the cache's scales compiles its own kernels.
        self.scales: list[Scale] = [1.0, make.full(1, 1), None] if cache.is_fp8 else [None]

    def __call__(self, x: Tensor, residual: Tensor | None, step: Step, pdl: bool) -> Tensor:
        heads = self.attend(self.project(x, residual, pdl), step, self.scales[0], pdl)
        return self.out(heads.flatten(1), pdl=pdl)

    def project(self, x: Tensor, residual: Tensor | None, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        raise NotImplementedError

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        raise NotImplementedError


class MhaBlock(AttentionBlock):
    def __init__(self, a: Attention, make: Maker, cache: Cache, capacity: int) -> None:
        super().__init__(make, cache, capacity, a.head_dim)
        self._a, self._qkv, self.out = a, Projection(a.qkv, make), Projection(a.out, make)
        self.norm = Norm(make.hidden_size, make, self._qkv)
        self._head_weight = make.full(1, a.head_dim, dtype=make.dtype)
        self._caches = make.normal(2, *self._pages, a.kv_heads, a.head_dim, dtype=cache.dtype).unbind()
        self._options: dict[str, Any] = {"window_left": a.window_left}
        self._options["sinks"] = make.normal(a.q_heads) if a.sinks else None

    def project(self, x: Tensor, residual: Tensor | None, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v stay views of the one projection."""
        a, qkv = self._a, self._qkv(*self.norm(x, residual, pdl=pdl), pdl=pdl)
        q, k, v = qkv.view(len(qkv), -1, a.head_dim).split_with_sizes([a.q_heads, a.kv_heads, a.kv_heads], dim=1)
        if a.qk_norm:
            q, k = tk.qk_rmsnorm(q, k, self._head_weight, self._head_weight, EPS, enable_pdl=pdl)
        return q, k, v

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        (q, k, v), (k_cache, v_cache), batch = parts, self._caches, step.batch
        store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, k_scale=scale, v_scale=scale, cache_loc=step.slots)
        tk.apply_rope(step.positions, q, k, q.shape[2], self._cos_sin, fused_set_kv_buffer_arg=store, enable_pdl=pdl)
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
        self._down, self._q, self._kv_up, self.out = (Projection(p, make) for p in (a.down, a.q, a.kv_up, a.out))
        self.norm = Norm(make.hidden_size, make, self._down if a.q_lora_rank else None)
        self._q_norm, self._latent_norm = Norm(a.q_lora_rank, make, self._q), Norm(a.kv_lora_rank, make)
        self._cache = make.normal(*self._pages, 1, a.kv_lora_rank + a.rope_dim, dtype=cache.dtype)
        self._prefix = make.normal(capacity, a.kv_lora_rank), make.normal(capacity, 1, a.rope_dim)
        # The two halves of `kv_up`, which engines dequantize for decoding.
        self._absorbed_k = make.normal(a.heads, a.kv_lora_rank, a.nope_dim)
        self._absorbed_v = make.normal(a.heads, a.v_dim, a.kv_lora_rank)

    def project(self, x: Tensor, residual: Tensor | None, pdl: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, the latent and the rotary key."""
        a, rows = self._a, self.norm(x, residual, pdl=pdl)
        q, latent, k_rope = self._down(*rows, pdl=pdl).split_with_sizes([a.q_lora_rank, a.kv_lora_rank, a.rope_dim], 1)
        q = self._q(*(self._q_norm(q, pdl=pdl) if a.q_lora_rank else rows), pdl=pdl)
        return q.view(len(q), a.heads, -1), self._latent_norm(latent, pdl=pdl)[0], k_rope.unsqueeze(1)

    def attend(self, parts: tuple[Tensor, Tensor, Tensor], step: Step, scale: Scale, pdl: bool) -> Tensor:
        (q, latent, k_rope), a, batch = parts, self._a, step.batch
        q_nope, q_rope = q.split_with_sizes([a.nope_dim, a.rope_dim], 2)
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
