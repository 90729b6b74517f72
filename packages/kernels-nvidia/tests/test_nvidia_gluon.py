"""The Gluon kernels for Hopper: who gets them, and their logic, on that GPU or under a stand-in for Gluon."""

import itertools

import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import check_launches
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.attention import formats as attention_formats
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon_sm90 import configs, mainloop
from tokenspeed_kernel.ops.moe import formats as moe_formats
from tokenspeed_kernel.ops.moe.gluon_sm90 import grouped_gemm
from tokenspeed_kernel.ops.sm90 import pipeline
from tokenspeed_kernel.ops.sm90.gathering import for_gathering
from tokenspeed_kernel.platform import builtin_platform, builtin_platform_names
from tokenspeed_kernel.selection import explain

from . import hopper_double
from .hopper_helpers import (
    BF16,
    DEVICE,
    FP8,
    SMALL_HOPPER,
    assert_as_the_reference,
    assert_meets,
    cases_of,
    hopper_fixture,  # noqa: F401
    ignore,
    interpreted,
    normal,
    paged,
    spec_of,
)
from .hopper_order import Barrier, Hazard, Partition

SIGNATURES = {
    "gluon_mm_fp8": formats.per_block(FP8),
    "gluon_mm_fp8_stream": formats.per_block(FP8),
    "gluon_mha_prefill": attention_formats.signature("mha_prefill", BF16),
    "gluon_mha_decode": attention_formats.signature("mha_decode_with_kvcache", BF16),
    "gluon_mla_decode": attention_formats.signature("mla_decode_with_kvcache", BF16),
    "gluon_mha_extend": attention_formats.signature("mha_extend_with_kvcache", BF16),
    "gluon_mla_prefill": attention_formats.signature("mla_prefill", BF16),
    "gluon_fp8_moe_apply": moe_formats.signature(BF16),
    "gluon_unquant_moe_apply": moe_formats.signature(BF16),
}
GPT_OSS = {"activation": "swiglu", "alpha": 1.702, "limit": 7.0, "beta": 1.0}


def assert_passes(name, case, config=None, signature=None):
    (result,) = check_launches(spec_of(name), signature or SIGNATURES[name], case, [config], device=DEVICE)
    assert result.status == "passed", (case.label, result.reason)


@pytest.mark.parametrize("name", SIGNATURES)
def test_hopper_alone_has_them_and_never_under_determinism(name):
    spec = spec_of(name)
    traits = {"weight_dtype": name.split("_")[1]} if spec.family == "moe" else None

    def candidates(card, **options):
        platform = builtin_platform(card)
        decision = explain(spec.family, spec.mode, SIGNATURES[name], platform=platform, traits=traits, **options)
        return [candidate.name for candidate in decision.candidates]

    assert [card for card in builtin_platform_names() if name in candidates(card)] == ["h100", "h200"]
    assert candidates("h100", objective="determinism")[0] != name


@interpreted
@pytest.mark.parametrize(
    ("name", "signature"),
    [
        *((name, SIGNATURES[name]) for name in SIGNATURES if name.startswith("gluon_mm") or name.endswith("decode")),
        ("gluon_mm_fp8", formats.per_channel(FP8)),
        ("gluon_mm_fp8_stream", formats.per_tensor(FP8)),
    ],
    ids=["mm-block", "stream-block", "mha", "mla", "mm-channel", "stream-tensor"],
)
def test_they_meet_their_definitions_cases(hopper, name, signature):
    for case in cases_of(name, signature):
        assert_meets(name, signature, case)


@pytest.mark.parametrize("form", [formats.per_block, formats.per_channel])
@pytest.mark.parametrize("t", configs.TILINGS, ids=str)
def test_every_tile_of_the_gemm_with_every_edge_ragged(hopper, t, form):
    """Four tiles, of which one program gets two. The second starts on an odd step, and takes the ring round."""
    steps = t.stages(SMALL_HOPPER) // 2 + 1 | 1
    shape = {"M": 64 * t.groups + 3, "N": t.pieces * t.width + 16, "K": 128 * steps - 48}
    assert_passes("gluon_mm_fp8", Case(shape, {"alpha": True, "bias": "bf16"}), t._asdict(), form(FP8))


def test_a_gemm_gets_the_largest_tiles_that_fill_the_gpu():
    h100 = builtin_platform("h100")
    chosen = [configs.choose(M, 4096, h100) for M in (16, 128, 512, 4096)]
    assert chosen == [(1, 1, 32), (1, 1, 64), (2, 1, 128), configs.LARGEST]
    assert all(t.stages(h100) >= 4 for t in configs.TILINGS)


@pytest.mark.parametrize(("M", "N", "fold"), [(3, 150, 1), (11, 70, 2), (16, 40, 4), (37, 70, 2)])
def test_the_stream_goes_round_its_stages_with_every_edge_ragged(hopper, M, N, fold):
    case = Case({"M": M, "N": N, "K": 128 * 17 * fold - 48}, {"alpha": True, "bias": "bf16"})
    assert_passes("gluon_mm_fp8_stream", case, {"fold": fold})


