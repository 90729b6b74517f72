"""The attention references against torch's own attention and answers worked out by hand."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tokenspeed_kernel.numerics.attention import reference, tolerance
from tokenspeed_kernel.numerics.attention.exact import evaluate
from tokenspeed_kernel.numerics.attention.merge import torch_attn_merge_state
from tokenspeed_kernel.numerics.attention.reference import (
    torch_mha_decode,
    torch_mha_extend,
    torch_mha_prefill,
    torch_mla_decode,
    torch_mla_prefill,
)

EXACT = {"return_lse": True, "out_dtype": torch.float64}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(reference, "_TILE_KEYS", 8)
    monkeypatch.setattr(reference, "_TILE_SCORES", {"cpu": 1})


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(parts):
    return int32([0, *itertools.accumulate(map(len, parts))])


def paged(parts, page_size):
    """A cache of NaN that holds each request's rows, its pages handed out from the back."""
    cache = torch.full((64, page_size, *parts[0].shape[1:]), math.nan)
    table, free = torch.full((len(parts), 32), 10**6, dtype=torch.int32), list(range(64))
    for request, rows in enumerate(parts):
        for column, page in enumerate(rows.split(page_size)):
            table[request, column] = free[-1]
            cache[free.pop(), : len(page)] = page
    return cache, table


def sdpa(q, k, v, softmax_scale, is_causal=True, window_left=-1):
    """One request. The LSE is read off the weight of one more key, whose score is 0."""
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    mask = ((age >= 0) | (not is_causal)) & ((age <= window_left) | (window_left < 0))
    q, k, v = (part.double().transpose(0, 1) for part in (q, k, v))
    options = {"scale": softmax_scale, "enable_gqa": True}
    out = F.scaled_dot_product_attention(q, k, v, mask, **options)
    marker = F.pad(torch.zeros_like(v[..., :1]), (0, 0, 0, 1), value=1.0)
    weight = F.scaled_dot_product_attention(
        q, F.pad(k, (0, 0, 0, 1)), marker, F.pad(mask, (0, 1), value=True), **options
    )
    return out.transpose(0, 1), (1 / weight - 1).log()[..., 0].T


def assert_matches_sdpa(result, qs, ks, vs, **options):
    parts = zip(*(sdpa(*request, **options) for request in zip(qs, ks, vs, strict=True)), strict=True)
    for got, wanted in zip(result, map(torch.cat, parts), strict=True):
        torch.testing.assert_close(got.reshape(wanted.shape), wanted)


def requests(q_lens, kv_lens, qk_dim=12, v_dim=12, kv_heads=2):
    return (
        [torch.randn(length, 6, qk_dim) for length in q_lens],
        [torch.randn(length, kv_heads, qk_dim) for length in kv_lens],
        [torch.randn(length, kv_heads, v_dim) for length in kv_lens],
    )


@pytest.mark.parametrize("window_left", [-1, 0, 9])
@pytest.mark.usefixtures("small_tiles")
class TestAgainstSdpa:
    def test_mha_prefill(self, window_left):
        parts = requests([37, 1, 18], [37, 1, 18])
        bounds, options = offsets(parts[0]), {"softmax_scale": 0.4, "window_left": window_left}
        result = torch_mha_prefill(*map(torch.cat, parts), bounds, bounds.tolist(), 1, **options, **EXACT)
        assert_matches_sdpa(result, *parts, **options)

    @pytest.mark.parametrize("is_causal", [True, False])
    def test_mha_extend(self, window_left, is_causal):
        qs, ks, vs = requests([20, 1, 4], [41, 7, 4])
        (k_cache, table), (v_cache, _) = paged(ks, 3), paged(vs, 3)
        options = {"softmax_scale": -0.3, "window_left": window_left, "is_causal": is_causal}
        caches = k_cache, v_cache, table, int32([41, 7, 4])
        result = torch_mha_extend(torch.cat(qs), offsets(qs), *caches, 1, 1, **options, **EXACT)
        assert_matches_sdpa(result, qs, ks, vs, **options)

    def test_mha_decode(self, window_left):
        qs, ks, vs = requests([3, 3], [30, 3])
        (k_cache, table), (v_cache, _) = paged(ks, 1), paged(vs, 1)
        options = {"softmax_scale": 0.3, "window_left": window_left}
        result = torch_mha_decode(torch.cat(qs), k_cache, v_cache, table, int32([30, 3]), 1, 3, **options, **EXACT)
        assert_matches_sdpa(result, qs, ks, vs, **options)

    @pytest.mark.parametrize("is_causal", [True, False])
    def test_mla_prefill(self, window_left, is_causal):
        parts = requests([19, 2], [25, 33], v_dim=5)
        options = {"softmax_scale": 0.3, "window_left": window_left, "is_causal": is_causal}
        result = torch_mla_prefill(*map(torch.cat, parts), *map(offsets, parts[:2]), 1, 1, **options, **EXACT)
        assert_matches_sdpa(result, *parts, **options)

    def test_mla_decode_scales_keys_and_values_alike(self, window_left):
        qs, ks, _ = requests([2, 2], [29, 6], kv_heads=1)
        cache, table = paged([k / 4 for k in ks], 5)
        options = {"softmax_scale": 0.3, "window_left": window_left}
        result = torch_mla_decode(torch.stack(qs), cache, table, int32([29, 6]), 1, 8, k_scale=4.0, **options, **EXACT)
        assert result[0].shape == (2, 2, 6, 8)
        assert_matches_sdpa(result, qs, ks, [k[..., :8] for k in ks], **options)


