"""From a `quantization_config` to the weight format of each module."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import attrs

from tokenspeed_kernel.workloads.config import Config
from tokenspeed_kernel.workloads.model import FP8_BLOCK

_IGNORE_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_MODELOPT = {"FP8": "fp8-tensor", "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel", "NVFP4": "nvfp4"}
_EVERY_LINEAR = "Linear"


@attrs.frozen
class Quantization:
    rules: tuple[tuple[str, str], ...] = ()
    """A pattern of module names and their format. The first that matches counts."""

    def of(self, *modules: str) -> str:
        """The format of modules that run as one product."""
        found = [next((f for pattern, f in self.rules if _matches(pattern, name)), "unquant") for name in modules]
        if len(set(found)) > 1:
            listed = ", ".join(f"{name} is {weights}" for name, weights in zip(modules, found, strict=True))
            raise ValueError(f"projections that are fused need one format, but {listed}")
        return found[0]


def _matches(pattern: str, module: str) -> bool:
    """A regular expression after "re:", or else whole parts of the dotted name, with `*` for anything."""
    if pattern.startswith("re:"):
        try:
            return re.match(pattern[3:], module) is not None
        except re.error as error:
            raise ValueError(f"quantization_config has a bad pattern {pattern!r}: {error}") from error
    if "*" in pattern:
        return fnmatchcase(f".{module}.", f"*.{pattern}.*")
    return pattern == _EVERY_LINEAR or f".{pattern}." in f".{module}."


def everywhere(weights: str, ignored: Sequence[str] = (), target: str = _EVERY_LINEAR) -> Quantization:
    """One format for all but the LM head and the `ignored` modules."""
    return Quantization((*((name, "unquant") for name in ("lm_head", *ignored)), (target, weights)))


def read_quantization(config: Config) -> Quantization:
    settings = config.section("quantization_config")
    if not settings.entries:
        return Quantization()
    settings = Config({**settings.entries, **settings.section("quantization").entries})  # ModelOpt may nest them
    ignored = [name for key in _IGNORE_KEYS for name in settings.items(key, str)]
    method = settings.text("quant_method", "modelopt" if "quant_algo" in settings.entries else "").lower()
    if method == "fp8":
        return everywhere(_fp8(settings), ignored)
    if method == "fbgemm_fp8":
        return everywhere("fp8-channel", ignored)
    if method == "mxfp4":
        return everywhere("mxfp4", ignored, target="experts")
    if method in ("modelopt", "modelopt_fp4"):
        if (algorithm := settings.text("quant_algo").upper()) not in _MODELOPT:
            raise _no_kernel(f"ModelOpt's quant_algo {algorithm!r}", ", ".join(_MODELOPT))
        return everywhere(_MODELOPT[algorithm], ignored)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings, ignored)
    if not method:
        raise ValueError("quantization_config has no quant_method")
    raise _no_kernel(f"quant_method {method!r}", "fp8, fbgemm_fp8, compressed-tensors, modelopt and mxfp4")


def _no_kernel(what: str, supported: str) -> ValueError:
    return ValueError(f"tskernel has no kernel for {what}; it takes {supported}")


def _block(settings: Config, key: str) -> str:
    if (size := settings.items(key, int)) != [FP8_BLOCK] * 2:
        raise _no_kernel(f"FP8 with {key} {size}", str([FP8_BLOCK] * 2))
    return "fp8-block"


def _fp8(settings: Config) -> str:
    if (kind := settings.text("fmt", "e4m3")) != "e4m3":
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
    return Quantization((*((name, "unquant") for name in ignored), *rules))


def _scheme(weights: Config, activations: Config) -> str:
    kind = f"{weights.text('type', 'int').upper().replace('FLOAT', 'FP')}{weights.size('num_bits', 8)}"
    strategy, group = weights.text("strategy", "tensor"), weights.entries.get("group_size")
    if kind == "FP8" and strategy == "block":
        return _block(weights, "block_structure")
    if kind == "FP8" and strategy == "channel":
        return "fp8-channel"
    if kind == "FP8" and strategy == "tensor":
        return "fp8-tensor" if activations.entries and not activations.flag("dynamic") else "fp8-tensor-dynamic"
    if kind == "FP4" and group == 16:
        return "nvfp4" if activations.entries else "nvfp4-a16"
    if kind == "FP4" and group == 32:
        return "mxfp4"
    raise _no_kernel(
        f"compressed-tensors' {kind} weights with the strategy {strategy!r}",
        "FP8 per tensor, channel or block, NVFP4 and MXFP4",
    )
