"""A bad attention call names its cause, and the debug switch also finds bad offsets, lengths and page ids."""

import contextvars
import math
import re
import runpy

import numpy as np
import pytest
import torch

import tokenspeed_kernel as tk
from tokenspeed_kernel.ops.attention import debug, debug_attention

PREFILL, EXTEND, DECODE = "mha_prefill", "mha_extend_with_kvcache", "mha_decode_with_kvcache"
MLA_PREFILL, MLA_DECODE, MERGE = "mla_prefill", "mla_decode_with_kvcache", "attn_merge_state"
SOFTMAX_OPS = [PREFILL, EXTEND, DECODE, MLA_PREFILL, MLA_DECODE]
PAGED = [EXTEND, DECODE, MLA_DECODE]
FP8 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def caches(pages, page_size):
    return dict.fromkeys(["k_cache", "v_cache"], ones(pages, page_size, 2, 8))


def trees(nodes):
    return torch.ones(2, nodes, nodes, dtype=torch.bool).tril()


def arguments(op):
    """A right call with two requests, of 3 and 7 keys."""
    q, cache, lse = ones(4, 4, 8), ones(5, 4, 2, 8), torch.ones(4, 4)
    paged = {"page_table": ints([4, 0], [1, 2]), "cache_seqlens": ints(3, 7), "max_seqlen_k": 8}
    mha = {"q": q, "k_cache": cache, "v_cache": cache, "max_seqlen_q": 2, **paged}
    ragged = {"k": ones(10, 2, 8), "v": ones(10, 2, 8)}
    cu_q, cu_kv = ints(0, 2, 4), ints(0, 3, 10)
    return {
        PREFILL: {"q": ones(10, 4, 8), **ragged, "cu_seqlens": cu_kv, "cu_seqlens_cpu": [0, 3, 10], "max_seqlen": 7},
        EXTEND: mha | {"cu_seqlens_q": cu_q, "cu_seqlens_kv": cu_kv, "is_causal": False},
        DECODE: mha,
        MLA_PREFILL: {"q": q, **ragged, "cu_seqlens_q": cu_q, "cu_seqlens_kv": cu_kv, "seq_lens_kv": ints(3, 7)}
        | {"max_seqlen_q": 2, "max_seqlen_kv": 7, "softmax_scale": 1.0},
        MLA_DECODE: {"q": ones(2, 2, 4, 8), "kv_cache": ones(5, 4, 1, 8), **paged, "softmax_scale": 1.0}
        | {"qk_nope_head_dim": 4, "kv_lora_rank": 6, "qk_rope_head_dim": 2},
        MERGE: {"out_a": q, "lse_a": lse, "out_b": q.clone(), "lse_b": lse.clone()},
    }[op]


def call(op, **changes):
    return getattr(tk, op)(**arguments(op) | {"solution": "reference"} | changes)


def assert_refused(op, message, changes, error=ValueError):
    """The right call comes first, so that its plan would let a similar wrong one through."""
    call(op)
    with pytest.raises(error, match=f"^{op}: .*{re.escape(message)}"):
        call(op, **changes)


