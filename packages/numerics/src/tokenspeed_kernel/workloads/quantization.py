"""From a `quantization_config` to the weight format of each module."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from tokenspeed_kernel.workloads.config import Config
from tokenspeed_kernel.workloads.model import FP8_BLOCK
from tokenspeed_kernel.workloads.patterns import first_matches

_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT = {
    "FP8": "fp8-tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel",
    "FP8_PB_WO": "fp8-block",  # Despite its name, engines quantize the activations too.
    "FP8_BLOCK_SCALES": "fp8-block",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4-a16",
}
_EVERY_LINEAR = "Linear"
_ROUTED = "experts"

Names = tuple[str, ...]
"""All those of one module."""


@attrs.frozen
class Quantization:
    rules: tuple[tuple[str, str], ...] = ()
    """A pattern of module names and their format. The first that matches counts."""

    def prefixes(self) -> tuple[str, str]:
        """The names that the patterns have for the decoder and the head. Those of multimodal checkpoints vary."""
        patterns = [pattern.replace("\\", "") for pattern, _ in self.rules]
        if any("language_model.model" in pattern or "language_model.lm_head" in pattern for pattern in patterns):
            return "language_model.model", "language_model.lm_head"
        return "model.language_model" if any("language_model" in each for each in patterns) else "model", "lm_head"

    def without(self, ignored: Sequence[str]) -> Quantization:
        return Quantization((*((name, "unquant") for name in ignored), *self.rules))

    def formats(self, modules: Sequence[Names]) -> dict[Names, str]:
        every = next((at for at, (pattern, _) in enumerate(self.rules) if pattern == _EVERY_LINEAR), len(self.rules))
        weights = [*(weights for _, weights in self.rules), "unquant"]
        names = [name for module in modules for name in module]
        found = dict(zip(names, first_matches([pattern for pattern, _ in self.rules[:every]], names), strict=True))
        return {module: weights[min(found[name] for name in module)] for module in modules}


def everywhere(weights: str, ignored: Sequence[str] = (), target: str = _EVERY_LINEAR) -> Quantization:
    """One format for all but the LM head and the `ignored` modules."""
    return Quantization(((target, weights),)).without(["lm_head", *ignored])


def read_quantization(config: Config) -> Quantization:
    settings = config.section("quantization_config")
    if not settings.entries:
        return Quantization()
    settings = Config({**settings.entries, **settings.section("quantization").entries})  # ModelOpt may nest them
    ignored = [name for key in _IGNORE_KEYS for name in settings.items(key, str)]
    method = settings.text("quant_method", "modelopt" if "quant_algo" in settings.entries else "").lower()
    if method == "fp8":
        return _fp8_and_experts(settings, ignored, config.text("expert_dtype"))
    if method == "fbgemm_fp8":
        return everywhere("fp8-channel", ignored)
    if method == "mxfp4":
        return everywhere("mxfp4", ignored, target=_ROUTED)
    if method == "mxfp8":
        return everywhere("mxfp8", ignored)
    if method.partition("_")[0] == "modelopt":
        return _modelopt(settings, ignored)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings, ignored)
    if not method:
        raise ValueError("quantization_config has no quant_method")
    raise _no_kernel(f"quant_method {method!r}", "fp8, fbgemm_fp8, compressed-tensors, modelopt, mxfp4 and mxfp8")


def _no_kernel(what: str, supported: str) -> ValueError:
    return ValueError(f"tskernel has no kernel for {what}; it takes {supported}")


def _modelopt(settings: Config, ignored: Sequence[str]) -> Quantization:
    if settings.text("quant_algo").upper() != "MIXED_PRECISION":
        return everywhere(_algorithm(settings), ignored)
    return _by_layer(settings).without(ignored)


def _by_layer(settings: Config) -> Quantization:
    layers = settings.section("quantized_layers")
    if not layers.entries:
        raise ValueError("ModelOpt's MIXED_PRECISION needs quantized_layers")
    return Quantization(tuple((name, _algorithm(layers.section(name))) for name in layers.entries))


def _algorithm(settings: Config) -> str:
    if settings.entries.get("quant_algo", "") is None:  # Only the KV cache is quantized.
        return "unquant"
    if (algorithm := settings.text("quant_algo").upper()) not in _MODELOPT:
        raise _no_kernel(f"ModelOpt's quant_algo {algorithm!r:.100}", ", ".join(_MODELOPT))
    return _MODELOPT[algorithm]


def _block(settings: Config, key: str) -> str:
    if (size := settings.items(key, int)) != [FP8_BLOCK] * 2:
        raise _no_kernel(f"FP8 with {key} {size}", str([FP8_BLOCK] * 2))
    return "fp8-block"


def _fp8_and_experts(settings: Config, ignored: Sequence[str], expert_dtype: str) -> Quantization:
    """DeepSeek-V4 has experts in MXFP4 beside its FP8."""
    weights, experts = _fp8(settings), settings.text("expert_dtype", expert_dtype or "fp8")
    if experts not in ("fp8", "fp4"):
        raise _no_kernel(f"expert_dtype {experts!r:.100}", "fp8 and fp4")
    rules = (*([(_ROUTED, "mxfp4")] if experts == "fp4" else []), (_EVERY_LINEAR, weights))
    if settings.section("quantized_layers").entries:  # ModelOpt has converted those, and what it ignored is still FP8.
        rules, ignored = (*_by_layer(settings).rules, *rules), settings.items("modules_to_not_convert", str)
    return Quantization(rules).without(["lm_head", *ignored])


def _fp8(settings: Config) -> str:
    if (kind := settings.text("fmt", "e4m3")) not in ("e4m3", "float8_e4m3fn"):
        raise _no_kernel(f"FP8 with fmt {kind!r}", "e4m3")
    if (scheme := settings.text("activation_scheme", "dynamic").lower()) not in ("static", "dynamic"):
        raise ValueError(f"activation_scheme must be 'static' or 'dynamic', got {scheme!r}")
    if settings.items("weight_block_size", int):
        return _block(settings, "weight_block_size")
    return "fp8-tensor" if scheme == "static" else "fp8-tensor-dynamic"


def _compressed_tensors(settings: Config, ignored: Sequence[str]) -> Quantization:
    if (sparse := settings.section("sparsity_config").text("format", "dense")) != "dense":
        raise _no_kernel(f"the sparse format {sparse!r}", "dense weights")
    groups, rules = settings.section("config_groups"), []
    for group in map(groups.section, groups.entries):
        if group.section("weights").entries:
            weights = _scheme(group.section("weights"), group.section("input_activations"))
            rules += [(target, weights) for target in group.items("targets", str) or [_EVERY_LINEAR]]
    rules.sort(key=lambda rule: rule[0] == _EVERY_LINEAR)  # a name outranks the class
    return Quantization(tuple(rules)).without(ignored)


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
