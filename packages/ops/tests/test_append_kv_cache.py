"""`append_kv_cache` as a public op. Its definition has the cases, and `test_flash_attn.py` an outside check."""

import re

import pytest
import torch

from tokenspeed_kernel import append_kv_cache, apply_rope
from tokenspeed_kernel.numerics import layouts
from tokenspeed_kernel.numerics.harness.memory import Snapshot, bits

SOLUTIONS = pytest.mark.parametrize("solution", ["triton", "reference"])


def call_on(device, **changes):
    """Two requests with three new tokens each, in pages of four."""
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, 8, 64).bfloat16().to(device).split([4, 2, 2], dim=2)
    k_cache, v_cache = torch.zeros(2, 5, 4, 2, 64, dtype=torch.bfloat16, device=device)
    cos, sin = torch.rand(2, 16, 16).to(device)
    indices = {"cache_seqlens": torch.tensor([3, 0]), "page_table": torch.tensor([[4, 1], [2, 0]])}
    call = {"k": k, "v": v, "k_cache": k_cache, "v_cache": v_cache, "q": q, "rotary_cos": cos, "rotary_sin": sin}
    return call | {name: x.to(device) for name, x in indices.items()} | changes


def outcome(call, run=append_kv_cache):
    return [*run(**call), call["k_cache"], call["v_cache"]]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("interleaved", [False, True])
def test_it_rotates_to_the_bit_as_apply_rope_does(device, interleaved):
    call = call_on(device, interleaved=interleaved)
    lengths, rotated, k_cache, v_cache = outcome(call)
    table, positions = torch.cat([call["rotary_cos"], call["rotary_sin"]], 1), torch.tensor([3, 4, 5, 0, 1, 2])
    q, k = (call[name].flatten(0, 1).clone() for name in "qk")
    apply_rope(positions.to(device), q, k, 64, table, not interleaved, solution="triton")
    stored = [cache.flatten(0, 1)[[19, 4, 5, 8, 9, 10]] for cache in (k_cache, v_cache)]
    assert_same([rotated.flatten(0, 1), *stored], [q, k, call["v"].flatten(0, 1)])
    assert (lengths.tolist(), call["cache_seqlens"].tolist()) == ([6, 3], [3, 0])


def test_the_results_may_replace_their_inputs(device):
    call = call_on(device)
    results = outcome(call | {"seqlens_out": call["cache_seqlens"], "out": call["q"]})
    assert results[0] is call["cache_seqlens"] and results[1] is call["q"]
    assert_same(results, outcome(call_on(device)))


@SOLUTIONS
@pytest.mark.parametrize("empty", ["k v", "k_cache v_cache pages", "k_cache v_cache", "page_table"])
def test_with_nothing_to_store_there_are_still_lengths_and_queries(device, solution, empty):
    call = call_on(device, solution=solution)
    cut = {name: call[name][:0] if "pages" in empty else call[name][:, :0] for name in empty.split()[:2]}
    lengths, q = append_kv_cache(**call | cut)
    assert lengths.tolist() == ([3, 0] if "k" in cut else [6, 3]) and not call["k_cache"].any()
    assert_same(q, append_kv_cache(**call)[1])


@SOLUTIONS
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_offsets_in_any_order_and_of_any_size_stay_inside_the_tensors(device, solution, dtype):
    call, limits = call_on(device), torch.iinfo(dtype)
    call |= {name: call[name].flatten(0, 1) for name in "qkv"}
    call |= {"out": torch.zeros_like(call["q"]), "seqlens_out": torch.zeros_like(call["cache_seqlens"])}
    call = {name: layouts.padded(x) for name, x in call.items()}
    for values in [5, 2, 6], [6, 3, 0], [-3, 2, 99], [limits.min, 0, limits.max], [limits.max, limits.min, 4]:
        before, offsets = [*map(Snapshot, call.values())], torch.tensor(values, dtype=dtype, device=device)
        append_kv_cache(**call, cu_seqlens_k=offsets, cu_seqlens_q=offsets, solution=solution)
        assert not any(snapshot.changed_around() for snapshot in before)
        assert call["v_cache"].isfinite().all()  # The memory around v holds NaN.


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("rotary", [False, True])
def test_a_compiled_call_writes_caches_that_lie_in_one_pool(device, rotary, layer):
    def run(function):
        pool = torch.zeros(2, 2, 5, 4, 2, 64, dtype=torch.bfloat16, device=device)
        call = call_on(device, k_cache=pool[layer, 0], v_cache=pool[layer, 1])
        call |= {name: call[name].clone() for name in "qkv"}
        return *function(**call | dict.fromkeys(() if rotary else ("q", "rotary_cos", "rotary_sin"))), bits(pool)

    torch.compiler.reset()
    compiled = torch.compile(
        append_kv_cache, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    assert_same(run(compiled), run(append_kv_cache))


@pytest.mark.gpu
def test_a_replayed_call_gives_what_the_first_did(device):
    expected = outcome(call_on(device))
    for _ in range(12):
        assert_same(outcome(call_on(device)), expected)


def test_bad_calls_are_refused_by_name():
    good = call_on("cpu")
    k, q, cos, lengths = (good[name] for name in ("k", "q", "rotary_cos", "cache_seqlens"))
    for message, changes in {
        "pass both v and v_cache": {"v": None},
        "rotary needs q, rotary_cos and rotary_sin, got only q, rotary_cos": {"rotary_sin": None},
        "k must be [2, length, heads, head_dim]": {"k": k[:1]},
        "with cu_seqlens_q, got shape [2, 3, 4, 64]": {"cu_seqlens_q": torch.tensor([0, 3, 6])},
        "cu_seqlens_k must have shape [3]": {"cu_seqlens_k": lengths},
        "page_table must have shape [2, width]": {"page_table": lengths},
        "cache_seqlens must be int32 or int64": {"cache_seqlens": lengths.float()},
        "k must have the heads and head size of k_cache": {"k": q},
        "k is torch.float32 but k_cache is torch.bfloat16": {"k": k.float()},
        "v must have shape [2, 3, 2, 64]": {"v": k[:, :2]},
        "v is torch.float32 but k is": {"v": k.float(), "v_cache": good["v_cache"].float()},
        "v_cache must have shape [5, 4, 2, v_head_dim]": {"v_cache": good["v_cache"][:4]},
        "at least one row and 1 to 32 columns": {"rotary_cos": cos[:0], "rotary_sin": cos[:0]},
        "q must have at least one head, of k's size 64": {"q": q[:, :, :0]},
        "k_cache and v_cache share memory": {"v_cache": good["k_cache"]},
    }.items():
        with pytest.raises(ValueError, match=f"^append_kv_cache: .*{re.escape(message)}"):
            append_kv_cache(**good | changes)
