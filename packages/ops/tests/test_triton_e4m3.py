"""The kernels that take e4m3fn as bytes, on this machine's device as if it had no FP8 instructions."""

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import Status, case_misfits, check_kernel
from tokenspeed_kernel.numerics.definition import get_definition
from tokenspeed_kernel.ops.triton_support import jit, launching, tl
from tokenspeed_kernel.ops.triton_support.e4m3 import decode, for_kernel, halved_fnuz_bytes, with_sticky_bit
from tokenspeed_kernel.platform import Platform, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def without_fp8(device):
    platform = platform_for_device(device)
    Platform.override(attrs.evolve(platform, sm_features=platform.sm_features - {"tensor_core:f8"}))
    assert for_kernel(torch.empty(1, dtype=FN)).dtype == torch.uint8
    yield Platform.get()
    Platform.reset()


@jit()
def _decode_kernel(codes, out):
    places = tl.arange(0, 256)
    tl.store(out + places, decode(tl.load(codes + places), out.dtype.element_ty))


@jit()
def _halve_kernel(codes, out, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * 256 + tl.arange(0, 256)[:, None]
    halves = halved_fnuz_bytes(tl.load(codes + rows * WIDTH + tl.arange(0, WIDTH)[None, :]))
    tl.store(out + rows * 128 + tl.arange(0, 128)[None, :], halves)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_every_byte_decodes_exactly(device, dtype):
    out = torch.empty(256, dtype=dtype, device=device)
    with launching(out):
        _decode_kernel[(1,)](EVERY_BYTE.to(device), out)
    assert_same(out, EVERY_BYTE.view(FN).to(dtype))


@pytest.mark.parametrize("unit", [torch.uint8, torch.uint32])
def test_every_byte_is_halved_whatever_lies_beside_it(device, unit):
    codes = torch.cartesian_prod(EVERY_BYTE, EVERY_BYTE).reshape(1024, 128).to(device)
    for shifted in codes, codes.roll(1, 1):
        out = torch.empty_like(codes)
        with launching(out):
            _halve_kernel[(4,)](shifted.view(unit), out, 128 // unit.itemsize)
        assert_same(out.cpu().view(FNUZ).float() * 2, shifted.cpu().view(FN).float())


@jit()
def _sticky_kernel(x):
    places = tl.arange(0, 1024)
    tl.store(x + places, with_sticky_bit(tl.load(x + places)))


def test_a_sticky_bit_keeps_the_rounding_of_a_value_that_is_truncated_first(device):
    steps = EVERY_BYTE[:127].view(FN).float()
    ties = (steps[1:] + steps[:-1]) / 2
    sizes = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]), torch.zeros(7)])
    x = torch.cat([sizes, -sizes])
    marked = x.to(device, copy=True)
    with launching(marked):
        _sticky_kernel[(1,)](marked)

    def as_on_sm_89(values):
        return (values.cpu().view(torch.int32) & ~0x1FFF).view(torch.float32).to(FN).view(torch.uint8)

    assert not torch.equal(as_on_sm_89(x), x.to(FN).view(torch.uint8))
    assert torch.equal(as_on_sm_89(marked), x.to(FN).view(torch.uint8))


def test_rounding_without_the_instruction_gives_the_same_bytes(device, without_fp8):
    steps = EVERY_BYTE[:127].view(FN).float()
    ties = (steps[1:] + steps[:-1]) / 2
    beyond = torch.tensor([1e-45, 1e-20, 464, 1e30, torch.inf])
    sizes = torch.cat([steps, ties, ties.nextafter(steps[1:]), ties.nextafter(steps[:-1]), beyond])
    x = torch.cat([sizes, -sizes])
    result = tk.quantize_fp8(torch.cat([x, torch.tensor([torch.nan])]).to(device), solution="triton").cpu()
    assert torch.equal(result[:-1].view(torch.uint8), x.clamp(-448, 448).to(FN).view(torch.uint8))
    assert result[-1].float().isnan()


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mm_fp8_scaled", "fp8-channel"),
        ("mm_fp8_blockscale_splitk", "fp8-block"),
        ("bmm_fp8_blockscale", "fp8-block"),
        ("quantize_fp8_with_scale", "bf16"),
        ("rmsnorm_quantize_fp8", "bf16"),
        ("act_and_mul_quantize_fp8", "bf16"),
        ("rope_fp8", "bf16"),
        ("rope_mla", "bf16"),
        ("store_kv_cache_fp8", "bf16"),
        ("mha_prefill_fp8", "fp8"),
        ("mha_decode_balanced_fp8", "bf16-fp8kv"),
        ("mla_decode_balanced_fp8", "fp8"),
    ],
)
def test_kernel_meets_its_definition(device, without_fp8, name, form):
    load_builtin_kernels()
    spec = KernelRegistry.get().get_by_name(f"triton_{name}")
    op = get_definition(spec.family, spec.mode)
    signature = op.formats(without_fp8)[form]
    cases = [case for case in op.cases(spec, signature, without_fp8) if not case_misfits(spec, signature, case)]
    # Far offsets need more memory than parallel workers leave each other. The kernels' own tests cover them.
    cases = [case for case in cases if "2^31" not in case.name]
    assert cases
    for case in cases if device.type == "cuda" else cases[:2]:
        result = check_kernel(spec, signature, case, device=device)
        assert result.status is Status.PASSED, (case.label, result.reason)
