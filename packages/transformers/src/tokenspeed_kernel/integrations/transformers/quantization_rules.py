"""Which modules a checkpoint's `quantization_config` quantizes, and with which of its settings."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from tokenspeed_kernel.integrations.transformers.name_patterns import ANY, Pattern, first_matches

Settings = Mapping[str, Any]
Rule = tuple[Pattern, Settings | None]
Names = tuple[str, ...]
"""All those of one module, such as transformers' and the checkpoint's."""

_IGNORE_KEYS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_MATCHING_KEYS = *_IGNORE_KEYS, "dynamic", "lm_head", "modules_in_block_to_quantize", "config_groups", "expert_dtype"
_MODELOPT_KEYS = "quant_algo", "moe_quant_algo", "quantized_layers", "group_size", "producer"
_HEAD, _ROUTED = Pattern("parts", "lm_head"), Pattern("parts", "experts")
_LOOKS_LIKE_REGEX = re.compile(r"^\.\*|[\\^$|(+]")
_WORDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}
_ACCEPTED: dict[type, Any] = {dict: Mapping, list: (list, tuple)}
_FP4 = {"type": "float", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
MXFP4: Settings = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {**_FP4, "scale_dtype": "torch.uint8"}}},
}


@attrs.frozen
class Rules:
    rules: Sequence[Rule] = ()
    """The first that matches counts."""

    def without(self, ignored: Iterable[str]) -> Rules:
        return Rules([*_skipping(map(_listed, ignored)), *self.rules])

    def configs(self, modules: Sequence[Names]) -> dict[Names, Settings | None]:
        """For each linear layer, the config as `prepare_weight` takes it, or None if the layer is not quantized.

        Modules that one rule matches share its object. AWQ, GPTQ and FP8 checkpoints often leave a router in 16 bits
        without saying so, which only its tensors show.
        """
        settings = [*(settings for _, settings in self.rules), None]
        names = [name for module in modules for name in module]
        found = dict(zip(names, first_matches([pattern for pattern, _ in self.rules], names), strict=True))
        return {module: settings[min(found[name] for name in module)] for module in modules}


def read_rules(config: Settings | None, expert_dtype: str | None = None) -> Rules:
    """It checks only what says where a format applies. `prepare_weight` checks the format.

    `expert_dtype` is the entry that DeepSeek-V4 has beside its `quantization_config`.
    """
    if config is not None and not isinstance(config, Mapping):
        raise ValueError(f"quantization_config must be an object, got {config!r:.100}")
    if not config:
        return Rules()
    config = {**config, **_entry(config, "quantization", dict)}  # ModelOpt may nest its settings.
    config.pop("quantization", None)
    method = (_entry(config, "quant_method", str) or ("modelopt" if "quant_algo" in config else "")).lower()
    if not method:
        raise ValueError("quantization_config has no quant_method")
    ignored = [name for key in _IGNORE_KEYS for name in _strings(config, key)]
    own = {**_without(config, *_MATCHING_KEYS), "quant_method": method}
    if method in ("compressed-tensors", "compressed_tensors"):
        return Rules(_compressed_tensors(config, {**own, "quant_method": "compressed-tensors"}, ignored))
    if method in ("awq", "gptq"):
        return Rules(_awq_or_gptq(config, own, ignored))
    if method.partition("_")[0] == "modelopt":
        if _entry(config, "quant_algo", str).upper() == "MIXED_PRECISION":
            return Rules(_by_layer(config)).without(ignored)
        return Rules([(ANY, _modelopt(config))]).without(ignored or ["lm_head"])  # Its list names a 16-bit head.
    rules: list[Rule] = [(_ROUTED, MXFP4) if method == "mxfp4" else (ANY, own)]
    if method == "fp8":
        rules = [*_fp4_experts(config, expert_dtype), (ANY, _without(own, *_MODELOPT_KEYS))]
        if config.get("quantized_layers"):  # ModelOpt has converted those, and what it ignored is still FP8.
            rules, ignored = [*_by_layer(config), *rules], _strings(config, "modules_to_not_convert")
    return Rules([(_HEAD, None), *rules]).without(ignored)


def _listed(name: str) -> Pattern:
    """ModelOpt lists wildcards. Other tools list names or their parts, and transformers also takes a regex."""
    if name.startswith("re:"):
        return Pattern("regex", name.removeprefix("re:"))
    if _LOOKS_LIKE_REGEX.search(name):
        return Pattern("regex", rf"(?:{name})(?:\.|$|(?<=\.))")
    return Pattern("parts", name.strip("."))


def _skipping(patterns: Iterable[Pattern]) -> list[Rule]:
    return [(pattern, None) for pattern in patterns]


def _awq_or_gptq(config: Settings, own: Settings, ignored: Sequence[str]) -> list[Rule]:
    """AutoAWQ skips a layer whose name contains an entry. `dynamic` is GPTQModel's, which writes both formats."""
    rules = _skipping(Pattern("substring", name) for name in ignored if name)
    if not _entry(config, "lm_head", bool):
        rules.append((_HEAD, None))
    # Optimum's list of the only layers to quantize, in the order of their calibration.
    steps = _entry(config, "modules_in_block_to_quantize", list)
    names = [name for step in steps for name in (step if isinstance(step, list) else [step])]
    if only := _strings({"modules_in_block_to_quantize": names}, "modules_in_block_to_quantize"):
        rules.append((Pattern("regex", f"(?!.*(?:{'|'.join(map(re.escape, [*only, 'lm_head']))})$)"), None))
    dynamic = _entry(config, "dynamic", dict)
    rules += _skipping(Pattern("regex", key[2:]) for key in dynamic if key.startswith("-:"))
    for key in dynamic:
        if not key.startswith("-:"):
            rules.append((Pattern("regex", key.removeprefix("+:")), {**own, **_entry(dynamic, key, dict)}))
    return [*rules, (ANY, own)]


