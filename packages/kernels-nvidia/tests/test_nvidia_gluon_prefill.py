"""The Gluon kernel for prefill and extend: its logic and its launcher, on Hopper or under a stand-in for Gluon."""

import itertools

import attrs
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.attention import formats as attention_formats
from tokenspeed_kernel.ops.attention.gluon_sm90 import (
    prefill,
    prefill_kernel,
    producers,
    tile_scheduler,
)
from tokenspeed_kernel.ops.attention.triton.problem import Options, Problem
from tokenspeed_kernel.platform import Platform, builtin_platform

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
    integers,
    interpreted,
    normal,
    paged,
    spec_of,
)

ROUTES = BOXES, SMALL_PAGES, EDGES = "_copy_boxes", "_gather_whole", "_gather_keys"
slow = pytest.mark.slow


@interpreted
@pytest.mark.parametrize(
    ("name", "dtype", "one_in"),
    [
        ("gluon_mha_prefill", BF16, 8),
        pytest.param("gluon_mha_prefill", BF16, 1, marks=slow),
        pytest.param("gluon_mha_prefill", FP8, 1, marks=slow),
        pytest.param("gluon_mha_extend", BF16, 1, marks=slow),
        pytest.param("gluon_mla_prefill", BF16, 1, marks=slow),
    ],
    ids=str,
)
def test_the_prefill_kernel_meets_its_definitions_cases(launches, monkeypatch, name, dtype, one_in):
    """Also those of so few rows that they would go to the portable kernel."""
    monkeypatch.setattr(prefill, "_FEW_ROWS", 0)
    signature = attention_formats.signature(spec_of(name).mode, dtype)
    cases, reached = cases_of(name, signature, 2 if dtype == FP8 else 25)[::one_in], 0
    for case in cases:
        launches.clear()
        assert_meets(name, signature, case)
        reached += bool(launches)
    assert reached > 0.9 * len(cases)


@pytest.fixture
def launches(hopper, monkeypatch):
    """The tiling and the number of splits of each launch of the prefill kernel."""
    seen, launch = [], prefill._launch
    monkeypatch.setattr(prefill, "_launch", lambda p, *rest: (seen.append(rest[:2]), launch(p, *rest)))
    return seen


@pytest.fixture
def routes(monkeypatch, launches):
    """The ways by which steps of keys and values have come. A GPU does not tell."""
    seen = set()
    for name in ROUTES if DEVICE == "cpu" else ():
        route = getattr(producers, name)
        monkeypatch.setattr(producers, name, lambda *args, name=name, route=route: (seen.add(name), route(*args)))
    return seen


def assert_came_by(routes, *names):
    assert DEVICE != "cpu" or routes == set(names)


def offsets_of(counts):
    return [0, *itertools.accumulate(counts)]


def assert_prefills(q, k, v, offsets, **options):
    call = q, k, v, integers(offsets), offsets, len(q)
    assert_as_the_reference(tk.mha_prefill, "gluon_mha_prefill", *call, return_lse=True, **options)


def assert_extends(counts, heads, caches, call, mean=0, **options):
    q = normal(sum(counts), heads, caches[0].shape[-1]) + mean
    call = call | {"max_seqlen_q": max(counts), "is_causal": True} | options
    operands = q, integers(offsets_of(counts)), None, *caches
    assert_as_the_reference(tk.mha_extend_with_kvcache, "gluon_mha_extend", *operands, **call)


