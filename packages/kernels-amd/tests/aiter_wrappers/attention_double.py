"""aiter's attention in PyTorch, with the checks of its source and the faults that the wrappers must avoid."""

import itertools
import math

import torch

from .checks import assert_dense, assert_rows

PARTITION = 256


def assert_indices(*tensors):
    assert all(tensor.dtype == torch.int32 and tensor.is_contiguous() for tensor in tensors)


def per_query_head(q, *keys):
    return (tensor.float().repeat_interleave(q.shape[-2] // tensor.shape[-2], dim=-2) for tensor in keys)


def flash_attn_varlen_func(
    aiter, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size, **rest
):
    """It writes no padding row and no row past `max_seqlen_q`, and its assembly kernel ignores sinks."""
    out, return_lse, rounding = rest.pop("out"), rest.pop("return_lse"), rest.pop("how_v3_bf16_cvt")
    assert_rows(q, k, v, out)
    assert_indices(cu_seqlens_q, cu_seqlens_k)
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and causal and softmax_scale > 0 and max_seqlen_k > 0
    assert all(value is None or value == 0 for value in rest.values()) and window_size[1:] == (-1, 0)
    window = window_size[0] if window_size[0] < max_seqlen_k else -1
    is_assembly = q.dtype == torch.bfloat16 and q.shape[2] == 128 and window <= 0
    assert not (is_assembly and window == 0), "invalid argument for fmha_v3_varlen_fwd"

    def rounded(values):
        return values.to(q.dtype) if is_assembly and rounding == 0 else aiter.stored(values, q.dtype)

    lse = torch.full(q.shape[1::-1], math.nan)
    for start, end in itertools.pairwise(cu_seqlens_q.tolist()):
        rows = slice(start, min(end, start + max_seqlen_q))
        if start < end:
            keys, values = per_query_head(q, k[rows], v[rows])
            behind = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
            scores = torch.einsum("qhd,khd->hqk", q[rows].float(), keys) * softmax_scale
            scores = scores.where((behind >= 0) & ((behind <= window) | (window < 0)), -math.inf)
            weights = (scores - scores.amax(-1, keepdim=True)).exp()
            mixed = rounded(weights).float() @ values.transpose(0, 1) / weights.sum(-1, keepdim=True)
            out[rows], lse[:, rows] = rounded(mixed.transpose(0, 1)), scores.logsumexp(-1)
    return (out, lse) if return_lse else out


def paged_attention_v1(
    aiter, out, workspace_buffer, query, key_cache, value_cache, scale, block_tables, context_lens, **rest
):
    """It multiplies every slot of the last page, and rounds the weights and each partition's result."""
    (batch, heads, dim), (_, page, kv_heads, _), most = query.shape, key_cache.shape, rest.pop("max_context_len")
    cap = rest.pop("logits_soft_cap")
    assert rest.pop("k_scale").dtype == rest.pop("v_scale").dtype == torch.float32
    fixed = {"kv_cache_dtype": "auto", "kv_cache_layout": "NHD", "partition_size": PARTITION, "mtp": 1}
    assert {name: value for name, value in rest.items() if value} == fixed
    assert_dense(out, query, workspace_buffer)
    assert_indices(block_tables, context_lens)
    assert key_cache.stride() == value_cache.stride() and key_cache.stride(3) == 1
    assert_rows(key_cache, value_cache)
    assert type(scale) is type(cap) is float and page <= 32 and dim % 64 == 0 and heads // kv_heads <= 16
    assert len(block_tables) == len(context_lens) == batch and block_tables.shape[1] * page >= most
    assert workspace_buffer.nbytes >= batch * heads * -(-most // PARTITION) * (dim * query.itemsize + 8)
    for request, length in enumerate(context_lens.tolist()):
        pages = block_tables[request, : -(-length // page)]
        assert 0 < length <= most and pages.min() >= 0
        keys, values = per_query_head(query, key_cache[pages].flatten(0, 1), value_cache[pages].flatten(0, 1))
        scores = torch.einsum("hd,khd->hk", query[request].float(), keys) * scale
        scores = (scores / cap).tanh() * cap if cap > 0 else scores
        scores[:, length:] = -math.inf
        parts = list(zip(scores.split(PARTITION, dim=1), values.split(PARTITION), strict=True))
        partial = [torch.einsum("hk,khd->hd", s.softmax(1).to(out.dtype).float(), v).to(out.dtype) for s, v in parts]
        shares = torch.stack([s.logsumexp(1) for s, _ in parts]).softmax(0)
        out[request] = (torch.stack(partial) * shares[..., None]).sum(0)
    return out


def mla_decode_fwd(aiter, q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, sm_scale, **rest):
    splits, split_offsets, return_lse = map(rest.pop, ("num_kv_splits", "num_kv_splits_indptr", "return_lse"))
    fixed = {"max_seqlen_q": 1, "page_size": 1, "nhead_kv": 1, "cp_world_size": 1, "causal": True}
    assert {name: value for name, value in rest.items() if value} == fixed
    assert_dense(q, kv_buffer, o)
    assert_indices(qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, split_offsets)
    assert q.dtype == kv_buffer.dtype == o.dtype == torch.bfloat16 and sm_scale > 0
    assert kv_buffer.shape[1:] == (1, 1, 576) and q.shape[2] == 576 and o.shape == (*q.shape[:2], 512)
    assert q.shape[1] in (8, 16, 32, 128) or (q.shape[1] == 64 and not aiter.is_gfx942), "aiter aborts"
    assert qo_indptr.tolist() == list(range(len(q) + 1)) and kv_last_page_lens.tolist() == [1] * len(q)
    assert 2 <= splits <= 16 and torch.equal(split_offsets, qo_indptr * splits)
    lse = torch.empty(q.shape[:2])
    for request, (start, end) in enumerate(itertools.pairwise(kv_indptr.tolist())):
        assert start < end <= len(kv_indices) and kv_indices[start:end].min() >= 0
        rows = kv_buffer[kv_indices[start:end], 0, 0].float()
        scores = q[request].float() @ rows.T * sm_scale
        o[request], lse[request] = scores.softmax(1) @ rows[:, :512], scores.logsumexp(1)
    return None, lse if return_lse else None


FUNCTIONS = {
    "flash_attn_varlen_func": flash_attn_varlen_func,
    "paged_attention_v1": paged_attention_v1,
    "mla.mla_decode_fwd": mla_decode_fwd,
}