def _compressed_tensors(config: Settings, own: Settings, ignored: Sequence[str]) -> list[Rule]:
    """As in the library: a name outranks a regex, regexes rank alphabetically, and the class comes last."""
    if (sparse := _entry(_entry(config, "sparsity_config", dict), "format", str) or "dense") != "dense":
        raise ValueError(f"tskernel has no kernel for the sparse format {sparse!r:.100}; it takes dense weights")
    groups, targets = _entry(config, "config_groups", dict), dict[str, Settings | None]()
    for name in groups:
        group, narrowed = _entry(groups, name, dict), None
        if _entry(group, "weights", dict):
            narrowed = {**own, "config_groups": {"group_0": {**group, "targets": ["Linear"]}}}
            narrowed |= {"format": group["format"]} if group.get("format") else {}
        targets |= dict.fromkeys(_strings(group, "targets") or ["Linear"], narrowed)
    ranked = sorted(targets, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    return [*_skipping(map(_target, ignored)), *((_target(target), targets[target]) for target in ranked)]


def _target(name: str) -> Pattern:
    """A name may be relative to the text model that the config belongs to."""
    if name.startswith("re:"):
        return Pattern("regex", name.removeprefix("re:"))
    return ANY if name == "Linear" else Pattern("ending", name)


def _modelopt(config: Settings) -> Settings | None:
    if config.get("quant_algo", "") is None:  # Only the KV cache is quantized.
        return None
    sizes = {"group_size": config["group_size"]} if config.get("group_size") else {}
    return {"quant_method": "modelopt", "quant_algo": _entry(config, "quant_algo", str).upper(), **sizes}


def _by_layer(config: Settings) -> list[Rule]:
    if not (layers := _entry(config, "quantized_layers", dict)):
        raise ValueError("ModelOpt's MIXED_PRECISION needs quantized_layers")
    return [(_listed(name), _modelopt(_entry(layers, name, dict))) for name in layers]


def _fp4_experts(config: Settings, expert_dtype: str | None) -> list[Rule]:
    if (name := expert_dtype or _entry(config, "expert_dtype", str) or "fp8") not in ("fp8", "fp4"):
        raise ValueError(f"tskernel has no kernel for expert_dtype {name!r:.100}; it takes fp8 and fp4")
    return [(_ROUTED, MXFP4)] if name == "fp4" else []


def _without(config: Settings, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in keys}


def _entry(config: Settings, key: str, kind: type) -> Any:
    """One that is absent or null is empty."""
    if (value := config.get(key)) is None:
        return kind()
    if not isinstance(value, _ACCEPTED.get(kind, kind)):
        raise ValueError(f"{key:.100} must be {_WORDS[kind]}, got {json.dumps(value, default=repr):.100}")
    return value


def _strings(config: Settings, key: str) -> list[str]:
    for value in (values := _entry(config, key, list)):
        if not isinstance(value, str):
            raise ValueError(f"{key} must list strings, got {json.dumps(value, default=repr):.100}")
    return list(values)
