"""aiter's products, on the stand-in."""

import sys

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.gemm import aiter as wrappers
from tokenspeed_kernel.platform import library_failures

from .checks import assert_meets_definition, assert_passes, spec_of

KERNELS = [
    ("mi300x", "mm_bf16"),
    ("mi355x", "mm_fp16"),
    ("mi300x", "mm_fp8_scaled_fnuz"),
    ("mi355x", "mm_fp8_scaled"),
    ("mi300x", "mm_fp8_blockscale_fnuz"),
    ("mi355x", "mm_fp8_blockscale"),
    ("mi355x", "mm_mxfp4"),
]


@pytest.mark.parametrize(("chip", "kernel"), KERNELS)
def test_a_product_meets_its_definition(simulate, chip, kernel):
    simulate(chip)
    assert_meets_definition(kernel, least=12)


@pytest.mark.parametrize(("chip", "kernel"), KERNELS)
def test_operands_past_32_bit_offsets_go_in_parts(simulate, monkeypatch, chip, kernel):
    aiter, spec, limit = simulate(chip), spec_of(kernel), 128 * 256 * 2
    monkeypatch.setattr(wrappers, "MAX_BYTES", limit)
    for signature in spec.format_signatures:
        options = {"bias": "bf16"} if "bias" in spec.features else {}
        assert_passes(spec, signature, [Case({"M": 150, "N": 528, "K": 256}, options)])
    for keywords in (keywords for path, keywords in aiter.calls if not path.endswith("_config")):
        a, b = list(keywords.values())[:2]
        assert max(a.nbytes, b.nbytes, 2 * len(a) * len(b)) <= limit


@pytest.mark.parametrize(
    ("libtype", "splits", "is_used"),
    [
        *((libtype, splits, splits == 1) for libtype in ("asm", "flydsl") for splits in (1, 16)),
        ("asm", None, False),
        ("opus", 0, False),
        ("triton", 0, True),
        ("ck", 0, True),
        ("ck", 3, False),
        ("cktile", 1, False),
    ],
)
def test_no_split_from_aiters_tables_is_summed_in_16_bits(simulate, libtype, splits, is_used):
    aiter = simulate("mi355x")
    aiter.tuned = {"libtype": libtype, "splitK": splits}
    # Each 128 columns add 1 to a sum that starts at 257, which bf16 does not hold.
    A, B = torch.zeros(16, 2048), torch.ones(16, 2048)
    A[:, ::128], A[:, 1], A[:, -1] = 1, 256, -256
    if libtype.startswith("ck"):
        scales = {"A_scales": torch.ones(16, 16), "B_scales": torch.ones(1, 16)}
        options = {"block_size": [128, 128], "out_dtype": torch.bfloat16}
        result, tuned = tk.mm(A.to(aiter.fp8), B.to(aiter.fp8), **scales, **options), "gemm_a8w8_blockscale"
    else:
        result, tuned = tk.mm(A.bfloat16(), B.bfloat16()), "tuned_gemm.gemm_a16w16"
    assert (result == 16).all() and bool(aiter.calls_of(tuned)) == is_used


def test_autocast_does_not_reach_the_product(simulate):
    aiter, A = simulate("mi300x"), torch.full((1, 16), 1 + 2**-10, dtype=torch.float16)
    with torch.autocast("cpu", torch.bfloat16):
        result = tk.mm(A, torch.eye(16, dtype=A.dtype))
    assert aiter.calls and torch.equal(result, A)


@pytest.mark.parametrize("chip", ["mi300x", "mi355x"])
def test_an_unquantized_activation_is_quantized_to_the_chips_type(simulate, chip):
    aiter = simulate(chip)
    B, B_scales = torch.ones(32, 256).to(aiter.fp8), torch.full((1, 2), 0.25)
    result = tk.mm(torch.full((3, 256), 7.0).bfloat16(), B, B_scales=B_scales, block_size=[128, 128])
    assert aiter.calls_of("gemm_a8w8_blockscale") and (result == 448).all()


@pytest.mark.parametrize("fault", ["import", "build"])
def test_a_broken_aiter_drops_out_with_one_warning(simulate, monkeypatch, recwarn, fault):
    def fail(*_, **__):
        raise RuntimeError("hipcc not found")

    aiter = simulate("mi300x")
    aiter.functions["tuned_gemm.gemm_a16w16"] = fail
    if fault == "import":
        monkeypatch.setitem(sys.modules, "aiter", None)
    A = torch.ones(16, 16, dtype=torch.bfloat16)
    assert all((tk.mm(A[:M], A) == 16).all() for M in (1, 16))
    assert len([warning for warning in recwarn if "aiter" in str(warning.message)]) == 1
    assert ("hipcc" if fault == "build" else "import of aiter") in library_failures()["aiter"]
