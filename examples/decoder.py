"""A Llama or Qwen3 decoder whose layers are tskernel's public ops and nothing else."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import tokenspeed_kernel as tk

BLOCK = 128  # FP8 weights have a scale for each 128 x 128 block, and activations one for each 128 columns


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None
    scales: Tensor | None = None  # of an FP8 weight

    def __call__(self, x: Tensor, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        """With an FP8 weight and no `x_scales`, `mm` quantizes x."""
        block = None if self.scales is None else (BLOCK, BLOCK)
        return tk.mm(
            *(x, self.weight),
            A_scales=x_scales,
            B_scales=self.scales,
            block_size=block,
            bias=self.bias,
            out_dtype=dtype,
            enable_pdl=True,
        )


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    qk_norm: tuple[Tensor, Tensor] | None = None  # Qwen3 has it


@dataclass(frozen=True)
class Step:
    """The tokens of one pass, from every request. Each tensor is int32, with an element for each token."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where its key and value go: page * page size + offset, or -1 for nowhere


@dataclass(frozen=True)
class Prefill(Step):
    """Whole prompts, end to end."""

    offsets: Tensor  # where each prompt starts, and the last one ends
    host_offsets: list[int]
    longest: int


@dataclass(frozen=True)
class Decode(Step):
    """One token for each request."""

    lengths: Tensor  # with that token
    page_table: Tensor  # [requests, pages]


@dataclass(frozen=True)
class Decoder:
    embedding: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Tensor
    cos_sin: Tensor  # [context limit, head_dim]: a position's cosines, then its sines
    q_heads: int
    kv_heads: int
    head_dim: int
    eps: float

    def new_cache(self, pages: int, page_size: int) -> Tensor:
        """Each layer's keys and values. Attention ignores unwritten slots, so nothing is cleared."""
        return self.embedding.new_empty(len(self.layers), 2, pages, page_size, self.kv_heads, self.head_dim)

    def __call__(self, step: Prefill | Decode, cache: Tensor) -> Tensor:
        """Stores the step's keys and values, and returns the logits that follow each request's last token."""
        residual = torch.nn.functional.embedding(step.tokens, self.embedding)
        x, dtype = None, residual.dtype
        for layer, (k_cache, v_cache) in zip(self.layers, cache, strict=True):
            fp8 = layer.qkv.scales is not None
            qkv = layer.qkv(*self._add_norm(x, residual, layer.attention_norm, fp8), dtype)
            x = layer.out(self._attend(layer, qkv, step, k_cache, v_cache), None, dtype)

            gate_up = layer.gate_up(*self._add_norm(x, residual, layer.mlp_norm, fp8), dtype)
            if fp8:
                x = layer.down(*tk.act_and_mul_quantize_fp8(gate_up, "silu", group_size=BLOCK, enable_pdl=True), dtype)
            else:
                x = layer.down(tk.silu_and_mul(gate_up, enable_pdl=True), None, dtype)

        if isinstance(step, Prefill) and x is not None:
            last = step.offsets[1:] - 1
            x, residual = x[last], residual[last]
        x, _ = self._add_norm(x, residual, self.final_norm, fp8=False)
        return tk.mm(x, self.head, enable_pdl=True)

    def _add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, fp8: bool) -> tuple[Tensor, Tensor | None]:
        """Adds x to the residual in place, and returns the sum's norm as the next GEMM takes it, in one kernel."""
        if x is None:  # the first layer has nothing to add
            if not fp8:
                return tk.rmsnorm(residual, weight, self.eps), None
            result = tk.rmsnorm_quantize_fp8(residual, weight, self.eps, group_size=BLOCK)
        elif fp8:
            result = tk.rmsnorm_quantize_fp8(x, weight, self.eps, residual, residual_out=residual, group_size=BLOCK)
        else:
            return tk.rmsnorm(x, weight, self.eps, residual, out=x, residual_out=residual)[0], None
        return result[0], result[1]

    def _attend(self, layer: Layer, qkv: Tensor, step: Prefill | Decode, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        """q, k and v stay views of the one projection, and the kernel that rotates k also fills the cache."""
        q, k, v = qkv.view(len(qkv), -1, self.head_dim).split_with_sizes([self.q_heads, *[self.kv_heads] * 2], dim=1)
        if layer.qk_norm is not None:
            q, k = tk.qk_rmsnorm(q, k, *layer.qk_norm, self.eps)
        store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, k_scale=None, v_scale=None, cache_loc=step.slots)
        tk.apply_rope(step.positions, q, k, self.head_dim, self.cos_sin, fused_set_kv_buffer_arg=store, enable_pdl=True)
        if isinstance(step, Prefill):
            out = tk.mha_prefill(q, k, v, step.offsets, step.host_offsets, step.longest)
        else:
            out = tk.mha_decode_with_kvcache(q, k_cache, v_cache, step.page_table, step.lengths, len(self.cos_sin), 1)
        assert isinstance(out, Tensor)  # a pair only with return_lse
        return out.flatten(1)
