"""Which calls go to aiter, and which are left to other kernels."""

import attrs
import pytest
import torch

from tokenspeed_kernel.ops.activation import formats as activation
from tokenspeed_kernel.ops.attention import formats as attention
from tokenspeed_kernel.ops.attention import traits
from tokenspeed_kernel.ops.gemm import formats as gemm
from tokenspeed_kernel.ops.layernorm import formats as layernorm
from tokenspeed_kernel.ops.moe import formats as moe
from tokenspeed_kernel.platform import ArchVersion, builtin_platform, builtin_platform_names
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import NoKernelFoundError, SelectionObjective, select_kernel

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BOTH, GFX942, GFX950, NEITHER = {"mi300x", "mi355x"}, {"mi300x"}, {"mi355x"}, set()


def mm(signature, N=576, K=7168, out=BF16, **options):
    return "gemm", "mm", signature, gemm.mm_traits(64, N, K, out, **options)


def attend(mode, sizes, dtypes, options):
    return "attention", mode, attention.signature(mode, *dtypes), sizes | traits.option_traits(**options)


def prefill(*dtypes, dim=128, **options):
    return attend("mha_prefill", traits.mha_prefill(32, 8, dim, graph_capture=True), dtypes or [BF16], options)


def decode(*dtypes, heads=32, dim=128, q_len=1, **options):
    return attend("mha_decode_with_kvcache", traits.mha_decode(heads, 2, dim, 64, q_len), dtypes or [BF16], options)


def latent(*dtypes, heads=16, rank=512, q_len=1, **options):
    sizes = traits.mla_decode(heads, 128, rank, 64, 64, q_len)
    return attend("mla_decode_with_kvcache", sizes, dtypes or [BF16], options)


def norm(dtype, size=7168, same_weight_dtype=True):
    options = {"same_weight_dtype": same_weight_dtype, "gemma": True, "has_residual": True}
    return "layernorm", "rmsnorm", layernorm.signature(dtype), options | layernorm.limits(size)


def silu(dtype, size=2048):
    return "activation", "silu_and_mul", activation.signature(dtype), activation.traits(size)


def experts(weights, dtype=BF16, **options):
    return "moe", "apply", moe.signature(dtype), moe.plan_traits(weights, **options)


