"""The Gluon kernels for Hopper: who gets them, and their logic and synchronisation under a stand-in for Gluon."""

import itertools

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.numerics.check import case_misfits, check_kernel, check_launches, definition_of
from tokenspeed_kernel.numerics.definition import Case
from tokenspeed_kernel.ops.attention import formats as attention_formats
from tokenspeed_kernel.ops.attention.gluon import latent_kernel, prefill_kernel, softmax, stretch
from tokenspeed_kernel.ops.attention.gluon.latent import gluon_mla_decode
from tokenspeed_kernel.ops.attention.gluon.prefill import gluon_mha_prefill
from tokenspeed_kernel.ops.gemm import formats
from tokenspeed_kernel.ops.gemm.gluon import kernel, sweep, tiling
from tokenspeed_kernel.ops.hopper_support import board, language, ring
from tokenspeed_kernel.ops.moe import formats as moe_formats
from tokenspeed_kernel.ops.moe.hopper import project
from tokenspeed_kernel.ops.triton_support import gluon
from tokenspeed_kernel.platform import Platform, builtin_platform, builtin_platform_names, platform_for_device
from tokenspeed_kernel.registry import KernelRegistry, load_builtin_kernels
from tokenspeed_kernel.selection import explain, tuning_request

from . import hopper_double
from .hopper_order import Barrier, Hazard, Partition

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
# Few SMs, so that each program has several tiles and its rings go round.
SMALL_HOPPER = attrs.evolve(builtin_platform("h100"), sm_count=3)
SIGNATURES = {
    "gluon_mm_fp8": formats.per_block(FP8),
    "gluon_mha_prefill": attention_formats.signature("mha_prefill", BF16),
    "gluon_mla_decode": attention_formats.signature("mla_decode_with_kvcache", BF16),
    "gluon_fp8_moe_apply": moe_formats.signature(BF16),
}
GPT_OSS = {"activation": "swiglu", "alpha": 1.702, "limit": 7.0, "beta": 1.0}
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter, which is off on a GPU")


def spec_of(name):
    load_builtin_kernels()
    return KernelRegistry.get().get_by_name(name)


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(gluon, "INTERPRETED", False)
    modules = board, language, ring, kernel, sweep, latent_kernel, prefill_kernel, softmax, stretch, project
    hopper_double.interpret(monkeypatch, *modules)
    Platform.override(SMALL_HOPPER)
    yield
    Platform.reset()


def assert_passes(name, case, config=None, signature=None):
    (result,) = check_launches(spec_of(name), signature or SIGNATURES[name], case, [config], device="cpu")
    assert result.status == "passed", (case.label, result.reason)


@pytest.mark.parametrize("name", SIGNATURES)
def test_only_hopper_has_them_and_only_on_request(name):
    spec = spec_of(name)
    traits = {"weight_dtype": "fp8"} if spec.family == "moe" else None

    def decide(card, **options):
        platform = builtin_platform(card)
        return explain(spec.family, spec.mode, SIGNATURES[name], platform=platform, traits=traits, **options)

    having = [card for card in builtin_platform_names() if decide(card, solution="gluon").selected == name]
    assert having == ["h100", "h200"]
    for objective in "default", "latency", "throughput", "determinism":
        decision = decide("h100", objective=objective)
        assert decision.selected != name and spec not in tuning_request(decision).candidates
    assert tuning_request(decide("h100", solution="gluon")).candidates == (spec,)


@interpreted
@pytest.mark.parametrize(
    ("name", "signature"),
    [
        *list(SIGNATURES.items())[:3],
        ("gluon_mm_fp8", formats.per_channel(FP8)),
        ("gluon_mm_fp8", formats.per_tensor(FP8)),
    ],
    ids=["mm-block", "prefill", "mla", "mm-channel", "mm-tensor"],
)
def test_they_meet_their_definitions_cases(stand_in, name, signature):
    """Those sized for the interpreter."""
    spec = spec_of(name)
    Platform.reset()
    cases = definition_of(spec).cases(spec, signature, platform_for_device("cpu"))
    Platform.override(SMALL_HOPPER)
    cases = [case for case in cases if not case_misfits(spec, signature, case, SMALL_HOPPER)]
    assert len(cases) > 10
    for case in cases:
        result = check_kernel(spec, signature, case, device="cpu")
        assert result.status == "passed", (case.label, result.reason)


@interpreted
@pytest.mark.parametrize("t", tiling.TILINGS, ids=str)
def test_every_tile_of_the_product_with_every_edge_ragged(stand_in, t):
    """Four tiles, of which one program gets two. That takes its ring into a second lap."""
    steps = t.stages(SMALL_HOPPER) // 2 + 1
    shape = {"M": 64 * t.groups + 3, "N": t.pieces * t.width + 16, "K": 128 * steps - 48}
    assert_passes("gluon_mm_fp8", Case(shape, {"alpha": True, "bias": "bf16"}), t._asdict())


