"""The definitions of the five softmax attention ops, which are variations of one another."""

from functools import partial
from itertools import cycle, islice
from typing import Any

import torch

from tokenspeed_kernel.numerics.attention import exact, merge, problem
from tokenspeed_kernel.numerics.attention.edge_cases import edge_cases
from tokenspeed_kernel.numerics.attention.generator import AttentionInputGenerator
from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    GEOMETRY,
    MHA_DECODE,
    MHA_EXTEND,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
    PAGED,
)
from tokenspeed_kernel.numerics.definition import (
    Inputs,
    Params,
    Shapes,
    dtype_name,
    sized,
)
from tokenspeed_kernel.numerics.harness.options import define, without_hints
from tokenspeed_kernel.ops.attention.formats import E5M2, HALF_DTYPES, PLAIN_DTYPES, output_dtype, signature
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_LENGTHS = {
    MHA_PREFILL: ("batch", "seq_len"),
    MHA_EXTEND: ("batch", "q_len", "kv_len"),
    MHA_DECODE: ("batch", "kv_len"),
    MLA_PREFILL: ("batch", "q_len", "kv_len"),
    MLA_DECODE: ("batch", "kv_len"),
}
# DeepSeek-V3's MLA is here as one of 8 ranks has it.
_LLAMA_3_8B, _GPT_OSS, _SMALL = (32, 8, 128, 64), (64, 8, 64, 64), (4, 2, 32, 4)
_DEEPSEEK_PREFILL, _DEEPSEEK_DECODE = (16, 16, 192, 128), (16, 512, 64, 64)
_GPT_OSS_LAYER = {"window_left": 127, "sinks": "fp32"}
_ENGINE = {"max_seqlen_k": 131072}

# For each option of a shape class, the shape keys of a call that has it.
_SWITCHES: dict[str, Params] = {
    "support_logit_cap": {"logit_cap": 30.0},
    "support_sinks": {"sinks": "fp32"},
    "support_scales": {"k_scale": 0.75},
    "return_lse": {"return_lse": True},
    "dense_cache": {"dense_cache": True},
    "cache_leftpad": {"cache_leftpad": True},
    "tree_mask": {"tree_mask": True},
}
# For the features that a shape class does not tell apart, the shape keys of a call that uses them.
_FEATURE_KEYS: dict[str, Params] = {
    "int64_indices": {"index_dtype": "int64"},
    "head_scales": {"k_scale": 0.75, "head_scales": "request"},
}
# The lengths of a paged batch are known only on the device. Real ones are uneven, which some kernels take badly, so
# these stand in for them.
_CONTEXTS = (2000, 700, 4100, 300, 1200, 8000, 500, 1500)
_TYPICAL_CONTEXT = 2048
_FULL_LENGTH_REQUESTS, _CPU_SHARE = 256, 1 / 16


def _formats(mode: str, platform: PlatformInfo) -> dict[str, FormatSignature]:
    fp8 = platform.fp8e4m3fn.dtype
    formats = {dtype_name(dtype): signature(mode, dtype) for dtype in PLAIN_DTYPES} | {"fp8": signature(mode, fp8)}
    if mode in PAGED:
        formats |= {f"{dtype_name(dtype)}-fp8kv": signature(mode, dtype, fp8) for dtype in HALF_DTYPES}
        formats |= {f"{dtype_name(dtype)}-e5m2kv": signature(mode, dtype, E5M2) for dtype in HALF_DTYPES}
    return formats


def _shapes(mode: str, geometry: tuple[int, ...], *rows: tuple[int, ...], **options: Any) -> list[dict[str, Any]]:
    fixed = dict(zip(GEOMETRY[mode], geometry, strict=False)) | options
    return [dict(zip(_LENGTHS[mode], row, strict=True)) | fixed for row in rows]


def _widest(mode: str) -> list[dict[str, Any]]:
    if mode == MLA_DECODE:  # Its benchmark shapes are the widest.
        return []
    widest = [(16, 16, 256, 256)] if mode == MLA_PREFILL else [(32, 8, 256, 64), (32, 4, 512, 64)]
    return [shape for heads in widest for shape in _shapes(mode, heads, (2, *[1024] * (len(_LENGTHS[mode]) - 1)))]


def _output_dtypes(inputs: Inputs) -> tuple[torch.dtype, ...]:
    return output_dtype(inputs["q"].dtype), *([torch.float32] if inputs["return_lse"] else [])


def _keys_for(call: Params, platform: PlatformInfo) -> dict[str, Any]:
    """A `context` in the call is the typical length of its requests, where the caller knows it."""
    keys = {name: kind(call[name]) for name, kind in (("is_causal", bool), ("qk_nope_head_dim", int)) if name in call}
    keys |= {key: value for name, entries in _SWITCHES.items() if call.get(name) for key, value in entries.items()}
    if "page_size" not in call:
        return keys
    batch, q_len = call["batch"], call.get("q_len", 1)
    usual = _TYPICAL_CONTEXT * (_CPU_SHARE if platform.is_cpu else 1)
    share = min(call.get("context") or usual, usual * _FULL_LENGTH_REQUESTS / batch) / _TYPICAL_CONTEXT
    if "kv_len" in call:  # only a bound
        return keys | {"kv_len": min(call["kv_len"], q_len - 1 + max(int(_TYPICAL_CONTEXT * share), 1))}
    return keys | {"kv_lens": [q_len + int(context * share) for context in islice(cycle(_CONTEXTS), batch)]}


