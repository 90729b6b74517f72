"""A reference that runs on a GPU unasked says why. Without a GPU, the CPU plays one."""

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import ArchVersion, Platform, builtin_platform
from tokenspeed_kernel.registry import KernelRegistry


@pytest.fixture(autouse=True)
def fresh():
    KernelRegistry.reset()
    yield
    Platform.reset()
    KernelRegistry.reset()


def decode(device, batch=1, **options):
    q, cache = (torch.zeros(*shape, 640, device=device).bfloat16() for shape in [(batch, 2), (1, 16, 2)])
    paging = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([[0]] * batch, [9] * batch))
    tk.mha_decode_with_kvcache(q, cache, cache, *paging, 16, 1, **options)


def test_a_size_that_no_kernel_takes_is_named_once(device, caplog):
    if device.type == "cpu":
        decode(device)
        Platform.override(builtin_platform("h100"))
    decode(device, solution="reference")
    decode(device, override="torch_mha_decode")
    assert not caplog.messages
    for batch in 1, 1, 40:
        decode(device, batch)
    (warning,) = caplog.messages
    assert "runs its reference torch_mha_decode" in warning and "head_dim=640" in warning and len(warning) < 600


def test_a_gpu_that_is_too_old_is_named_once_for_all_ops(device, caplog):
    turing = {"arch_version": ArchVersion(7, 5), "runtime_features": {"runtime:cuda_graph"}}
    Platform.override(attrs.evolve(builtin_platform("a100"), **turing))
    x = torch.ones(2, 64, device=device).half()
    tk.rmsnorm(x, x[0], 1e-6)
    tk.silu_and_mul(x)
    assert tk.moe_plan("unquant", torch.float16)["solution"] == "reference"
    (warning,) = caplog.messages
    assert "lib:triton (needs compute capability 8.0 or later)" in warning
