"""With every built-in kernel installed, a call that none fits is still refused in a few lines."""

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import Platform, builtin_platform


@pytest.fixture
def h100():
    Platform.override(builtin_platform("h100"))
    yield
    Platform.reset()


def test_fp8_blocks_of_32_are_told_what_the_kernels_of_this_gpu_need(h100):
    a, b = (torch.ones(rows, 256).to(torch.float8_e4m3fn) for rows in (8, 384))
    scales = {"A_scales": torch.ones(8, 8), "B_scales": torch.ones(12, 8)}
    with pytest.raises(tk.NoKernelFoundError) as raised:
        tk.mm(a, b, **scales, block_size=[32, 32], quant="mxfp8", out_dtype=torch.bfloat16)
    message = str(raised.value)
    assert "scale block is (32, 32), needs (128, 128)" in message and "tskernel explain gemm.mm" in message
    assert "aiter" not in message and "fnuz" not in message
    assert len(message) < 800 and len(message.splitlines()) <= 5
