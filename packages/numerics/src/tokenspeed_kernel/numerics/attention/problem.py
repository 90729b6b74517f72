"""What an attention shape and its options mean: its sizes, the traits it requests and its cost."""

from itertools import accumulate
from typing import Any

import attrs
import torch

from tokenspeed_kernel.numerics.definition import Cost, Params, dtype_option, meta, sizes
from tokenspeed_kernel.numerics.harness.options import choice, flag_option, integer_option, number_option
from tokenspeed_kernel.ops.attention import formats, mha, mla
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
_SHARED: tuple[str, ...] = (
    *_FLAGS,
    "batch",
    "max_seqlen_k",
    "softmax_scale",
    "window_left",
    "logit_cap",
    "sinks",
    "values",
)
_SHARED += ("index_dtype", "head_scales")
_TABLE = ("wild_pages", "missing_pages", "table_width", "dense_cache")
_MHA = ("is_causal", "window_right", "v_head_dim")
_DECODE = ("q_len", "kv_len", "kv_lens", *_TABLE)
_RAGGED = ("q_len", "q_lens", "kv_len", "kv_lens", "is_causal", "max_seqlen_q", "padding_rows")
OPTIONS = {
    MHA_PREFILL: (*_SHARED, *SCALES, *_MHA, "seq_len", "seq_lens", "padding_rows"),
    MHA_EXTEND: (*_SHARED, *SCALES, *_MHA[1:], *_RAGGED, *_TABLE, "cache_leftpad"),
    MHA_DECODE: (*_SHARED, *SCALES, *_MHA, *_DECODE, "cache_leftpad", "tree_mask"),
    MLA_PREFILL: (*_SHARED, *SCALES, *_RAGGED, "out"),
    MLA_DECODE: (*_SHARED, *SCALES[:2], *_DECODE, "out", "num_kv_heads", "qk_nope_head_dim"),
}
_VALUES = ("peaked", "gentle", "flat", "extreme")
# The dtypes of the offsets, the page table, the lengths and the left padding.
_INDEX_DTYPES = {
    "int32": (torch.int32,) * 4,
    "int64": (torch.int64,) * 4,
    "mixed": (torch.int32, torch.int64, torch.int32, torch.int64),
}
# A factor for each KV head, or for each request's. "mixed" has one kind for each of `SCALES`.
_HEAD_SCALES = {
    None: (None,) * 3,
    "head": ("head",) * 3,
    "request": ("request",) * 3,
    "mixed": (None, "head", "request"),
}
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
    """For the shape's 0, which stands for a dense cache, a little more than the longest request."""
    is_dense: bool
    has_table: bool
    first_keys: list[int] | None
    """`cache_leftpad`."""
    has_tree: bool
    is_causal: bool
    window_left: int
    window_right: int
    index_dtypes: tuple[torch.dtype, ...]
    head_scales: tuple[str | None, ...]
    logit_cap: float
    sinks: torch.dtype | None
    values: str

    @property
    def ahead(self) -> int:
        """How many later keys a query sees, or -1 for all."""
        return 0 if self.is_causal else self.window_right

    def scale_shape(self, kind: str) -> tuple[int, ...]:
        return (self.kv_heads,) if kind == "head" else (len(self.q_lens), self.kv_heads)

    def padding(self, request: int) -> int:
        return self.first_keys[request] if self.first_keys else 0

    def first_key(self, request: int) -> int:
        """The first key that any query of a request sees."""
        cached = self.kv_lens[request] - self.q_lens[request]
        return max(self.padding(request), cached - self.window_left if self.window_left >= 0 else 0)

    def visible_pairs(self, request: int) -> int:
        """A tree counts as a chain."""

        def triangle(size: int) -> int:
            return max(size, 0) * (size + 1) // 2

        q_len, kv_len = self.q_lens[request], self.kv_lens[request] - self.padding(request)
        pairs = q_len * kv_len
        if self.ahead >= 0:
            later = q_len - 1 - self.ahead
            pairs -= triangle(later) - triangle(later - kv_len)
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