@pytest.mark.parametrize("op", [*SOFTMAX_OPS, MERGE])
def test_each_tensor_is_checked_for_type_device_rank_dtype_and_size(op):
    right = arguments(op) | ({} if op == MERGE else {"sinks": ones(4)})
    for name, x in right.items():
        if not isinstance(x, torch.Tensor):
            continue
        call(op, **right)
        wrong = [
            (x.tolist(), TypeError, f"{name} must be a torch.Tensor, not list"),
            (x.to("meta"), ValueError, "meta"),
        ]
        wrong += [
            (y, ValueError, rf"{name} must have shape \[.*got \[") for y in (x[None], x[..., None], x.flatten()[0])
        ]
        wrong.append((x.short(), ValueError, f"{name} (must be|is) .*int16"))
        for axis in range(x.ndim):
            doubled = torch.cat([x, x], dim=axis)
            free = {(EXTEND, "q", 0), (MLA_PREFILL, "q", 0), (MLA_PREFILL, "v", 2), (op, "page_table", 1)}
            free |= {(MLA_DECODE, "q", 1), (MLA_DECODE, "kv_cache", 0), (MLA_DECODE, "kv_cache", 1)}
            free |= {(PREFILL, "v", 2), (op, "v_cache", 3)}
            if (op, name, axis) not in free:
                wrong.append((doubled, ValueError, rf"\b{name} (has|must have shape)"))
        for value, error, message in wrong:
            with pytest.raises(error, match=f"^{op}: .*{message}"):
                call(op, **right | {name: value})


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (PREFILL, {"q": ones(10, 32)}, "q must have shape [tokens, num_q_heads, head_dim], got [10, 32]"),
        (PREFILL, {"v": ones(10, 1, 4)}, "v must have shape [10, 2, v_head_dim], got [10, 1, 4]"),
        (PREFILL, {"q": ones(10, 3, 8)}, "the 3 query heads must be a multiple of the 2 KV heads"),
        (PREFILL, {"k": ones(10, 0, 8), "v": ones(10, 0, 8)}, "multiple of the 0 KV heads"),
        (PREFILL, dict.fromkeys("qkv", ones(10, 2, 0)), "head_dim must be at least 1"),
        (PREFILL, dict.fromkeys("kv", ones(10, 2, 8, dtype=FP8)), "q is torch.bfloat16 but k is torch.float8_e4m3fn"),
        (PREFILL, {"cu_seqlens": ints()}, "cu_seqlens must have shape [batch + 1], got [0]"),
        (PREFILL, {"cu_seqlens_cpu": None}, "cu_seqlens_cpu must be a list of integers or a 1-D CPU tensor"),
        (PREFILL, {"cu_seqlens_cpu": ints(0, 3, 10).to("meta")}, "or a 1-D CPU tensor"),
        (PREFILL, {"cu_seqlens_cpu": [0, 3.0, 10]}, "each entry of cu_seqlens_cpu must be an integer"),
        (PREFILL, {"cu_seqlens_cpu": [0, 10]}, "cu_seqlens_cpu has 2 entries but cu_seqlens has 3"),
        (PREFILL, {"cu_seqlens_cpu": [1, 3, 10]}, "cu_seqlens_cpu must start at 0, got 1"),
        (PREFILL, {"cu_seqlens_cpu": [0, 11, 10]}, "cu_seqlens_cpu falls from 11 to 10 at request 1"),
        (PREFILL, {"cu_seqlens_cpu": [0, 3, 11]}, "cu_seqlens_cpu ends at 11, but q has 10 rows"),
        (PREFILL, {"max_seqlen": -1}, "max_seqlen must be an integer of 0 or more, got -1"),
        (EXTEND, {"q": ones(4, 1, 8)}, "the 1 query heads must be a multiple of the 2 KV heads"),
        (EXTEND, {"cu_seqlens_q": ints(0, 4)}, "cu_seqlens_q must have shape [3], got [2]; page_table has batch=2"),
        (EXTEND, {"max_seqlen_k": torch.tensor(8)}, "max_seqlen_k must be an integer of 0 or more, got a torch.int64"),
        (DECODE, {"q": ones(4, 5, 8)}, "the 5 query heads"),
        (DECODE, {"q": ones(4, 4, 8, dtype=FP8)}, "one dtype, except for 16-bit queries on an FP8 cache"),
        (DECODE, {"q": ones(4, 4, 8, dtype=torch.float16)}, "q is torch.float16 but k_cache is torch.bfloat16"),
        (DECODE, {"k_cache": ones(5, 4, 2, 8, dtype=FP8)}, "v_cache must be torch.float8_e4m3fn, like k_cache"),
        (DECODE, {"k_cache": ones(5, 4, 2, 8, dtype=torch.float8_e5m2fnuz)}, "k_cache must be bfloat16, float16"),
        (DECODE, dict.fromkeys(["k_cache", "v_cache"], ones(5, 0, 2, 8)), "page_size must be at least 1"),
        (DECODE, {"max_seqlen_q": 1}, "q has 4 rows, but 2 requests with max_seqlen_q=1 need 2"),
        (DECODE, {"max_seqlen_q": 8, "max_seqlen_k": 2}, "max_seqlen_k comes before max_seqlen_q"),
        *((op, {"is_causal": True, "window_right": 1}, "pass is_causal=False") for op in (PREFILL, EXTEND, DECODE)),
        (EXTEND, {"window_right": -2}, "window_right must be an integer of 0 or more, or -1 for none"),
        (EXTEND, {"k_scale": torch.ones(2, 1)}, "[num_kv_heads] or [batch, num_kv_heads], here [2, 2], got"),
        (EXTEND, {"cache_leftpad": ints(0)}, "cache_leftpad must have shape [2], got [1]"),
        (EXTEND, {"cache_leftpad": ones(2)}, "cache_leftpad must be int32 or int64"),
        (DECODE, {"q": ones(4, 4, 8, dtype=torch.float8_e5m2)}, "q must be bfloat16"),
        (DECODE, {"page_table": None} | caches(1, 8), "request b has page b, but k_cache has 1 pages for 2 requests"),
        (DECODE, {"tree_mask": ones(2, 2, 2)}, "tree_mask must be bool"),
        (DECODE, {"tree_mask": trees(2)[0]}, "tree_mask must have shape [2, nodes, nodes], got [2, 2]"),
        (DECODE, {"tree_mask": trees(3)}, "tree_mask must have shape [2, 2, 2] for max_seqlen_q=2, got [2, 3, 3]"),
        (DECODE, {"tree_mask": trees(2), "is_causal": False}, "pass is_causal=True"),
        (MLA_PREFILL, {"q": ones(4, 3, 8)}, "the 3 query heads"),
        (MLA_PREFILL, {"softmax_scale": None}, "softmax_scale must be a finite number, got None"),
        (MLA_PREFILL, {"out": ones(4, 4, 4)}, "out must have shape [4, 4, 8], got [4, 4, 4]"),
        (MLA_PREFILL, {"out": torch.ones(4, 4, 8)}, "out must be torch.bfloat16, got torch.float32"),
        (MLA_PREFILL, {"out": ones(4, 4, 8).to("meta")}, "out is on meta but q is on cpu"),
        (MLA_PREFILL, {"out": ones(8).expand(4, 4, 8)}, "out is an expanded view"),
        (MLA_DECODE, {"out": ones(2, 2, 4, 8)}, "out must have shape [2, 2, 4, 6]"),
        (MLA_DECODE, {"kv_cache": ones(5, 4, 2, 8)}, "kv_cache must have shape [pages, page_size, 1, 8]"),
        (MLA_DECODE, {"kv_lora_rank": 4}, "have 8 entries, but kv_lora_rank + qk_rope_head_dim is 4 + 2"),
        (MLA_DECODE, {"kv_lora_rank": 0, "qk_rope_head_dim": 8}, "kv_lora_rank must be at least 1"),
        (MLA_DECODE, {"kv_lora_rank": 6.0}, "kv_lora_rank must be an integer"),
        (MERGE, {"out_b": torch.ones(4, 4, 8)}, "out_b must be torch.bfloat16, like out_a, got torch.float32"),
        (MERGE, {"lse_b": ones(4, 4)}, "lse_b must be float32"),
        (MERGE, {"lse_scale_log2": 0}, "lse_scale_log2 must be positive"),
        (MERGE, {"lse_scale_log2": math.nan}, "lse_scale_log2 must be a finite number"),
        (MERGE, {"out_a": ones(8).expand(4, 4, 8), "inplace": True}, "out_a is an expanded view"),
        (MERGE, {"lse_a": torch.ones(4).expand(4, 4), "inplace": True}, "lse_a is an expanded view"),
    ],
)
def test_a_wrong_argument_is_named(op, changes, message):
    assert_refused(op, message, changes)