@pytest.mark.parametrize(
    ("size", "window", "tiling"),
    [
        (128, -1, (2, 128)),
        (64, 100, (2, 32)),
        (256, 300, (2, 64)),
        pytest.param(128, 100, (2, 64), marks=slow),
    ],
    ids=["whole", "narrow window", "256 channels", "narrow window of 128 channels"],
)
def test_prefill_over_several_steps_beside_a_request_of_nans(launches, routes, size, window, tiling):
    """The last two tokens belong to no request."""
    offsets = [0, 330, 335, 335, 464]
    torch.manual_seed(0)
    q, k, v = normal(3, 466, 1, size)
    k[330:335] = v[330:335] = k[464:] = v[464:] = torch.nan
    call = q, k, v, integers(offsets), offsets, 330
    options = {"softmax_scale": 0.2, "window_left": window, "sinks": normal(1).float(), "return_lse": True}
    got = tk.mha_prefill(*call, override="gluon_mha_prefill", **options)
    Platform.reset()
    for ours, exact in zip(got, tk.mha_prefill(*call, solution="reference", **options), strict=True):
        for rows in slice(0, 330), slice(335, None):
            torch.testing.assert_close(ours[rows], exact[rows], rtol=0.01, atol=0.02)
    assert [(t.groups, t.keys) for t, _ in launches] == [tiling]
    assert_came_by(routes, BOXES, EDGES)


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=slow)])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("rise", [pytest.param(21, marks=slow), 139, pytest.param(1000, marks=slow)])
def test_prefill_raises_a_rows_peak_when_its_weights_grow(launches, size, dtype, rise):
    """Steps go backwards. For one row in 37, each scores higher: by 3 powers of two, or past float16 or float32."""
    torch.manual_seed(0)
    q, k, v = normal(3, 384, 1, size, dtype=dtype)
    q *= 0.1
    q[:, 0, 0], k[:, 0, 0] = 0, 2 - torch.arange(384, device=DEVICE) // 128
    q[::37, 0, 0] = rise
    assert_prefills(q, k, v, [0, 384], softmax_scale=0.1)
    assert len(launches) == 1


def test_prefill_finds_each_tile_among_more_requests_than_a_warp_holds(launches):
    """The warp's first run starts at request -1."""
    offsets = offsets_of(3 * (request in (0, 30, 31, 32, 99)) for request in range(100))
    torch.manual_seed(0)
    assert_prefills(*normal(3, offsets[-1], 1, 64), offsets)
    assert len(launches) == 1


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=slow), pytest.param(256, marks=slow)])
def test_prefill_in_fp8_with_a_scale_for_each_head(launches, routes, size):
    torch.manual_seed(0)
    q, k, v = normal(3, 140, 2, size).to(FP8)
    scales = {name: torch.rand(1, 2, device=DEVICE) + 0.5 for name in ("q_scale", "k_scale", "v_scale")}
    assert_prefills(q, k, v, [0, 140], **scales)
    assert [t.groups for t, _ in launches] == [2 if size == 256 else 3]
    assert_came_by(routes, BOXES, EDGES)


@pytest.mark.parametrize("options", [{"softmax_scale": -0.2}, {"logit_cap": 2.0}], ids=["negative scale", "cap"])
def test_steps_without_a_mask_get_the_scale_and_the_cap_too(launches, options):
    caches, call = paged([300], 64, 1, (1, 128), (1, 128))
    assert_extends([40], 1, caches, call, **options)
    assert len(launches) == 1