def test_the_stream_folds_until_the_gpu_is_full_and_fits_shared_memory():
    h100 = builtin_platform("h100")
    assert [configs.choose_skinny(16, N, 4096, h100).fold for N in (28672, 6144, 4096, 1024)] == [1, 1, 2, 4]
    for M, N, K, fold in itertools.product((1, 16, 64), (512, 4096, 28672), (256, 14336), (1, 2, 4)):
        t = configs.choose_skinny(M, N, K, h100, fold)
        assert t.stages * t.depth * (128 * 64 + 136 * t.fold * t.rows) <= h100.max_shared_memory_per_block


@pytest.mark.parametrize(("page_size", "q_len", "heads"), [(64, 1, 128), (128, 3, 5), (64, 2, 16), (128, 3, 13)])
def test_latent_decode_splits_requests_and_reads_no_unwritten_slot(hopper, page_size, q_len, heads):
    lengths = [65, 0, 450, 128, 3]
    caches, call = paged(lengths, page_size, heads, (1, 576))
    call |= {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    q = normal(len(lengths), q_len, heads, 576)
    assert_as_the_reference(tk.mla_decode_with_kvcache, "gluon_mla_decode", q, *caches, **call)


@pytest.mark.parametrize(
    ("size", "kv_heads", "group", "q_len", "lengths"),
    [
        (128, 2, 3, 2, [65, 2, 450, 128, 3]),
        (64, 1, 8, 4, [700, 4]),
        (256, 1, 1, 1, [0] * 30 + [200, 1, 0, 330]),
        (64, 1, 2, 1, [0] * 250 + [900] + [0] * 10 + [900]),
    ],
    ids=["ragged", "32 rows", "past one warp of requests", "past one search"],
)
def test_decode_splits_requests_and_reads_no_unwritten_slot(hopper, size, kv_heads, group, q_len, lengths):
    caches, call = paged(lengths, 64, kv_heads * group, (kv_heads, size), (kv_heads, size))
    q = normal(len(lengths) * q_len, kv_heads * group, size)
    assert_as_the_reference(tk.mha_decode_with_kvcache, "gluon_mha_decode", q, *caches, max_seqlen_q=q_len, **call)


@pytest.mark.parametrize("weights", ["fp8", "unquant"])
@pytest.mark.parametrize(
    ("tokens", "sizes", "options"),
    [
        (150, (384, 256), {"topk_ids": "one"}),
        (70, (400, 176), GPT_OSS | {"bias": "bf16", "ep_size": 2}),
        (5, (128, 128), {"interleaved": True}),
    ],
    ids=["two tiles", "ragged, with options", "portable path"],
)
def test_the_fused_moe(hopper, monkeypatch, weights, tokens, sizes, options):
    """150 rows leave the second tile none for its second group, and 384 columns leave down a piece past the end."""
    launches, real = itertools.count(), grouped_gemm.project
    monkeypatch.setattr(grouped_gemm, "project", lambda *arguments: (next(launches), real(*arguments))[1])
    shape = {"tokens": tokens, "num_experts": 2, "top_k": 1, "hidden_size": sizes[0], "intermediate_size": sizes[1]}
    assert_passes(f"gluon_{weights}_moe_apply", Case(shape | {"weight_dtype": weights}, options), {"tma": 1})
    assert (next(launches) > 0) == ("interleaved" not in options)


def test_tokens_are_copied_if_triton_cannot_tell_that_their_rows_are_aligned():
    wide = torch.zeros(4, 272, dtype=BF16)[:, :256]
    assert for_gathering(wide) is wide
    assert for_gathering(torch.zeros(4, 264, dtype=BF16)[:, :256]).stride() == (256, 1)


def no_wait(*arguments):
    return pipeline._place(*arguments)[0]


def take_and_release(*arguments):
    slot = pipeline.consumer_wait(*arguments)
    pipeline.consumer_release(*arguments)
    return slot


@interpreted
@pytest.mark.parametrize(
    ("owner", "faults", "finding"),
    [
        (mainloop, {"consumer_release": ignore}, "deadlock"),
        (mainloop, {"consumer_wait": take_and_release, "hold": ignore, "consumer_release": ignore}, "write races"),
        (mainloop, {"consumer_wait": no_wait}, "races"),
        (pipeline, {"producer_acquire": no_wait}, "races"),
        (hopper_double.hopper, {"fence_async_shared": ignore}, "without a fence"),
        (hopper_double.tma, {"store_wait": ignore}, "write races"),
    ],
    ids=["no release", "early release", "no wait for data", "no wait for room", "no fence", "no wait for the store"],
)
def test_the_stand_in_finds_a_missing_step(hopper, monkeypatch, owner, faults, finding):
    for name, fault in faults.items():
        monkeypatch.setattr(owner, name, fault)
    spec, case = spec_of("gluon_mm_fp8"), Case({"M": 16, "N": 256, "K": 768})
    (result,) = check_launches(spec, formats.per_channel(FP8), case, [configs.LARGEST._asdict()], device="cpu")
    with pytest.raises(Exception, match=f"Hazard.*({finding})"):
        raise result.exception or AssertionError(result.status)


def test_the_stand_in_finds_a_wait_that_the_wrong_phase_could_end():
    filler, reader, barrier = Partition({}), Partition({}), Barrier(1)
    barrier.arrive(filler)
    barrier.passed(reader)
    with pytest.raises(Hazard, match="miss its turn"):
        barrier.arrive(filler)

    barrier = Barrier(1)
    barrier.arrive(filler)
    barrier.arrive(filler)
    with pytest.raises(Hazard, match="two phases early"):
        barrier.passed(reader)
