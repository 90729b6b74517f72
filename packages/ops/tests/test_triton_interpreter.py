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
