"""Finding a Hugging Face config.json, and reading and checking its entries."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from tokenspeed_kernel.selection.files import read_json

MOST_SIZE = 2**24
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MOST_LAYERS = 4096
_SIZE_KEY = re.compile(r"(size|dim|heads|layers|experts|rank|window)$")
_NUMBER_KEY = re.compile(r"(factor|limit|alpha|eps|capping)$")
# Where a config has one of these, it means the same in every architecture.
_MAIN_SIZES = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
_EXPERT_COUNTS = "num_local_experts", "num_experts", "n_routed_experts"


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
            raise ValueError(f"{key} is over the limit of {MOST_SIZE:,}")
        return value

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
    parts = [part for part in (entries, entries.get("text_config")) if isinstance(part, dict)]
    settings = next(filter(None, (part.get(key) for part in parts for key in _QUANTIZATION_KEYS)), None)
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


def check_given(config: Config) -> None:
    """Refuses what transformers would take for ever to build, or would fail on without naming the entry."""
    if not config.items("architectures", str) and not config.text("model_type"):
        raise ValueError("it has neither architectures nor model_type, so it is no Hugging Face model config")
    for part in config, config.section("text_config"):
        for key, value in part.entries.items():
            if type(value) in (int, float) and _SIZE_KEY.search(key) and value > MOST_SIZE:
                raise ValueError(f"{key:.100} is over the limit of {MOST_SIZE:,}")
            if type(value) is float and _NUMBER_KEY.search(key) and not math.isfinite(value):
                raise ValueError(f"{key:.100} must be a finite number, got {value}")
        for key in *_MAIN_SIZES, "num_key_value_heads", "head_dim":
            part.size(key, 1)
        for key in "intermediate_size", "moe_intermediate_size":
            if not isinstance(part.entries.get(key), list):  # which has one for each layer
                part.size(key, 0, least=0)
        if (count := part.size("num_hidden_layers", 1)) > _MOST_LAYERS:
            raise ValueError(f"num_hidden_layers is {count}, and at most {_MOST_LAYERS} are supported")


def check_built(given: Config, built: Config) -> None:
    """`built` is the decoder's config as transformers has read it, with its defaults."""
    decoder = given.section("text_config") if given.section("text_config").entries else given
    for key in _MAIN_SIZES:
        if key in built.entries and decoder.size(key, built.size(key, 1)) != built.size(key, 1):
            raise ValueError(
                f"{key} is {decoder.size(key)}, but transformers reads {built.size(key, 1)}; "
                "check which entries belong in text_config"
            )
    heads = built.size("num_attention_heads", 1)
    if "num_attention_heads" in built.entries and heads % (kv_heads := built.size("num_key_value_heads", heads)):
        raise ValueError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
    count = max((value for value in map(built.entries.get, _EXPERT_COUNTS) if type(value) is int), default=0)
    if count and type(top_k := built.entries.get("num_experts_per_tok")) is int:
        if not 0 < top_k <= count:
            raise ValueError(f"num_experts_per_tok ({top_k}) must be from 1 to the {count} experts")
        groups, chosen = built.size("n_group", 1), built.size("topk_group", 1)
        if count % groups or chosen > groups or top_k > count // groups * chosen:
            raise ValueError(
                f"{top_k} of {count} experts cannot come from topk_group={chosen} of n_group={groups} equal groups"
            )
