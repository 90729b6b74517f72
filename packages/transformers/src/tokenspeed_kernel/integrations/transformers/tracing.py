"""What a model's decoder hands to each of its layers, seen by running it with stubs for the layers."""

from __future__ import annotations

import inspect
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from tokenspeed_kernel.integrations.transformers import internals
from tokenspeed_kernel.integrations.transformers.kv import causal_mask, visible_keys
from tokenspeed_kernel.integrations.transformers.probing import TOKENS, Call, Mismatch, calls_of, noise, stand_in, stub

_LONGEST_CONTEXT = 2**20


@attrs.frozen
class Trace:
    decoder: Any
    embedding: str  # the names of two of its children
    layers: str
    position_ids: Tensor
    cache: Any
    embedded: Tensor
    calls: list[Call]  # of the layers, each with all its arguments in `kwargs`
    windows: list[int | None]  # each layer's `window_left`, or None if its mask is of another kind
    other_calls: list[Call]
    output: Any


class _LongPast(DynamicCache):
    """It claims more tokens than any window has, so that a window shows in the masks."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.length + query_length, 0


def cache_name(module: nn.Module) -> str:
    accepted = inspect.signature(type(module).forward).parameters
    return next((name for name in internals.CACHE_NAMES if name in accepted), internals.CACHE_NAMES[-1])


def by_name(module: nn.Module, call: Call) -> Call:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return call._replace(args=(), kwargs=dict(zip(names, call.args, strict=False)) | call.kwargs)


def trace_decoder(model: Any) -> Trace:
    decoder = model.get_decoder()
    children = internals.children(decoder)
    layers = next((name for name, child in children.items() if isinstance(child, nn.ModuleList)), None)
    embedding = next((name for name, child in children.items() if child is decoder.get_input_embeddings()), None)
    if layers is None or embedding is None:
        raise Mismatch("the model has no decoder with an embedding and a list of layers")

    context = getattr(decoder.config, "max_position_embeddings", None) or 4096
    cache = _LongPast(max(min(context, _LONGEST_CONTEXT), getattr(decoder.config, "sliding_window", None) or 0))
    # Some models scale their queries at far positions only.
    position_ids = torch.tensor([[*range(TOKENS - 2), context // 2, context - 1]])
    embedded = noise(1, TOKENS, children[embedding].weight.shape[1])

    def layer(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return noise(*hidden_states.shape)

    stubs = nn.ModuleList(stub(module, layer) for module in children[layers])
    probe = stand_in(decoder, **{layers: stubs, embedding: stub(children[embedding], lambda ids: embedded.clone())})
    calls = calls_of(stubs.named_children())
    other_calls = calls_of((name, child) for name, child in probe.named_children() if name not in (layers, embedding))
    input_ids = torch.ones(1, TOKENS, dtype=torch.int64)
    output = probe(input_ids=input_ids, position_ids=position_ids, use_cache=True, **{cache_name(decoder): cache})
    if [call.name for call in calls] != [str(index) for index in range(len(stubs))]:
        raise Mismatch("the decoder does not run each of its layers once, in order")

    calls = [by_name(module, call) for module, call in zip(stubs, calls, strict=True)]
    masks = [call.kwargs.get("attention_mask") for call in calls]
    windows = {key: _window(mask) for key, mask in {id(mask): mask for mask in masks}.items()}
    found = [windows[id(mask)] for mask in masks]
    return Trace(decoder, embedding, layers, position_ids, cache, embedded, calls, found, other_calls, output)


def _window(mask: Any) -> int | None:
    if not isinstance(mask, Tensor) or mask.shape[:3] != (1, 1, TOKENS):
        return None
    visible = visible_keys(mask)[0, 0]
    seen, keys = int(visible[-1].sum()), visible.shape[1]
    window_left = -1 if seen == keys else seen - 1
    return window_left if torch.equal(visible, causal_mask(TOKENS, keys, window_left)) else None
