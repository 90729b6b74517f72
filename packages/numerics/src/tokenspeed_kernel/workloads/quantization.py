"""From a `quantization_config` to the weight format of each module."""

from __future__ import annotations

from tokenspeed_kernel.integrations.transformers.quantization_rules import Settings
from tokenspeed_kernel.workloads.config import Config
from tokenspeed_kernel.workloads.model import FP8_BLOCK

_MODELOPT = {
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "FP8_PB_WO": "fp8-block",  # Despite its name, engines quantize the activations too.
    "FP8_BLOCK_SCALES": "fp8-block",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4-a16",
}


def format_name(layer: Settings | None) -> str:
    if layer is None:
        return "unquant"
    settings, method = Config(layer), layer["quant_method"]
    if method == "tskernel":
        return settings.text("weights")
    if method == "fp8":
        return _fp8(settings)
    if method in ("fbgemm_fp8", "mxfp8"):
        return "mxfp8" if method == "mxfp8" else "fp8-channel"
    if method == "modelopt":
        return _algorithm(settings)
    if method == "compressed-tensors":
        group = settings.section("config_groups").section("group_0")
        return _scheme(group.section("weights"), group.section("input_activations"))
    raise _no_kernel(f"quant_method {method!r}", "fp8, fbgemm_fp8, compressed-tensors, modelopt, mxfp4 and mxfp8")


def _no_kernel(what: str, supported: str) -> ValueError:
    return ValueError(f"tskernel has no kernel for {what}; it takes {supported}")


def _algorithm(settings: Config) -> str:
    if (algorithm := settings.text("quant_algo").upper()) not in _MODELOPT:
        raise _no_kernel(f"ModelOpt's quant_algo {algorithm!r:.100}", ", ".join(_MODELOPT))
    return _MODELOPT[algorithm]


def _block(settings: Config, key: str) -> str:
    if (size := settings.items(key, int)) != [FP8_BLOCK] * 2:
        raise _no_kernel(f"FP8 with {key} {size}", str([FP8_BLOCK] * 2))
    return "fp8-block"


def _fp8(settings: Config) -> str:
    if (kind := settings.text("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise _no_kernel(f"FP8 with fmt {kind!r}", "e4m3")
    if (scheme := settings.text("activation_scheme", "dynamic").lower()) not in ("static", "dynamic"):
        raise ValueError(f"activation_scheme must be 'static' or 'dynamic', got {scheme!r}")
    if settings.items("weight_block_size", int):
        return _block(settings, "weight_block_size")
    return "fp8-tensor" if scheme == "static" else "fp8-tensor-dynamic"


def _scheme(weights: Config, activations: Config) -> str:
    kind = f"{weights.text('type', 'int').upper().replace('FLOAT', 'FP')}{weights.size('num_bits', 8)}"
    strategy, group = weights.text("strategy", "tensor"), weights.entries.get("group_size")
    if kind == "FP8" and group == 32 and weights.text("scale_dtype", "uint8").endswith(("uint8", "e8m0fnu")):
        return "mxfp8" if activations.entries else "mxfp8-a16"
    if kind == "FP8" and strategy in ("tensor", "channel") and not activations.entries:
        return "mxfp8-a16"  # With block scales of 1. The weight's own scales apply to the result.
    if kind == "FP8" and strategy == "block":
        if not activations.entries:
            raise _no_kernel("FP8 blocks with 16-bit activations", "FP8 ones, with --weights fp8-block")
        return _block(weights, "block_structure")
    if kind == "FP8" and strategy == "channel":
        return "fp8-channel"
    if kind == "FP8" and strategy == "tensor":
        return "fp8-tensor" if not activations.flag("dynamic") else "fp8-tensor-dynamic"
    if kind == "FP4" and group == 16:
        return "nvfp4" if activations.entries else "nvfp4-a16"
    if kind == "FP4" and group == 32:
        return "mxfp4"
    raise _no_kernel(
        f"compressed-tensors' {kind} weights with the strategy {strategy!r}",
        "FP8 per tensor, channel or block, MXFP8, NVFP4 and MXFP4",
    )