def _register(mode: str, standard_shapes: Shapes, timing_shapes: Shapes) -> None:
    define(
        f"attention.{mode}",
        generator=AttentionInputGenerator,
        tolerance=merge.tolerance,
        standard_shapes=standard_shapes,
        timing_shapes=timing_shapes,
        widest_shapes=_widest(mode),
        hazards=edge_cases,
        formats=partial(_formats, mode),
        headline=("bf16", "fp8") if mode in DECODES else ("bf16",),
        problem=partial(problem.op_problem, mode),
        keys_for=_keys_for,
        small_sizes={"window_left": 47, "window_right": 47},
        features=partial(problem.features, mode),
        feature_keys=_FEATURE_KEYS | ({"out": {"out": True}} if "out" in problem.OPTIONS[mode] else {}),
        cost=partial(problem.cost, mode),
        writes=frozenset({"out"}),
        for_reference=lambda inputs: without_hints(inputs, "out") | {"out_dtype": torch.float64},
        output_dtypes=_output_dtypes,
        evaluate=exact.evaluate,
    )


_prefill, _extend, _decode, _mla_prefill, _mla_decode = (
    partial(_shapes, mode) for mode in (MHA_PREFILL, MHA_EXTEND, MHA_DECODE, MLA_PREFILL, MLA_DECODE)
)
_register(
    MHA_PREFILL,
    sized(_prefill(_LLAMA_3_8B, (1, 1), (3, 333), (1, 2048)), cpu=_prefill((2, 2, 32), (1, 35))),
    sized(
        _prefill(_LLAMA_3_8B, (1, 512), (8, 2048), (1, 8192)) + _prefill(_GPT_OSS, (1, 8192), **_GPT_OSS_LAYER),
        cpu=_prefill(_LLAMA_3_8B, (1, 64), (1, 256)),
        interpreter=_prefill(_SMALL, (1, 32)),
    ),
)
_register(
    MHA_EXTEND,
    sized(_extend(_LLAMA_3_8B, (1, 1, 1), (3, 77, 333), (1, 512, 4096)), cpu=_extend(_SMALL, (1, 3, 35))),
    sized(
        _extend(_LLAMA_3_8B, (1, 16, 32768), (8, 256, 4096), (1, 2048, 16384), **_ENGINE),
        cpu=_extend(_LLAMA_3_8B, (1, 16, 1024), (4, 64, 256)),
        interpreter=_extend(_SMALL, (1, 8, 64)),
    ),
)
_register(
    MHA_DECODE,
    sized(_decode(_LLAMA_3_8B, (1, 1), (3, 333), (16, 4096)), cpu=_decode(_SMALL, (1, 35))),
    sized(
        _decode(_LLAMA_3_8B, (1, 1024), (1, 32768), (16, 4096), (64, 4096), (256, 1024), **_ENGINE)
        + _decode(_GPT_OSS, (64, 4096), **_GPT_OSS_LAYER, **_ENGINE),
        cpu=_decode(_LLAMA_3_8B, (1, 1024), (8, 256)),
        interpreter=_decode(_SMALL, (2, 64)),
    ),
)
_register(
    MLA_PREFILL,
    sized(
        _mla_prefill(_DEEPSEEK_PREFILL, (1, 1, 1), (3, 77, 333), (1, 2048, 2048)),
        cpu=_mla_prefill((2, 2, 48, 32), (1, 3, 35)),
    ),
    sized(
        _mla_prefill(_DEEPSEEK_PREFILL, (8, 2048, 2048), (1, 8192, 8192))
        + _mla_prefill(_DEEPSEEK_PREFILL, (1, 512, 16384), is_causal=False, return_lse=True),
        cpu=_mla_prefill(_DEEPSEEK_PREFILL, (1, 64, 64), (1, 256, 256)),
        interpreter=_mla_prefill((2, 2, 48, 32), (1, 32, 32)),
    ),
)
_register(
    MLA_DECODE,
    sized(_mla_decode(_DEEPSEEK_DECODE, (1, 1), (3, 333), (16, 4096)), cpu=_mla_decode((4, 32, 16, 4), (1, 35))),
    sized(
        _mla_decode(_DEEPSEEK_DECODE, (1, 32768), (64, 4096), **_ENGINE)
        + _mla_decode((128, *_DEEPSEEK_DECODE[1:]), (64, 4096), **_ENGINE),
        cpu=_mla_decode(_DEEPSEEK_DECODE, (1, 1024), (8, 256)),
        interpreter=_mla_decode((4, 32, 16, 4), (2, 64)),
    ),
)
