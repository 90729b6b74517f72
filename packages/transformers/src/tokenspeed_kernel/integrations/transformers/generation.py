"""The fast loop of `generate`, for greedy search and sampling.

The logits processors and stopping criteria are transformers' own objects, called as its loop calls them. The host
queues each step before it looks at the token of the one before, so the GPU never waits for it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    MinPLogitsWarper,
    StaticCache,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.generation.utils import GenerateDecoderOnlyOutput

import tokenspeed_kernel as tk
from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.decoding import Decoder
from tokenspeed_kernel.integrations.transformers.graphs import Download
from tokenspeed_kernel.integrations.transformers.stack import Stack

# The cache first has room for this many new tokens, since most answers end long before their limit.
_HEADROOM = 1024
_ARGUMENTS = {"attention_mask", "position_ids", "logits_to_keep", "use_cache", *internals.CACHE_NAMES}
# In the order in which `sample` applies them.
_WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


class Unsupported(Exception):
    """The call needs transformers' own loop. The message says why."""


@attrs.frozen
class Prompts:
    input_ids: Tensor
    position_ids: Tensor
    padding: Tensor
    cache: Any
    cache_name: str
    keeps_cache: bool  # the caller will see it


def read_prompts(stack: Stack, input_ids: Tensor, config: Any, arguments: dict[str, Any]) -> Prompts:
    """From the model's arguments, as `generate` has prepared them. Raises `Unsupported`."""
    model, cache, (batch, length) = stack.model, internals.cache_in(arguments), input_ids.shape
    if unknown := [
        name for name, value in arguments.items() if name not in _ARGUMENTS and value is not None and value is not False
    ]:
        raise Unsupported(f"the call passes {unknown[0]}")
    for name in "output_attentions", "output_hidden_states", "prefill_chunk_size", "is_assistant":
        if getattr(config, name, None):
            raise Unsupported(f"the call sets {name}")
    if cache is None or not arguments.get("use_cache"):
        raise Unsupported("the call uses no cache")
    if input_ids.device != model.device or not input_ids.numel():
        raise Unsupported("input_ids is empty, or not on the model's device")

    keeps_cache = bool(config.return_dict_in_generate or internals.is_users(cache))
    if type(cache) is DynamicCache:
        plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    else:
        plain = type(cache) is StaticCache and not keeps_cache
    if not plain or cache.offloading or (keeps_cache and stack.latent):
        raise Unsupported(f"the call needs this model's {type(cache).__name__} itself")
    if (past := int(cache.get_seq_length())) and (past >= length or len(cache.layers[0].keys) != batch):
        raise Unsupported("the cache does not hold a prefix of input_ids")
    # At that length, Phi-3 and its like drop their cache and start again with other frequencies.
    if (
        (past or length)
        <= (getattr(model.config, "original_max_position_embeddings", None) or 0)
        < config.max_length - 1
    ):
        raise Unsupported("the answer may cross original_max_position_embeddings")

    mask, position_ids = arguments.get("attention_mask"), arguments.get("position_ids")
    if position_ids is None or position_ids.shape not in ((1, length), (batch, length)):
        raise Unsupported("position_ids does not have the shape of input_ids")
    padding = input_ids.new_zeros(batch, dtype=torch.int64)
    if mask is not None:
        real = mask.to(model.device) != 0
        if real.shape != input_ids.shape or not (real[:, -1].all() & (real[:, 1:] >= real[:, :-1]).all()):
            raise Unsupported("attention_mask is not padding on the left")
        padding = length - real.sum(1)
    name = next(name for name in internals.CACHE_NAMES if arguments.get(name) is cache)
    return Prompts(input_ids, position_ids.to(model.device).expand(batch, -1), padding, cache, name, keeps_cache)


def reserve(decoder: Decoder, prompts: Prompts, config: Any) -> None:
    batch, length = prompts.input_ids.shape
    decoder.reserve(batch, max(length, min(config.max_length, length + _HEADROOM)))


def generate(decoder: Decoder, prompts: Prompts, processors: Any, criteria: Any, config: Any, streamer: Any) -> Any:
    """After `reserve`. It returns what transformers' loop does."""
    ids = prompts.input_ids
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    settings: dict[str, Any] = {}
    if config.do_sample and scores is None:
        processors, settings = _split_off_warpers(processors)
    pad = internals.pad_token(config) if any(hasattr(each, "eos_token_id") for each in criteria) else None
    pad = None if pad is None else pad.to(ids.device)
    running = torch.ones(len(ids), dtype=torch.bool, device=ids.device)

    logits = decoder.prefill(ids, prompts.position_ids, prompts.padding, prompts.cache)
    while True:
        logits = logits.to(torch.float32, copy=True)
        processed = processors(ids, logits)
        scores = None if scores is None else (*scores, processed)
        raw_logits = None if raw_logits is None else (*raw_logits, logits)
        tokens = tk.sample(processed, **settings) if config.do_sample else tk.argmax(processed)
        if pad is not None:
            tokens = torch.where(running, tokens, pad)
        ids = torch.cat([ids, tokens[:, None]], dim=1)
        running = running & ~criteria(ids, scores)

        # `sample` draws a token whatever the logits hold, whereas transformers refuses to.
        sound = [processed.amax(1).isfinite()] if config.do_sample else []
        download = Download(torch.stack([tokens, running, *sound]))
        # If this was the last token, the step is wasted, and nobody sees its result.
        ahead = decoder.captures and ids.shape[1] < config.max_length
        if ahead:
            logits = decoder.decode(tokens, config.max_length)
        chosen, unfinished, *sound = download.wait()
        if sound and not sound[0].all():
            raise RuntimeError("cannot sample: a request's logits hold NaN or inf, or all of its tokens are masked")
        if streamer is not None:
            streamer.put(chosen)
        if not unfinished.any():
            break
        if not ahead:
            logits = decoder.decode(tokens, config.max_length)

    if streamer is not None:
        streamer.end()
    if prompts.keeps_cache:
        decoder.export(prompts.cache, ids.shape[1] - 1)
    if not config.return_dict_in_generate:
        return ids
    fields: dict[str, Any] = {"sequences": ids, "scores": scores, "logits": raw_logits}
    return GenerateDecoderOnlyOutput(**fields, **{prompts.cache_name: prompts.cache})


def _split_off_warpers(processors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
    """The last processors as settings of `sample`, which applies them without sorting, and those before them."""
    rest, settings = list(processors), {}
    for name, kind in reversed(_WARPERS.items()):
        if rest and type(last := rest[-1]) is kind:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", -math.inf) != -math.inf:
                break
            settings[name] = getattr(rest.pop(), name)
    return type(processors)(rest), settings  # type: ignore[call-arg]
