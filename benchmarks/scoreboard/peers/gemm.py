"""The peers of `mm`, on its operands."""

from __future__ import annotations

import json
import os
from functools import partial

import torch

from scoreboard.peers import marlin
from scoreboard.peers.loader import ops, package
from scoreboard.row import Call, Operands, Peer, unplanned

BF16 = torch.bfloat16
_HUMMING_FORMATS = {
    "int4": {"dtype": "uint4", "group_size": marlin.INT4_GROUP},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_type": "group_tensor"},
}


def cublas(x: Operands) -> torch.Tensor:
    return torch.nn.functional.linear(x["A"], x["B"])


def scaled_mm(x: Operands) -> torch.Tensor:
    return torch._scaled_mm(x["A"], x["B"], x["A_scales"], x["B_scales"], out_dtype=BF16)


def deep_gemm(x: Operands, compiled_dims: str) -> torch.Tensor:
    out: torch.Tensor = x["A"].new_empty((len(x["A"]), len(x["B"])), dtype=BF16)
    package("deep_gemm").fp8_gemm_nt((x["A"], x["A_scales"]), (x["B"], x["B_scales"]), out, compiled_dims=compiled_dims)
    return out


def _vllm_cutlass(A: torch.Tensor, B: torch.Tensor, A_scales: torch.Tensor, B_scales: torch.Tensor) -> torch.Tensor:
    out = A.new_empty((len(A), B.shape[1]), dtype=BF16)
    ops("_C").cutlass_scaled_mm(out, A, B, A_scales, B_scales, None)
    return out


def vllm_per_channel(x: Operands) -> Call:
    return partial(_vllm_cutlass, x["A"], x["B"], x["A_scales"], x["B_scales"])


def vllm_per_block(x: Operands) -> Call:
    """It reads both scales column by column, with no padding between the columns."""
    A_scales = x["A_scales"].T.clone(memory_format=torch.contiguous_format).T
    return partial(_vllm_cutlass, x["A"], x["B"].T, A_scales, x["B_scales"].T)


def sglang_per_channel(x: Operands) -> Call:
    return partial(ops("sgl_kernel").fp8_scaled_mm, x["A"], x["B"], x["A_scales"], x["B_scales"].T, BF16, None)


def vllm_marlin(form: str, x: Operands) -> Call:
    A, weight = x["A"], marlin.weight(x["codes"])
    kind, convert = (marlin.UINT4B8, marlin.int4_scales) if form == "int4" else (marlin.E2M1, marlin.mxfp4_scales)
    scales, overall = marlin.nvfp4_scales(x["scales"]) if form == "nvfp4" else (convert(x["scales"]), None)
    operands = A, None, weight, None, scales, None, overall, None, None, None, marlin.locks(1, A.device)
    return partial(ops("_C").marlin_gemm, *operands, kind, len(A), len(x["codes"]), A.shape[1], *marlin.FLAGS)


def vllm_machete(x: Operands) -> Call:
    weight = ops("_C").machete_prepack_B(x["codes"].view(torch.int32).T, BF16, marlin.UINT4B8, BF16)
    operands = x["A"], weight, marlin.UINT4B8, None, x["scales"].T.contiguous()
    return partial(ops("_C").machete_mm, *operands, None, marlin.INT4_GROUP, None, None, None)


def humming(form: str, x: Operands) -> Call:
    # Else its import starts compilers in the background, which would run on while rows are timed.
    os.environ.setdefault("HUMMING_DISABLE_PARALLEL_BUILD", "1")
    library, (M, K) = package("humming.layer"), x["A"].shape
    with torch.device(x["A"].device):
        config = dict(_HUMMING_FORMATS[form])
        layer = library.HummingLayer(shape_n=len(x["codes"]), shape_k=K, weight_config=config, torch_dtype=BF16)
    layer.weight.copy_(x["codes"].view(torch.int32))
    layer.weight_scale.view(torch.uint8).copy_(x["scales"].view(torch.uint8))
    if form == "nvfp4":
        layer.global_scale.fill_(1)
    layer.transform()
    # Its own choice for this M. Left to itself it would also compile those of every other.
    choices = library.HummingMethod.get_default_tuning_configs(layer)
    chosen = next(choice for above, up_to, choice in choices if above < M <= up_to)
    return partial(layer, x["A"], tuning_config=json.dumps(chosen))


PEERS: dict[str, dict[str, Peer]] = {
    "bf16": {"cuBLAS": unplanned(cublas)},
    "fp8-channel": {
        "torch": unplanned(scaled_mm),
        "vLLM-CUTLASS": vllm_per_channel,
        "SGLang-CUTLASS": sglang_per_channel,
    },
    # DeepGEMM's own builds fix N and K at compile time, and SGLang's do not.
    "fp8-block": {
        "DeepGEMM": unplanned(partial(deep_gemm, compiled_dims="nk")),
        "DeepGEMM-dyn": unplanned(partial(deep_gemm, compiled_dims="")),
        "vLLM-CUTLASS": vllm_per_block,
    },
    "int8": {"vLLM-CUTLASS": vllm_per_channel},
    **{
        form: {"vLLM-Marlin": partial(vllm_marlin, form), "Humming": partial(humming, form)}
        for form in _HUMMING_FORMATS
    },
}
PEERS["int4"]["vLLM-Machete"] = vllm_machete
