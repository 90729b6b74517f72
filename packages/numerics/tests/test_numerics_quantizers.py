"""The quantizers' references give known bytes, and their definitions fail near misses."""

import math

import pytest
import torch

from tokenspeed_kernel.numerics.harness.results import Status
from tokenspeed_kernel.numerics.quantization.exact import round_to_fp8
from tokenspeed_kernel.numerics.quantization.fp8 import torch_quantize_fp8, torch_quantize_fp8_with_scale
from tokenspeed_kernel.numerics.quantization.quantize_mx import (
    torch_quantize_mxfp4,
    torch_quantize_mxfp8,
    torch_quantize_nvfp4,
)
from tokenspeed_kernel.numerics.quantize import torch_fp8_token
from tokenspeed_kernel.numerics.verify import verdict, verify_kernels
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX, signature
from tokenspeed_kernel.ops.quantization.microscaling import pack_e2m1, unpack_e2m1
from tokenspeed_kernel.registry import KernelRegistry, KernelSpec, load_builtin_kernels

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


@pytest.fixture
def verify():
    load_builtin_kernels()

    def verify(impl, op, **fields):
        spec = KernelSpec("under_test", *op.split("."), format_signatures={signature(torch.bfloat16)}, **fields)
        KernelRegistry.get().register(spec, impl)
        return verify_kernels([spec], device="cpu")

    yield verify
    KernelRegistry.get()._unregister("under_test")


def failures(results):
    assert not [result.reason for result in results if result.status is Status.ERROR]
    return [result for result in results if result.status is Status.FAILED]


@pytest.mark.parametrize("dtype", FP8_MAX)
def test_float64_rounding_agrees_with_torch_on_every_fp16_value(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).double()
    expected = values.float().clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype).double()
    torch.testing.assert_close(round_to_fp8(values, dtype), expected, rtol=0, atol=0, equal_nan=True)


def test_references_give_known_values(device):
    x = torch.tensor([[17.0, 19.0, -math.inf, 896.0], [0.0, 0.0, math.nan, 3.0]], device=device)
    static = torch_quantize_fp8(x, torch.tensor([0.5], device=device)).float()
    assert static[0].tolist() == [32.0, 40.0, -448.0, 448.0]
    assert static[1].isnan().tolist() == [False, False, True, False]

    stored, scales = torch_quantize_fp8_with_scale(x, granularity="token_group", group_size=2, scale_encoding="ue8m0")
    assert scales.tolist() == [[123, 128], [85, 120]]
    assert stored.float()[0].tolist() == [256.0, 320.0, -448.0, 448.0]

    stored, _ = torch_quantize_fp8_with_scale(torch.tensor([[-1e-9, 300.0]], device=device), dtype=FNUZ)
    assert stored.float().tolist() == [[0.0, 224.0]]


def away_from_zero(x, scale):
    return torch_quantize_fp8(x.float() * (1 + 2**-20), scale)


def overflow_to_nan(x, scale):
    """What a plain cast does in torch 2.11. In torch 2.16 it saturates."""
    quotient = x.float() if scale is None else x.float() / scale
    return quotient.masked_fill(quotient.abs() > 464, math.nan).to(FN)


STATIC_BUGS = {
    "15% low": lambda x, scale: torch_quantize_fp8(x * 0.85, scale),
    "never rounded": lambda x, scale: torch_quantize_fp8(x, scale).float(),
    "ties away from zero": away_from_zero,
    "no saturation": overflow_to_nan,
    "NaN becomes zero": lambda x, scale: torch_quantize_fp8(x.nan_to_num(), scale),
    "scale ignored": lambda x, scale: torch_quantize_fp8(x),
    "reciprocal": lambda x, scale: torch_quantize_fp8(x if scale is None else x.float() * (1 / scale)),
}


@pytest.mark.parametrize("bug", STATIC_BUGS)
def test_a_static_quantizer_that_is_nearly_right_fails(verify, bug):
    assert failures(verify(STATIC_BUGS[bug], "quantization.fp8"))


def altered(change):
    return lambda x, **options: change(*torch_quantize_fp8_with_scale(x, **options))


def one_step_off(stored, scales):
    stored.view(torch.uint8)[-1, -1] -= 1
    return stored, scales


