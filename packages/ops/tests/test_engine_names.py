"""The module paths from which tokenspeed-kernel's engines import the norms, activations and KV stores."""

import pytest
import torch
import torch.nn.functional as F

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.activation import triton as activation
from tokenspeed_kernel.ops.kvcache import triton as kvcache
from tokenspeed_kernel.ops.layernorm import triton as layernorm


def test_the_names_are_the_public_ops():
    assert (layernorm.rmsnorm, layernorm.qk_rmsnorm) == (tk.rmsnorm, tk.qk_rmsnorm)
    assert (activation.silu_and_mul, activation.swiglu_oai) == (tk.silu_and_mul, tk.swiglu_oai)
    assert kvcache.store_kv_cache is tk.store_kv_cache


def test_two_norms_of_one_projection_in_place(device):
    first, second = torch.randn(3, 80, device=device).split([48, 32], dim=1)
    weights = torch.randn(48, device=device), torch.randn(32, device=device)
    expected = [F.rms_norm(x, w.shape, w, 1e-6) for x, w in zip((first, second), weights, strict=True)]
    assert layernorm.rmsnorm_fused_parallel(first, weights[0], first, second, weights[1], second, 1e-6) is None
    torch.testing.assert_close([first, second], expected)


@pytest.mark.parametrize(("limit", "value"), [(0.0, 400.0), (16.0, 256.0)])
def test_swiglu_with_packed_scales(device, limit, value):
    values, scales = activation.fused_swiglu_fp8_ue8m0(torch.full((3, 1280), 20.0, device=device), limit)
    assert (scales.dtype, scales.shape, scales.stride()) == (torch.int32, (3, 2), (1, 4))
    assert scales.tolist() == [[0x7F7F7F7F, 0x7F]] * 3
    assert (values.float() == torch.tensor(value).to(values.dtype).item()).all()


def test_fp8_store_applies_each_scale_alone(device):
    k = torch.full((2, 32), 6.0, device=device)
    caches = torch.zeros(2, 2, 4, 2, 16, device=device).to(torch.float8_e4m3fn)
    kvcache.fused_fp8_set_kv_buffer(k, k, *caches, torch.tensor([5, -1], device=device), k_scale=2.0, page_size=4)
    assert caches.float().sum((3, 4)).flatten(1).tolist() == [[0] * 5 + [96, 0, 0], [0] * 5 + [192, 0, 0]]