@pytest.mark.parametrize("op", SOFTMAX_OPS)
def test_bad_options(op):
    for value in -2, 1.0, True, None:
        assert_refused(op, "window_left must be an integer of 0 or more, or -1 for none", {"window_left": value})
    for value in -1.0, math.nan, math.inf, None, "50":
        assert_refused(op, "logit_cap must be a positive finite number, or 0 for none", {"logit_cap": value})
    for value in math.nan, -math.inf, torch.ones(1):
        assert_refused(op, "softmax_scale must be a finite number", {"softmax_scale": value})


@pytest.mark.parametrize("op", SOFTMAX_OPS)
def test_an_unsupported_scale_is_refused(op):
    for name in ["q_scale", "k_scale"] + ["v_scale"] * (op != MLA_DECODE):
        for value in torch.ones(4), torch.ones(0), ones(4, 4, 1, dtype=torch.uint8), ones(1, dtype=torch.uint8), [1.0]:
            assert_refused(op, f"{name} must be a number or a float tensor of one element", {name: value})
        assert_refused(op, f"{name} must be a finite number", {name: math.inf})
        assert_refused(op, f"{name} is on meta but q is on cpu", {name: torch.ones(1, device="meta")})


def test_numpy_numbers_pass():
    plain = call(PREFILL, window_left=2, logit_cap=4.0, v_scale=0.5)
    numbers = {"window_left": np.int64(2), "logit_cap": np.float32(4), "v_scale": np.float32(0.5)}
    assert torch.equal(call(PREFILL, cu_seqlens_cpu=list(np.array([0, 3, 10])), **numbers), plain)


