"""What an attention shape and its options mean: its sizes, the traits it requests and its cost."""

from itertools import accumulate
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Cost, Params, dtype_option, meta, sizes
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option, number_option
from tokenspeed_kernel.ops.attention import mha, mla
from tokenspeed_kernel.ops.attention.formats import PLAIN_DTYPES, ROLES, output_dtype
from tokenspeed_kernel.ops.core.arguments import Problem
from tokenspeed_kernel.signature import FormatSignature

MHA_PREFILL, MHA_EXTEND, MHA_DECODE = "mha_prefill", "mha_extend_with_kvcache", "mha_decode_with_kvcache"
MLA_PREFILL, MLA_DECODE, MERGE = "mla_prefill", "mla_decode_with_kvcache", "attn_merge_state"
DECODES, PAGED = (MHA_DECODE, MLA_DECODE), (MHA_EXTEND, MHA_DECODE, MLA_DECODE)
SCALES = ("q_scale", "k_scale", "v_scale")

_OPS = {op.mode: op for op in (mha.MHA_PREFILL, mha.MHA_EXTEND, mha.MHA_DECODE, mla.MLA_PREFILL, mla.MLA_DECODE)}
_HEADS = ("num_q_heads", "num_kv_heads")
GEOMETRY = {
    MHA_PREFILL: (*_HEADS, "head_dim"),
    MHA_EXTEND: (*_HEADS, "head_dim", "page_size"),
    MHA_DECODE: (*_HEADS, "head_dim", "page_size"),
    MLA_PREFILL: (*_HEADS, "qk_head_dim", "v_head_dim"),
    MLA_DECODE: ("num_q_heads", "kv_lora_rank", "qk_rope_head_dim", "page_size"),
}
_FLAGS = ("return_lse", "tensor_scales", "graph_capture")
_SHARED = (*_FLAGS, "batch", "max_seqlen_k", "softmax_scale", "window_left", "logit_cap", "sinks", "values")
_TABLE = ("wild_pages", "missing_pages", "table_width")
_DECODE = ("q_len", "kv_len", "kv_lens", *_TABLE)
_RAGGED = ("q_len", "q_lens", "kv_len", "kv_lens", "is_causal", "max_seqlen_q", "padding_rows")
OPTIONS = {
    MHA_PREFILL: (*_SHARED, *SCALES, "seq_len", "seq_lens", "padding_rows"),
    MHA_EXTEND: (*_SHARED, *SCALES, *_RAGGED, *_TABLE),
    MHA_DECODE: (*_SHARED, *SCALES, *_DECODE),
    MLA_PREFILL: (*_SHARED, *SCALES, *_RAGGED, "out"),
    MLA_DECODE: (*_SHARED, *SCALES[:2], *_DECODE, "out", "num_kv_heads", "qk_nope_head_dim"),
}
_VALUES = ("peaked", "gentle", "flat", "extreme")
_MATH = {torch.bfloat16: "bf16", torch.float32: "fp32"}


@attrs.frozen(kw_only=True)
class Batch:
    """A checked shape, in the same terms for each op but the merge."""

    q_lens: list[int]
    kv_lens: list[int]
    padding_rows: int
    q_heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    page_size: int
    is_causal: bool
    window_left: int
    logit_cap: float
    sinks: torch.dtype | None
    values: str

    def first_key(self, q_len: int, kv_len: int) -> int:
        """The first key that any query of a request sees."""
        return max(0, kv_len - q_len - self.window_left) if self.window_left >= 0 else 0

    def visible_pairs(self, q_len: int, kv_len: int) -> int:
        def triangle(size: int) -> int:
            return max(size, 0) * (size + 1) // 2

        pairs = triangle(kv_len) - triangle(kv_len - q_len) if self.is_causal else q_len * kv_len
        if self.window_left >= 0:
            behind = kv_len - 1 - self.window_left
            pairs -= triangle(behind) - triangle(behind - q_len)
        return pairs


def _lengths(params: Params, key: str) -> list[int]:
    """`key` for every request, or its plural for each. A list shorter than the batch repeats its last entry."""
    listed = params.get(f"{key}s")
    if listed is None:
        batch, length = sizes(params, "batch", key)
        return [length] * batch
    if key in params:
        raise ValueError(f"shape has both {key!r} and '{key}s'; give one")
    if not isinstance(listed, list | tuple) or not listed or not all(type(n) is int and n >= 0 for n in listed):
        raise ValueError(f"shape entry '{key}s' must be a list of integers, none negative; got {listed!r}")
    (batch,) = sizes(params, "batch")
    if len(listed) > batch:
        raise ValueError(f"shape entry '{key}s' has {len(listed)} lengths for a batch of {batch}")
    return [*listed, *[listed[-1]] * (batch - len(listed))]


