"""Batches of 1 to 64 share a few compiled kernels. This needs Triton's compiler, so the file also runs as a script."""

import json
import os
import subprocess
import sys
import types

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.platform import builtin_platform

triton = pytest.importorskip("triton")
FP8 = torch.float8_e4m3fn


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(tokens):
    weight, scales = empty(2048, 4096, dtype=FP8), empty(16, 32, dtype=torch.float32)
    tk.mm(empty(tokens, 4096), weight, B_scales=scales, block_size=[128, 128], override="triton")


def experts(tokens):
    """Qwen3-30B-A3B's layer in MXFP4."""
    w = types.SimpleNamespace(top_k=8)
    for name, rows, columns in ("w13_weight", 1536, 2048), ("w2_weight", 2048, 768):
        setattr(w, name, empty(128, rows, columns // 2, dtype=torch.uint8))
        setattr(w, f"{name}_scale", empty(128, rows, columns // 32, dtype=torch.uint8))
    tk.moe_apply(tk.moe_plan("mxfp4", solution="triton"), empty(tokens, 2048), w, empty(tokens, 128))


def decoder(tokens):
    """The rest of a decoder at Llama-3-8B's sizes."""
    x, gate_up, ids = empty(tokens, 4096), empty(tokens, 28672), empty(tokens, dtype=torch.int32)
    q, k, v = empty(tokens, 6144).split([4096, 1024, 1024], dim=1)
    caches, table = empty(2, 9, 64, 8, 128, dtype=FP8), empty(99, 128, dtype=torch.float32)
    tk.rmsnorm_quantize_fp8(x, empty(4096), 1e-5, x, group_size=128, solution="triton")
    tk.act_and_mul_quantize_fp8(gate_up, "gelu", solution="triton")
    tk.apply_rope_mla(ids, *[empty(tokens, 16, 128)] * 4, table, False, FP8, solution="triton")
    tk.qk_rmsnorm(q, k, empty(128), empty(128), 1e-5, solution="triton")
    store = tk.FusedSetKVBufferArg(v, *caches, None, None, ids)
    tk.apply_rope(ids, q, k, 128, table, fused_set_kv_buffer_arg=store, solution="triton")
    tk.store_kv_cache(k, v, *caches, ids, solution="triton")
    tk.hadamard_transform(empty(tokens, 128), solution="triton")
    tk.argmax(empty(tokens, 128256), solution="triton")
    tk.sample(empty(tokens, 128256), top_k=ids, top_p=0.9, seed=tokens, offset=tokens, solution="triton")


def dense_cache(length):
    """[B, H, L, D], with and without a table."""
    cache, lengths = empty(2, 8, length, 128).transpose(1, 2), empty(2, dtype=torch.int64)
    q, offsets, options = empty(2, 32, 128), empty(3, dtype=torch.int64), {"cache_leftpad": lengths}
    for table in None, empty(2, 1, dtype=torch.int32):
        tk.mha_decode_with_kvcache(q, cache, cache, table, lengths, length, 1, **options)
        tk.mha_extend_with_kvcache(q, offsets, None, cache, cache, table, lengths, 1, length, True, **options)


def appended(size):
    """All vary at once: the batch, the new tokens, a dense cache's length, a table's width and the positions."""
    q, k, lengths = empty(size, size, 32, 128), empty(size, size, 8, 128), empty(size, dtype=torch.int32)
    cache, angles = empty(size, size, 8, 128), empty(size, 64)
    for table in None, empty(size, size, dtype=torch.int32):
        tk.append_kv_cache(k, k, cache, empty(*cache.shape), lengths, table, q=q, rotary_cos=angles, rotary_sin=angles)


def new_variants(call):
    """How many the sizes 1 to 63 add to those of 64."""
    variants = set()

    def skip_the_compile(*, fn, key, **_):
        variants.add((fn.name, str(key)))
        return True

    triton.knobs.runtime.jit_cache_hook = skip_the_compile
    call(64)
    first = len(variants)
    for tokens in range(1, 64):
        call(tokens)
    return first, len(variants) - first


def test_small_batches_share_their_kernels():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr[-4000:]
    counts = json.loads(child.stdout)
    for name, most in ("product", 10), ("experts", 12), ("decoder", 4), ("dense_cache", 0), ("appended", 0):
        first, added = counts[name]
        assert first and added <= most, counts


if __name__ == "__main__":
    from tokenspeed_kernel.compiling.driver import OfflineDriver

    OfflineDriver(builtin_platform("h100")).install()
    calls = product, experts, decoder, dense_cache, appended
    print(json.dumps({call.__name__: new_variants(call) for call in calls}))
