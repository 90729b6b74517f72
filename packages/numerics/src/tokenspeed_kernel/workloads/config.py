"""Finding a Hugging Face config.json, naming its architecture, and reading its entries with checks and defaults."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from tokenspeed_kernel.selection.files import printable, read_json

MOST_SIZE = 2**24
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_CLASSES = {
    "LlamaForCausalLM": "llama",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "GptOssForCausalLM": "gpt_oss",
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


@attrs.frozen
class Config:
    """A JSON object. Each reader takes the value for an entry that is absent or null."""

    entries: Mapping[str, Any]

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or value < least:
            raise ValueError(f"{key} must be an integer of {least} or more, got {json.dumps(value):.100}")
        if value > MOST_SIZE:
            raise ValueError(f"{key} is {value:.4g}, over the limit of {MOST_SIZE:,}")
        return value

    def number(self, key: str, default: float) -> float:
        value = self._get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number, got {json.dumps(value):.100}")
        return float(value)

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, False, bool, "true or false"))

    def text(self, key: str, default: str = "") -> str:
        return str(self._typed(key, default, str, "a string"))

    def section(self, key: str) -> Config:
        return Config(self._typed(key, {}, dict, "an object"))

    def items(self, key: str, kind: type) -> list[Any]:
        values = self._typed(key, [], list, "a list")
        for value in values:
            if type(value) is not kind:
                raise ValueError(
                    f"{key} must list {'strings' if kind is str else 'integers'}, got {json.dumps(value):.100}"
                )
        return list(values)

    def _get(self, key: str, default: object) -> Any:
        return default if self.entries.get(key) is None else self.entries[key]

    def _typed(self, key: str, default: object, kind: type, words: str) -> Any:
        if not isinstance(value := self._get(key, default), kind):
            raise ValueError(f"{key} must be {words}, got {json.dumps(value):.100}")
        return value


def read_config(name: str | os.PathLike[str], *, quantization: bool = True) -> tuple[str, dict[str, Any]]:
    """The model's name and its config, from a folder, a file or the hub.

    With `quantization`, its `quantization_config` is filled in from wherever the checkpoint keeps it.
    """
    given = os.fspath(name)
    if not given.strip():
        raise ValueError("the model's name is empty; give a folder, a config file or a hub name")
    path = Path(os.path.expanduser(given))
    if not (is_local := path.exists()):
        label, path = given, _download(given, path)
    else:
        if path.is_dir():
            path /= "config.json"
            if not path.exists():
                raise ValueError(f"{given} has no config.json")
        label = Path(os.path.abspath(path)).parent.name if path.name == "config.json" else path.stem
    entries = _parse(path)
    if not quantization:
        return label, entries
    settings = next(filter(None, map(entries.get, _QUANTIZATION_KEYS)), None)
    if _may_be_modelopts(settings) and path.name == "config.json":
        beside = path.with_name(_MODELOPT_FILE) if is_local else _download_if_any(given, _MODELOPT_FILE)
        if beside is not None and os.path.lexists(beside):
            settings = {**_parse(beside), "quant_method": "modelopt"}
    return label, entries | {"quantization_config": settings}


def _may_be_modelopts(settings: object) -> bool:
    """ModelOpt keeps the format in a file of its own, and the config then says nothing or only names the method."""
    if not isinstance(settings, dict):
        return settings is None
    return str(settings.get("quant_method")).startswith("modelopt") and not {"quant_algo", "quantization"} & {*settings}


def _parse(path: Path) -> dict[str, Any]:
    try:
        entries = read_json(path, "JSON")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if not isinstance(entries, dict):
        raise ValueError(f"{path} must hold a JSON object, as a model's config.json does")
    return entries


def _http_status(error: Exception) -> int | None:
    return getattr(getattr(error.__cause__, "response", None), "status_code", None)


def _download(name: str, path: Path) -> Path:
    missing = f"there is no file or folder {name}"
    if not _HUB_NAME.fullmatch(name) or path.suffix == ".json":
        raise ValueError(f"{missing}; a model on the hub is named like Qwen/Qwen3-8B")

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors and those of its HTTP client share no other base
        status = _http_status(error)
        if path.parent.is_dir():  # more likely a slip in a path than a model's owner
            raise ValueError(missing) from error
        if isinstance(error, errors.GatedRepoError):
            reason = "on the hub it is gated: accept its licence and set HF_TOKEN"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            reason = "the hub has no such model, or it is private and needs HF_TOKEN"
        elif isinstance(error, errors.LocalEntryNotFoundError):
            reason = (
                f"the hub refused it (HTTP {status})" if status else "the hub cannot be reached, or is switched off"
            )
        elif isinstance(error, errors.EntryNotFoundError):
            reason = "on the hub it has no config.json"
        else:
            reason = f"the hub failed: {str(error).strip().splitlines()[0] if str(error).strip() else repr(error)}"
        raise ValueError(f"{missing}, and {reason}") from error


def _download_if_any(name: str, file: str) -> Path | None:
    """None only if the model is known to lack the file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            return None
        if _http_status(error) == 404:  # from a mirror, which does not say what it is that is missing
            return None
        if not isinstance(try_to_load_from_cache(name, file), str | None):  # The cache also remembers an absence.
            return None
        raise ValueError(
            f"{name}: the hub does not say whether it has {file}, and so whether it is quantized; "
            "give the model's folder, or its format with --weights (unquant for none)"
        ) from error


