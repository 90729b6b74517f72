"""The PTX that dequantizes weights. Without a GPU, a model of its few instructions runs the text itself."""

import pytest
import torch

from tokenspeed_kernel.ops.gemm.triton.dequant import _dequantize_e2m1
from tokenspeed_kernel.ops.gemm.triton.scaled import _dequantize_int4, _less_zeros
from tokenspeed_kernel.ops.quantization.microscaling import E2M1_VALUES
from tokenspeed_kernel.ops.triton_support import INTERPRETED, jit, launching, ptx_version, tl
from tokenspeed_kernel.platform import platform_for_device

from .ptx_model import run_ptx


@pytest.fixture
def ptx(device, monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_inline_asm", run_ptx)
        return 90
    return ptx_version(platform_for_device(device)) or pytest.skip("needs an NVIDIA GPU, or none")


@jit()
def dequantizing(
    codes, scales, zeros, out, FORMAT: tl.constexpr, PLACE: tl.constexpr, PTX: tl.constexpr, COUNT: tl.constexpr
):
    rows = tl.arange(0, COUNT // 256)[:, None]
    at = rows * 256 + tl.arange(0, 256)[None, :]
    if FORMAT == "int8":
        values = _less_zeros(tl.load(codes + at), tl.load(zeros + rows), True, PTX)
    elif FORMAT == "int4":
        values = _dequantize_int4(tl.load(codes + at), tl.load(scales + at), tl.load(zeros + at), PLACE, PTX)
    else:
        values = _dequantize_e2m1(tl.load(codes + at), tl.load(scales + at), PLACE, PTX)
    tl.store(out + at, values)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(("format", "dtype"), [("int4", torch.bfloat16), ("int4", torch.half), ("fp4", torch.bfloat16)])
def test_four_bit_codes(device, ptx, format, dtype, place):
    rng = torch.Generator().manual_seed(0)
    fours, zeros = (torch.randint(limit, (4096,), generator=rng) for limit in (2**16, 16))
    scales, codes = (torch.randn(4096, generator=rng) / 64).to(dtype), fours >> 4 * place & 15
    values = codes - zeros if format == "int4" else torch.tensor(E2M1_VALUES)[codes & 7] * (1 - codes // 8 * 2)
    out = torch.empty(4096, dtype=dtype, device=device)
    with launching(out):
        operands = (x.to(device) for x in (fours.to(torch.uint16), scales, zeros.char()))
        dequantizing[(1,)](*operands, out, format, place, ptx, 4096)
    assert torch.equal(out.cpu(), (values * scales.double()).to(dtype))


def test_every_int8_less_every_zero_point(device, ptx):
    every, out = torch.arange(-128, 128, device=device), torch.empty(256, 256, device=device)
    for zeros, part in zip(every.char().split(16), out.split(16), strict=True):
        with launching(out):
            dequantizing[(1,)](every.byte().repeat(16), None, zeros, part, "int8", 0, ptx, 4096)
    assert torch.equal(out, (every - every[:, None]).float())