def _first_keys(kv_lens: list[int]) -> list[int]:
    """In turn: more than half of a request is padding, one key, all but one, none, and all."""
    return [max((2 * n // 3, min(n, 1), n - 1, 0, n)[request % 5], 0) for request, n in enumerate(kv_lens)]


def _right_edge(mode: str, params: Params, q_len: int) -> tuple[bool, int]:
    """`is_causal` and `window_right` as the op gives them to a kernel. The latter makes the former's default False."""
    window = integer_option(params, "window_right", least=-1)
    is_causal = bool(params.get("is_causal", window < 0))
    if is_causal and window > 0:
        raise ValueError("shape entry 'window_right' needs is_causal=false")
    if params.get("tree_mask") and not (is_causal or window == 0):
        raise ValueError("shape entry 'tree_mask' needs is_causal=true")
    return (True, -1) if is_causal or window == 0 or (mode in DECODES and q_len == 1) else (False, window)


def parse(mode: str, params: Params) -> Batch:
    is_dense = mode in PAGED and params.get("page_size") == 0
    checked = {**params, "page_size": 1} if is_dense else params
    size = dict(zip(GEOMETRY[mode], sizes(checked, *GEOMETRY[mode], options=OPTIONS[mode]), strict=True))
    if "v_head_dim" in params:
        (size["v_head_dim"],) = sizes(params, "v_head_dim")
    if flag_option(params, "dense_cache") and not is_dense:
        raise ValueError("shape entry 'dense_cache' leaves out the page table, and needs page_size=0")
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
    is_causal, window_right = _right_edge(mode, params, q_lens[0])
    return Batch(
        q_lens=q_lens,
        kv_lens=kv_lens,
        padding_rows=integer_option(params, "padding_rows", least=0),
        q_heads=size["num_q_heads"],
        kv_heads=size["num_kv_heads"],
        qk_dim=size.get("head_dim") or size["qk_head_dim"],
        v_dim=size.get("v_head_dim") or size["head_dim"],
        page_size=(max(kv_lens) + 2) | 1 if is_dense else size.get("page_size", 1),
        is_dense=is_dense,
        has_table=mode in PAGED and not params.get("dense_cache"),
        first_keys=_first_keys(kv_lens) if flag_option(params, "cache_leftpad") else None,
        has_tree=flag_option(params, "tree_mask"),
        is_causal=is_causal,
        window_right=window_right,
        index_dtypes=_INDEX_DTYPES[choice("index_dtype", params.get("index_dtype", "int32"), tuple(_INDEX_DTYPES))],
        head_scales=_HEAD_SCALES[choice("head_scales", params.get("head_scales"), tuple(_HEAD_SCALES))],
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
    slots = (batch, p.page_size) if mode in PAGED else (keys,)
    offsets, table, lengths, leftpad = p.index_dtypes
    stored = (meta((*slots, p.kv_heads, width), q.dtype) for width in (p.qk_dim, p.v_dim))
    call: dict[str, Any] = {
        **dict(zip(ROLES[mode], (q, *stored), strict=False)),
        **dict.fromkeys(("cu_seqlens", "cu_seqlens_q", "cu_seqlens_kv"), meta((batch + 1,), offsets)),
        "cu_seqlens_cpu": [0, *accumulate(p.q_lens)],
        "page_table": meta((batch, 1 if p.is_dense else 2), table) if p.has_table else None,
        "cache_seqlens": meta((batch,), lengths),
        "cache_leftpad": meta((batch,), leftpad) if p.first_keys else None,
        "tree_mask": meta((batch, p.q_lens[0], p.q_lens[0]), torch.bool) if p.has_tree else None,
        "max_seqlen_q": p.q_lens[0],
        "qk_nope_head_dim": params.get("qk_nope_head_dim", 128),
        "kv_lora_rank": p.v_dim,
        "qk_rope_head_dim": p.qk_dim - p.v_dim,
        "is_causal": p.is_causal,
        "softmax_scale": 1.0,
        "window_left": p.window_left,
        "window_right": p.window_right,
        "logit_cap": p.logit_cap,
        "sinks": p.sinks and meta((p.q_heads,), p.sinks),
        "return_lse": flag_option(params, "return_lse"),
        **{name: params.get(name) for name in SCALES},
    }
    for name, kind in zip(SCALES, p.head_scales, strict=True):
        if kind and call[name] is not None:
            call[name] = meta(p.scale_shape(kind), torch.float32)
    own = {name: value for name, value in call.items() if name in op.parameters}
    return op.problem(context=flag_option(params, "graph_capture"), **own)._replace(signature=signature)


def features(mode: str, params: Params) -> frozenset[str]:
    wanted = op_problem(mode, formats.signature(mode, torch.bfloat16), params).features
    return wanted | {"out"} if params.get("out") else wanted


def cost(mode: str, signature: FormatSignature, params: Params) -> Cost:
    """Only visible scores count, and only the keys that some query sees, once each."""
    p, (q_dtype, kv_dtype) = parse(mode, params), dtypes(mode, signature)
    requests = [request for request, q_len in enumerate(p.q_lens) if q_len]
    pairs = sum(map(p.visible_pairs, requests))
    keys = sum(p.kv_lens[request] - p.first_key(request) for request in requests)
    rows = sum(p.q_lens) * p.q_heads

    moved = {"q": rows * p.qk_dim * q_dtype.itemsize}
    for role, width in zip(ROLES[mode][1:], (p.qk_dim, p.v_dim), strict=False):
        moved[role] = keys * p.kv_heads * width * kv_dtype.itemsize
    if p.has_table:
        pages = (-(-p.kv_lens[request] // p.page_size) - p.first_key(request) // p.page_size for request in requests)
        moved["page_table"] = p.index_dtypes[1].itemsize * sum(pages)
    moved["out"] = rows * p.v_dim * output_dtype(q_dtype).itemsize
    if params.get("return_lse"):
        moved["lse"] = rows * 4
    # The weights are never FP8, so FP8 queries are held to the 16-bit ceiling too.
    return Cost(2 * pairs * p.q_heads * (p.qk_dim + p.v_dim), moved, _MATH.get(q_dtype, "fp16"))
