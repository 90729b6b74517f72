"""The flash-attn adapters, against its conventions in plain torch. Each geometry is a compile on a GPU."""

import math
import re
from contextlib import ExitStack
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tokenspeed_kernel.flash_attn import (
    attend,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from tokenspeed_kernel.ops.attention import debug_attention
from tokenspeed_kernel.ops.triton_support.watching import watcher
from tokenspeed_kernel.selection import kernel_override

HQ, HKV, D, PAGE, ROOM = 4, 2, 64, 4, 24
FP8 = torch.float8_e4m3fn
PREFILL, EXTEND, DECODE, RAGGED = "mha_prefill", "mha_extend_with_kvcache", "mha_decode_with_kvcache", "mla_prefill"
LSE = {"return_softmax_lse": True}
DEVICE = None  # the `device` fixture, while a test runs


@pytest.fixture(autouse=True)
def on_device(device, monkeypatch):
    """Tensors are made on the device. On a CPU attention's references run, since Triton's interpreter is slow."""
    torch.manual_seed(0)
    ops = [("attention", mode) for mode in (PREFILL, EXTEND, DECODE, RAGGED)]
    monkeypatch.setitem(globals(), "DEVICE", device)
    with ExitStack() as stack:
        for op in ops if device.type == "cpu" else ():
            stack.enter_context(kernel_override(*op, "reference"))
        yield


@pytest.fixture
def reached(monkeypatch):
    """The attention ops that are called, and their arguments."""
    calls = {}

    def spy(op, *args, **keywords):
        calls[op.__name__] = args
        return op(*args, **keywords)

    for name in PREFILL, EXTEND, DECODE, RAGGED:
        monkeypatch.setattr(attend, name, partial(spy, getattr(attend, name)))
    return calls


def normal(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def offsets(lengths):
    return ints([0, *accumulate(lengths)])


def exact(x):
    return x.cpu().float().double()


def attention(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None):
    """One request: the output [Sq, Hq, Dv] and the LSE [Hq, Sq]."""
    q, k, v = exact(q), exact(k).repeat_interleave(HQ // HKV, 1), exact(v).repeat_interleave(HQ // HKV, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or D**-0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    left, right = window_size[0], 0 if causal else window_size[1]
    scores = scores.masked_fill((left >= 0) & (ahead < -left) | (right >= 0) & (ahead > right), -math.inf)
    sink = torch.full((HQ,), -math.inf) if s_aux is None else exact(s_aux)
    lse = scores.logsumexp(-1).logaddexp(sink[:, None])
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def check(result, qs, ks, vs, tolerance=0.02, **options):
    """The result has an LSE, and the others hold a tensor for each request."""
    (out, lse), (outs, lses) = (
        result,
        zip(*(attention(*x, **options) for x in zip(qs, ks, vs, strict=True)), strict=True),
    )
    expected = (torch.stack(outs), torch.stack(lses)) if out.ndim == 4 else (torch.cat(outs), torch.cat(lses, 1))
    assert (out.dtype, lse.dtype, lse.is_contiguous()) == (torch.bfloat16, torch.float32, True)
    torch.testing.assert_close((exact(out), exact(lse)), expected, atol=tolerance, rtol=tolerance)


def rotated(x, positions, cos, sin, interleaved):
    width = cos.shape[1]
    first, second = (
        (slice(0, 2 * width, 2), slice(1, 2 * width, 2)) if interleaved else (slice(width), slice(width, 2 * width))
    )
    x, turn = exact(x), torch.complex(exact(cos), exact(sin))[list(positions), None]
    pairs = torch.complex(x[..., first], x[..., second]) * turn
    x[..., first], x[..., second] = pairs.real, pairs.imag
    return x.bfloat16()


def angles(width, rows=2 * ROOM):
    turns = torch.rand(rows, width) * 2 * math.pi
    return turns.cos().to(DEVICE, torch.bfloat16), turns.sin().to(DEVICE, torch.bfloat16)


class Store:
    """The caches of some requests, in one of flash-attn's layouts. Unused slots hold NaN."""

    def __init__(self, layout, lengths, starts=None):
        batch, self.lengths, self.starts = len(lengths), lengths, starts or [0] * len(lengths)
        self.keywords = {"cache_seqlens": ints(lengths)} | ({"cache_leftpad": ints(starts)} if starts else {})
        size, rows = PAGE if "table" in layout else ROOM, batch + 2 * ("idx" in layout)
        table = torch.arange(rows)[:, None]
        if "table" in layout:
            table = torch.randperm(rows * ROOM // PAGE).view(rows, -1)
            self.keywords[layout.split()[0]] = table.to(DEVICE, torch.int32)
        self.k, self.v = torch.full((2, table.numel(), size, HKV, D), math.nan, dtype=torch.bfloat16, device=DEVICE)
        if "idx" in layout:
            self.keywords["cache_batch_idx"] = ints(chosen := [*range(rows - 1, 1, -1)])
            table = table[chosen]
        self.slots = (table[:, :, None] * size + torch.arange(size)).flatten(1).to(DEVICE)
        for slots, start, end in zip(self.slots, self.starts, lengths, strict=True):
            for cache in self.k, self.v:
                cache.flatten(0, 1)[slots[start:end]] = normal(end - start, HKV, D)

    def read(self, ends=None):
        """Each request's keys, and each one's values."""
        spans = list(zip(self.slots, self.starts, ends or self.lengths, strict=True))
        return [[cache.flatten(0, 1)[slots[start:end]] for slots, start, end in spans] for cache in (self.k, self.v)]

    def written(self):
        return [int(cache[:, :, 0, 0].isfinite().sum()) for cache in (self.k, self.v)]


MASKS = [
    {},
    {"causal": True},
    {"window_size": (3, 2)},
    {"window_size": (3, -1)},
    {"window_size": (-1, 0)},
    {"causal": True, "window_size": [3, 2], "softcap": 1.5, "softmax_scale": 0.3},
]


@pytest.mark.parametrize("options", MASKS, ids=str)
@pytest.mark.parametrize(("q_len", "k_len", "op"), [(9, 9, PREFILL), (1, 13, DECODE), (3, 13, DECODE), (13, 5, EXTEND)])
def test_a_padded_batch(reached, options, q_len, k_len, op):
    q, k, v = normal(2, q_len, HQ, D), normal(2, k_len, HKV, D), normal(2, k_len, HKV, D)
    check(flash_attn_func(q, k, v, **options, **LSE), q, k, v, **options)
    assert list(reached) == [op]


def test_keys_that_lie_head_by_head_are_read_in_place(reached):
    q, k, v = (normal(2, heads, length, D).transpose(1, 2) for heads, length in ((HQ, 1), (HKV, 13), (HKV, 13)))
    check(flash_attn_func(q, k, v, **LSE), q, k, v)
    assert reached[DECODE][1] is k and reached[DECODE][2] is v


def test_values_have_their_own_size_and_sinks_join_the_softmax():
    q, k, v, sinks = normal(2, 9, HQ, D), normal(2, 9, HKV, D), normal(2, 9, HKV, D // 2), normal(HQ) + 2
    check(flash_attn_func(q, k, v, causal=True, s_aux=sinks, **LSE), q, k, v, causal=True, s_aux=sinks)


@pytest.mark.parametrize(("version", "empty"), [({}, -math.inf), ({"fa_version": 2}, math.inf)])
def test_a_query_without_keys(version, empty):
    q, k = normal(1, 13, HQ, D), normal(1, 5, HKV, D)
    out, lse = flash_attn_func(q, k, k, causal=True, **version, **LSE)
    assert not out[:, :8].any() and (lse[..., :8] == empty).all() and lse[..., 8:].isfinite().all()


@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 3, 3), (0, 1, 3), (2, 0, 0), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(batch, q_len, k_len):
    q, k = normal(batch, q_len, HQ, D), normal(batch, k_len, HKV, D)
    out, lse = flash_attn_func(q, k, k, **LSE)
    assert (out.shape, lse.shape) == (q.shape, (batch, HQ, q_len)) and not out.any()
    ragged = q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1), offsets([q_len] * batch), offsets([k_len] * batch)
    for window in (-1, -1), (3, 2):
        assert torch.equal(flash_attn_varlen_func(*ragged, q_len, k_len, window_size=window), out.flatten(0, 1))
    store = Store("block_table", [0] * 2)
    keywords = {name: x[:batch] for name, x in store.keywords.items()}
    assert flash_attn_with_kvcache(q, store.k, store.v, k, k, *angles(16), **keywords).shape == q.shape
    assert store.written() == [batch * k_len] * 2


@pytest.mark.parametrize("options", MASKS, ids=str)
@pytest.mark.parametrize("k_lens", [None, [11, 4, 0, 2]])
def test_a_ragged_batch(reached, options, k_lens):
    q_lens = [7, 0, 1, 5]
    cu_q = offsets(q_lens)
    cu_k, k_lens = (cu_q, q_lens) if k_lens is None else (offsets(k_lens), k_lens)
    q, k, v = normal(sum(q_lens), HQ, D), normal(sum(k_lens), HKV, D), normal(sum(k_lens), HKV, D)
    result = flash_attn_varlen_func(q, k, v, cu_q, cu_k, 7, max(k_lens), **options, **LSE)
    check(result, q.split(q_lens), k.split(k_lens), v.split(k_lens), **options)
    assert list(reached) == [PREFILL if cu_k is cu_q else EXTEND if options == {"window_size": (3, 2)} else RAGGED]


def test_self_attention_passes_the_checks_of_debug_attention():
    (q, k), cu = (normal(9, heads, D) for heads in (HQ, HKV)), offsets([4, 5])
    with debug_attention():
        result = flash_attn_varlen_func(q, k, k, cu, cu, 5, 5, **LSE)
    check(result, q.split([4, 5]), k.split([4, 5]), k.split([4, 5]))


def test_seqused_k_shortens_ragged_keys_and_the_maxima_may_be_tensors():
    (q, k, v), cu = (normal(12, heads, D) for heads in (HQ, HKV, HKV)), offsets([7, 5])
    longest = cu.diff().max()
    result = flash_attn_varlen_func(q, k, v, cu, cu, longest, longest, seqused_k=ints([3, 4]), causal=True, **LSE)
    check(result, q.split([7, 5]), [k[:3], k[7:11]], [v[:3], v[7:11]], causal=True)


@pytest.mark.parametrize(("q_lens", "op"), [([1, 1, 1], DECODE), ([9, 0, 1], EXTEND)])
@pytest.mark.parametrize("form", ["flash-attn 2", "vLLM", "vLLM, dense"])
def test_ragged_queries_over_a_cache(reached, q_lens, op, form):
    store, q = Store("dense" if "dense" in form else "block_table", [17, 6, 0]), normal(sum(q_lens), HQ, D)
    call = {"cu_seqlens_q": offsets(q_lens), "max_seqlen_q": max(q_lens), "max_seqlen_k": 17, "causal": True}
    if form == "flash-attn 2":
        call |= {"cu_seqlens_k": offsets(store.lengths), "dropout_p": 0.0, "deterministic": True}
    else:  # It passes descales whatever the dtype, and flash-attn applies them only to FP8.
        call |= {"seqused_k": ints(store.lengths), "out": torch.empty_like(q), "k_descale": normal(3, HKV).float()}
        call |= {"scheduler_metadata": ints([0]), "fa_version": 3, "num_splits": 32, "window_size": None, "softcap": 0}
        call |= dict.fromkeys(("alibi_slopes", "dynamic_causal", "s_aux", "mask_mod", "aux_tensors"))
    result = flash_attn_varlen_func(q, store.k, store.v, block_table=store.keywords.get("block_table"), **call, **LSE)
    check(result, q.split(q_lens), *store.read(), causal=True)
    assert list(reached) == [op] and result[0] is call.get("out", result[0])


@pytest.mark.parametrize("q_lens", [[1, 0, 1], [0, 0, 1], [1, 1, 0], [2, 1, 0]])
def test_padding_rows_after_the_queries_mislead_no_request(q_lens):
    store, q, rows = Store("page_table", [17, 6, 9]), normal(3 * max(q_lens), HQ, D), sum(q_lens)
    ragged = {"cu_seqlens_q": offsets(q_lens), "max_seqlen_q": max(q_lens)}
    out, lse = flash_attn_with_kvcache(q, store.k, store.v, **store.keywords, **ragged, causal=True, **LSE)
    check((out[:rows], lse[:, :rows].contiguous()), q[:rows].split(q_lens), *store.read(), causal=True)


@pytest.mark.parametrize("call", ["padded", "ragged", "cached", "one query each"])
def test_fp8_has_descales_by_request_and_head(call):
    length = 1 if call == "one query each" else 9
    q, k, v = normal(2, length, HQ, D).to(FP8), normal(2, 9, HKV, D).to(FP8), normal(2, 9, HKV, D).to(FP8)
    scales = {f"{name}_descale": 0.4 + torch.rand(2, HKV).to(DEVICE) for name in "qkv"}
    rows, cu = [x.flatten(0, 1) for x in (q, k, v)], offsets([length] * 2)
    result = {
        "padded": lambda: flash_attn_func(q, k, v, **scales, **LSE),
        "ragged": lambda: flash_attn_varlen_func(*rows, cu, cu.clone(), 9, 9, **scales, **LSE),
        "cached": lambda: flash_attn_with_kvcache(q, k, v, **scales, **LSE),
        "one query each": lambda: flash_attn_with_kvcache(
            rows[0], k, v, cu_seqlens_q=cu, max_seqlen_q=1, **scales, **LSE
        ),
    }[call]()
    factors = [
        s.repeat_interleave(x.shape[2] // HKV, 1)[:, None, :, None]
        for x, s in zip((q, k, v), scales.values(), strict=True)
    ]
    check(result, *(x.float() * factor for x, factor in zip((q, k, v), factors, strict=True)), tolerance=0.1)


LAYOUTS = ["dense", "dense idx", "block_table", "page_table idx"]


@pytest.mark.parametrize("starts", [None, [5, 0, 2]])
@pytest.mark.parametrize(("q_len", "op"), [(1, DECODE), (9, EXTEND)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cache_is_read_where_it_lies(reached, layout, q_len, op, starts):
    store, q = Store(layout, [17, 0, 6], starts), normal(3, q_len, HQ, D)
    result = flash_attn_with_kvcache(q, store.k, store.v, **store.keywords, causal=True, **LSE)
    check(result, q, *store.read(), causal=True)
    assert list(reached) == [op] and any(x is store.k for x in reached[op])


@pytest.mark.parametrize(("given", "length"), [(None, 13), (5, 5), (ints, 7)])
def test_cache_seqlens_in_each_form(given, length):
    q, k, v = normal(2, 1, HQ, D), normal(3, 13, HKV, D), normal(3, 13, HKV, D)
    lengths = ints([7, 7], torch.int64) if given is ints else given
    check(flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **LSE), q, k[:2, :length], v[:2, :length])


def check_append(store, q_lens, new_lens, ragged=False, width=0, interleaved=True, first=None, rows=2 * ROOM, **mask):
    """`first` is `rotary_seqlens`. Ragged tensors end in two rows of padding."""
    (old_k, old_v), written, lengths = store.read(), store.written(), store.lengths
    q, k, v = (normal(sum(lens) + 2 * ragged, h, D) for lens, h in ((q_lens, HQ), (new_lens, HKV), (new_lens, HKV)))
    qs, ks, vs = (x[: sum(lens)].split(lens) for x, lens in ((q, q_lens), (k, new_lens), (v, new_lens)))
    call = dict(store.keywords)
    if ragged:
        call |= {"cu_seqlens_q": offsets(q_lens), "max_seqlen_q": max(q_lens)}
        call["cu_seqlens_k_new"] = call["cu_seqlens_q"] if new_lens is q_lens else offsets(new_lens)
    else:
        q, k, v = map(torch.stack, (qs, ks, vs))
    if width:
        table, step = angles(width, rows), int(bool(mask))
        call |= {"rotary_cos": table[0], "rotary_sin": table[1], "rotary_interleaved": interleaved}
        call |= {"rotary_seqlens": ints(first)} if first else {}
        qs, ks = (
            [
                rotated(x, (at + i * by for i in range(len(x))), *table, interleaved)
                for x, at in zip(xs, first or lengths, strict=True)
            ]
            for xs, by in ((qs, step), (ks, 1))
        )
    inputs = [x.clone() for x in (q, k, v)]
    out, lse = flash_attn_with_kvcache(q, store.k, store.v, k, v, **call, **mask, **LSE)

    keys, values = (
        [torch.cat([exact(a), exact(b)]) for a, b in zip(*x, strict=True)] for x in ((old_k, ks), (old_v, vs))
    )
    stored = store.read([a + b for a, b in zip(lengths, new_lens, strict=True)])
    torch.testing.assert_close([*map(exact, stored[0])], keys, atol=0.01, rtol=0.01)
    assert all(map(torch.equal, map(exact, stored[1]), values))
    assert store.written() == [count + sum(new_lens) for count in written]
    assert all(map(torch.equal, inputs, (q, k, v))) and store.keywords["cache_seqlens"].tolist() == lengths
    check((out[:-2], lse[:, :-2].contiguous()) if ragged else (out, lse), qs, keys, values, **mask)


@pytest.mark.parametrize("width", [0, 16])
@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_appending(layout, new, width):
    check_append(Store(layout, [ROOM - new, 0, 7], [5, 0, 2]), [new] * 3, [new] * 3, width=width, causal=True)


@pytest.mark.parametrize(
    ("q_len", "new", "keywords"),
    [
        (3, 3, {"width": D // 2, "interleaved": False, "causal": True}),
        (3, 3, {"width": 16, "interleaved": False}),  # Without a mask, all queries have the first new position.
        (3, 3, {"width": 16, "window_size": (3, -1)}),
        (3, 3, {"width": 16, "window_size": (3, 2)}),
        (3, 5, {"width": 16, "causal": True}),
        (3, 1, {"width": 16, "causal": True, "first": [30, 2, 11]}),
        (1, 1, {"width": 16, "first": [30, 2, 11]}),
    ],
    ids=str,
)
def test_the_rotary_positions(q_len, new, keywords):
    check_append(Store("block_table", [17, 0, 6]), [q_len] * 3, [new] * 3, **keywords)


def test_a_long_rotary_table():
    check_append(Store("dense", [17, 0]), [3, 3], [3, 3], width=16, first=[139_000, 5], rows=140_000, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "rotary", "other queries", "ragged", "heads first"])
@pytest.mark.parametrize("layout", ["dense", "dense idx", "block_table"])
def test_appending_is_one_launch(monkeypatch, layout, form):
    monkeypatch.setattr(attend, "cached", lambda q, *_: q.rows)
    store, q, k = Store(layout, [17, 0, 6]), normal(3, 2 if form == "other queries" else 3, HQ, D), normal(3, 3, HKV, D)
    call = store.keywords | (
        {} if form == "plain" else dict(zip(("rotary_cos", "rotary_sin"), angles(16), strict=True))
    )
    if form == "ragged":
        q, k = q.flatten(0, 1), k.flatten(0, 1)
        call |= {"cu_seqlens_q": offsets([5, 0, 2]), "cu_seqlens_k_new": offsets([2, 4, 3]), "max_seqlen_q": 5}
    elif form == "heads first":
        k = k.transpose(1, 2).contiguous().transpose(1, 2)
    launches = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if not operator.is_view and "empty" not in str(operator):
                launches.append(str(operator))
            return operator(*args, **kwargs or {})

    flash_attn_with_kvcache(q, store.k, store.v, k, k, **call)  # A first use may also check the kernel.
    monkeypatch.setattr(watcher, "notify", lambda kernel, *_: launches.append(kernel.fn.__name__))
    with Operators():
        flash_attn_with_kvcache(q, store.k, store.v, k, k, **call)
    assert launches == ["_append_kernel"]
    assert store.written() == [23 + 9] * 2


@pytest.mark.parametrize("keywords", [{}, {"width": 16, "causal": True}, {"width": 16}], ids=str)
@pytest.mark.parametrize(("layout", "new_lens"), [("dense", None), ("dense idx", [2, 4, 0]), ("page_table", None)])
def test_appending_a_ragged_batch(layout, new_lens, keywords):
    q_lens = [5, 0, 2]
    check_append(Store(layout, [17, 0, 6]), q_lens, new_lens or q_lens, ragged=True, **keywords)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_that_do_not_fit_spill_into_no_other_request(layout):
    store, new = Store(layout, [ROOM - 1, 0, 0]), normal(3, 3, HKV, D)
    lengths = {"cache_seqlens": ints([ROOM - 1, -3, 2 * ROOM])}
    flash_attn_with_kvcache(normal(3, 3, HQ, D), store.k, store.v, new, new, **store.keywords | lengths)
    assert store.written() == [ROOM, ROOM]


@pytest.mark.parametrize(
    ("layout", "name"), [("dense idx", "cache_batch_idx"), ("page_table idx", "cache_batch_idx"), ("page_table",) * 2]
)
@pytest.mark.parametrize("index", [-1, -(2**31), 2**31 - 1])
def test_a_padding_request_with_a_wild_index_writes_nothing(layout, name, index):
    store, new = Store(layout, [5, 0]), normal(2, 1, HKV, D)
    store.keywords[name][1] = index
    out = flash_attn_with_kvcache(normal(2, 1, HQ, D), store.k, store.v, new, new, **store.keywords)
    assert store.written() == [6, 6] and out[0].any() and not out[1].any()


def test_positional_arguments_that_only_one_version_could_mean():
    q, k, cu, store = normal(1, 9, HQ, D), normal(1, 9, HKV, D), offsets([9]), Store("dense", [7])
    expected = flash_attn_func(q, k, k, softmax_scale=0.3, causal=True)
    for rest, keywords in [
        ((0.0, 0.3, True), {}),
        ((0.3, True), {}),
        ((0.3, True, None, None, None, None, (-1, -1)), {}),
        ((0.0,), {"softmax_scale": 0.3, "causal": True}),
    ]:
        assert torch.equal(flash_attn_func(q, k, k, *rest, **keywords), expected)
    for rest in (0.0, 0.3, True), (None, None, 0.3, True):
        assert torch.equal(flash_attn_varlen_func(q[0], k[0], k[0], cu, cu, 9, 9, *rest), expected[0])
    shared, (cos, sin) = (q, store.k, store.v, k, k), angles(16)
    expected = flash_attn_with_kvcache(*shared, rotary_cos=cos, rotary_sin=sin, cache_seqlens=7)
    for rest in (cos, sin, 7), (cos, sin, ints([7])), (None, cos, sin, 7):
        assert torch.equal(flash_attn_with_kvcache(*shared, *rest), expected)


def refusals():
    q, k, cache, cu = normal(2, 3, HQ, D), normal(2, 3, HKV, D), normal(2, 8, HKV, D), offsets([3, 3])
    rows, lengths, (cos, sin) = [x.flatten(0, 1) for x in (q, k, k)], ints([1, 2]), angles(16)

    def padded(*rest, q=q, k=k, v=k, **keywords):
        return lambda: flash_attn_func(q, k, v, *rest, **keywords)

    def ragged(*rest, **keywords):
        return lambda: flash_attn_varlen_func(*rows, *rest, **keywords)

    def cached(*rest, q=q, cache=cache, **keywords):
        return lambda: flash_attn_with_kvcache(q, cache, cache, *rest, **keywords)

    return {
        NotImplementedError: {
            "dropout_p is not": padded(dropout_p=0.1),
            "dropout_p is not supported, got 0.2": ragged(cu, cu, 3, 3, 0.2),
            "alibi_slopes is not": cached(alibi_slopes=normal(HQ)),
            "return_attn_probs is not": padded(return_attn_probs=True),
            "qv is not": cached(None, None, q),
            "q_v is not": ragged(cu, cu, 3, 3, q_v=q),
            "attention_chunk is not": padded(attention_chunk=8),
            "seqused_q is not": ragged(cu, cu, 3, 3, lengths),
            "cp_world_size is not": ragged(cu, cu, 3, 3, cp_world_size=2),
            "q requires a gradient": padded(q=q.clone().requires_grad_()),
            "rotary_cos is not supported in FP8": cached(
                *[k.to(FP8)] * 2, cos, sin, 0, q=q.to(FP8), cache=cache.to(FP8)
            ),
        },
        TypeError: {
            "0.0 is dropout_p in flash-attn 2 but softmax_scale in flash-attn 3": padded(0.0, causal=True),
            "is cache_batch_idx in flash-attn 2 but cache_seqlens in": cached(None, None, None, None, None, lengths),
            "are neither flash-attn 2's (dropout_p) nor flash-attn 3's (softmax_scale)": padded(True),
            "unexpected keyword argument 'is_causal'": padded(is_causal=True),
            "pass only one": cached(block_table=lengths[:, None], page_table=lengths[:, None]),
            "v must be a torch.Tensor": cached(k, cache_seqlens=0),
            "rotary_sin must be a torch.Tensor": cached(k, k, rotary_cos=cos, cache_seqlens=0),
            "causal must be True or False": padded(causal=lengths),
        },
        ValueError: {
            "q must be [batch, seqlen, heads, head_dim]": padded(q=q[0]),
            "k and v must agree": padded(v=normal(3, 2, HKV, D)),
            "but k has one of 1": padded(k=k[:1], v=k[:1]),
            "window_size must be two integers": padded(window_size=4),
            "softcap must be": padded(softcap=-1.0),
            "out must be a torch.bfloat16 tensor of shape [2, 3, 4, 64]": padded(out=q.float()),
            "fa_version must be": padded(fa_version=1),
            "cu_seqlens_q must be a 1-D int32 or int64 tensor, got 3": ragged(3, cu, 3, cu),  # vLLM's order
            "pass cu_seqlens_k or seqused_k": ragged(cu, None, 3, 3),
            "max_seqlen_q must be an integer": cached(q=rows[0], cu_seqlens_q=cu),
            "but k_cache has one of 1": cached(cache=cache[:1]),
            "the first axis of cache_seqlens must have size 2": cached(cache_seqlens=lengths[:1]),
            "to append k and v, pass cache_seqlens": cached(k, k),
            "holds 8 keys for a request, but the call needs 9": cached(k, k, cache_seqlens=6),
            "k is torch.bfloat16 but k_cache is torch.float8_e4m3fn": cached(
                k, k, cache=cache.to(FP8), cache_seqlens=0
            ),
            "k must have the heads and head size of k_cache": cached(q, q, cache_seqlens=0),
            "apply only when k and v are appended": cached(rotary_cos=cos, rotary_sin=sin),
            "1 to 32 columns": cached(k, k, *angles(40), 0),
        },
    }


def test_bad_and_unsupported_calls_are_refused_by_name():
    for kind, calls in refusals().items():
        for message, call in calls.items():
            with pytest.raises(kind, match=f"^flash_attn_.*{re.escape(message)}"):
                call()


def test_without_autograd_a_tensor_may_require_a_gradient():
    q, k = normal(1, 9, HQ, D).requires_grad_(), normal(1, 9, HKV, D)
    with torch.no_grad():
        check(flash_attn_func(q, k, k, **LSE), q, k, k)


def every_route(q, k, cu, other, k_cache, v_cache, table, lengths, cos, sin):
    rows, first = (q.flatten(0, 1), k.flatten(0, 1), k.flatten(0, 1)), (q[:, :1], k_cache, v_cache, k[:, :1], k[:, :1])
    paged = {"seqused_k": lengths, "block_table": table, "out": torch.empty_like(q[:, 0])}
    return (
        flash_attn_func(q, k, k, 0.0, None, True),
        flash_attn_varlen_func(*rows, cu, cu, 9, 9, causal=True),
        *flash_attn_varlen_func(*rows, cu, other, 9, 9, **LSE),
        flash_attn_varlen_func(q[:, 0], k_cache, v_cache, cu // 9, None, 1, ROOM, **paged),
        flash_attn_with_kvcache(*first, cos, sin, lengths, block_table=table),
    )


def step(lengths):
    batch, store = len(lengths), Store("block_table", lengths)
    tokens = normal(batch, 9, HQ, D), normal(batch, 9, HKV, D), offsets([9] * batch), offsets([9] * batch)
    return *tokens, store.k.clone(), store.v.clone(), store.keywords["block_table"], ints(lengths), *angles(16)


def check_step(run, operands):
    copies = [x.clone() for x in operands]
    expected = every_route(*copies)
    torch.testing.assert_close([*run(), *operands], [*expected, *copies], atol=0.02, rtol=0.02, equal_nan=True)


def test_every_route_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(every_route, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "eager")
    operands = step([7, 0, 12])
    check_step(lambda: compiled(*operands), operands)


@pytest.mark.gpu
def test_every_route_is_captured_and_never_waits():
    operands, graph = step([7, 0, 12]), torch.cuda.CUDAGraph()
    every_route(*operands)
    torch.cuda.set_sync_debug_mode("error")
    try:
        every_route(*operands)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        results = every_route(*operands)
    for tensor, new in zip(operands, step([1, 20, 4]), strict=True):
        tensor.copy_(new)
    check_step(lambda: graph.replay() or results, operands)
