"""The signatures of the attention ops, and the forms of the other arguments that their kernels take."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch

from tokenspeed_kernel.ops.quantization.formats import FP8_MAX
from tokenspeed_kernel.signature import FormatSignature, dense_tensor_format, format_signature

Scale = torch.Tensor | float | None
Result = Any
"""`out`, or `(out, lse)` with `return_lse`."""

HALF_DTYPES = (torch.bfloat16, torch.float16)
PLAIN_DTYPES = (*HALF_DTYPES, torch.float32)
FP8_DTYPES = tuple(FP8_MAX)
E5M2 = torch.float8_e5m2
FP8_CACHE_DTYPES = (*FP8_DTYPES, E5M2)
"""e5m2 is for a cache under 16-bit queries alone."""

# The first role holds the queries, and the others share one dtype.
ROLES = {
    "mha_prefill": ("q", "k", "v"),
    "mha_extend_with_kvcache": ("q", "k_cache", "v_cache"),
    "mha_decode_with_kvcache": ("q", "k_cache", "v_cache"),
    "mla_prefill": ("q", "k", "v"),
    "mla_decode_with_kvcache": ("q", "kv_cache"),
    "attn_merge_state": ("out_a", "out_b"),
}


@functools.cache
def signature(mode: str, q_dtype: torch.dtype, kv_dtype: torch.dtype | None = None) -> FormatSignature:
    first, *others = ROLES[mode]
    rest = dict.fromkeys(others, dense_tensor_format(kv_dtype or q_dtype))
    return format_signature(**{first: dense_tensor_format(q_dtype)}, **rest)


def plain_signatures(mode: str, dtypes: Iterable[torch.dtype] = HALF_DTYPES) -> list[FormatSignature]:
    return [signature(mode, dtype) for dtype in dtypes]


def fp8_signatures(mode: str, fp8: torch.dtype) -> list[FormatSignature]:
    """Everything in FP8 and, for the ops that read a cache, 16-bit queries on an FP8 cache."""
    q_dtypes = (fp8, *HALF_DTYPES) if mode.endswith("_with_kvcache") else (fp8,)
    return [signature(mode, q_dtype, fp8) for q_dtype in q_dtypes]


def e5m2_signatures(mode: str) -> list[FormatSignature]:
    return [signature(mode, q_dtype, E5M2) for q_dtype in HALF_DTYPES if mode.endswith("_with_kvcache")]


def is_dense(cache: torch.Tensor, page_table: torch.Tensor | None) -> bool:
    """Whether each request has one page, whose size may change from call to call and so must decide nothing.

    An ordinary paged cache has a table of one column too, while its requests are short. Its pages tell it apart: their
    size is a power of two, and they hold one token after the other rather than one head after the other.
    """
    if page_table is None or page_table.shape[1] != 1:
        return page_table is None
    size = cache.shape[1]
    return size & (size - 1) != 0 or (cache.ndim == 4 and cache.stride(2) >= size * cache.stride(1))


def output_dtype(q_dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if q_dtype in FP8_DTYPES else q_dtype


def offsets_fault(offsets: Sequence[int], rows: int, tensor: str = "its tensor") -> str | None:
    """What is wrong with offsets on the host, unless they lie in order within a tensor's rows."""
    if offsets[0] != 0:
        return f"must start at 0, got {offsets[0]}"
    for request, (start, end) in enumerate(pairwise(offsets)):
        if end < start:
            return f"falls from {start} to {end} at request {request}"
    return f"ends at {offsets[-1]}, but {tensor} has {rows} rows" if offsets[-1] > rows else None
