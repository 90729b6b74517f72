"""The names that `--weights` takes, each for the `quantization_config` of a usual checkpoint."""

from __future__ import annotations

from typing import Any

_GROUPS = {"strategy": "group", "group_size": 128}
_INT8, _FP8 = ({"type": kind, "num_bits": 8} for kind in ("int", "float"))
_CHANNEL = {"strategy": "channel"}
_MX = {"type": "float", "strategy": "group", "group_size": 32}


def _compressed(layout: str, weights: dict[str, Any], activations: dict[str, Any] | None = None) -> dict[str, Any]:
    group = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": {"group_0": group}}


WEIGHT_CONFIGS: dict[str, dict[str, Any] | None] = {
    "unquant": None,
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8-tensor-dynamic": {"quant_method": "fp8"},
    "fp8-channel": _compressed("float", _FP8 | _CHANNEL, _FP8 | {"dynamic": True}),
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-block64": {"quant_method": "fp8", "weight_block_size": [64, 64]},
    "fp8-a16": _compressed("float", _FP8 | _CHANNEL),
    "mxfp8": {"quant_method": "mxfp8"},
    "mxfp8-a16": _compressed("mxfp8", _MX | {"num_bits": 8}),
    "mxfp4": _compressed("mxfp4-pack", _MX | {"num_bits": 4}),
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "nvfp4-a16": {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"},
    "awq": {"quant_method": "awq", "group_size": 128},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 128},
    "int4": _compressed("pack", {"type": "int", "num_bits": 4} | _GROUPS),
    "int8": _compressed("int", _INT8 | _CHANNEL, _INT8 | {"dynamic": True}),
    "int8-static": _compressed("int", _INT8 | _CHANNEL, _INT8),
    "int8-a16": _compressed("pack", _INT8 | _GROUPS),
}
WEIGHT_FORMATS = tuple(WEIGHT_CONFIGS)
