"""Which product runs on which NVIDIA GPU, and what happens when DeepGEMM cannot."""

import sys
import types

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.core import vendor
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.platform import CapabilityRequirement, Platform, builtin_platform, library_failures
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel
from tokenspeed_kernel.selection import select_kernel

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
DENSE, CHANNEL, BLOCK = formats.dense(BF16), formats.per_channel(FP8), formats.per_block(FP8)


def selected(platform, signature, M, N=4096, K=4096, out_dtype=BF16, **options):
    load_builtin_kernels()
    traits = formats.mm_traits(M, N, K, out_dtype)
    return select_kernel("gemm", "mm", signature, platform=builtin_platform(platform), traits=traits, **options).name


@pytest.mark.parametrize(
    ("signature", "M", "name"),
    [
        (DENSE, 16, "hopper_mm_splitk"),
        (DENSE, 17, "torch_blas_mm"),
        (CHANNEL, 64, "gluon_mm_fp8_stream"),
        (CHANNEL, 65, "gluon_mm_fp8"),
        (BLOCK, 64, "gluon_mm_fp8_stream"),
        (BLOCK, 65, "deep_gemm_mm_fp8_blockscale"),
    ],
)
def test_hopper_chooses_by_the_size_of_m(signature, M, name):
    assert selected("h100", signature, M) == name


def test_what_a_library_cannot_take_goes_to_our_own_kernels():
    assert selected("h100", BLOCK, 4096, K=576) == selected("h100", BLOCK, 128, out_dtype=torch.half) == "gluon_mm_fp8"
    assert selected("h100", BLOCK, 16, K=1000) == "hopper_mm_fp8_blockscale_splitk"
    assert selected("h100", CHANNEL, 64, K=1000) == "hopper_mm_fp8_channel_splitk"
    assert selected("h100", BLOCK, 128, out_dtype=torch.float32) == "triton_mm_fp8_blockscale_splitk"
    assert selected("h100", CHANNEL, 4096, N=1001) == "triton_mm_fp8_scaled"
    assert selected("h100", BLOCK, 1, objective="determinism") == "triton_mm_fp8_blockscale"


@pytest.mark.parametrize("platform", ["a100", "l40s", "b200", "rtx5090", "mi300x", "mi355x"])
def test_no_hopper_kernel_wins_on_another_chip(platform):
    names = {selected(platform, signature, M) for signature in (DENSE, CHANNEL, BLOCK) for M in (1, 4096)}
    assert not any(name.startswith(("hopper", "gluon", "deep_gemm")) for name in names)


@pytest.fixture
def library(monkeypatch, h100_without_gluon):
    """A stand-in DeepGEMM on a simulated H100 with CPU tensors, and the reference ranked next after it."""
    module = types.ModuleType("deep_gemm")
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    monkeypatch.setattr(vendor, "first_devices", {})
    load_builtin_kernels()
    reference = KernelRegistry.get().get_impl("torch_mm_fp8_blockscale")
    declared = {"solution": "next", "signatures": [BLOCK], "priority": Priority.SPECIALIZED - 1}
    register_kernel("gemm", "mm", capability=CapabilityRequirement(), **declared)(reference)
    Platform.override(h100_without_gluon)
    yield module
    Platform.reset()
    KernelRegistry.reset()


def product(**options):
    """Operands that DeepGEMM cannot read as they lie. Every element of the result is 256 * 2 * 0.25."""
    A, B = torch.ones(70, 259).to(FP8)[:, 3:], torch.ones(256, 32).to(FP8).T
    scales = {"A_scales": torch.full((70, 2), 2.0), "B_scales": torch.full((1, 4), 0.25)[:, ::2]}
    return tk.mm(A, B, block_size=[128, 128], **scales, **options)


def test_the_wrapper_hands_over_the_layouts_that_deep_gemm_requires(library):
    def fp8_gemm_nt(a, b, d, compiled_dims):
        assert all(t.stride(1) == 1 and (t.data_ptr() | t.stride(0) * t.itemsize) % 16 == 0 for t in (a[0], b[0], d))
        assert a[1].stride() == (1, 72) and b[1].is_contiguous()
        d.copy_((a[0].float() * a[1].repeat_interleave(128, 1)) @ (b[0].float() * b[1].repeat_interleave(128, 1)).T)

    library.fp8_gemm_nt = fp8_gemm_nt
    out = torch.empty(70, 33, dtype=BF16)[:, 1:]
    product(alpha=0.5, bias=torch.ones(32), out=out, override="deep_gemm")
    assert (out == 65).all()


@pytest.mark.parametrize("users_choice", [False, True])
def test_pdl_is_on_for_the_call_that_asks_and_then_as_it_was(library, users_choice):
    states, seen = [users_choice], []
    library.set_pdl, library.get_pdl = states.append, lambda: states[-1]
    library.fp8_gemm_nt = lambda *_, **__: seen.append(states[-1])
    product(enable_pdl=True)
    product()
    assert seen == [True, users_choice]


def test_without_a_working_nvcc_the_next_kernel_runs(library, recwarn):
    def fp8_gemm_nt(*_, **__):
        raise RuntimeError("nvcc not found")

    library.fp8_gemm_nt = fp8_gemm_nt
    assert (product() == 128).all() and (product() == 128).all()
    assert ["nvcc not found" in str(warning.message) for warning in recwarn] == [True]
    with pytest.raises(tk.NoKernelFoundError, match="nvcc not found"):
        product(override="deep_gemm")


def test_an_error_after_the_first_product_is_raised(library):
    def refuse(*_, **__):
        raise RuntimeError("illegal instruction")

    library.fp8_gemm_nt = lambda *_, **__: None
    product()
    library.fp8_gemm_nt = refuse
    with pytest.raises(RuntimeError, match=r"^illegal instruction"):
        product(alpha=0.5)
    assert not library_failures()


def test_a_failed_import_drops_the_library(library, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", None)
    with pytest.warns(Warning, match="deep_gemm"):
        assert (product() == 128).all()
    assert "deep_gemm" in library_failures()