ATOMIC_SUMS = {
    "experts": (experts("unquant", FP16, ep_size=8), BOTH),
    "FP8 experts": (experts("fp8", fp8_scale_block_shape=(128, 128)), BOTH),
    "GPT-OSS": (experts("mxfp4", activation="swiglu", internal_activation_dtype="fp8", with_bias=True), GFX950),
}
CALLS = {
    "dense": (mm(gemm.dense(BF16)), BOTH),
    "dense to float32": (mm(gemm.dense(BF16), out=FP32), NEITHER),
    "dense to the other half type": (mm(gemm.dense(BF16), out=FP16), NEITHER),
    "dense with alpha": (mm(gemm.dense(BF16), has_alpha=True), NEITHER),
    "dense of an odd N": (mm(gemm.dense(BF16), N=50257), NEITHER),
    "e4m3fn by tensor": (mm(gemm.per_tensor(FN)), GFX950),
    "e4m3fnuz by channel": (mm(gemm.per_channel(FNUZ), has_alpha=True), GFX942),
    "e4m3fn by block": (mm(gemm.per_block(FN)), GFX950),
    "e4m3fnuz by block": (mm(gemm.per_block(FNUZ)), GFX942),
    "a partial block of K": (mm(gemm.per_block(FN), K=2880), NEITHER),
    "FP8 to float32": (mm(gemm.per_block(FN), out=FP32), NEITHER),
    "MXFP4": (mm(gemm.microscaled("mxfp4")), GFX950),
    "MXFP4 weights only": (mm(gemm.microscaled("mxfp4", BF16)), NEITHER),
    "prefill": (prefill(window_left=127, has_sinks=True, return_lse=True), BOTH),
    "prefill with a cap": (prefill(logit_cap=50.0), NEITHER),
    "prefill with scales": (prefill(has_scales=True), NEITHER),
    "prefill of an odd head": (prefill(dim=100), NEITHER),
    "decode": (decode(FP16, window_left=127, logit_cap=50.0), BOTH),
    "decode with sinks": (decode(has_sinks=True), NEITHER),
    "decode with the LSE": (decode(return_lse=True), NEITHER),
    "decode of two tokens": (decode(q_len=2), NEITHER),
    "decode at a GQA ratio of 17": (decode(heads=34), NEITHER),
    "decode of an odd head": (decode(dim=96), NEITHER),
    "decode of an FP8 cache": (decode(BF16, FN), NEITHER),
    "MLA": (latent(heads=128, return_lse=True), BOTH),
    "MLA of 64 heads": (latent(heads=64), NEITHER),
    "MLA of another rank": (latent(rank=256), NEITHER),
    "MLA of two tokens": (latent(q_len=2), NEITHER),
    "MLA in fp16": (latent(FP16), NEITHER),
    "MLA with a cap": (latent(logit_cap=30.0), NEITHER),
    "MLA with a window": (latent(window_left=5), NEITHER),
    "norm in fp16": (norm(FP16), BOTH),
    "norm in bf16": (norm(BF16), GFX950),
    "norm of long rows": (norm(FP16, 16384), NEITHER),
    "norm with a wider weight": (norm(FP16, same_weight_dtype=False), NEITHER),
    "silu in fp16": (silu(FP16), BOTH),
    "silu in bf16": (silu(BF16), GFX950),
    "silu of an odd size": (silu(FP16, 1001), NEITHER),
    "FP8 experts in fp16": (experts("fp8", FP16), NEITHER),
    "experts with biases": (experts("unquant", with_bias=True), NEITHER),
    "experts with SwiGLU": (experts("unquant", activation="swiglu"), NEITHER),
    "experts left unsummed": (experts("unquant", requires_deferred_finalize=True), NEITHER),
    "MXFP4 experts on 16-bit activations": (experts("mxfp4", activation="swiglu"), NEITHER),
    "MXFP4 experts with silu": (experts("mxfp4", activation="silu", internal_activation_dtype="fp8"), NEITHER),
}


def chips_with_aiter(call, **selection):
    def has_aiter(name):
        try:
            kernel = select_kernel(*call[:3], traits=call[3], platform=builtin_platform(name), **selection)
        except NoKernelFoundError:
            return False
        return kernel.spec.solution == "aiter"

    load_builtin_kernels()
    return set(filter(has_aiter, builtin_platform_names()))


@pytest.mark.parametrize("name", CALLS)
def test_aiter_runs_by_default_what_it_runs_at_all(name):
    call, chips = CALLS[name]
    assert chips_with_aiter(call) == chips_with_aiter(call, solution="aiter") == chips


@pytest.mark.parametrize("name", ["dense", "e4m3fnuz by block", "prefill", "decode", "MLA"])
def test_determinism_avoids_aiter(name):
    assert chips_with_aiter(CALLS[name][0], objective="determinism") == NEITHER


@pytest.mark.parametrize("name", ATOMIC_SUMS)
def test_layers_that_sum_in_16_bit_atomics_run_on_request_only(name):
    call, chips = ATOMIC_SUMS[name]
    assert chips_with_aiter(call, solution="aiter") == chips
    for objective in SelectionObjective:
        assert chips_with_aiter(call, objective=objective) == NEITHER


def test_no_wrapper_runs_without_aiter_or_on_another_chip():
    load_builtin_kernels()
    mi355x = builtin_platform("mi355x")
    others = [attrs.evolve(mi355x, arch_version=ArchVersion(*version)) for version in ((9, 0), (11, 0), (12, 5))]
    others.append(attrs.evolve(mi355x, runtime_features=mi355x.runtime_features - {"lib:aiter"}))
    specs = [spec for spec in KernelRegistry.get().list_kernels() if spec.solution == "aiter"]
    assert specs and not any(spec.capability.satisfied_by(platform) for spec in specs for platform in others)