@pytest.mark.parametrize(
    ("page_size", "group", "route"),
    [(16, 4, BOXES), (64, 3, BOXES), (None, 2, BOXES), (1, 2, SMALL_PAGES), (24, 5, SMALL_PAGES)]
    + [pytest.param(*each, marks=slow) for each in [(3, 32, SMALL_PAGES), (48, 7, BOXES), (200, 2, SMALL_PAGES)]],
)
def test_extend_reads_no_slot_outside_a_requests_keys(launches, routes, page_size, group, route):
    """Without a page size, the cache is dense. The first request has whole steps between two ragged ones."""
    caches, call = paged([400, 0, 70], page_size or 400, group, (1, 128), (1, 128))
    for cache in caches:
        keys = torch.arange(9, device=DEVICE)
        cache[call["page_table"][0, keys // cache.shape[1]], keys % cache.shape[1]] = torch.nan
    if page_size is None:
        caches, call = [cache[call["page_table"][:, 0]] for cache in caches], call | {"page_table": None}
    assert_extends([20, 1, 3], group, caches, call, cache_leftpad=integers([9, 0, 0]))
    assert len(launches) == 1
    assert_came_by(routes, route, EDGES)


@pytest.mark.parametrize("page_size", [16, 3])
def test_extend_sees_nothing_of_pages_outside_the_cache(launches, page_size):
    """They lie in the first step, and in one that needs no other mask. A key of zeros would outweigh all the others."""
    caches, call = paged([400], page_size, 2, (1, 128), (1, 128))
    for key, page in (130, -1), (200, len(caches[0])), (390, 2**31 - 1):
        call["page_table"][0, key // page_size] = page
    caches[0] -= 1
    assert_extends([20], 2, caches, call, mean=1, sinks=None)
    assert len(launches) == 1


@pytest.mark.parametrize(("size", "length"), [(64, 800), pytest.param(256, 800, marks=slow), (128, 200)])
def test_extend_splits_the_keys_of_few_tiles(launches, size, length):
    """200 keys leave two of the splits none."""
    caches, call = paged([800], 64, 2, (1, size), (1, size))
    assert_extends([20], 2, caches, call | {"cache_seqlens": integers([length])})
    assert [splits for _, splits in launches] == [3]


@slow
def test_extend_splits_keys_for_more_heads_than_go_abreast(launches):
    """Ten KV heads advance as two sections of five."""
    Platform.override(attrs.evolve(SMALL_HOPPER, sm_count=20))
    caches, call = paged([520], 64, 20, (10, 128), (10, 128))
    assert_extends([20], 20, caches, call)
    assert [splits for _, splits in launches] == [2]


@pytest.mark.parametrize("is_causal", [True, pytest.param(False, marks=slow)])
def test_latent_prefill_with_more_keys_than_queries_and_fewer(launches, routes, is_causal):
    torch.manual_seed(0)
    q, k, v = normal(52, 2, 192), normal(290, 2, 192), normal(290, 2, 128)
    call = q, k, v, integers([0, 40, 52]), integers([0, 280, 287]), 40, 280, 0.07
    assert_as_the_reference(tk.mla_prefill, "gluon_mla_prefill", *call, is_causal=is_causal, return_lse=True)
    assert len(launches) == 1
    assert_came_by(routes, BOXES, EDGES)


def test_dealt_items_cover_any_number_of_waves(launches, monkeypatch):
    """The host's count leaves out the padding."""
    monkeypatch.setattr(prefill, "_are_few", lambda *_: True)
    assert_prefills(*normal(3, 60, 4, 128), [0, 20, 20, 50])
    assert len(launches) == 1


def problem(tokens=512, batch=1, size=128, v_size=None, keys=8192, dtype=BF16, cache=None, **options):
    """An extend with 32 heads on 8, whose tensors have no memory."""

    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    k, v = (empty(100, 16, 8, each) if cache is None else cache for each in (size, v_size or size))
    offsets, lengths, table = (empty(*shape).int() for shape in ([batch + 1], [batch], [batch, keys // 16]))
    return Problem(empty(tokens, 32, size), offsets, k, v, lengths, table, Options(0.1, **options))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"size": 64}, (2, 128)),
        ({"size": 64, "dtype": FP8}, (3, 128)),
        ({"size": 128}, (2, 128)),
        ({"size": 192, "v_size": 128}, (2, 128)),
        ({"size": 256}, (2, 64)),
        ({"size": 128, "dtype": FP8}, (3, 64)),
        ({"size": 64, "window_left": 256}, (2, 32)),
        ({"size": 64, "window_left": 257}, (2, 128)),
        ({"size": 128, "window_left": 128, "window_right": 128, "is_causal": False}, (2, 64)),
        ({"size": 128, "window_left": 128, "is_causal": False}, (2, 128)),
    ],
    ids=str,
)
def test_the_tiling_follows_the_heads_bytes_and_the_window(hopper, call, expected):
    t = prefill._tiling(problem(**call))
    assert (t.groups, t.keys) == expected


def test_every_tiling_fits_an_sm():
    for (key_bytes, v_size), t in [*prefill._TILINGS.items(), *prefill._NARROW_TILINGS.items()]:
        tiles = t.q_slots * 64 * t.groups * key_bytes + t.kv_slots * t.keys * (key_bytes + 2 * v_size)
        assert tiles < builtin_platform("h100").max_shared_memory_per_block
        assert t.groups * t.registers <= 480 and t.registers % 8 == 0, "the other warps need 24"
        assert t.keys <= 128, "a mask has 32 bits for a thread's quarter of the columns"


@pytest.mark.parametrize(
    ("call", "splits"),
    [
        ({"tokens": 32}, 16),
        ({"tokens": 32, "keys": 1024}, 4),
        ({"tokens": 32, "window_left": 100}, 1),
        ({"tokens": 256}, 2),
        ({"tokens": 512}, 1),
        ({"tokens": 544}, 1),
        ({"tokens": 1088}, 1),
    ],
    ids=str,
)
def test_keys_are_split_to_fill_the_gpu(call, splits):
    """32 tokens make 8 tiles, for 132 SMs."""
    p = problem(**call)
    assert prefill._splits(p, prefill._tiling(p), 131072, builtin_platform("h100")) == splits


@pytest.mark.parametrize(
    ("tokens", "batch", "splits", "dealt"),
    [(1056, 1, 1, True), (1057, 1, 1, False), (480, 2, 1, True), (481, 2, 1, False), (32, 2, 16, False)],
)
def test_items_are_dealt_if_they_fill_one_wave_or_two_for_one_request(tokens, batch, splits, dealt):
    p = problem(tokens, batch)
    assert prefill._are_few(p, prefill._tiling(p), splits, builtin_platform("h100")) == dealt
    assert prefill._splits(p, prefill._tiling(p), 500, builtin_platform("h100")) == 1


@pytest.mark.parametrize(
    ("call", "longest", "taken"),
    [
        ({"tokens": 9}, 9, True),
        ({"tokens": 8}, 8, False),
        ({"tokens": 8}, 4096, False),
        ({"tokens": 512, "batch": 64}, 8, False),
        ({"tokens": 512, "batch": 64}, 449, True),
        ({"tokens": 512}, 1, True),
    ],
    ids=str,
)
def test_an_extend_of_few_rows_goes_to_the_portable_kernel(monkeypatch, call, longest, taken):
    ran = stubbed_launchers(monkeypatch)
    prefill._extend(longest, 4096, problem(**call), SMALL_HOPPER)
    assert ran == ["_launch" if taken else "split_kv"]


@pytest.mark.parametrize(
    "call",
    [
        {"size": 192},
        {"size": 64, "v_size": 256},
        {"cache": torch.empty(0, 16, 8, 128, dtype=BF16)},
        {"cache": torch.empty(2, 16, 8, 132, dtype=BF16)[..., :128]},
        {"cache": torch.empty(2, 16, 8, 136, dtype=BF16)[..., 1:129]},
    ],
    ids=["192 channels of values", "wide values", "no pages", "odd strides", "odd address"],
)
def test_what_has_no_tiling_goes_to_the_portable_kernels(monkeypatch, call):
    ran = stubbed_launchers(monkeypatch)
    prefill._prefill(problem(**call), SMALL_HOPPER)
    prefill._extend(512, 4096, problem(**call), SMALL_HOPPER)
    assert ran == ["invariant", "split_kv"]


def stubbed_launchers(monkeypatch):
    ran = []
    for name in "_launch", "invariant", "split_kv":
        monkeypatch.setattr(prefill, name, lambda *_, name=name: ran.append(name))
    return ran


def commit_before_the_copies(stream, slot):
    full = stream.pipeline.full.index(slot)
    hopper_double.mbarrier.arrive(full)
    hopper_double.async_copy.mbarrier_arrive(full, increment_count=True)


@interpreted
@pytest.mark.parametrize(
    ("owner", "name", "fault", "finding"),
    [
        (producers, "_commit_gathered", commit_before_the_copies, "read races"),
        (prefill_kernel, "_pass_turn", ignore, "deadlock"),
        (prefill_kernel, "_take_turn", ignore, "arrive twice"),
    ],
    ids=["early commit", "turn not passed", "turn not taken"],
)
def test_the_stand_in_finds_a_missing_step_of_prefill(hopper, monkeypatch, owner, name, fault, finding):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(Exception, match=f"Hazard.*{finding}"):
        prefill.gluon_mha_prefill(*normal(3, 5, 1, 256), integers([0, 5]), [0, 5], 5, softmax_scale=0.1)


@interpreted
@pytest.mark.parametrize(("dealt", "finding"), [(True, "an input is read"), (False, "a counter is used")])
def test_the_stand_in_finds_a_missing_wait_for_the_kernel_before(hopper, monkeypatch, dealt, finding):
    monkeypatch.setattr(tile_scheduler.tl.extra.cuda, "gdc_wait", ignore)
    monkeypatch.setattr(prefill, "_are_few", lambda *_: dealt)
    with pytest.raises(Exception, match=f"Hazard.*{finding}"):
        prefill.gluon_mha_prefill(*normal(3, 5, 1, 256), integers([0, 5]), [0, 5], 5, softmax_scale=0.1)
