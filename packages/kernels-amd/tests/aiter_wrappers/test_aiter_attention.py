"""aiter's attention, on the stand-in."""

import math

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.attention import aiter as wrappers
from tokenspeed_kernel.ops.attention import formats

from .checks import assert_meets_definition, assert_passes, spec_of

HEADS = {"num_q_heads": 4, "num_kv_heads": 2, "head_dim": 128}
LATENT = {"num_q_heads": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "page_size": 64}


def verify(kernel, shape, **options):
    spec = spec_of(kernel)
    assert_passes(spec, formats.signature(spec.mode, torch.bfloat16), [Case(shape, options)])


@pytest.mark.parametrize(("kernel", "cases"), [("mha_prefill", 18), ("mha_decode", 18), ("mla_decode", 12)])
def test_a_wrapper_meets_its_definition(simulate, kernel, cases):
    aiter = simulate("mi300x")
    assert_meets_definition(kernel, least=cases)
    assert len(aiter.calls) >= cases - 3


@pytest.mark.parametrize("options", [{}, {"sinks": "fp32"}, {"window_left": 0}, {"window_left": 3, "sinks": "bf16"}])
def test_prefill_at_the_size_of_the_assembly_kernel(simulate, options):
    aiter = simulate("mi300x")
    verify("mha_prefill", HEADS, seq_lens=[9, 0, 1], padding_rows=2, return_lse=True, **options)
    assert bool(aiter.calls) == (options.get("window_left") != 0)


@pytest.mark.parametrize("stale", [[0, 4, 8], [0, 1, 2], [0, 0, 0]], ids=str)
def test_a_prefill_goes_by_the_offsets_on_the_device(simulate, stale):
    simulate("mi355x")
    q = torch.randn(8, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    offsets = torch.tensor([0, 6, 7], dtype=torch.int32)
    replayed = tk.mha_prefill(q, q, q, offsets, stale, 4, return_lse=True, solution="aiter")
    expected = tk.mha_prefill(q, q, q, offsets, [0, 6, 7], 6, return_lse=True, solution="reference")
    torch.testing.assert_close(replayed, expected, atol=2e-3, rtol=2e-3)


def test_prefill_avoids_an_aiter_without_composable_kernel(simulate):
    aiter = simulate("mi355x")
    aiter.set("jit.core.ENABLE_CK", False)
    verify("mha_prefill", HEADS, seq_lens=[5])
    assert not aiter.calls


def test_decode_in_parts_over_several_partitions(simulate, monkeypatch):
    aiter = simulate("mi355x")
    monkeypatch.setattr(wrappers, "_SCRATCH_BYTES", 50_000)
    verify("mha_decode", HEADS | {"page_size": 64}, kv_lens=[4200, 0, 257], wild_pages=True)
    assert [len(call["out"]) for call in aiter.calls_of("paged_attention_v1")] == [1, 1, 1]


def test_decode_with_a_window_lists_only_its_keys(simulate):
    aiter = simulate("mi355x")
    verify("mha_decode", HEADS | {"page_size": 16}, kv_lens=[200, 9], window_left=127, wild_pages=True)
    assert aiter.calls_of("paged_attention_v1")[-1]["context_lens"].tolist() == [128, 9]


def test_decode_reads_interleaved_keys_and_values_where_they_lie(simulate):
    aiter = simulate("mi300x")
    both = torch.randn(5, 2, 2, 4, 64, generator=torch.Generator().manual_seed(0)).half()  # pages, K or V, heads
    k_cache, v_cache = both.transpose(2, 3).unbind(1)
    table, lengths = torch.tensor([[4, 1], [3, -1]], dtype=torch.int32), torch.tensor([7, 2], dtype=torch.int32)
    call = both[:2, 0, :, 0], k_cache, v_cache, table, lengths, 8, 1
    actual, expected = (tk.mha_decode_with_kvcache(*call, solution=name) for name in ("aiter", "reference"))
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)
    assert aiter.calls_of("paged_attention_v1")[-1]["value_cache"].data_ptr() == v_cache.data_ptr()


def test_a_latent_request_that_aiter_spoils_is_computed_again(simulate):
    aiter = simulate("mi355x")
    right = aiter.functions["mla.mla_decode_fwd"]

    def leaking(aiter, o, **keywords):
        _, lse = right(aiter, o=o, **keywords)
        o[1, 3, 100] = lse[1, 3] = math.nan
        return None, lse

    aiter.functions["mla.mla_decode_fwd"] = leaking
    verify("mla_decode", LATENT, kv_lens=[70, 5, 0], return_lse=True)
    assert aiter.calls


def test_a_latent_cache_past_32_bit_offsets_goes_to_the_portable_kernel(simulate, monkeypatch):
    aiter = simulate("mi300x")
    monkeypatch.setattr(wrappers, "_MAX_CACHE_BYTES", 64 * 576 * 2)
    verify("mla_decode", LATENT, kv_lens=[70])
    assert not aiter.calls