def test_a_product_gets_the_largest_tiles_that_fill_the_gpu():
    h100 = builtin_platform("h100")
    chosen = [tiling.choose(M, 4096, h100) for M in (16, 128, 512, 4096)]
    assert chosen == [(1, 1, 32), (1, 1, 64), (2, 1, 128), tiling.LARGEST]
    assert all(t.stages(h100) >= 4 for t in tiling.TILINGS)


@interpreted
@pytest.mark.parametrize(
    ("size", "window", "config"), [(128, -1, None), (64, 150, {"take_turns": 0})], ids=["whole", "window"]
)
def test_prefill_over_several_steps_beside_a_request_of_nans(stand_in, size, window, config):
    """The last two tokens belong to no request."""
    offsets = [0, 400, 405, 405, 534]
    torch.manual_seed(0)
    q, k, v = (torch.randn(536, heads, size, dtype=BF16) for heads in (2, 1, 1))
    k[400:405] = v[400:405] = k[534:] = v[534:] = torch.nan
    call = q, k, v, torch.tensor(offsets, dtype=torch.int32), offsets, 400
    options = {"softmax_scale": 0.2, "window_left": window, "sinks": torch.randn(2), "return_lse": True}
    got = gluon_mha_prefill(*call, config=config, **options)
    Platform.reset()
    for ours, exact in zip(got, tk.mha_prefill(*call, solution="reference", **options), strict=True):
        for rows in slice(0, 400), slice(405, None):
            torch.testing.assert_close(ours[rows], exact[rows], rtol=0.01, atol=0.02)


@interpreted
@pytest.mark.parametrize(("page_size", "q_len", "heads"), [(64, 1, 128), (128, 3, 5)])
def test_latent_decode_splits_requests_and_reads_no_unwritten_slot(stand_in, page_size, q_len, heads):
    lengths = [65, 0, 450, 128, 3]
    torch.manual_seed(0)
    q = torch.randn(len(lengths), q_len, heads, 576, dtype=BF16)
    table = torch.randperm(len(lengths) * 8).view(len(lengths), 8).int()
    cache = torch.full((table.numel(), page_size, 1, 576), torch.nan, dtype=BF16)
    for pages, length in zip(table.long(), lengths, strict=True):
        keys = torch.arange(length)
        cache[pages[keys // page_size], keys % page_size] = torch.randn(length, 1, 576, dtype=BF16)
    call = {"page_table": table, "cache_seqlens": torch.tensor(lengths, dtype=torch.int32), "max_seqlen_k": 450}
    call |= {"kv_lora_rank": 512, "softmax_scale": 0.07, "sinks": torch.randn(heads), "return_lse": True}
    got = gluon_mla_decode(q, cache, **call)
    Platform.reset()
    exact = tk.mla_decode_with_kvcache(
        q, cache, qk_nope_head_dim=128, qk_rope_head_dim=64, solution="reference", **call
    )
    torch.testing.assert_close(got, exact, rtol=0.01, atol=0.02)


@interpreted
@pytest.mark.parametrize(
    ("tokens", "sizes", "options"),
    [
        (150, (384, 256), {"topk_ids": "one"}),
        (70, (400, 176), GPT_OSS | {"bias": "bf16", "ep_size": 2}),
        (5, (128, 128), {"interleaved": True}),
    ],
    ids=["two tiles", "ragged, with options", "portable path"],
)
def test_the_expert_layer(stand_in, monkeypatch, tokens, sizes, options):
    """150 rows leave the second tile none for its second group, and 384 columns leave down a piece past the end."""
    launches, real = itertools.count(), project.project
    monkeypatch.setattr(project, "project", lambda *arguments: (next(launches), real(*arguments))[1])
    shape = {"tokens": tokens, "num_experts": 2, "top_k": 1, "hidden_size": sizes[0], "intermediate_size": sizes[1]}
    assert_passes("gluon_fp8_moe_apply", Case(shape | {"weight_dtype": "fp8"}, options), {"tma": 1})
    assert (next(launches) > 0) == ("interleaved" not in options)


def ignore(*_):
    return None


def no_wait(*arguments):
    return ring._place(*arguments)[0]


def take_and_release(*arguments):
    slot = ring.take(*arguments)
    ring.release(*arguments)
    return slot


@interpreted
@pytest.mark.parametrize(
    ("owner", "faults", "finding"),
    [
        (sweep, {"release": ignore}, "deadlock"),
        (sweep, {"take": take_and_release, "hold": ignore, "release": ignore}, "write races"),
        (sweep, {"take": no_wait}, "races"),
        (ring, {"claim": no_wait}, "races"),
        (hopper_double.hopper, {"fence_async_shared": ignore}, "without a fence"),
        (hopper_double.tma, {"store_wait": ignore}, "write races"),
    ],
    ids=["no release", "early release", "no wait for data", "no wait for room", "no fence", "no wait for the store"],
)
def test_the_stand_in_finds_a_missing_step(stand_in, monkeypatch, owner, faults, finding):
    for name, fault in faults.items():
        monkeypatch.setattr(owner, name, fault)
    spec, case = spec_of("gluon_mm_fp8"), Case({"M": 16, "N": 256, "K": 768})
    (result,) = check_launches(spec, formats.per_channel(FP8), case, [tiling.LARGEST._asdict()], device="cpu")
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