@pytest.mark.parametrize("op", [*SOFTMAX_OPS, MERGE])
@pytest.mark.parametrize("keyword", ["solution", "override"])
def test_an_unknown_kernel_is_reported(op, keyword):
    with pytest.raises(tk.NoKernelFoundError, match="nowhere"):
        call(op, **{keyword: "nowhere"})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "bf16"}, "dtype must be"),
        ({"head_dim": 0}, "head_dim must be at least 1"),
        ({"v_head_dim": 0}, "v_head_dim must be at least 1"),
        ({"window_left": -2}, "window_left must be"),
        ({"window_right": 2}, ".*pass is_causal=False"),
        ({"logit_cap": -1.0}, "logit_cap must be"),
    ],
)
def test_mha_plan_checks_its_arguments(changes, message):
    with pytest.raises(ValueError, match=f"^mha_plan: {message}"):
        tk.mha_plan(**{"dtype": torch.bfloat16, "head_dim": 128} | changes)


@pytest.mark.parametrize(
    ("ops", "changes", "message"),
    [
        (PAGED, {"page_table": ints([4, 0], [1, 5])}, "page_table[1, 1] is 5, but k"),
        (PAGED, {"page_table": ints([-1, 0], [1, 2])}, "page_table[0, 0] is -1"),
        (PAGED, {"page_table": ints([4, 0], [-1, 2]), "window_left": 2}, "page_table[1, 0] is -1"),
        (PAGED, {"cache_seqlens": ints(3, 9)}, "is 9, but a row of page_table holds 8 keys (2 pages of 4)"),
        (PAGED, {"page_table": ints([], [])}, "a row of page_table holds 0 keys"),
        (PAGED, {"cache_seqlens": ints(-3, 7)}, "cache_seqlens[0] is -3, which is negative"),
        (PAGED, {"page_table": torch.tensor([[2**32, 0], [1, 2]])}, "page_table[0, 0] is 4294967296"),
        (PAGED, {"cache_seqlens": torch.tensor([3, 2**32 + 7])}, "cache_seqlens[1] is 4294967303"),
        (PAGED, {"page_table": None}, "cache holds 4 keys for each request"),
        ([EXTEND, DECODE], {"cache_leftpad": ints(-1, 0)}, "cache_leftpad[0] is -1"),
        ([EXTEND, DECODE], {"cache_leftpad": ints(3, 8)}, "cache_leftpad[1] is 8, but must lie between 0 and"),
        ([DECODE], {"tree_mask": trees(2).mT}, "tree_mask[0, 0, 1] is True, but a node's ancestors come before it"),
        ([DECODE], {"tree_mask": trees(2).tril(-1)}, "tree_mask[0, 0, 0] is False, but a node sees itself"),
        (PAGED, {"max_seqlen_k": 6}, "cache_seqlens gives request 1 7 tokens, but max_seqlen_k is 6"),
        ([EXTEND, MLA_PREFILL], {"cu_seqlens_q": ints(1, 2, 4)}, "cu_seqlens_q must start at 0, got 1"),
        ([EXTEND, MLA_PREFILL], {"cu_seqlens_q": ints(0, 2, 1)}, "cu_seqlens_q falls from 2 to 1 at request 1"),
        ([EXTEND, MLA_PREFILL], {"cu_seqlens_q": ints(0, 3, 5)}, "cu_seqlens_q ends at 5, but q has 4 rows"),
        ([EXTEND, MLA_PREFILL], {"max_seqlen_q": 1}, "gives request 0 2 tokens, but max_seqlen_q is 1"),
        ([EXTEND], {"cu_seqlens_kv": ints(0, 2, 4)}, "cu_seqlens_kv[1] is 2, but cache_seqlens gives 3"),
        ([MLA_PREFILL], {"cu_seqlens_kv": ints(0, 4, 11)}, "cu_seqlens_kv ends at 11, but k has 10 rows"),
        ([MLA_PREFILL], {"max_seqlen_kv": 6}, "but max_seqlen_kv is 6"),
        ([MLA_PREFILL], {"seq_lens_kv": ints(3, 6)}, "seq_lens_kv[1] is 6, but cu_seqlens_kv gives 7"),
        ([PREFILL], {"cu_seqlens": ints(0, 3, 2)}, "cu_seqlens falls from 3 to 2"),
        ([PREFILL], {"cu_seqlens_cpu": [0, 4, 10]}, "cu_seqlens_cpu[1] is 4, but cu_seqlens gives 3"),
        ([PREFILL], {"max_seqlen": 6}, "but max_seqlen is 6"),
    ],
)
def test_the_debug_switch_checks_contents(ops, changes, message):
    with debug_attention():
        for op in ops:
            assert_refused(op, message, changes)


