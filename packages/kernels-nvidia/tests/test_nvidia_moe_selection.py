"""Which of FlashInfer's expert and FP4 kernels runs on which GPU."""

import importlib

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.moe import plan as plans
from tokenspeed_kernel.ops.moe.formats import WEIGHT_DTYPES
from tokenspeed_kernel.platform import ArchVersion, Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import select_kernel

from .expert_layers import DEEPEP, WRAPPERS

REQUESTS = {
    "bf16": {"weight_dtype": "unquant"},
    "fp16": {"weight_dtype": "unquant", "input_dtype": torch.float16},
    "biased": {"weight_dtype": "unquant", "with_bias": True},
    "fp8": {"weight_dtype": "fp8"},
    "nvfp4": {"weight_dtype": "nvfp4"},
    "mxfp4": {"weight_dtype": "mxfp4"},
    "deepep": {"weight_dtype": "nvfp4", "a2a_backend": "deepep"},
}
CUTLASS = dict.fromkeys(["bf16", "fp16", "biased"], "cutlass_unquant")
TENSOR_MEMORY = CUTLASS | {"bf16": "trtllm_unquant", "nvfp4": "trtllm_nvfp4", "mxfp4": "trtllm_mxfp4", "deepep": DEEPEP}
# The requests that a wrapper wins, by chip.
WINNERS = {
    ("a100", 8, 0): {},
    ("a100", 8, 6): {},
    ("l40s", 8, 9): CUTLASS,
    ("h100", 9, 0): CUTLASS | {"fp8": "cutlass_fp8"},
    ("b200", 10, 0): TENSOR_MEMORY,
    ("b200", 10, 3): TENSOR_MEMORY,
    ("b200", 11, 0): CUTLASS | {"nvfp4": "cutlass_nvfp4"},
    ("rtx5090", 12, 0): CUTLASS | {"nvfp4": "cutlass_nvfp4"},
    ("rtx5090", 13, 0): {},
    ("mi300x", 9, 4): {},
    ("mi355x", 9, 5): {},
}


@pytest.fixture(autouse=True)
def real_platform():
    load_builtin_kernels()
    yield
    Platform.reset()


def chip(name, major, minor):
    return attrs.evolve(builtin_platform(name), arch_version=ArchVersion(major, minor))


def wrapper_for(platform, **request):
    Platform.override(platform)
    try:
        name = tk.moe_plan(**request)["apply_kernel_name"]
    except tk.NoKernelFoundError:
        return None
    return name.removeprefix("flashinfer_").removesuffix("_moe_apply") if name.startswith("flashinfer") else None


def winners(platform):
    found = {name: wrapper_for(platform, **request) for name, request in REQUESTS.items()}
    return {name: wrapper for name, wrapper in found.items() if wrapper}


def uses_mm_fp4(platform, quant, N=4096, K=4096, out_dtype=torch.bfloat16, activations=None):
    signature, traits = formats.microscaled(quant, activations), formats.mm_traits(512, N, K, out_dtype)
    return select_kernel("gemm", "mm", signature, platform=platform, traits=traits).name == f"flashinfer_mm_{quant}"


@pytest.mark.parametrize(
    ("platform", "wrapper", "options"),
    [
        ("b200", "trtllm_unquant", {"requires_deferred_finalize": True}),
        ("h100", "cutlass_fp8", {"activation": "silu", "fp8_scale_block_shape": (128, 128)}),
        ("b200", "trtllm_nvfp4", {"requires_deferred_finalize": True}),
        ("b200", DEEPEP, {"a2a_backend": "deepep"}),
        ("b200", "trtllm_mxfp4", {"with_bias": True}),
    ],
)
def test_the_engines_call_sites(platform, wrapper, options):
    request = {"weight_dtype": wrapper.rpartition("_")[2], "activation": "swiglu", "ep_size": 8, "ispp": 128} | options
    assert wrapper_for(builtin_platform(platform), **request) == wrapper
    assert wrapper_for(builtin_platform("h100" if platform == "b200" else "b200"), **request) is None


@pytest.mark.parametrize("name", WINNERS, ids=str)
def test_each_wrapper_wins_on_its_own_chips_only(name):
    assert winners(chip(*name)) == WINNERS[name]
    assert [uses_mm_fp4(chip(*name), quant) for quant in ("nvfp4", "mxfp4")] == ["nvfp4" in WINNERS[name]] * 2


def test_nothing_is_selected_that_would_have_to_be_built():
    def without(*features):
        b200 = builtin_platform("b200")
        return attrs.evolve(b200, runtime_features=b200.runtime_features - set(features))

    assert winners(without("lib:flashinfer_moe")) == {}
    assert winners(without("lib:deep_ep")).keys() == TENSOR_MEMORY.keys() - {"deepep"}
    assert not uses_mm_fp4(without("lib:flashinfer_fp4"), "nvfp4")


def test_what_a_wrapper_cannot_take_goes_elsewhere():
    h100, b200 = builtin_platform("h100"), builtin_platform("b200")
    assert wrapper_for(h100, weight_dtype="fp8", input_dtype=torch.float16) is None
    assert wrapper_for(h100, weight_dtype="fp8", fp8_scale_block_shape=(64, 64)) is None
    assert wrapper_for(b200, weight_dtype="mxfp4", input_dtype=torch.float16) is None
    assert wrapper_for(b200, weight_dtype="nvfp4", input_dtype=torch.float16) == "cutlass_nvfp4"
    for options in {"N": 48}, {"K": 48}, {"out_dtype": torch.float32}, {"activations": torch.bfloat16}:
        assert not uses_mm_fp4(b200, "nvfp4", **options)


@pytest.mark.parametrize("name", ["h100", "b200", "rtx5090", "mi300x", "mi355x"])
def test_rare_layers_go_to_the_portable_kernel(name, monkeypatch):
    """Also if the plan was not told. Gluon's kernels take any share of the experts, and any 4-bit layer."""
    Platform.override(platform := builtin_platform(name))
    monkeypatch.setattr(plans, "platform_for_device", lambda _: platform)

    def solution(kind, needs):
        return plans.kernel_on("test", tk.moe_plan(kind, internal_activation_dtype="fp8"), None, needs)[0].spec.solution

    for_4_bits = "gluon" if platform.is_hopper else "triton"
    for kind in WEIGHT_DTYPES:
        expected = for_4_bits if kind.endswith("4") else "triton"
        for activation in "gelu_tanh", "relu2":
            assert tk.moe_plan(kind, activation=activation)["solution"] == expected
            assert solution(kind, {"activation": activation}) == expected
        assert solution(kind, {"supports_uneven_ep": True}) in ("triton", "gluon")
    for block in (64, 64), (1, -1), (-1, -1):
        assert tk.moe_plan("fp8", fp8_scale_block_shape=block)["solution"] == "triton"
        assert solution("fp8", {"fp8_scale_block_shape": block}) == "triton"
    assert solution("nvfp4", {"has_input_scales": False}) == for_4_bits


def test_reloading_a_module_registers_its_kernels_again():
    modules = {f"moe.flashinfer.{name}": {f"flashinfer_{name}_moe_apply"} for name in WRAPPERS}
    try:
        for module, names in (modules | {"gemm.flashinfer": {"flashinfer_mm_nvfp4", "flashinfer_mm_mxfp4"}}).items():
            KernelRegistry.reset()
            importlib.reload(importlib.import_module(f"tokenspeed_kernel.ops.{module}"))
            assert {spec.name for spec in KernelRegistry.get().list_kernels()} == names
    finally:
        KernelRegistry.reset()
