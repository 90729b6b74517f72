"""From a Llama or Qwen3 checkpoint to a `Decoder`. What the decoder would run wrongly raises `ValueError`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from decoder import BLOCK, Decoder, Layer, Linear
from tokenspeed_kernel.ops.gemm.fp8_utils import per_block_quant_fp8

# The other types change their frequencies as a request grows, so one table cannot hold them.
STATIC_ROPE = ("default", "linear", "llama3", "yarn")
INDEX = "model.safetensors.index.json"
# A checkpoint has some of these.
OPTIONAL_FILES = (
    INDEX,
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class NoSuchFile(ValueError):
    """The model has no file of that name, as far as the hub or the cache can tell."""


def locate(model: str, weights: bool = False) -> Path:
    """The model's folder. The hub's weights come only when asked for, so that a refusal costs no long download.

    Each file is fetched by its name, because a mirror of the hub may serve files and no listing.
    """
    if Path(model).is_dir():
        return Path(model)
    is_offline = not hub_serves(model)
    try:  # Older clients turn to the cache after only some kinds of failure to connect.
        folder = download(model, "config.json", local_files_only=is_offline).parent
    except NoSuchFile:  # The hub's own answer says more.
        folder = download(model, "config.json").parent
    # The folder is named after its commit. Without the hub, each file that the cache lacks would be retried at length.
    fetch = partial(download, model, revision=folder.name, local_files_only=is_offline)

    def fetch_if_present(name: str) -> None:
        with suppress(NoSuchFile):
            fetch(name)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch_if_present, OPTIONAL_FILES))
        if weights:
            list(pool.map(fetch, weight_files(folder)))
    return folder


def hub_serves(model: str) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(model, "config.json"))
    except Exception:
        return False
    return True


def download(model: str, name: str, revision: str | None = None, local_files_only: bool = False) -> Path:
    try:
        return Path(hf_hub_download(model, name, revision=revision, local_files_only=local_files_only))
    except Exception as error:  # the hub's errors and those of its HTTP client share no other base
        failure = f"{model!r} is no folder, and its {name} could not be fetched from the hub"
        if not isinstance(error, EntryNotFoundError):
            raise ValueError(f"{failure}: {error}") from error
        if local_files_only:
            raise NoSuchFile(f"{failure}: the cache lacks it, and the hub is out of reach") from error
        # A mirror's 404 lacks the hub's error code, so the client reports it as a failure to connect.
        answer = getattr(error, "response", getattr(error.__cause__, "response", None))
        if answer is None:
            raise ValueError(f"{failure}: {error}") from error
        kind = NoSuchFile if answer.status_code in (403, 404) else ValueError
        raise kind(f"{failure}: it answered HTTP {answer.status_code}") from error


def read(path: Path) -> Any:
    """A JSON or safetensors file, whose name any error then holds."""
    try:
        return json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "pt")
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def read_config(folder: Path) -> Any:
    settings = read(folder / "config.json")
    if (kind := settings.get("model_type")) not in ("llama", "qwen3"):
        raise ValueError(f"model_type {kind!r} is not supported, only 'llama' and 'qwen3'")
    if settings.get("quantization_config"):
        raise ValueError("a checkpoint with a quantization_config is not supported; use --quant on an unquantized one")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.hidden_act != "silu":
        raise ValueError(f"hidden_act {config.hidden_act!r} is not supported, only 'silu'")
    if window := getattr(config, "sliding_window", None):
        raise ValueError(f"sliding_window={window} is not supported")
    if (rope := config.rope_parameters["rope_type"]) not in STATIC_ROPE:
        raise ValueError(f"rope_type {rope!r} is not supported, only {', '.join(STATIC_ROPE)}")
    if (share := config.rope_parameters.get("partial_rotary_factor", 1)) != 1:
        raise ValueError(f"partial_rotary_factor={share} is not supported")
    return config


def read_stop_ids(folder: Path) -> set[int]:
    """Either file may name one token or several."""
    paths = folder / "config.json", folder / "generation_config.json"
    found = [read(path).get("eos_token_id") for path in paths if path.exists()]
    return {token for ids in found if ids is not None for token in (ids if isinstance(ids, list) else [ids])}


def weight_files(folder: Path) -> list[str]:
    """The shards that the index names, or the one file of a checkpoint that has no index."""
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    match read(folder / INDEX):
        case {"weight_map": dict(files)} if all(isinstance(name, str) for name in files.values()):
            return sorted(set(files.values()))
    raise ValueError(f"{folder / INDEX} has no weight_map from tensors to file names")


def load(folder: Path, dtype: torch.dtype, device: torch.device, fp8: bool = False) -> Decoder:
    config = read_config(folder)
    files = [read(folder / name) for name in weight_files(folder)]
    readers = {name: partial(file.get_tensor, name) for file in files for name in file.keys()}  # noqa: SIM118
    return assemble(config, readers, dtype, device, fp8)


def assemble(
    config: Any, readers: Mapping[str, Callable[[], Tensor]], dtype: torch.dtype, device: torch.device, fp8: bool
) -> Decoder:
    """Reads each tensor when its turn comes, so that with `fp8` the unquantized model is never whole in memory."""
    unread = {name: reader for name, reader in readers.items() if not name.endswith("rotary_emb.inv_freq")}
    hidden, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
    q_size, kv_size = config.num_attention_heads * dim, config.num_key_value_heads * dim

    def take(name: str, *shape: int) -> Tensor:
        if name not in unread:
            raise ValueError(f"the checkpoint has no {name}")
        tensor = unread.pop(name)()
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor.to(device, dtype)

    def linear(block: str, inputs: int, has_bias: bool, **outputs: int) -> Linear:
        """The named projections, stacked so that one GEMM runs them all."""
        weight = torch.cat([take(f"{block}.{name}_proj.weight", size, inputs) for name, size in outputs.items()])
        biases = [take(f"{block}.{name}_proj.bias", size) for name, size in outputs.items() if has_bias]
        weight, scales = per_block_quant_fp8(weight, (BLOCK, BLOCK)) if fp8 else (weight, None)
        return Linear(weight, torch.cat(biases) if has_bias else None, scales)

    def layer(at: str) -> Layer:
        attention, mlp, mlp_bias = f"{at}.self_attn", f"{at}.mlp", getattr(config, "mlp_bias", False)
        qk_norm = None
        if config.model_type == "qwen3":
            qk_norm = take(f"{attention}.q_norm.weight", dim), take(f"{attention}.k_norm.weight", dim)
        return Layer(
            attention_norm=take(f"{at}.input_layernorm.weight", hidden),
            qkv=linear(attention, hidden, config.attention_bias, q=q_size, k=kv_size, v=kv_size),
            out=linear(attention, q_size, config.attention_bias, o=hidden),
            mlp_norm=take(f"{at}.post_attention_layernorm.weight", hidden),
            gate_up=linear(mlp, hidden, mlp_bias, gate=inner, up=inner),
            down=linear(mlp, inner, mlp_bias, down=hidden),
            qk_norm=qk_norm,
        )

    embedding = take("model.embed_tokens.weight", config.vocab_size, hidden)
    tied = config.tie_word_embeddings and "lm_head.weight" not in unread
    model = Decoder(
        embedding=embedding,
        layers=[layer(f"model.layers.{index}") for index in range(config.num_hidden_layers)],
        final_norm=take("model.norm.weight", hidden),
        head=embedding if tied else take("lm_head.weight", config.vocab_size, hidden),
        cos_sin=rope_table(config).to(device),
        q_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=dim,
        eps=config.rms_norm_eps,
    )
    if unread:
        raise ValueError(f"the checkpoint has tensors that the decoder would ignore, such as {min(unread)}")
    return model


def rope_table(config: Any) -> Tensor:
    """In float32. Qwen3's frequencies are Llama's."""
    rope = LlamaRotaryEmbedding(config)
    angles = torch.outer(torch.arange(config.max_position_embeddings).float(), rope.inv_freq)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(rope.attention_scaling)