def parse(mode: str, params: Params) -> Batch:
    size = dict(zip(GEOMETRY[mode], sizes(params, *GEOMETRY[mode], options=OPTIONS[mode]), strict=True))
    for key in (*_FLAGS, "is_causal", "out", "wild_pages", "missing_pages"):
        flag_option(params, key)
    for key in (*SCALES, "softmax_scale"):
        number_option(params, key)
    for key in "max_seqlen_q", "max_seqlen_k", "qk_nope_head_dim", "table_width":
        integer_option(params, key, least=0)
    if (logit_cap := number_option(params, "logit_cap") or 0.0) < 0:
        raise ValueError(f"shape entry 'logit_cap' must not be negative, got {logit_cap}")
    sinks = dtype_option(params["sinks"]) if params.get("sinks") else None
    if sinks:
        choice("sinks", sinks, PLAIN_DTYPES)

    lists = [params[key] for key in ("q_lens", "kv_lens", "seq_lens") if isinstance(params.get(key), list | tuple)]
    defaults = ({"batch": max(map(len, lists))} if lists else {}) | ({"q_len": 1} if mode in DECODES else {})
    keys = ("seq_len", "seq_len") if mode == MHA_PREFILL else ("q_len", "kv_len")
    q_lens, kv_lens = (_lengths({**defaults, **params}, key) for key in keys)
    if not sum(q_lens) or not sum(kv_lens):
        raise ValueError("shape has no queries or no keys, which the op answers without a kernel")

    if mode == MLA_DECODE:
        size["num_kv_heads"] = choice("num_kv_heads", params.get("num_kv_heads", 1), (1,))
        size |= {"qk_head_dim": size["kv_lora_rank"] + size["qk_rope_head_dim"], "v_head_dim": size["kv_lora_rank"]}
    if size["num_q_heads"] % size["num_kv_heads"]:
        raise ValueError(f"num_q_heads={size['num_q_heads']} is no multiple of num_kv_heads={size['num_kv_heads']}")
    return Batch(
        q_lens=q_lens,
        kv_lens=kv_lens,
        padding_rows=integer_option(params, "padding_rows", least=0),
        q_heads=size["num_q_heads"],
        kv_heads=size["num_kv_heads"],
        qk_dim=size.get("head_dim") or size["qk_head_dim"],
        v_dim=size.get("head_dim") or size["v_head_dim"],
        page_size=size.get("page_size", 1),
        is_causal=bool(params.get("is_causal", True)),
        window_left=integer_option(params, "window_left", least=-1),
        logit_cap=float(logit_cap),
        sinks=sinks,
        values=choice("values", params.get("values", "peaked"), _VALUES),
    )


def dtypes(mode: str, signature: FormatSignature) -> tuple[torch.dtype, torch.dtype]:
    """Those of the first two roles: the queries, and the keys and values."""
    first, second = (signature.storage_dtype_for(role) for role in ROLES[mode][:2])
    if first is None or second is None:
        raise ValueError(f"the signature of {mode} has the roles {', '.join(ROLES[mode])}, but this one is {signature}")
    return first, second


def op_problem(mode: str, signature: FormatSignature, params: Params) -> Problem:
    """The op's own description of such a call. No size or trait depends on the dtypes, so any signature does."""
    p, op = parse(mode, params), _OPS[mode]
    batch, rows, keys = len(p.q_lens), sum(p.q_lens) + p.padding_rows, sum(p.kv_lens) + p.padding_rows
    q = meta((*((batch, p.q_lens[0]) if mode == MLA_DECODE else (rows,)), p.q_heads, p.qk_dim), torch.bfloat16)
    slots = (1, p.page_size) if mode in PAGED else (keys,)
    stored = (meta((*slots, p.kv_heads, width), q.dtype) for width in (p.qk_dim, p.v_dim))
    call: dict[str, Any] = {
        **dict(zip(ROLES[mode], (q, *stored), strict=False)),
        **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv"), meta((batch + 1,), torch.int32)),
        "cu_seqlens_cpu": [0, *accumulate(p.q_lens)],
        "page_table": meta((batch, 2), torch.int32),
        "cache_seqlens": meta((batch,), torch.int32),
        "max_seqlen_q": p.q_lens[0],
        "qk_nope_head_dim": params.get("qk_nope_head_dim", 128),
        "kv_lora_rank": p.v_dim,
        "qk_rope_head_dim": p.qk_dim - p.v_dim,
        "is_causal": p.is_causal,
        "softmax_scale": 1.0,
        "window_left": p.window_left,
        "logit_cap": p.logit_cap,
        "sinks": p.sinks and meta((p.q_heads,), p.sinks),
        "return_lse": flag_option(params, "return_lse"),
        **{name: params.get(name) for name in SCALES},
    }
    own = {name: value for name, value in call.items() if name in op.parameters}
    return op.problem(context=flag_option(params, "graph_capture"), **own)._replace(signature=signature)


def features(params: Params) -> frozenset[str]:
    return frozenset({"out"} if params.get("out") else ())


def cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """Only visible scores count, and only the keys that some query sees, once each."""
    p, (q_dtype, kv_dtype) = parse(mode, params), dtypes(mode, signature)
    requests = [(q_len, kv_len) for q_len, kv_len in zip(p.q_lens, p.kv_lens, strict=True) if q_len]
    pairs = sum(p.visible_pairs(*request) for request in requests)
    keys = sum(kv_len - p.first_key(q_len, kv_len) for q_len, kv_len in requests)
    rows = sum(p.q_lens) * p.q_heads

    moved = {"q": rows * p.qk_dim * q_dtype.itemsize}
    for role, width in zip(ROLES[mode][1:], (p.qk_dim, p.v_dim), strict=False):
        moved[role] = keys * p.kv_heads * width * kv_dtype.itemsize
    if mode in PAGED:
        pages = (-(-kv_len // p.page_size) - p.first_key(q_len, kv_len) // p.page_size for q_len, kv_len in requests)
        moved["page_table"] = 4 * sum(pages)
    moved["out"] = rows * p.v_dim * output_dtype(q_dtype).itemsize
    if params.get("return_lse"):
        moved["lse"] = rows * 4
    # The weights are never FP8, so FP8 queries are held to the 16-bit ceiling too.
    return Cost(2 * pairs * p.q_heads * (p.qk_dim + p.v_dim), moved, _MATH.get(q_dtype, "fp16"))