def misses_the_tail(x, **options):
    head = x.clone()
    head[:, max(x.shape[1] // 16 * 16, 1) :] = 0
    return torch_quantize_fp8_with_scale(x, **options)[0], torch_quantize_fp8_with_scale(head, **options)[1]


def ignoring(name):
    def kernel(x, **options):
        wanted = torch_quantize_fp8_with_scale(x, **options)
        given = torch_quantize_fp8_with_scale(x, **{key: value for key, value in options.items() if key != name})
        return tuple(got.float().to(right.dtype) for got, right in zip(given, wanted, strict=True))

    return kernel


DYNAMIC_BUGS = {
    "one value one step off": altered(one_step_off),
    "scales one ulp off": altered(lambda q, s: (q, s.nextafter(s * 2) if s.is_floating_point() else s)),
    "scales group-major": altered(lambda q, s: (q, s.t().reshape(s.shape))),
    "no scales": altered(lambda q, s: q),
    "no floor under a zero row": altered(lambda q, s: (q, s * (s > 1e-12))),
    "infinity sets the scale": lambda x, **o: torch_quantize_fp8_with_scale(x.nan_to_num(math.nan), **o),
    "tail missed": misses_the_tail,
    "fnuz scaled as fn": ignoring("dtype"),
    "encoding ignored": ignoring("scale_encoding"),
}


@pytest.mark.parametrize("bug", DYNAMIC_BUGS)
def test_a_dynamic_quantizer_that_is_nearly_right_fails(verify, bug):
    assert failures(verify(DYNAMIC_BUGS[bug], "quantization.fp8_with_scale"))


def test_a_quantizer_for_one_group_size_meets_every_hazard_at_that_size(verify):
    def kernel(x, column_major_scales=False, **options):
        return torch_quantize_fp8_with_scale(x, **options)

    traits = {"granularity": {"token_group_64"}, "scale_encoding": {"ue8m0"}, "dtype": {FNUZ}}
    results = verify(
        kernel, "quantization.fp8_with_scale", traits=traits, features={"column_major_scales"}, tags={"determinism"}
    )
    passed = " ".join(result.case.name for result in results if result.status is Status.PASSED)
    assert verdict(results) == []
    assert all(word in passed for word in ("special", "huge", "zeros", "strided", "column-major", "batch invariance"))


def quotients(x):
    return x.float() * (448 / x.float().abs().amax(dim=1, keepdim=True))


def test_another_librarys_quantizer_may_multiply_by_a_reciprocal(verify):
    results = verify(lambda x: quotients(x).clamp(-448, 448).to(FN).float(), "quantize.fp8_token")
    assert verdict(results) == []


@pytest.mark.parametrize("impl", [quotients, lambda x: torch_fp8_token(x) * 0.85], ids=["never rounded", "15% low"])
def test_values_between_fp8_steps_fail_on_every_shape(verify, impl):
    results = verify(impl, "quantize.fp8_token")
    assert failures(results) == results


def unpadded(x, scale, scale_layout):
    values, scales = torch_quantize_nvfp4(x, scale, scale_layout=scale_layout)
    return values, scales if scale_layout == "linear" else scales.view(torch.uint8).clamp_min(1).view(FN)


def by_reciprocal(x, scale, scale_layout):
    values, scales = torch_quantize_nvfp4(x, scale, scale_layout="linear")
    steps = (scales.float() * (1 if scale is None else scale)).repeat_interleave(16, dim=1)
    ordinary = (steps > 1e-20) & (steps < 1e20)
    elements = torch.where(ordinary, x.float() * (1 / steps), unpack_e2m1(values))
    return pack_e2m1(elements), torch_quantize_nvfp4(x, scale, scale_layout=scale_layout)[1]


def flushed(x):
    return x * (x.abs() >= torch.finfo(x.dtype).smallest_normal).where(x.isfinite(), True)


MICROSCALED_BUGS = {
    "mxfp8 ties away from zero": lambda x: torch_quantize_mxfp8(x.float() * (1 + 2**-20)),
    "mxfp8 subnormals flushed": lambda x: torch_quantize_mxfp8(flushed(x)),
    "mxfp4 scale doubles late": lambda x, **o: torch_quantize_mxfp4(x.float() * (1 - 2**-20), **o),
    "mxfp4 NaN hidden": lambda x, **o: torch_quantize_mxfp4(x.nan_to_num(0, math.inf, -math.inf), **o),
    "mxfp4 global scale ignored": lambda x, global_scale, **o: torch_quantize_mxfp4(x, **o),
    "nvfp4 global scale inverted": lambda x, scale, **o: torch_quantize_nvfp4(
        x, None if scale is None else 1 / scale, **o
    ),
    "nvfp4 padding not zero": unpadded,
    "nvfp4 reciprocal": by_reciprocal,
}


@pytest.mark.parametrize("bug", MICROSCALED_BUGS)
def test_a_microscaled_quantizer_that_is_nearly_right_fails(verify, bug):
    assert failures(verify(MICROSCALED_BUGS[bug], f"quantization.{bug.split()[0]}"))


def test_a_quantizer_for_swizzled_scales_alone_meets_the_hazards_in_that_layout(verify):
    traits = {"scale_layout": {"swizzled"}, "has_scale": {True}}
    results = verify(torch_quantize_nvfp4, "quantization.nvfp4", traits=traits, tags={"determinism"})
    passed = " ".join(result.case.name for result in results if result.status is Status.PASSED)
    assert verdict(results) == []
    assert all(word in passed for word in ("special", "huge", "zeros", "strided", "swizzled scales"))
