"""A config's text decoder on the meta device, built with transformers' own code only."""

from __future__ import annotations

import contextlib
import copy
import logging
import warnings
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
from transformers.utils.import_utils import is_kernels_available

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
    with guarded("transformers refuses the config"):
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
        with guarded("transformers cannot import the model"):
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
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "trust_remote_code": False}
    with guarded("transformers cannot build the model"), torch.device("meta"), torch.random.fork_rng([]):
        has_head = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
        auto: Any = AutoModelForCausalLM if has_head else AutoModel
        model = auto.from_config(config, **options).eval()
        embedding = model.get_input_embeddings()
        vocabulary, hidden = embedding.weight.shape
        head = model.get_output_embeddings() if has_head else nn.Linear(hidden, vocabulary, bias=False)
    decoder = next(module for module in model.modules() if embedding in module.children())
    if not isinstance(head, nn.Linear):
        raise ValueError(f"the head of {type(model).__name__} is not a linear layer")
    transforms = get_checkpoint_conversion_mapping(config.model_type) or []  # type: ignore[no-untyped-call]
    renamings = [each.reverse_transform() for each in reversed(transforms) if type(each) is WeightRenaming]
    is_tied = bool(getattr(config, "tie_word_embeddings", False))
    return Skeleton(decoder, head, is_tied, internals.kept_in_floats(model), renamings)


@contextlib.contextmanager
def guarded(what: str) -> Iterator[None]:
    """For transformers' code on a user's config. It fetches no code and logs nothing, and any error is a ValueError."""
    with contextlib.ExitStack() as stack:
        stack.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(logging.CRITICAL)
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Some models load kernels from the hub when they are imported or built, such as GPT-Neo and RWKV.
        for owner in (hub_kernels.__name__, "kernels") if is_kernels_available() else ():
            stack.enter_context(mock.patch(f"{owner}.get_kernel", side_effect=ImportError("no code from the hub")))
        try:
            yield
        except Exception as error:
            where = "".join(f" {note}" for note in getattr(error, "__notes__", ()))
            cause = " ".join(str(error).split()) if isinstance(error, ValueError) or error.__cause__ else repr(error)
            raise ValueError(f"{what}{where}: {cause:.400}") from error
