"""A compiler that loses sight of the keys' alignment still gives right answers, but reads them one at a time."""

import pytest

from tokenspeed_kernel.compiling import compile_kernels
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels

pytest.importorskip("triton")


def test_balanced_decode_reads_its_keys_ahead():
    load_builtin_kernels()
    spec = KernelRegistry.get().get_by_name("triton_mha_decode_balanced")
    shape = {"batch": 2, "kv_len": 512, "num_q_heads": 8, "num_kv_heads": 2, "head_dim": 128, "page_size": 64}
    (build,) = compile_kernels([spec], ["sm_90"], shapes=[shape], processes=1)
    assert not build.failures
    two_tiles_of_keys_and_values = 2 * 2 * 64 * 128 * 2
    assert build.launches[0].call.startswith("bf16")
    assert build.launches[0].shared_memory >= two_tiles_of_keys_and_values
