"""Outputs that share an element are refused, and outputs that only take turns in one allocation are not."""

import itertools
import random

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.core.aliasing import share_memory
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


def rope_and_store(solution, q, k, table, v, q_out, k_out, k_cache, v_cache):
    slots = torch.tensor([3, 0, 1, 2], device=q.device)
    store = tk.FusedSetKVBufferArg(v, k_cache, v_cache, None, None, slots)
    tk.apply_rope(slots, q, k, 8, table, True, store, q_out, k_out, solution=solution)


def store(solution, k, v, k_cache, v_cache):
    tk.store_kv_cache(k, v, k_cache, v_cache, torch.tensor([3, 0, 1, 2], device=k.device), solution=solution)


def parallel(solution, x1, w1, x2, w2, out1, out2):
    rmsnorm_fused_parallel(x1, w1[1], out1, x2, w2[1], out2, 1e-6)


def add_and_norm(solution, x, w, residual, out, total):
    tk.rmsnorm(x, w[1], 1e-6, residual, out, residual_out=total, solution=solution)


# How many matrices each reads, and then how many it writes.
READS_AND_WRITES = {rope_and_store: (4, 4), store: (2, 2), parallel: (4, 2), add_and_norm: (3, 2)}


@pytest.mark.parametrize("call", READS_AND_WRITES)
@pytest.mark.parametrize("solution", ["reference", "triton"])
def test_any_output_may_overlap_any_input(device, call, solution):
    reads, writes = READS_AND_WRITES[call]
    for read, written, shift in itertools.product(range(reads), range(reads, reads + writes), (0, 1)):
        pool = torch.randn(reads + writes, 5, 8, device=device)
        tensors = list(pool[:, :4])
        tensors[read] = pool[written, shift : shift + 4]
        expected = [x.clone() for x in tensors]
        call(solution, *expected)
        call(solution, *tensors)
        torch.testing.assert_close(tensors[reads:], expected[reads:], msg=f"{read} in {written}, {shift} rows on")


@pytest.mark.parametrize(
    ("call", "read", "written"), [(parallel, 2, 0), (parallel, 3, 0), (store, 1, 0), (rope_and_store, 3, 2)]
)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_output_may_overlap_a_later_input(call, read, written, backend):
    def run(inputs, outputs):
        call("reference", *inputs[:read], outputs[written][:], *inputs[read + 1 :], *outputs)

    torch.compiler.reset()
    reads, writes = READS_AND_WRITES[call]
    inputs, pool = [torch.randn(4, 8) for _ in range(reads)], torch.randn(writes, 4, 8)
    expected = pool.clone()
    run(inputs, list(expected))
    torch.compile(run, fullgraph=True, backend=backend)(inputs, list(pool))
    torch.testing.assert_close(pool, expected)


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("solution", ["reference", "triton"])
def test_slots_and_scales_are_read_before_a_cache_overwrites_them(device, fuses, solution):
    def caches_after(are_inside):
        caches = torch.zeros(2, 2, 16, dtype=torch.uint8, device=device)
        slots, scale = caches[0, 0].view(torch.int32)[:2], caches[0, 1].view(torch.float32)[:1]
        slots[1], scale[0] = 1, 2
        slots, scale = (slots, scale) if are_inside else (slots.clone(), scale.clone())
        x, targets = X.view(2, 16).to(device), caches.view(torch.float8_e4m3fn)
        if fuses:
            store = tk.FusedSetKVBufferArg(x, *targets, None, scale, slots)
            tk.apply_rope(slots, x.clone(), x.clone(), 16, x / 32, True, store, solution=solution)
        else:
            tk.store_kv_cache(x, x, *targets, slots, k_scale=None, v_scale=scale, solution=solution)
        return caches

    assert caches_after(True).equal(caches_after(False))
