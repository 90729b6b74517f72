"""Outputs that share an element are refused, and outputs that only take turns in one allocation are not."""

import itertools
import random

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.aliasing import share_memory
from tokenspeed_kernel.ops.layernorm.triton import rmsnorm_fused_parallel

X, W, SLOTS = torch.arange(32.0).view(4, 8), torch.ones(8), torch.arange(4)
REFERENCE = {"override": "reference"}


def fused(k_out, k_cache, v_cache):
    store = tk.FusedSetKVBufferArg(X, k_cache, v_cache, None, None, SLOTS)
    tk.apply_rope(SLOTS, X, X, 8, X, True, store, X.clone(), k_out, **REFERENCE)


def latent(a, b):
    parts = [X[:, None]] * 4
    tk.apply_rope_mla(SLOTS, *parts, X, q_rope_out=a[:, None], k_nope_out=b[:, None], **REFERENCE)


def merge(a, b):
    tk.attn_merge_state(a[..., None], b, X[..., None], X, inplace=True, **REFERENCE)


# Each writes two outputs of X's shape, which the key names.
CALLS = {
    "q and k": lambda a, b: tk.apply_rope(SLOTS, a, b, 8, X, **REFERENCE),
    "q_rope_out and k_rope_out": lambda a, b: tk.apply_rope(SLOTS, X, X, 8, X, True, None, a, b, **REFERENCE),
    "k_rope_out and v_buffer": lambda a, b: fused(a, X.clone(), b),
    "k_buffer and v_buffer": lambda a, b: fused(X.clone(), a, b),
    "q_rope_out and k_nope_out": latent,
    "k_dst and v_dst": lambda a, b: tk.store_kv_cache(X, -X, a, b, SLOTS, **REFERENCE),
    "out and residual_out": lambda a, b: tk.rmsnorm(X, W, 1e-6, X, a, residual_out=b, **REFERENCE),
    "output1 and output2": lambda a, b: rmsnorm_fused_parallel(X, W, a, -X, W, b, 1e-6),
    "out_a and lse_a": merge,
}


def pool_for(names):
    return torch.ones(13, 8).to(torch.float8_e4m3fn if CALLS[names] is latent else torch.float32)


@pytest.mark.parametrize("names", CALLS)
def test_outputs_may_take_turns_but_not_overlap(names):
    call, pool = CALLS[names], pool_for(names)
    a, b = pool[0:8:2], pool[1:9:2]
    expected = a.clone(), b.clone()
    call(*expected)
    call(a, b)
    assert torch.equal(a.float(), expected[0].float()) and torch.equal(b.float(), expected[1].float())
    before = pool.clone()
    for other in a, pool[6::2], pool[3:7]:
        with pytest.raises(ValueError, match=f"{names} share memory"):
            call(a, other)
    assert torch.equal(pool.float(), before.float())


@pytest.mark.parametrize("names", [name for name in CALLS if name != "k_rope_out and v_buffer"])
def test_a_trace_refuses_them_too(names):
    torch.compiler.reset()
    compiled = torch.compile(lambda pool: CALLS[names](pool[:4], pool[3:7]), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match=f"{names} share memory"):
        compiled(pool_for(names))


def bytes_of(x):
    offsets = torch.arange(512).as_strided(x.shape, x.stride(), x.storage_offset()) * x.itemsize
    return {offset + byte for offset in offsets.flatten().tolist() for byte in range(x.itemsize)}


def test_share_memory_is_exact():
    rng, pool = random.Random(0), torch.zeros(512, dtype=torch.uint8)

    def view():
        shape = [rng.choice([0, *[1, 2, 3, 4] * 4]) for _ in range(rng.randrange(4))]
        typed = pool.view(rng.choice([torch.uint8, torch.int16, torch.int32]))
        return typed.as_strided(shape, [rng.randrange(12) for _ in shape], rng.randrange(12))

    views = [(x, bytes_of(x)) for x in (view() for _ in range(60))]
    for (a, a_bytes), (b, b_bytes) in itertools.product(views, views):
        assert share_memory(a, b) == bool(a_bytes & b_bytes)
    wrapped = torch.from_dlpack(pool[8:])
    assert share_memory(pool[::2], wrapped[::2]) and not share_memory(pool[1::2], wrapped[::2])
    assert not share_memory(*(torch.empty(4, device="meta") for _ in range(2)))