def _defaults(*sizes: int, **others: object) -> dict[str, object]:
    return dict(zip(_SIZES, sizes, strict=True)) | others


DEFAULTS = {
    "llama": _defaults(32000, 4096, 11008, 32, 32),
    "qwen3": _defaults(
        *(151936, 4096, 22016, 32, 32), num_key_value_heads=32, head_dim=128, sliding_window=4096, max_window_layers=28
    ),
    "qwen3_moe": _defaults(
        *(151936, 2048, 6144, 24, 32),
        num_key_value_heads=4,
        sliding_window=4096,
        decoder_sparse_step=1,
        moe_intermediate_size=768,
        num_experts=128,
        num_experts_per_tok=8,
    ),
    "deepseek_v3": _defaults(
        *(129280, 7168, 18432, 61, 128),
        moe_intermediate_size=2048,
        n_shared_experts=1,
        n_routed_experts=256,
        num_experts_per_tok=8,
        routed_scaling_factor=2.5,
        n_group=8,
        topk_group=4,
        norm_topk_prob=True,
        first_k_dense_replace=3,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_interleave=True,
    ),
    "gpt_oss": _defaults(
        *(201088, 2880, 2880, 36, 64),
        num_key_value_heads=8,
        head_dim=64,
        attention_bias=True,
        sliding_window=128,
        num_local_experts=128,
        num_experts_per_tok=4,
    ),
}
EXPERT_COUNT = {"qwen3_moe": "num_experts", "deepseek_v3": "n_routed_experts", "gpt_oss": "num_local_experts"}


def identify(entries: Mapping[str, Any]) -> tuple[str, Config]:
    """The architecture, and the config with its defaults. As in engines, `architectures` outranks `model_type`."""
    given = Config(entries)
    classes, kind = given.items("architectures", str), given.text("model_type")
    if not classes and not kind:
        raise ValueError("it has neither architectures nor model_type, so it is no Hugging Face model config")
    known = {name.lower(): found for name, found in _CLASSES.items()}  # the first Llamas are LLaMAForCausalLM
    found = next((known[name.lower()] for name in classes if name.lower() in known), None if classes else kind)
    if found is None or found not in DEFAULTS:
        named = f"{classes[0]} (model_type {kind!r})" if classes and kind else classes[0] if classes else repr(kind)
        raise ValueError(f"the architecture {printable(named)} is not supported, only {', '.join(_CLASSES)}")
    # transformers saves the number of experts under either of two names.
    counts = [entries[key] for key in EXPERT_COUNT.values() if key in entries]
    alias = {EXPERT_COUNT[found]: counts[0]} if counts and found in EXPERT_COUNT else {}
    return found, Config({**DEFAULTS[found], **alias, **entries})
