"""What `apply_rope`, `apply_rope_mla` and `store_kv_cache` do with their arguments."""

from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.harness.memory import bits
from tokenspeed_kernel.ops.core.aliasing import may_share_elements
from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.profiling import ShapeCapture
from tokenspeed_kernel.registry import KernelRegistry, Priority, load_builtin_kernels, register_kernel

FP8, SIZE = torch.float8_e4m3fn, 16
SOLUTIONS = pytest.mark.parametrize("solution", ["reference", "triton"])


@pytest.fixture
def normal(device):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)


@pytest.fixture
def ints(device):
    return lambda *values, dtype=torch.int64: torch.tensor(values, dtype=dtype, device=device)


@pytest.fixture
def table(normal):
    angles = normal(9, SIZE // 2) * 3
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def same(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def rotated(positions, x, table, solution="reference"):
    return tk.apply_rope(positions, x.clone(), x.clone(), SIZE, table, solution=solution)[0]


@pytest.mark.parametrize(("is_neox", "expected"), [(True, [-3, 2, 1, 4, 5]), (False, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_of_the_first_pair(device, ints, is_neox, expected):
    table, q = torch.tensor([[0.0, 1, 1, 0]], device=device), torch.tensor([[1.0, 2, 3, 4, 5]], device=device)
    for result in tk.apply_rope(ints(0), q, q.clone(), 5, table, is_neox):
        assert result.tolist() == [expected]


@SOLUTIONS
def test_columns_of_a_projection_are_rotated_and_stored_where_they_lie(normal, ints, table, solution):
    qkv, cache, positions = normal(2, 7 * SIZE, dtype=torch.bfloat16), normal(3, 2, 5, 2, SIZE), ints(8, 3)
    cache = cache.bfloat16()
    (q, k, v), expected, stored = qkv.split([3 * SIZE, 2 * SIZE, 2 * SIZE], dim=1), qkv.clone(), cache.clone()
    expected[:, : 5 * SIZE] = rotated(positions, qkv[:, : 5 * SIZE], table, solution)
    stored[2, :, 1] = expected[1, 3 * SIZE :].view(2, 2, SIZE)

    fused = tk.FusedSetKVBufferArg(v, cache[:, 0], cache[:, 1], None, None, ints(-1, 11))
    result = tk.apply_rope(positions, q, k, SIZE, table, fused_set_kv_buffer_arg=fused, solution=solution)

    assert result[0] is q and result[1] is k
    assert same(qkv, expected) and same(cache, stored)


def test_an_output_leaves_its_input_alone(normal, ints, table):
    q, k, out, positions = normal(2, 3 * SIZE), normal(2, 1, SIZE), normal(2, 3, SIZE), ints([4], [7])
    before, expected = q.clone(), [rotated(positions, x, table) for x in (q, k)]
    result = tk.apply_rope(positions, q, k, SIZE, table, q_rope_out=out, solution="reference")
    assert result[0] is out and result[1] is k
    assert same(q, before) and same(out.flatten(1), expected[0]) and same(k, expected[1])


@SOLUTIONS
@pytest.mark.parametrize("overlap", ["q is k", "swapped", "shifted", "v is k"])
def test_every_input_is_read_before_anything_is_written(normal, ints, table, overlap, solution):
    rows, positions, cache = normal(3, SIZE), ints(2, 5), normal(2, 2, SIZE)
    q = rows[:2]
    k = q if overlap == "q is k" else normal(2, SIZE)
    before, expected = k.clone(), [rotated(positions, x, table, solution) for x in (q, k)]
    options = {
        "q is k": {"k_rope_out": normal(2, SIZE)},
        "swapped": {"q_rope_out": k, "k_rope_out": q},
        "shifted": {"q_rope_out": rows[1:]},
        "v is k": {"fused_set_kv_buffer_arg": tk.FusedSetKVBufferArg(k, *cache, None, None, ints(0, 1))},
    }
    result = tk.apply_rope(positions, q, k, SIZE, table, solution=solution, **options.get(overlap, {}))
    assert all(map(same, result, expected))
    assert overlap != "v is k" or same(cache, torch.stack([expected[1], before]))


@SOLUTIONS
def test_slots_can_be_moved_within_a_cache(normal, ints, solution):
    k, v = cache = normal(2, 3, 2, SIZE)
    expected = cache[:, [0, 0, 1]]
    tk.store_kv_cache(k[:2], v[:2], k, v, ints(1, 2), solution=solution)
    assert same(cache, expected)


VIEWS = st.tuples(st.integers(0, 20), st.lists(st.tuples(st.integers(1, 4), st.integers(0, 16)), max_size=3))


@given(VIEWS, VIEWS)
def test_views_that_share_an_element_are_never_called_apart(first, second):
    memory = torch.arange(200)
    a, b = (memory.as_strided([n for n, _ in axes], [s for _, s in axes], start) for start, axes in (first, second))
    assert may_share_elements(a, b) or set(a.flatten().tolist()).isdisjoint(b.flatten().tolist())


def test_interleaved_views_are_called_apart():
    fused, per_head = torch.empty(4, 96), torch.empty(4, 5, 3, 8)
    for a, b in (fused[:, :64], fused[:, 64:]), (per_head[:, :, 0], per_head[:, :, 2]):
        assert not may_share_elements(a, b) and not may_share_elements(b, a)


@pytest.mark.parametrize("source", [(6,), (2, 3)])
@pytest.mark.parametrize("cache", [(10, 6), (10, 2, 3), (2, 5, 2, 3)])
def test_every_form_of_source_and_cache(normal, ints, source, cache):
    k, v, caches = normal(3, *source), normal(3, *source), normal(2, *cache)
    expected = caches.clone()
    expected.view(2, 10, 6)[:, [7, 0]] = torch.stack([k, v]).flatten(2)[:, [0, 2]]
    assert tk.store_kv_cache(k, v, *caches, ints(7, 10, 0, dtype=torch.int32), solution="reference") is None
    assert same(caches, expected)


@SOLUTIONS
@pytest.mark.parametrize("dtype", [torch.bfloat16, *FP8_MAX])
def test_a_store_without_conversion_copies_every_bit_pattern(device, ints, dtype, solution):
    patterns = torch.arange(256, device=device, dtype=torch.uint8).repeat_interleave(dtype.itemsize)
    x = patterns.view(dtype)[None]
    caches = torch.zeros(2, 1, 256, device=device).to(dtype)
    tk.store_kv_cache(x, x, *caches, ints(0), solution=solution)
    assert same(caches[0], x) and same(caches[1], x)


@pytest.mark.parametrize("dtype", FP8_MAX)
def test_fp8_saturates_and_each_scale_applies_alone(device, ints, dtype):
    x, caches = torch.tensor([[-1e-9, 3.0, 1e6]], device=device), torch.zeros(2, 1, 3, device=device).to(dtype)
    scale = torch.tensor(0.5, device=device, dtype=torch.float64)
    tk.store_kv_cache(x, x, *caches, ints(0), v_scale=scale)
    assert caches.float().tolist() == [[[0, 3, FP8_MAX[dtype]]], [[0, 6, FP8_MAX[dtype]]]]


@SOLUTIONS
def test_the_fused_store_gives_the_bits_of_two_calls(normal, ints, table, solution):
    (q, k, v), positions, slots = normal(3, 2, 4, SIZE, dtype=torch.bfloat16), ints(1, 6), ints(4, 2)
    fused, apart = normal(2, 2, 3, 4, SIZE).to(FP8).expand(2, -1, -1, -1, -1, -1).clone()
    tk.store_kv_cache(rotated(positions, k, table, solution), v, *apart, slots, k_scale=0.3, solution=solution)
    store = tk.FusedSetKVBufferArg(v, *fused, 0.3, None, slots)
    tk.apply_rope(positions, q, k, SIZE, table, True, store, solution=solution)
    assert same(fused, apart)


@pytest.mark.parametrize(("k_scale", "v_scale"), [(0.02, None), (None, 3.0), (0.02, 3.0)])
def test_decode_reads_an_fp8_store_back_with_the_same_scales(device, normal, ints, k_scale, v_scale):
    q, (k, v) = normal(1, 4, 64, dtype=torch.bfloat16), normal(2, 13, 2, 64, dtype=torch.bfloat16)
    pages, scales = ints([3, 0, 4, 1], dtype=torch.int32), {"k_scale": k_scale, "v_scale": v_scale}
    slots = (pages.T * 4 + torch.arange(4, device=device)).flatten()[:13]
    caches = torch.full((2, 5, 4, 2, 64), torch.nan, device=device).to(FP8)
    solution = None if device.type == "cuda" else "reference"

    tk.store_kv_cache(k, v, *caches, slots, **scales, solution=solution)
    out = tk.mha_decode_with_kvcache(q, *caches, pages, ints(13, dtype=torch.int32), 16, 1, **scales, solution=solution)

    keys, values = (x.float().repeat_interleave(2, dim=1) for x in (k, v))
    expected = torch.einsum("ht,thd->hd", torch.einsum("hd,thd->ht", q[0].float() / 8, keys).softmax(-1), values)
    assert (out[0] - expected).norm() < 0.08 * expected.norm()  # FP8 rounds by up to 1 / 16


@SOLUTIONS
def test_a_slot_number_past_32_bits(device, normal, ints, solution):
    """Only the ends of the cache are ever touched, so on a CPU it takes no memory."""
    slots, x = 2**31 + 8, normal(2, 1).to(FP8)
    caches = torch.empty((2, slots, 1), dtype=FP8, device=device)
    bits(caches)[:, :8], bits(caches)[:, -8:] = 0, 0
    tk.store_kv_cache(x, x, *caches, ints(slots - 1, 2**32 + 1), solution=solution)
    assert same(caches[:, -1], x[0].expand(2, 1)) and not bits(caches)[:, :8].any()


@SOLUTIONS
def test_a_position_far_outside_the_table_spoils_only_its_token(normal, ints, table, solution):
    q = normal(3, SIZE)
    result = rotated(ints(2**40, 4, -(2**40)), q, table, solution)
    assert same(result[1:2], rotated(ints(4), q[1:2], table, solution))


@pytest.mark.parametrize("key_heads", [(), (1,), (3,)])
def test_latent_results_have_the_nope_part_first(normal, ints, table, key_heads):
    positions, q_rope, q_nope = ints(3, 8), normal(2, 3, SIZE), normal(2, 3, 5)
    k_rope, k_nope = normal(2, *key_heads, SIZE), normal(2, *key_heads, 5)
    out = normal(2, *key_heads, SIZE).to(FP8)
    options = {"quant_scale_q": 4, "quant_scale_kv": q_rope.new_tensor(0.5), "k_rope_out": out, "solution": "reference"}

    query, key = tk.apply_rope_mla(positions, q_rope, k_rope, q_nope, k_nope, table, **options)

    for result, nope, rope, scale in (query, q_nope, q_rope, 4), (key, k_nope, k_rope, 0.5):
        assert same(result, (torch.cat([nope, rotated(positions, rope, table)], dim=-1) * scale).to(FP8))
    assert same(out, key[..., 5:])


def test_nothing_is_launched_for_no_tokens_and_nothing_stored_in_no_slots(normal, ints, table):
    none, x, caches = normal(0, 2, SIZE), normal(1, 2, SIZE), normal(2, 4, 2, SIZE)
    fused, missing = tk.FusedSetKVBufferArg(none, *caches, None, None, ints()), {"override": "no such kernel"}
    assert tk.apply_rope(ints(), none, none, SIZE, table, True, fused, **missing)[0] is none
    tk.store_kv_cache(none, none, *caches, ints(), **missing)
    tk.store_kv_cache(x, x, none, none, ints(0), **missing)
    results = tk.apply_rope_mla(ints(), none, none[:, 0], none, none[:, 0], table, **missing)
    assert [(result.shape, result.dtype) for result in results] == [((0, 2, 2 * SIZE), FP8), ((0, 2 * SIZE), FP8)]

    expected, fused = rotated(ints(3), x, table), tk.FusedSetKVBufferArg(x.clone(), none, none, None, None, ints(0))
    assert same(tk.apply_rope(ints(3), x, x.clone(), SIZE, table, True, fused, solution="reference")[0], expected)


@pytest.mark.parametrize("heads", [(), (1,)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_parameters_and_inference_mode(normal, ints, table, mode, heads):
    q, k, v, k_cache, v_cache = (torch.nn.Parameter(normal(1, *heads, SIZE)) for _ in range(5))
    expected, table = rotated(ints(5), k.detach(), table), torch.nn.Parameter(table)
    with mode():
        fused = tk.FusedSetKVBufferArg(v, k_cache, v_cache, None, None, ints(0))
        tk.apply_rope(ints(5), q, k, SIZE, table, True, fused, solution="reference")
        assert same(k_cache, expected)
        tk.store_kv_cache(v, k, k_cache, v_cache, ints(0), solution="reference")
        q = q.view(1, 1, SIZE)
        assert not tk.apply_rope_mla(ints(5), q, k, q, k, table, solution="reference")[0].requires_grad
    assert same(k_cache, v) and same(v_cache, expected)


@pytest.mark.parametrize("features", [set(), {"pdl"}])
def test_a_kernel_gets_the_callers_memory_and_only_the_hints_it_declares(normal, ints, table, features):
    load_builtin_kernels()
    signatures, calls = KernelRegistry.get().get_by_name("torch_rope").format_signatures, []
    declared = {"solution": "spy", "signatures": signatures, "features": features, "priority": Priority.PLUGIN}
    register_kernel("embedding", "rope", name="spy", **declared)(lambda **call: calls.append(call))
    (q, k, v), caches = normal(2, 3 * SIZE).chunk(3, dim=1), normal(4, 2, SIZE).to(FP8).unbind(1)
    try:
        fused = tk.FusedSetKVBufferArg(v, *caches, 2, None, ints(0, 1))
        tk.apply_rope(ints(0, 1), q, k, SIZE, table, True, fused, enable_pdl=True)
    finally:
        KernelRegistry.reset()
    (call,) = calls
    assert call["q_out"] is call["q"] and call["k_out"] is call["k"]
    assert [call[name].data_ptr() for name in "qkv"] == [x.data_ptr() for x in (q, k, v)]
    assert call["k_cache"].shape == (4, 1, 1, SIZE) and type(call["k_scale"]) is float
    assert ("enable_pdl" in call) == bool(features)


def test_recorded_shapes(normal, ints, table, monkeypatch):
    shapes = {}
    monkeypatch.setattr(
        ShapeCapture, "record", lambda _, family, mode, name, dtype, shape: shapes.update({mode: shape})
    )
    for family in "embedding", "kvcache":
        monkeypatch.setattr(f"tokenspeed_kernel.ops.{family}.kernel_scope", lambda *_, **__: torch.no_grad())
    q, k, at = normal(1, 3, SIZE), normal(1, 2, SIZE), ints(0)
    tk.apply_rope(at, q, k, SIZE, table, solution="reference")
    tk.apply_rope_mla(at, q, k, q[..., :5], k[..., :5], table, solution="reference")
    tk.store_kv_cache(k, k, *normal(2, 1, 4, 2, SIZE), at, solution="reference")
    heads = {"tokens": 1, "num_q_heads": 3, "num_kv_heads": 2}
    assert shapes == {
        "rope": heads | {"head_size": SIZE},
        "rope_mla": heads | {"rotary_dim": SIZE, "nope_dim": 5},
        "store_kv_cache": {"tokens": 1, "num_kv_heads": 2, "head_dim": SIZE, "page_size": 4},
    }


@pytest.mark.parametrize(
    ("model", "name", "is_neox", "rotary_dim"),
    [("llama", "Llama", True, 32), ("gpt_neox", "GPTNeoX", True, 8), ("cohere", "Cohere", False, 32)],
)
def test_agrees_with_transformers(device, normal, ints, model, name, is_neox, rotary_dim):
    transformers = pytest.importorskip("transformers", minversion="5.0")
    module = import_module(f"transformers.models.{model}.modeling_{model}")
    config = getattr(transformers, f"{name}Config")(hidden_size=96, num_attention_heads=3)
    (q, k), positions = normal(2, 2, 3, 32), ints(1, 700)
    cos, sin = getattr(module, f"{name}RotaryEmbedding")(config).to(device)(q, torch.arange(701, device=device)[None])
    assert cos.shape[-1] == rotary_dim
    theirs = module.apply_rotary_pos_emb(q[None], k[None], cos[:, positions], sin[:, positions], unsqueeze_dim=2)

    once = slice(rotary_dim // 2) if is_neox else slice(None, None, 2)  # They hold each angle for both its channels.
    ours = tk.apply_rope(positions, q.clone(), k.clone(), 32, torch.cat([cos[0, :, once], sin[0, :, once]], 1), is_neox)

    torch.testing.assert_close(ours, tuple(x[0] for x in theirs), rtol=0, atol=2e-6)