@pytest.mark.parametrize("op", PAGED)
def test_the_debug_switch_allows_any_id_for_a_page_that_is_not_read(op):
    with debug_attention():
        assert (call(op, page_table=ints([4, -1], [99, 2]), window_left=1) == 1).all()


def test_the_debug_switch_allows_any_id_for_a_page_of_left_padding():
    with debug_attention():
        out = call(DECODE, page_table=ints([-1, -1], [99, 2]), cache_leftpad=ints(3, 4), tree_mask=trees(2))
    assert out[:, 0, 0].tolist() == [0, 0, 1, 1]


def test_the_debug_switch_passes_over_the_pages_of_a_request_without_queries():
    with debug_attention():
        out = call(EXTEND, cu_seqlens_q=ints(0, 0, 2), cu_seqlens_kv=None, page_table=ints([-1, -1], [1, 2]))
    assert (out[:2] == 1).all()


def test_the_debug_switch_nests_and_stays_in_its_context():
    def is_on():
        try:
            call(DECODE, max_seqlen_k=1)
        except ValueError:
            return True
        return False

    with debug_attention():
        with debug_attention(False):
            assert not is_on()
        assert is_on() and not contextvars.Context().run(is_on)
    assert not is_on()


def test_the_environment_sets_the_debug_switch(monkeypatch):
    def start(value):
        monkeypatch.setenv("TOKENSPEED_KERNEL_DEBUG_ATTENTION", value)
        monkeypatch.setattr(debug, "switch", runpy.run_path(debug.__file__)["switch"])
        call(DECODE, max_seqlen_k=1)

    start("0")
    with pytest.warns(UserWarning, match="taken as off"):
        start("ye")
    with pytest.raises(ValueError, match="max_seqlen_k is 1"):
        start("1")


def test_a_compiled_call_is_checked_too():
    compiled = torch.compile(lambda args: tk.mha_decode_with_kvcache(**args), fullgraph=True, backend="eager")
    with debug_attention(), pytest.raises(ValueError, match="max_seqlen_k is 1"):
        compiled(arguments(DECODE) | {"max_seqlen_k": 1})
    with pytest.raises(ValueError, match="scales per token or block are not supported"):
        compiled(arguments(DECODE) | {"max_seqlen_k": 1, "k_scale": torch.ones(4)})
    with pytest.raises(RuntimeError, match="k_scale must be a number or a float tensor of one element"):
        compiled(arguments(DECODE) | {"k_scale": [1.0]})
