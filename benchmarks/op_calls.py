"""A small call of every public op, in each of its main forms, and what those cost the host.

`tests/test_every_op.py` holds the ops to their common rules with the same calls.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm import fp8_utils

Function = Callable[..., Any]
Built = tuple[Any, ...]
Build = Callable[[Function, "Source"], Built]

OPS = {name: getattr(module, name) for module in (tk, fp8_utils) for name in module.__all__}
FP8 = torch.float8_e4m3fn
HIDDEN, Q_HEADS, KV_HEADS, HEAD, PAGE = 256, 8, 2, 128, 64

CALLS: dict[str, Build] = {}
"""By "op" or "op variant": a function of the op and a `Source`, which gives a call and then its tensors."""


def entry(*names: str) -> Callable[[Build], Build]:
    def add(build: Build) -> Build:
        CALLS.update(dict.fromkeys(names, build))
        return build

    return add


class Source:
    """Random tensors for a batch of `T` tokens."""

    def __init__(self, device: torch.device, tokens: int, seed: int) -> None:
        self.device, self.T, self.rng = device, tokens, torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self.rng).to(dtype).to(self.device)

    def rows(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self.normal(self.T, *shape, dtype=dtype)

    def scales(self, *shape: int) -> Tensor:
        return (0.5 + torch.rand(shape, generator=self.rng)).to(self.device)

    def distinct(self, limit: int) -> Tensor:
        """An int32 below `limit` for each token. They repeat only once all are taken."""
        return (torch.randperm(max(limit, self.T), generator=self.rng)[: self.T] % limit).int().to(self.device)

    def bounds(self) -> Tensor:
        """Of a single sequence."""
        return torch.tensor([0, self.T], dtype=torch.int32, device=self.device)

    def cache(self) -> Tensor:
        return self.normal(2, PAGE, KV_HEADS, HEAD)

    def requests(self) -> tuple[Tensor, Tensor]:
        """A page table and lengths, with one request for each token."""
        return (self.distinct(PAGE) % 2)[:, None], self.distinct(PAGE) + 1


@entry("mm")
def _(op: Function, s: Source) -> Built:
    return lambda a, b, bias: op(a, b, bias=bias), s.rows(HIDDEN), s.normal(128, HIDDEN), s.normal(128)


@entry("mm fp8")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(HIDDEN, dtype=FP8), s.normal(128, HIDDEN, dtype=FP8), s.scales(s.T, 1), s.scales(128), s.rows(128)
    return lambda a, b, sa, sb, out: op(a, b.T, A_scales=sa, B_scales=sb, out=out), *tensors


@entry("mm fp8-block")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(HIDDEN), s.normal(128, HIDDEN, dtype=FP8), s.scales(1, 2)
    return lambda a, b, scales: op(a, b, B_scales=scales, block_size=[128, 128]), *tensors


@entry("mm mxfp4")
def _(op: Function, s: Source) -> Built:
    weight = tk.quantize_mxfp4(s.normal(128, HIDDEN), scale_layout="linear")
    return lambda a, b, scales: op(a, b, B_scales=scales, quant="mxfp4", scale_layout="linear"), s.rows(HIDDEN), *weight


@entry("mm int8")
def _(op: Function, s: Source) -> Built:
    return lambda a, b, scales: op(a, b, B_scales=scales), s.rows(HIDDEN), *tk.quantize_int8(s.normal(128, HIDDEN))


@entry("mm prepared-int4")
def _(op: Function, s: Source) -> Built:
    words = partial(torch.randint, 2**31, generator=s.rng, dtype=torch.int32)
    layer = {"qweight": words((HIDDEN // 8, 128)), "qzeros": words((2, 16)), "scales": s.scales(2, 128).half()}
    layer["g_idx"] = torch.arange(HIDDEN, dtype=torch.int32) % 2
    config = {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": True}
    weight = tk.prepare_weight({name: tensor.to(s.device) for name, tensor in layer.items()}, config)
    return lambda a, bias: op(a, weight, bias=bias), s.rows(HIDDEN), s.normal(128)


@entry("mm prepared-fp8")
def _(op: Function, s: Source) -> Built:
    layer = {"weight": s.normal(128, HIDDEN, dtype=FP8), "weight_scale": s.scales(1), "input_scale": s.scales(1)}
    weight = tk.prepare_weight(layer | {"bias": s.normal(128)}, {"quant_method": "modelopt", "quant_algo": "FP8"})
    return lambda a: op(a, weight), s.rows(HIDDEN)


@entry("bmm")
def _(op: Function, s: Source) -> Built:
    return lambda a, b: op(a, b), s.normal(2, s.T, HIDDEN), s.normal(2, 128, HIDDEN)


@entry("quantize_fp8_with_scale", "quantize_mxfp4", "quantize_mxfp8", "per_token_quant_fp8", "per_block_quant_fp8")
@entry("nvfp4_global_scale", "quantize_int8")
@entry("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "swiglu_oai", "hadamard_transform", "argmax")
def _(op: Function, s: Source) -> Built:
    return lambda x: op(x), s.rows(HIDDEN)


@entry("quantize_fp8", "quantize_nvfp4", "static_quant_fp8", "quantize_int8 static")
def _(op: Function, s: Source) -> Built:
    return lambda x, scale: op(x, scale), s.rows(HIDDEN), s.scales(1)


@entry("static_quant_fp8 repeated")
def _(op: Function, s: Source) -> Built:
    return lambda x, scale: op(x, scale, repeat_scale=True), s.rows(HIDDEN), s.scales(1)


@entry("per_token_group_quant_fp8")
def _(op: Function, s: Source) -> Built:
    return lambda x: (op(x, 128), op(x, 128, True), op(x, 128, True, True, True)), s.rows(HIDDEN)


@entry("mha_prefill")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(Q_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.bounds()
    return lambda q, k, v, bounds: op(q, k, v, bounds, [0, len(q)], len(q)), *tensors


@entry("mha_extend_with_kvcache")
def _(op: Function, s: Source) -> Built:
    def call(q: Tensor, bounds: Tensor, kv_bounds: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Any:
        return op(q, bounds, kv_bounds, k, v, table, kv_bounds[1:], len(q), 8 * PAGE, is_causal=True)

    table = s.distinct(PAGE)[:1].repeat(1, 8) % 2
    return call, s.rows(Q_HEADS, HEAD), s.bounds(), 2 * s.bounds(), s.cache(), s.cache(), table


@entry("mha_decode_with_kvcache")
def _(op: Function, s: Source) -> Built:
    return lambda *tensors: op(*tensors, PAGE, 1), s.rows(Q_HEADS, HEAD), s.cache(), s.cache(), *s.requests()


@entry("mla_prefill")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(2, 192), s.rows(2, 192), s.rows(2, 128), s.bounds()
    return lambda q, k, v, bounds: op(q, k, v, bounds, bounds, len(q), len(q), 0.07, return_lse=True), *tensors


@entry("mla_decode_with_kvcache")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(1, 16, 576), s.normal(2, PAGE, 1, 576), *s.requests()
    return lambda *tensors: op(*tensors, PAGE, 128, 512, 64, 0.04), *tensors


@entry("attn_merge_state")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(2, HEAD), s.scales(s.T, 2), s.rows(2, HEAD), s.scales(s.T, 2)
    return lambda *tensors: (op(*tensors), op(*tensors, inplace=True)), *tensors


@entry("moe_apply")
def _(op: Function, s: Source) -> Built:
    plan = tk.moe_plan("unquant", torch.bfloat16, activation="silu")
    w = SimpleNamespace(w13_weight=s.normal(8, 256, HIDDEN) / 16, w2_weight=s.normal(8, HIDDEN, 128) / 16, top_k=2)
    tk.moe_process_weights(plan, w)
    return lambda x, logits: op(plan, x, w, logits), s.rows(HIDDEN), s.rows(8, dtype=torch.float32)


@entry("moe_softmax_topk")
def _(op: Function, s: Source) -> Built:
    return lambda logits: op(logits, 2), s.rows(8)


@entry("moe_sigmoid_bias_topk")
def _(op: Function, s: Source) -> Built:
    return lambda logits, bias: op(logits, bias, 2, n_group=2, topk_group=1), s.rows(8), s.scales(8)


@entry("rmsnorm", "rmsnorm_quantize_fp8")
def _(op: Function, s: Source) -> Built:
    return lambda x, weight: op(x, weight, 1e-6), s.rows(HIDDEN), s.normal(HIDDEN)


@entry("rmsnorm in-place")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)
    return lambda x, weight, residual: op(x, weight, 1e-6, residual, x, residual_out=residual), *tensors


@entry("rmsnorm_quantize_fp8 groups")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)
    return lambda x, weight, residual: op(x, weight, 1e-6, residual, residual_out=residual, group_size=128), *tensors


@entry("qk_rmsnorm")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(3 * HEAD), s.normal(HEAD), s.normal(HEAD)
    return lambda qk, *weights: op(*qk.split(2 * HEAD, 1), *weights, 1e-6), *tensors


@entry("act_and_mul_quantize_fp8")
def _(op: Function, s: Source) -> Built:
    return lambda x: (op(x), op(x, "gelu", group_size=128)), s.rows(2 * HIDDEN)


@entry("apply_rope")
def _(op: Function, s: Source) -> Built:
    def call(positions: Tensor, qkv: Tensor, table: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Any:
        q, k, v = qkv.split([Q_HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], 1)
        store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, None, None, slots)
        return op(positions, q, k, HEAD, table, fused_set_kv_buffer_arg=store)

    qkv, table = s.rows((Q_HEADS + 2 * KV_HEADS) * HEAD), s.scales(PAGE, HEAD)
    return call, s.distinct(PAGE), qkv, table, s.cache(), s.cache(), s.distinct(2 * PAGE)


@entry("apply_rope_mla")
def _(op: Function, s: Source) -> Built:
    parts = s.rows(4, 64), s.rows(1, 64), s.rows(4, 512), s.rows(1, 512)
    return lambda *tensors: op(*tensors), s.distinct(PAGE), *parts, s.scales(PAGE, 64)


@entry("store_kv_cache")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(KV_HEADS, HEAD), s.rows(KV_HEADS, HEAD), s.cache(), s.cache(), s.distinct(2 * PAGE)
    return lambda *tensors: op(*tensors), *tensors


@entry("append_kv_cache")
def _(op: Function, s: Source) -> Built:
    def call(k: Tensor, v: Tensor, q: Tensor, cos: Tensor, sin: Tensor, *cache: Tensor) -> Any:
        return op(k, v, *cache, q=q, rotary_cos=cos, rotary_sin=sin)

    tokens = [s.rows(1, heads, HEAD) for heads in (KV_HEADS, KV_HEADS, Q_HEADS)]
    slots, tables = s.distinct(2 * PAGE), [s.scales(PAGE, HEAD // 2) for _ in range(2)]
    return call, *tokens, *tables, s.cache(), s.cache(), slots % PAGE, (slots // PAGE)[:, None]


@entry("append_kv_cache out")
def _(op: Function, s: Source) -> Built:
    def call(k: Tensor, q: Tensor, table: Tensor, bounds: Tensor, lengths: Tensor, out: Tensor, *caches: Tensor) -> Any:
        rotary = {"q": q, "rotary_cos": table, "rotary_sin": table, "cu_seqlens_q": bounds, "out": out}
        return op(k, k, *caches, lengths, cu_seqlens_k=bounds, **rotary)

    inputs = s.rows(KV_HEADS, HEAD), s.rows(Q_HEADS, HEAD), s.scales(4 * PAGE, 16), s.bounds(), s.bounds()[:1] + 3
    return call, *inputs, s.rows(Q_HEADS, HEAD), s.cache(), s.cache()


@entry("sample")
def _(op: Function, s: Source) -> Built:
    def call(logits: Tensor, temperature: Tensor, seed: Tensor) -> Any:
        return op(logits, temperature=temperature, top_k=50, top_p=0.9, seed=seed, offset=3)

    return call, s.rows(1000), s.scales(s.T), s.distinct(1000)


@entry("mm out")
def _(op: Function, s: Source) -> Built:
    return (
        lambda a, b, alpha, out: op(a, b, alpha=alpha, out=out),
        s.rows(64),
        s.normal(128, 64),
        s.scales(1),
        s.rows(128),
    )


@entry("bmm out")
def _(op: Function, s: Source) -> Built:
    return lambda a, b, out: op(a, b, out=out), s.normal(2, s.T, 64), s.normal(2, 128, 64), s.normal(2, s.T, 128)


@entry("mm mxfp4-both")
def _(op: Function, s: Source) -> Built:
    def call(x: Tensor, b: Tensor, scales: Tensor) -> Any:
        a, a_scales = tk.quantize_mxfp4(x)
        return op(a, b, A_scales=a_scales, B_scales=scales)

    return call, s.rows(HIDDEN), *tk.quantize_mxfp4(s.normal(128, HIDDEN))


@entry("silu_and_mul out", "gelu_and_mul out", "gelu_tanh_and_mul out", "swiglu_oai out")
def _(op: Function, s: Source) -> Built:
    return lambda x, out: op(x, out), s.rows(HIDDEN), s.rows(HIDDEN // 2)


@entry("rmsnorm out")
def _(op: Function, s: Source) -> Built:
    return lambda x, weight, out: op(x, weight, 1e-6, out=out), s.rows(HIDDEN), s.normal(HIDDEN), s.rows(HIDDEN)


@entry("argmax out")
def _(op: Function, s: Source) -> Built:
    return lambda logits, out: op(logits, out=out), s.rows(HIDDEN), s.distinct(HIDDEN)


@entry("sample out")
def _(op: Function, s: Source) -> Built:
    return lambda logits, out: op(logits, seed=1, offset=2, out=out), s.rows(HIDDEN), s.distinct(HIDDEN)


@entry("mla_prefill out")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(2, 192), s.rows(2, 192), s.rows(2, 128), s.bounds(), s.rows(2, 128)
    return lambda q, k, v, bounds, out: op(q, k, v, bounds, bounds, len(q), len(q), 0.07, out=out), *tensors


@entry("mla_decode_with_kvcache out")
def _(op: Function, s: Source) -> Built:
    tensors = s.rows(1, 16, 512), s.rows(1, 16, 576), s.normal(2, PAGE, 1, 576), *s.requests()
    return lambda out, *tensors: op(*tensors, PAGE, 128, 512, 64, 0.04, out=out), *tensors


@entry("apply_rope out")
def _(op: Function, s: Source) -> Built:
    tensors = s.distinct(PAGE), s.rows(2, HEAD), s.rows(1, HEAD), s.scales(PAGE, HEAD), s.rows(2, HEAD)
    return lambda positions, q, k, table, out: op(positions, q, k, HEAD, table, q_rope_out=out), *tensors


@entry("apply_rope_mla out")
def _(op: Function, s: Source) -> Built:
    parts = s.rows(4, 64), s.rows(1, 64), s.rows(4, 512), s.rows(1, 512)
    tensors = s.rows(1, 64, dtype=FP8), s.distinct(PAGE), *parts, s.scales(PAGE, 64)
    return lambda out, *tensors: op(*tensors, k_rope_out=out), *tensors


def build(name: str, device: torch.device, tokens: int, seed: int) -> tuple[Function, list[Tensor]]:
    call, *tensors = CALLS[name](OPS[name.split()[0]], Source(device, tokens, seed))
    return call, tensors


def host_cost(
    name: str, device: torch.device, bursts: int, clock: Callable[[], float] = time.perf_counter
) -> tuple[float, float]:
    """Microseconds for a repeated call, and for the first at a new length whose shape class has been seen.

    They are the first decile of the bursts and the median of the lengths. The clock does not wait for the GPU.
    """

    def timed(call: Function, tensors: list[Tensor], count: int) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        start = clock()
        for _ in range(count):
            call(*tensors)
        return (clock() - start) / count * 1e6

    call, tensors = build(name, device, 4, seed=0)
    repeated = sorted(timed(call, tensors, 24) for _ in range(bursts))[bursts // 10]
    # The same function, so that an expert layer keeps its weights. A multiple of 16 would compile another kernel.
    first = [timed(call, build(name, device, tokens, seed=0)[1], 1) for tokens in range(33, 48)]
    return repeated, statistics.median(first[1:])


def print_costs(costs: dict[str, tuple[float, float]]) -> None:
    print(f"{'Call':32}{'Repeated, us':>14}{'New length, us':>16}")
    for name, (repeated, first) in costs.items():
        print(f"{name:32}{repeated:14.1f}{first:16.1f}")
