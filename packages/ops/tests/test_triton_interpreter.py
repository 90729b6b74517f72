"""The corrected interpreter rounds and computes narrow floats as a GPU does. On a GPU, this checks that claim."""

import pytest
import torch

from tokenspeed_kernel.ops.triton_support import jit, launching, tl

pytest.importorskip("triton")


@jit()
def multiply_add(x, out, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        values = tl.load(x + offsets)
        tl.store(out + offsets, tl.where(values < 0, values * values, values + 1.5))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float8_e4m3fn),
        (torch.float32, torch.float8_e4m3fnuz),
    ],
)
def test_arithmetic_and_casts_match_torch(device, source, target):
    if target == torch.float8_e4m3fnuz and device.type == "cuda" and not torch.version.hip:
        pytest.skip("NVIDIA GPUs have no e4m3fnuz")
    x = torch.randn(2048, generator=torch.Generator().manual_seed(0)).to(device, source)
    out = torch.empty_like(x, dtype=target)
    with launching(x):
        multiply_add[(1,)](x, out, len(x), 256)
    assert torch.equal(out.float(), torch.where(x < 0, x * x, x + 1.5).to(target).float())


@jit()
def negate_and_clamp(x, out, wanted, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=(offsets < BLOCK - 1) & (tl.program_id(0) < wanted), other=0.25)
    tl.store(out + offsets, tl.clamp(-values, tl.full((), -1.0, values.dtype), tl.full((), 0.5, values.dtype)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("wanted", [0, 2])
def test_negating_and_clamping_under_a_mask_with_a_scalar_part(device, dtype, wanted):
    x = torch.linspace(-2, 2, 64).to(device, dtype)
    out = torch.empty_like(x)
    with launching(x):
        negate_and_clamp[(1,)](x, out, wanted, 64)
    x[63 if wanted else 0 :] = 0.25
    assert torch.equal(out, (-x).clamp(-1.0, 0.5))