def test_scales_come_before_the_cap_and_the_sink_after_it():
    q, k, v = torch.ones(1, 1, 1), torch.tensor([[[1.0]], [[-2.0]]]), torch.tensor([[[3.0]], [[5.0]]])
    scales = {"softmax_scale": 0.5, "q_scale": 2.0, "k_scale": torch.tensor([3.0]), "v_scale": 10.0}
    options = {"logit_cap": 2.0, "sinks": torch.tensor([4.0]), **scales}
    out, lse = torch_mla_prefill(q, k, v, int32([0, 1]), int32([0, 2]), 1, 2, **options, **EXACT)
    first, second, sink = math.exp(2 * math.tanh(1.5)), math.exp(2 * math.tanh(-3.0)), math.exp(4.0)
    assert out.item() == pytest.approx((30 * first + 50 * second) / (first + second + sink))
    assert lse.item() == pytest.approx(math.log(first + second + sink))


@pytest.mark.parametrize("sink", [None, 1.5, -math.inf])
def test_a_query_without_keys_gives_zeros_and_the_sink(sink):
    # Row 0 comes before its request's only key, row 2 has no keys, and row 3 is padding.
    q, k, sinks = torch.ones(4, 1, 2), torch.ones(1, 1, 2), None if sink is None else torch.tensor([sink])
    out, lse = torch_mla_prefill(
        q, k, k, int32([0, 2, 3]), int32([0, 1, 1]), 2, 1, softmax_scale=1, sinks=sinks, **EXACT
    )
    assert out[1].all()
    assert not out[[0, 2, 3]].any()
    assert lse[[0, 2, 3], 0].tolist() == [-math.inf if sink is None else sink] * 3


@pytest.mark.parametrize(("window_left", "last_row"), [(127, 135.5), (0, 199.0)])
def test_a_window_holds_one_key_more_than_window_left(window_left, last_row):
    q, v = torch.zeros(200, 1, 1, dtype=torch.float16), torch.arange(200, dtype=torch.float16).view(200, 1, 1)
    out = torch_mha_prefill(q, q, v, int32([0, 200]), [0, 200], 200, softmax_scale=1.0, window_left=window_left)
    assert (out.dtype, out[-1].item()) == (torch.float16, last_row)


@pytest.mark.parametrize("base", [math.e, 2.0])
def test_merged_halves_equal_one_pass(base):
    (q,), (k,), (v,) = requests([5], [40])
    halves = [sdpa(q, k[part], v[part], 0.3, is_causal=False) for part in (slice(13), slice(13, 40))]
    operands = [operand for out, lse in halves for operand in (out, lse / math.log(base))]
    out, lse = torch_attn_merge_state(*operands, lse_scale_log2=math.log2(base))
    assert_matches_sdpa((out, lse * math.log(base)), [q], [k], [v], softmax_scale=0.3, is_causal=False)


def test_a_merge_ignores_an_empty_side_even_if_it_is_nan():
    out_a, lse_a = torch.full((2, 1, 1), math.nan), torch.full((2, 1), -math.inf)
    out, lse = torch_attn_merge_state(out_a, lse_a, torch.ones(2, 1, 1), torch.tensor([[2.0], [-math.inf]]))
    assert (out.flatten().tolist(), lse.flatten().tolist()) == ([1.0, 0.0], [2.0, -math.inf])


class LargestTensor(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_a_prompt_of_32768_tokens_needs_no_full_score_matrix():
    q, k, v = torch.randn(3, 32768, 1, 4)
    with LargestTensor() as largest:
        out = torch_mha_prefill(q, k, v, int32([0, 32768]), [0, 32768], 32768, softmax_scale=1.0)
    assert largest.elements <= 32768**2 // 512
    torch.testing.assert_close(out[-3:], sdpa(q[-3:], k, v, 1.0)[0].float())


def test_nor_do_its_float64_evaluation_and_its_bound():
    q, (k, v) = torch.randn(96, 1, 4), torch.randn(2, 32768, 1, 4)
    inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": int32([0, 96]), "cu_seqlens_kv": int32([0, 32768])}
    with LargestTensor() as largest:
        out = evaluate(inputs | {"softmax_scale": 1.0})
        tolerance(torch.float32, inputs=inputs | {"softmax_scale": 1.0})
    assert largest.elements <= 32 * 32768
    torch.testing.assert_close(out[-3:], sdpa(q[-3:], k, v, 1.0)[0])
