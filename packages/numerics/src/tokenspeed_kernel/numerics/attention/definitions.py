"""Registers the six attention ops that run a kernel."""

from functools import partial
from typing import Any

import torch

from tokenspeed_kernel.numerics import class_keys
from tokenspeed_kernel.numerics.attention import bound, merge, problem
from tokenspeed_kernel.numerics.attention.exact import evaluate
from tokenspeed_kernel.numerics.attention.generator import AttentionInputGenerator
from tokenspeed_kernel.numerics.attention.hazards import hazards
from tokenspeed_kernel.numerics.attention.problem import (
    DECODES,
    GEOMETRY,
    MERGE,
    MHA_DECODE,
    MHA_EXTEND,
    MHA_PREFILL,
    MLA_DECODE,
    MLA_PREFILL,
    PAGED,
)
from tokenspeed_kernel.numerics.definition import Inputs, OpDefinition, Shapes, dtype_name, register_definition, sized
from tokenspeed_kernel.numerics.tolerance import Tolerance
from tokenspeed_kernel.ops.attention.formats import HALF_DTYPES, PLAIN_DTYPES, output_dtype, signature
from tokenspeed_kernel.platform import PlatformInfo
from tokenspeed_kernel.signature import FormatSignature

_LENGTHS = {
    MHA_PREFILL: ("batch", "seq_len"),
    MHA_EXTEND: ("batch", "q_len", "kv_len"),
    MHA_DECODE: ("batch", "kv_len"),
    MLA_PREFILL: ("batch", "q_len", "kv_len"),
    MLA_DECODE: ("batch", "kv_len"),
    MERGE: ("tokens",),
}
_GEOMETRY = {**GEOMETRY, MERGE: ("num_heads", "head_dim")}
# DeepSeek-V3's MLA is here as one of 8 ranks has it.
_LLAMA_3_8B, _GPT_OSS, _SMALL = (32, 8, 128, 64), (64, 8, 64, 64), (4, 2, 32, 4)
_DEEPSEEK_PREFILL, _DEEPSEEK_DECODE = (16, 16, 192, 128), (16, 512, 64, 64)
_GPT_OSS_LAYER = {"window_left": 127, "sinks": "fp32"}
_ENGINE = {"max_seqlen_k": 131072}


def tolerance(dtype: torch.dtype, *, inputs: Inputs | None = None, **shape: Any) -> tuple[Tolerance, ...]:
    """A bound for each element of each output of the call `inputs`: the keyword arguments of any attention kernel."""
    if not inputs:
        raise ValueError("the attention tolerance requires inputs")
    return merge.tolerance(inputs) if "lse_a" in inputs else bound.tolerance(inputs)


def _formats(mode: str, platform: PlatformInfo) -> dict[str, FormatSignature]:
    fp8 = platform.fp8e4m3fn.dtype
    formats = {dtype_name(dtype): signature(mode, dtype) for dtype in PLAIN_DTYPES}
    if mode != MERGE:
        formats["fp8"] = signature(mode, fp8)
    if mode in PAGED:
        formats |= {f"{dtype_name(dtype)}-fp8kv": signature(mode, dtype, fp8) for dtype in HALF_DTYPES}
    return formats


def _shapes(mode: str, geometry: tuple[int, ...], *rows: tuple[int, ...], **options: Any) -> list[dict[str, Any]]:
    fixed = dict(zip(_GEOMETRY[mode], geometry, strict=False)) | options
    return [dict(zip(_LENGTHS[mode], row, strict=True)) | fixed for row in rows]


def _widest(mode: str) -> list[dict[str, Any]]:
    if mode == MLA_DECODE:  # Its benchmark shapes are the widest.
        return []
    heads = (16, 16, 256, 256) if mode == MLA_PREFILL else (32, 8, 256, 64)
    return _shapes(mode, heads, (2, *[1024] * (len(_LENGTHS[mode]) - 1)))


def _for_reference(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name != "out"} | {"out_dtype": torch.float64}


def _output_dtypes(inputs: Inputs) -> tuple[torch.dtype, ...]:
    return output_dtype(inputs["q"].dtype), *([torch.float32] if inputs["return_lse"] else [])


def _register(mode: str, standard_shapes: Shapes, timing_shapes: Shapes) -> None:
    register_definition(
        OpDefinition(
            family="attention",
            mode=mode,
            generator=AttentionInputGenerator,
            tolerance=tolerance,
            standard_shapes=standard_shapes,
            timing_shapes=timing_shapes,
            widest_shapes=_widest(mode),
            hazards=hazards,
            formats=partial(_formats, mode),
            headline=("bf16", "fp8") if mode in DECODES else ("bf16",),
            traits=partial(problem.traits, mode),
            recorded_sizes=partial(problem.recorded_sizes, mode),
            keys_for=class_keys.attention,
            small_sizes={"window_left": 47},
            features=problem.features,
            feature_keys={"out": {"out": True}} if "out" in problem.OPTIONS[mode] else {},
            cost=partial(problem.cost, mode),
            writes=frozenset({"out"}),
            for_reference=_for_reference,
            output_dtypes=_output_dtypes,
            evaluate=evaluate,
        )
    )


_prefill, _extend, _decode, _mla_prefill, _mla_decode, _merge = (
    partial(_shapes, mode) for mode in (MHA_PREFILL, MHA_EXTEND, MHA_DECODE, MLA_PREFILL, MLA_DECODE, MERGE)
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
register_definition(
    OpDefinition(
        family="attention",
        mode=MERGE,
        generator=merge.MergeInputGenerator,
        tolerance=tolerance,
        standard_shapes=sized(_merge((32, 128), (1,), (2051,)), cpu=_merge((3, 32), (7,))),
        timing_shapes=sized(
            _merge((16, 128), (64,), (8192,)), cpu=_merge((16, 128), (1,), (64,)), interpreter=_merge((2, 32), (4,))
        ),
        hazards=merge.hazards,
        formats=partial(_formats, MERGE),
        headline=("bf16",),
        traits=merge.traits,
        cost=merge.cost,
        for_reference=merge.for_reference,
        output_dtypes=lambda inputs: (inputs["out_a"].dtype, torch.float32),
        evaluate=merge.evaluate,
    )
)
