"""The GEMM definition with integer or weight-only operands passes right kernels and fails planted bugs."""

import pytest
import torch

from tokenspeed_kernel.numerics.check import Status, check_kernel
from tokenspeed_kernel.numerics.definition import Case, get_definition
from tokenspeed_kernel.numerics.reference.gemm import torch_mm
from tokenspeed_kernel.ops.gemm.scaled_formats import dequantize_scaled
from tokenspeed_kernel.platform import builtin_platform
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

MM, CPU = get_definition("gemm", "mm"), builtin_platform("cpu")
FORMATS = MM.formats(CPU)


@pytest.fixture
def check():
    load_builtin_kernels()

    def check(impl, format, **params):
        spec = KernelSpec("under_test", "gemm", "mm", solution="test", format_signatures={FORMATS[format]})
        KernelRegistry.get()._unregister(spec.name)
        KernelRegistry.get().register(spec, impl)
        return check_kernel(spec, FORMATS[format], Case(params), device="cpu")

    yield check
    KernelRegistry.get()._unregister("under_test")


def rounding_twice(A, B, B_scales, block_size, out_dtype, B_zeros=None, **_):
    """As the inline PTX does, which the interpreter cannot run."""
    scales = B_scales.to(A.dtype) if A.dtype == torch.bfloat16 else B_scales
    weight = dequantize_scaled(B, scales, B_zeros, block_size, A.shape[1]).to(A.dtype)
    return (A.float() @ weight.float().T).to(out_dtype)


@pytest.mark.parametrize("format", ["bf16-int4-fp16-scales", "fp16-int4-fp32-scales", "bf16-int8", "fp16-fp8"])
@pytest.mark.parametrize("values", ["normal", "extreme", "codes in B"])
def test_rounded_scales_and_weights_pass(check, format, values):
    for K, group in (1, 128), (33, 16), (1031, 128), (7168, 32), (7168, -1):
        options = {"block_k": group, "has_zeros": "int" in format, "values": values, "out_dtype": "fp32"}
        result = check(rounding_twice, format, M=16, N=64, K=K, **options)
        assert result.status is Status.PASSED, (K, result.reason)


def without_column(column):
    return lambda call: {"A": call["A"].index_fill(1, torch.tensor(column % call["A"].shape[1]), 0)}


BUGS = {
    "ignores the zeros": lambda call: {"B_zeros": None},
    "zeros off by one": lambda call: {"B_zeros": call["B_zeros"] + 1},
    "the next row's zeros": lambda call: {"B_zeros": call["B_zeros"].roll(1, 0)},
    "the next group's scales": lambda call: {"B_scales": call["B_scales"].roll(1, 1)},
    "swaps the nibbles": lambda call: {"B": call["B"] << 4 | call["B"] >> 4},
    "signed codes": lambda call: {"B": call["B"] ^ 0x88},
    "loses the first column": without_column(0),
    "loses the last column": without_column(-1),
}


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("K", [301, 32763])
def test_a_planted_bug_fails(check, bug, K):
    result = check(lambda **call: torch_mm(**call | BUGS[bug](call)), "bf16-int4", M=2, N=8, K=K, has_zeros=True)
    assert result.status is Status.FAILED


def test_a_scale_that_is_rounded_to_float16_fails_when_it_is_tiny(check):
    def kernel(B_scales, **call):
        return torch_mm(B_scales=B_scales.half(), **call)

    sizes = {"M": 16, "N": 64, "K": 144, "out_dtype": "fp32"}
    assert check(kernel, "fp16-int8", **sizes).status is Status.PASSED
    assert check(kernel, "fp16-int8", **sizes, values="extreme").status is Status.FAILED


def test_an_int32_sum_that_wraps_fails(check):
    def kernel(A, B, A_scales, B_scales, out_dtype, **_):
        return ((A.long() @ B.long().T).int() * A_scales[:, None] * B_scales).to(out_dtype)

    assert check(kernel, "int8", M=3, N=8, K=32763).status is Status.PASSED
    assert check(kernel, "int8", M=1, N=1, K=2**17, values="extreme").status is Status.FAILED


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("bf16-int4", {"block_k": 30}, "multiple of 4"),
        ("bf16-int4", {"block_k": 0}, "'block_k' must be a positive integer, or -1"),
        ("bf16-fp8", {"has_zeros": True}, "is for integer weights"),
        ("fp8-block", {"block_k": 64}, "is for INT4, INT8 or FP8 weights beside a 16-bit A"),
    ],
)
def test_a_bad_shape_key_is_named(format, options, message):
    with pytest.raises(ValueError, match=message):
        MM.traits(FORMATS[format], {"M": 1, "N": 8, "K": 256, **options})
