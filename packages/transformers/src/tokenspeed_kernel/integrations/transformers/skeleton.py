"""A config's text decoder on the meta device, built with transformers' own code only."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import attrs
import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.integrations import hub_kernels
from transformers.models.auto import modeling_auto

from tokenspeed_kernel.integrations.transformers import internals

_CLASS_NAMES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
# These can name code on the hub, or ask for what changes no layer's sizes.
_IGNORED = {"auto_map", "attn_implementation", "experts_implementation", "quantization_config", "dtype", "torch_dtype"}


@attrs.frozen
class Skeleton:
    """It has the modules and their sizes, in bfloat16, and no weights."""

    decoder: Any
    head: nn.Linear
    is_tied: bool
    unquantized: tuple[str, ...]  # patterns of the modules that a quantized checkpoint keeps in floats
    renamings: list[Any]

    def checkpoint_name(self, module: str) -> str:
        """Checkpoints name some modules otherwise than transformers does."""
        key = f"{module}.weight"
        for renaming in self.renamings:
            key = renaming.rename_source_key(key)[0]
        return key.removesuffix(".weight")


def text_config(entries: Mapping[str, Any], classes: Sequence[str], model_type: str) -> Any:
    """The decoder's config, with transformers' defaults. As in engines, the `classes` outrank the `model_type`."""
    kind = _config_class(classes, model_type)
    with refusing("transformers refuses the config"):
        whole = kind.from_dict({name: value for name, value in _plain(entries).items() if name != "model_type"})
        config = whole.get_text_config(decoder=True)
    if whole.is_encoder_decoder:
        raise ValueError(f"{kind.model_type} has an encoder, and only decoders are supported")
    if getattr(whole, "tie_word_embeddings", False) and "tie_word_embeddings" in entries:
        config.tie_word_embeddings = True
    return config


def _config_class(classes: Sequence[str], model_type: str) -> Any:
    wanted = set(map(_letters, classes))
    known = [(kind, name) for names in _CLASS_NAMES for kind, name in names.items() if isinstance(name, str)]
    found = [(kind, name) for kind, name in known if (_letters(name) in wanted if wanted else kind == model_type)]
    if any(kind == model_type for kind, _ in found):
        return CONFIG_MAPPING[model_type]
    if found:
        return getattr(transformers, found[0][1]).config_class
    named = " ".join([*classes[:1], *([f"(model_type {model_type!r})"] if model_type else [])])
    raise ValueError(
        f"transformers {transformers.__version__} has no language model {named:.200}, and a model's own code is never "
        "run; upgrade transformers, or capture your engine's calls for --shapes-file"
    )


def _letters(name: str) -> str:
    """Publishers wrote LLaMAForCausalLM, and KimiK25 for transformers' Kimi_K25."""
    return name.replace("_", "").lower()


def _plain(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _plain(value) if isinstance(value, dict) else copy.deepcopy(value)
        for name, value in entries.items()
        if name not in _IGNORED and not name.startswith("_")
    }


def build_skeleton(config: Any) -> Skeleton:
    """The decoder of a multimodal model may have no class with a head. It then gets a plain one."""
    has_head = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = AutoModelForCausalLM if has_head else AutoModel
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "trust_remote_code": False}
    # RWKV fetches a kernel from the hub as it is built.
    no_hub = mock.patch.object(hub_kernels, "get_kernel", side_effect=ImportError("the hub's kernels are not used"))
    with refusing("transformers cannot build the model"), no_hub, torch.device("meta"), torch.random.fork_rng([]):
        model = auto.from_config(config, **options).eval()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings() if has_head else nn.Linear(*embedding.weight.shape[::-1], bias=False)
    decoder = next(module for module in model.modules() if embedding in module.children())
    if not isinstance(head, nn.Linear):
        raise ValueError(f"the head of {type(model).__name__} is not a linear layer")
    transforms = get_checkpoint_conversion_mapping(config.model_type) or []
    renamings = [each.reverse_transform() for each in reversed(transforms) if type(each) is WeightRenaming]
    is_tied = bool(getattr(config, "tie_word_embeddings", False))
    return Skeleton(decoder, head, is_tied, internals.kept_in_floats(model), renamings)


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """transformers meets a bad config with errors of any type. Its log, which is about real weights, is off."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    except Exception as error:
        where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
        cause = " ".join(str(error).split()) if isinstance(error, ValueError) or error.__cause__ else repr(error)
        raise ValueError(f"{what}{where}: {cause:.400}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
