"""Small random expert layers as a checkpoint holds them, and the ways that the tests run them."""

import copy
import math
from types import SimpleNamespace

import torch

import tokenspeed_kernel as tk

from .deepep_double import on_ranks

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
DEEPEP = "cutedsl_deepep_nvfp4"
# Each wrapper, and a chip that it runs on.
WRAPPERS = {
    "cutlass_unquant": 89,
    "cutlass_fp8": 90,
    "cutlass_nvfp4": 120,
    "trtllm_unquant": 100,
    "trtllm_nvfp4": 100,
    "trtllm_mxfp4": 103,
    DEEPEP: 100,
}
GPT_OSS = {"activation": "swiglu", "swiglu_arg": SimpleNamespace(alpha=1.702, limit=1.0), "swiglu_beta": 1.0}


def format_of(wrapper):
    return wrapper.rpartition("_")[2]


def layer(wrapper, device, hidden=160, inner=96, experts=4, biases=(), dtype=BF16, **settings):
    """Gate and up come out near 1, so a limit of 1 matters. Their global scales differ unless there is a limit."""
    generator, kind = torch.Generator().manual_seed(0), format_of(wrapper)

    def between(low, high, *shape):
        return torch.rand(shape, generator=generator) * (high - low) + low

    tensors = {}
    for name, rows, depth in ("w13", 2 * inner, hidden), ("w2", hidden, inner):
        weight, size = f"{name}_weight", depth**-0.5
        if kind == "unquant":
            tensors[weight] = between(-2 * size, 2 * size, experts, rows, depth).to(dtype)
        elif kind == "fp8":
            blocks = 2 * math.ceil(inner / 128) if name == "w13" else math.ceil(hidden / 128)
            tensors[weight] = between(-400, 400, experts, rows, depth).to(E4M3)
            tensors[f"{weight}_scale_inv"] = between(0.3, 2, experts, blocks, math.ceil(depth / 128)) * size / 200
        else:
            tensors[weight] = between(0, 256, experts, rows, depth // 2).byte()
        if kind == "mxfp4":
            tensors[f"{weight}_scale"] = (between(125, 128, experts, rows, depth // 32) + math.log2(size)).byte()
        if kind == "nvfp4":
            factors = (experts, 2) if name == "w13" else (experts,)
            tensors[f"{weight}_scale"] = between(20, 200, experts, rows, depth // 16).to(E4M3)
            tensors[f"{weight}_scale_2"] = between(0.5, 2, *factors) * size / 300
            tensors[f"{name}_input_scale"] = between(60, 200, *factors) / (448 * 6)
        if name in biases:
            tensors[f"{weight}_bias"] = between(-1, 1, experts, rows)
    if kind == "nvfp4" and getattr(settings.get("swiglu_arg"), "limit", None):
        tensors["w13_weight_scale_2"][:, 1] = tensors["w13_weight_scale_2"][:, 0]
    sizes = {"num_experts": experts, "num_local_experts": experts, "hidden_size": hidden, "intermediate_size": inner}
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return SimpleNamespace(**{"top_k": 2, "ep_rank": 0} | sizes | tensors | settings)


def tensors_of(w):
    return {name: value for name, value in vars(w).items() if isinstance(value, torch.Tensor)}


def shard(w, rank, ranks):
    experts = {name: tensor.chunk(ranks)[rank].clone() for name, tensor in tensors_of(w).items()}
    settings = {"num_local_experts": w.num_experts // ranks, "ep_rank": rank, "ep_size": ranks}
    return SimpleNamespace(**vars(w) | experts | settings)


def batch(w, tokens=5, dtype=BF16):
    """x and the router's logits, both as columns of a wider tensor."""
    fused = torch.randn(tokens, 1 + w.hidden_size + w.num_experts, generator=torch.Generator().manual_seed(tokens))
    return fused.to(w.w2_weight.device, dtype)[:, 1:].split([w.hidden_size, w.num_experts], dim=1)


def plan_for(wrapper, dtype=BF16, group=None, **options):
    if wrapper == DEEPEP:
        options = {"a2a_backend": "deepep", "deepep_low_latency_max_num_tokens_per_gpu": 8} | options
    name = f"flashinfer_{wrapper}_moe_apply"
    return tk.moe_plan(format_of(wrapper), dtype, deepep_group=group, override=name, **options)


def prepared(wrapper, w, dtype=BF16, **options):
    """A plan, and a prepared copy of the layer. DeepEP gets a group of one rank unless it is given one."""
    if wrapper == DEEPEP and "group" not in options:
        (options["group"],) = on_ranks(1, lambda group: group)
    plan, w = plan_for(wrapper, dtype, **options), copy.deepcopy(w)
    tk.moe_process_weights(plan, w)
    return plan, w


def run(wrapper, w, x, *routing, **options):
    plan, w = prepared(wrapper, w, x.dtype)
    return tk.moe_apply(plan, x, w, *routing, **options)


def reference(wrapper, w, x, *routing, **options):
    plan = tk.moe_plan(format_of(wrapper), x.dtype, solution="reference")
    return tk.moe_apply(plan, x, copy.copy(w), *routing, **options)


def assert_near(actual, expected, share=0.012):
    """Each row to within a share of its norm. The default allows for a few roundings to bf16."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype) and actual.is_contiguous()
    error, size = (actual.float() - expected.float()).norm(dim=1), expected.float().norm(dim=1)
    assert (error <= share * size).all(), error / size


def fp4_product(quant, device, M=3, **options):
    """`mm` of [M, 128] by [64, 128], with linear scales and with every operand a misaligned slice."""
    generator = torch.Generator().manual_seed(0)

    def operand(rows):
        values = torch.randint(256, (rows, 65), generator=generator).byte()
        groups, low = (8, 48) if quant == "nvfp4" else (4, 124)
        scales = torch.randint(low, low + 6, (rows, groups + 1), generator=generator).byte()
        return values.to(device)[:, 1:], scales.to(device).view(E4M3 if quant == "nvfp4" else torch.uint8)[:, 1:]

    (A, A_scales), (B, B_scales) = operand(M), operand(64)
    if quant == "nvfp4":
        options.setdefault("alpha", 1.0)
    return tk.mm(
        A, B, A_scales=A_scales, B_scales=B_scales, quant=quant, b_layout="NK", scale_layout="linear", **options
    )
